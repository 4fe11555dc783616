"""The online check in a PyTorch process."""
