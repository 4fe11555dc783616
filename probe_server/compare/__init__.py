"""Comparing two runs: their dumps, or the details files of their checks."""
