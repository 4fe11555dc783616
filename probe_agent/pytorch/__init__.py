"""The PyTorch adapter, and msprobe's interface to it."""

from probe_agent.pytorch.debugger import PrecisionDebugger, module_dump, module_dump_end
from probe_agent.pytorch.own_kernels import checked_kernel
from probe_agent.pytorch.seeding import seed_all

__all__ = ["PrecisionDebugger", "checked_kernel", "module_dump", "module_dump_end", "seed_all"]
