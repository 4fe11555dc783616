"""The PyTorch adapter, and msprobe's interface to it."""

from probe_agent.pytorch.debugger import PrecisionDebugger
from probe_agent.pytorch.seeding import seed_all

__all__ = ["PrecisionDebugger", "seed_all"]
