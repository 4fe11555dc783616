"""Replaces attributes of modules and classes, and puts them back."""

import functools
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

Function = Callable[..., Any]
_ABSENT: Any = object()


class Patch:
    """A wrapper around whatever an attribute holds, so that the job's own replacement stays."""

    __slots__ = ("_found", "_name", "_own", "_owner", "_wrap", "_wrapper")

    def __init__(self, owner: Any, name: str, wrap: Callable[[Function], Function]) -> None:
        self._owner = owner
        self._name = name
        self._wrap = wrap
        self._own = self._found = self._wrapper = _ABSENT

    def apply(self) -> None:
        own = vars(self._owner).get(self._name, _ABSENT)
        if own is self._wrapper and own is not _ABSENT:
            return
        found = getattr(self._owner, self._name, None) if own is _ABSENT else own
        if not callable(found) or isinstance(found, staticmethod):
            return
        if found is not self._found:
            # MindSpore's compiler follows `__wrapped__`, so the job may keep a wrapper and jit it.
            self._wrapper = functools.wraps(found)(self._wrap(found))
            if isinstance(self._owner, ModuleType):  # So that it pickles, as the public name.
                self._wrapper.__module__ = self._owner.__name__
                self._wrapper.__qualname__ = self._name
        self._own, self._found = own, found
        setattr(self._owner, self._name, self._wrapper)

    def undo(self) -> None:
        if vars(self._owner).get(self._name) is not self._wrapper:
            return
        if self._own is _ABSENT:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._own)


class Patches:
    """A set of patches that come and go together, and are looked for at their first use."""

    def __init__(self, find: Callable[[], Iterable[Patch]]) -> None:
        self._find = find
        self._patches: list[Patch] | None = None
        self._applied = False

    def set(self, applied: bool, renew: bool = False) -> None:
        """Apply or undo them all. `renew` also wraps what the job has replaced since."""
        if applied == self._applied and not (applied and renew):
            return
        self._applied = applied
        if self._patches is None:
            self._patches = list(self._find())
        for patch in self._patches:
            patch.apply() if applied else patch.undo()
