"""Python runs this at start-up in every process under `probe-agent`.

It is the one module whose import acts. It waits for the process to import torch or MindSpore, which
most never do, answers for `msprobe` under `--as-msprobe`, and runs the `sitecustomize` that it
hides. The interpreter may be any Python 3, with or without npu-probe installed.
"""

import os
import sys
from functools import partial
from importlib import machinery, util
from typing import Any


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


def _wait_for_frameworks() -> None:
    """Load the finder by its path, since this interpreter may be unable to import npu-probe."""
    package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    path = os.path.join(package, "runtime", "after_import.py")
    spec: Any = util.spec_from_file_location("probe_agent_after_import", path)
    module: Any = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    names = "torch", "mindspore"
    sys.meta_path[:0] = [module.AfterImport(name, partial(_start, name)) for name in names]


def _run_hidden_sitecustomize() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    others = [entry for entry in sys.path if os.path.abspath(entry) != here]
    spec = machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    _wait_for_frameworks()
    if os.environ.get("PROBE_AGENT_AS_MSPROBE"):
        sys.meta_path.insert(0, _AsMsprobe())
    _run_hidden_sitecustomize()
