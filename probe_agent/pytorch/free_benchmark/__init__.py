"""The free benchmark in a PyTorch process."""
