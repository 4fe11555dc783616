"""The PyTorch adapter, and msprobe's interface to it."""

from probe_agent.pytorch.debugger import PrecisionDebugger, module_dump, module_dump_end, seed_all
from probe_agent.pytorch.online.checked_kernel import checked_kernel

__all__ = ["PrecisionDebugger", "checked_kernel", "module_dump", "module_dump_end", "seed_all"]
