"""Modules that patch PyTorch when they are imported."""
