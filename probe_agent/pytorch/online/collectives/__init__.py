"""Checks collectives: each rank describes what it sent and received, and the server joins that."""
