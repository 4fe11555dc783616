"""Acts on the imports of some modules, for as long as a task runs."""

import sys
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import ClassVar

from probe_agent.runtime.after_import import when_imported


class ImportWatch:
    """While it is set, `action` runs just after each of the modules. That must not raise."""

    _installed: ClassVar[dict["ImportWatch", None]] = {}

    def __init__(self, modules: Iterable[str], action: Callable[[], None]) -> None:
        self._modules = frozenset(modules)
        self._action = action

    def set(self, installed: bool) -> None:
        if not installed:
            self._installed.pop(self, None)
            return
        self._installed[self] = None
        for module in self._modules - sys.modules.keys():
            self._await(module)

    @classmethod
    @cache
    def _await(cls, module: str) -> None:
        """A finder cannot be taken out again, so each module has one for all tasks."""
        when_imported(module, partial(cls._tell, module))

    @classmethod
    def _tell(cls, module: str) -> None:
        for watch in list(cls._installed):
            if module in watch._modules:
                watch._action()
