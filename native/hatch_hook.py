"""Puts the C++ libraries into a wheel. One that cannot be built is left out."""

import runpy
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class NativeHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build_all = runpy.run_path(str(Path(self.root, "native", "build.py")))["build_all"]
        self._scratch = tempfile.TemporaryDirectory()
        if version == "editable":
            build_all(Path(self.root))
            return
        for library in build_all(Path(self._scratch.name)):
            built = Path(self._scratch.name, library.target)
            build_data["force_include"][str(built)] = library.target
            # It is for any Python 3, but only for this kind of machine.
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data.update(pure_python=False, tag=f"py3-none-{platform}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
