"""Notices the compiled code that nothing checks, and whose kernels do not pass the dispatcher.

Each is reported when it runs, whenever it was compiled or recorded.
"""

import functools
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

from probe_agent.pytorch import compat, graph_captures
from probe_agent.pytorch.hooks.modes import Modes
from probe_agent.pytorch.online.compiled import compiler, hooks
from probe_agent.pytorch.online.compiled.checks import REMEDY, UNSEEN
from probe_agent.runtime.patches import Function, Patch

_DYNAMO = UNSEEN + REMEDY
_AHEAD_OF_TIME = UNSEEN + "to check the model, run it without AOTInductor"
_FUSED = UNSEEN + "to check what TorchScript fuses, run it with PYTORCH_JIT=0"
_REPLAYED = (
    "the job replays a device graph, whose kernels are not seen; to check them, run it eagerly"
)
# The module, class and method by which such code is run. Some libraries go round Dynamo.
_RUNNERS = (
    ("torchair.core._backend", "TorchNpuGraph", "run", _DYNAMO),
    ("torch_npu.dynamo.torchair.core._backend", "TorchNpuGraph", "run", _DYNAMO),
    *(
        (compat.AOT_INDUCTOR, runner, method, _AHEAD_OF_TIME)
        for runner in (
            "AOTIModelPackageLoader",
            "AOTIModelContainerRunnerCpu",
            "AOTIModelContainerRunnerCuda",
        )
        for method in ("run", "boxed_run")
    ),
    ("torch.xpu", "XPUGraph", "replay", _REPLAYED),
)
_FUSION_GROUPS = ("TensorExprGroup", "FusionGroup", "CudaFusionGroup", "oneDNNFusionGroup")
_MOST_SCRIPTS = 4096


class CompiledCode:
    """The wrappers around whatever runs compiled code. One thread at a time installs them."""

    def __init__(
        self, on_run: Callable[[str], None], on_error: Callable[[Exception], None], modes: Modes
    ) -> None:
        """`on_run` is given the gap's reason, at each run and on any thread. Neither may raise."""
        self._modes = modes
        self._on_run = on_run
        self._on_error = on_error
        self._installed = False
        self._module_count = 0
        self._patches: dict[tuple[type, str], Patch] = {}
        self._graphs: set[str] = set()
        self._script_runs: Counter[int] = Counter()
        self._fused_scripts: set[int] = set()

    def set(self, installed: bool) -> None:
        if installed == self._installed:
            return
        self._installed = installed
        if installed:
            for script in compat.SCRIPT_TYPES:
                self._patch(script, "__call__", self._watching_script)
            self._watch_runners()
            self._watch_graphs()
            return
        while self._patches:
            self._patches.popitem()[1].undo()
        self._graphs.clear()

    def notice_imports(self) -> None:
        """Wrap the runners in new modules. This is quick enough for each call of an API."""
        if self._installed and len(sys.modules) != self._module_count:
            self._watch_runners()

    def poll(self) -> None:
        """Wrap what was imported or compiled since. Call this now and then, and as a step ends."""
        if self._installed:
            self._watch_runners()
            if self._watch_graphs():  # Dynamo compiles a graph when it is to run.
                self._on_run(_DYNAMO)

    def _watch_runners(self) -> None:
        self._module_count = len(sys.modules)
        for module, name, method, reason in _RUNNERS:
            if (runner := compat.loaded(module, name)) is not None:
                self._patch(runner, method, functools.partial(self._reporting, reason))
        # Older releases make a graph's guards with all modes set aside. Each later call would find
        # our mode's dispatch keys and compile again, until Dynamo gave up.
        if (guards := compat.modeless_guard_builder()) is not None:
            self._patch(guards, "__init__", self._modes.restoring_mode)

    def _patch(self, owner: type, name: str, wrap: Callable[[Function], Function]) -> None:
        if (owner, name) not in self._patches:
            self._patches[owner, name] = Patch(owner, name, wrap)
            self._patches[owner, name].apply()

    def _reporting(self, reason: str, original: Function) -> Function:
        def run(*args: Any, **kwargs: Any) -> Any:
            graph_captures.note_hidden_kernels()
            if not (compat.is_compiling() or (reason == _DYNAMO and hooks.in_graph())):
                self._on_run(reason)
            return original(*args, **kwargs)

        return run

    def _watch_graphs(self) -> bool:
        """Wrap the graphs whose compiling was not seen, and return whether one hides its kernels.

        Dynamo keeps each among the globals of the job's function, and lists those to clean them up.
        """
        found = False
        for hook in compat.dynamo_globals():
            if hook.name not in self._graphs and hook.name.startswith(compiler.GRAPH_PREFIX):
                self._graphs.add(hook.name)
                found |= hooks.wrap_unknown(hook.scope, hook.name)
        return found

    def _watching_script(self, original: Function) -> Function:
        def run(script: object, /, *args: Any, **kwargs: Any) -> Any:
            result = original(script, *args, **kwargs)
            if not compat.is_compiling():
                try:
                    self._after_script(id(script))
                except Exception as error:
                    self._on_error(error)
            return result

        return run

    def _after_script(self, script: int) -> None:
        """Report fused operators, the only hidden ones. The search is slow, so it grows rarer."""
        if len(self._script_runs) > _MOST_SCRIPTS:
            self._script_runs.clear()
            self._fused_scripts.clear()
        runs = self._script_runs[script] = self._script_runs[script] + 1
        if runs <= 4 or runs.bit_count() == 1 or script in self._fused_scripts:
            graph = compat.last_script_graph()
            if graph is not None and any(graph.findNode(f"prim::{k}") for k in _FUSION_GROUPS):
                self._fused_scripts.add(script)
                self._on_run(_FUSED)
