"""Runs a call again in float64, and estimates how far an honest kernel may be from that."""
