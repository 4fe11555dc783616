"""Acts as soon as a package has been imported.

The bootstrap loads this file by its path into any Python 3, so it imports nothing of npu-probe's.
"""

import sys
from importlib import util
from types import ModuleType
from typing import Any, Callable  # noqa: UP035


def when_imported(package: str, action: Callable[[], None]) -> None:
    """Run `action` once the process has `package`. It must contain its own errors."""
    if package in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, AfterImport(package, action))


class AfterImport:
    """A finder that leaves the finding to the others, and acts once the package has been run.

    It stays on `sys.meta_path`, or an import that is going through that list would skip a finder.
    """

    def __init__(self, package: str, action: Callable[[], None]) -> None:
        self._package, self._action = package, action
        self._searching = self._acted = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name != self._package or self._searching or self._acted:
            return None
        self._searching = True
        try:
            spec: Any = util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or not hasattr(spec.loader, "exec_module"):
            return spec
        execute = spec.loader.exec_module  # It may be that of another such finder.

        def execute_and_act(module: ModuleType) -> None:
            vars(spec.loader).pop("exec_module", None)
            execute(module)
            if not self._acted:
                self._acted = True
                self._action()

        spec.loader.exec_module = execute_and_act
        return spec
