"""The MindSpore adapter, and msprobe's interface to it."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from probe_agent.mindspore.debugger import PrecisionDebugger, seed_all

__all__ = ["PrecisionDebugger", "seed_all"]


def __getattr__(name: str) -> object:
    """The launcher and the hook loader use this package where MindSpore is not imported."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from probe_agent.mindspore import debugger

    return getattr(debugger, name)
