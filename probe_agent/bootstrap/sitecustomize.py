"""Python runs this at start-up in every process under `probe-agent`.

It is the one module whose import acts. It waits for the process to import torch or MindSpore, which
most never do, answers for `msprobe` under `--as-msprobe`, and runs the `sitecustomize` that it
hides. The interpreter may be any Python 3, with or without npu-probe installed.
"""

import os
import sys
from importlib import machinery, util
from types import ModuleType
from typing import Any


class _AfterImport:
    """An import hook that starts the agent as soon as a framework has been imported.

    It stays on `sys.meta_path`, or an import that is going through that list would skip a finder.
    """

    def __init__(self, framework: str) -> None:
        self._framework = framework
        self._searching = self._started = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name != self._framework or self._searching or self._started:
            return None
        self._searching = True
        try:
            spec: Any = util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or not hasattr(spec.loader, "exec_module"):
            return spec
        execute = spec.loader.exec_module

        def execute_and_start(module: ModuleType) -> None:
            del spec.loader.exec_module
            execute(module)
            if not self._started:
                self._started = True
                _start(name)

        spec.loader.exec_module = execute_and_start
        return spec


class _AsMsprobe:
    """An import hook that finds our `msprobe`, ahead of any that is installed."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name.partition(".")[0] != "msprobe":
            return None
        try:
            from probe_agent.cli import as_msprobe
        except Exception as error:
            text = f"--as-msprobe failed with {error!r}; install npu-probe for {sys.executable}"
            sys.stderr.write(f"probe-agent: {text}\n")
            raise ModuleNotFoundError(text, name="msprobe") from error
        # `importlib.util.find_spec` only asks, and expects None for what is missing.
        caller = sys._getframe(1).f_back
        asks = caller is not None and caller.f_code.co_name == "find_spec"
        return as_msprobe.find_spec(name, importing=not asks)


def _start(framework: str) -> None:
    try:
        from probe_agent.cli import autostart, operator_names

        names = os.environ.get(operator_names.FALLBACK_VARIABLE)
        if names and framework == "torch":
            from probe_agent.pytorch import fallback

            fallback.replace_until_exit(names.split())
        autostart.start(framework)
    except Exception as error:
        sys.stderr.write(
            f"probe-agent: this process runs unchecked: {error!r}; "
            f"install npu-probe for {sys.executable}\n"
        )


def _run_hidden_sitecustomize() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    others = [entry for entry in sys.path if os.path.abspath(entry) != here]
    spec = machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path[:0] = [_AfterImport("torch"), _AfterImport("mindspore")]
    if os.environ.get("PROBE_AGENT_AS_MSPROBE"):
        sys.meta_path.insert(0, _AsMsprobe())
    _run_hidden_sitecustomize()
