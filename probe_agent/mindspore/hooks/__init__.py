"""The wrappers that show a MindSpore job's calls, steps and Cells to a task."""
