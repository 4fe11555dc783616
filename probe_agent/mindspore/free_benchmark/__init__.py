"""The free benchmark in a MindSpore process."""
