"""Sees each call of a module, and names it as msprobe does.

No hook is put on the job's modules, where it would be copied and saved with them, and none of
PyTorch's backward hooks is used, since they add nodes to the graph and forbid in-place calls.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from probe_agent.pytorch.compat import is_compiling
from probe_agent.pytorch.hooks.call_site import Places
from probe_proto.errors import UsageError

Module = torch.nn.Module
# It is given the module and its arguments. It may return what to call afterwards, with a list that
# holds the result, or nothing if the call raised.
Enter = Callable[[Module, Any, Any], Callable[[Sequence[object]], None] | None]


class ModuleCalls:
    def __init__(self, enter: Enter) -> None:
        self._enter = enter
        self._original: Any = None
        self._replacement: Any = None

    def set(self, installed: bool) -> None:
        if installed and self._replacement is None:
            self._original = Module._call_impl
            self._replacement = self._watching(self._original)
            Module._call_impl = self._replacement  # type: ignore[method-assign]
        elif not installed and Module._call_impl is self._replacement:
            Module._call_impl, self._replacement = self._original, None  # type: ignore[method-assign]

    def _watching(self, original: Callable[..., Any]) -> Callable[..., Any]:
        enter = self._enter

        @functools.wraps(original)
        def call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or (leave := enter(module, args, kwargs)) is None:
                return original(module, *args, **kwargs)
            returned = []
            try:
                returned.append(original(module, *args, **kwargs))
                return returned[0]
            finally:
                leave(returned)

        return call


class ModuleNames(Places):
    """Paths come from the model that the job gave, or else from the outermost module that runs."""

    def __init__(self) -> None:
        super().__init__()
        self._given: dict[int, tuple[weakref.ref[Module], str]] | None = None

    def use(self, model: object) -> None:
        models: Any = model if isinstance(model, list | tuple) else [model]
        if not models or not all(isinstance(each, Module) for each in models):
            raise UsageError(
                f"model is a {type(model).__name__}; give a torch.nn.Module, or a list of them"
            )
        self._given = {}
        for index, each in enumerate(models):
            for path, module in each.named_modules(prefix=str(index) if models is model else ""):
                if module is not each:
                    self._given.setdefault(id(module), (weakref.ref(module), path))

    def path(self, module: Module, enclosing: Sequence[Module]) -> str:
        """Return nothing for the model itself, and for a module that is no part of it."""
        if self._given is not None:
            reference, path = self._given.get(id(module), (None, ""))
            return path if reference is not None and reference() is module else ""
        if id(module) not in self._entries:
            self._look_up([module, *reversed(enclosing)])
        entry = self._entries.get(id(module))
        return entry.path if entry is not None and entry.full_name else ""
