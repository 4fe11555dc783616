"""Reads the watch's numbers in a PyTorch job."""
