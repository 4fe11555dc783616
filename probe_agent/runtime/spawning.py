"""Has a function of the agent's called in each child that `multiprocessing` spawns.

The call travels with the `Process`, and not in the environment, which a fork server keeps from
its own start.
"""

from collections.abc import Callable
from typing import Any

from probe_agent.runtime import lineage
from probe_agent.runtime.lineage import Role
from probe_agent.runtime.patches import Function, Patch

# The arguments for a child that is about to start, or None if it is to have no call.
Arguments = Callable[[], tuple[object, ...] | None]

_ATTRIBUTE = "_probe_agent_calls"
# A function would travel by name, and a child that cannot import it would die as it loads its
# `Process`. That child may be another interpreter, or the job may have changed `sys.path`.
_IN_THE_CHILD = """
try:
    from probe_agent.cli import autostart
    for function, arguments in calls.items():
        getattr(autostart, function)(*arguments)
except Exception as error:
    import sys
    print(f"probe-agent: this process runs unchecked: {error!r}", file=sys.stderr)
"""
_functions: dict[str, Arguments] = {}
_patches: dict[str, Patch] = {}  # By module.


def call_in_children(function: str, arguments: Arguments | None) -> None:
    """Have `autostart.<function>` called in each child from now on, or with None no longer."""
    _functions.pop(function, None)
    if arguments is not None:
        _functions[function] = arguments
        for module in lineage.process_modules():
            if module.__name__ not in _patches:
                _patches[module.__name__] = Patch(module.BaseProcess, "start", _with_calls)
                _patches[module.__name__].apply()
    while _patches and not _functions:
        _patches.popitem()[1].undo()


class _Calls(dict[str, object]):
    """The arguments of each function, which is called as the child loads its `Process`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_IN_THE_CHILD, {"calls": dict(self)})


def _with_calls(original: Function) -> Function:
    def start(child: Any, *args: Any, **kwargs: Any) -> Any:
        if lineage.role_of(child) is not Role.DATA_WORKER:
            calls = {function: arguments() for function, arguments in list(_functions.items())}
            vars(child)[_ATTRIBUTE] = _Calls({k: v for k, v in calls.items() if v is not None})
        try:
            return original(child, *args, **kwargs)
        finally:
            vars(child).pop(_ATTRIBUTE, None)

    return start
