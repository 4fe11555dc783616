"""Comparing two runs: their dumps, or the details files of their checks."""

from probe_server.compare.runs import compare
from probe_server.compare.summary import Comparison

__all__ = ["Comparison", "compare"]
