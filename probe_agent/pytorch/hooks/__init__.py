"""The hooks that show a PyTorch job's calls, steps and modules to a task."""
