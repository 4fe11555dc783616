"""Dumps and the overflow check in a PyTorch process."""
