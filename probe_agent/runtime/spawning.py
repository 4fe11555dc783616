"""Has a function of the agent's called in each child that `multiprocessing` spawns.

The call travels with the `Process`, and not in the environment, which a fork server keeps from
its own start.
"""

import sys
from collections.abc import Callable
from importlib import util
from types import ModuleType
from typing import Any

from probe_agent.runtime import lineage
from probe_agent.runtime.lineage import Role
from probe_agent.runtime.patches import Function, Patch

# The arguments for a child that is about to start, or None if it is to have no call.
Arguments = Callable[[], tuple[object, ...] | None]

_ATTRIBUTE = "_probe_agent_calls"
# The child may be another interpreter, which must start even if it cannot import the agent.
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


def when_imported(package: str, action: Callable[[], None]) -> None:
    """Run `action` once the process has `package`. It must contain its own errors."""
    if package in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _AfterImport(package, action))


class _AfterImport:
    """A finder that leaves the finding to the others, and acts once the package has been run."""

    def __init__(self, package: str, action: Callable[[], None]) -> None:
        self._package, self._action = package, action
        self._searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name != self._package or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and hasattr(spec.loader, "exec_module"):
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                spec.loader.exec_module = execute
                execute(module)
                self._package = ""
                self._action()

            spec.loader.exec_module = execute_and_act
        return spec
