"""Dumps and the overflow check in a MindSpore process."""
