"""Notices training or serving in a thread that has no hooks.

The signs are a call of a module with weights, an optimizer's update, a backward pass, and a layer's
function such as a matrix product. Threads that load batches or weights, log figures or write
checkpoints show none of them.
"""

import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from probe_agent.online.gaps import is_model_work
from probe_agent.pytorch import compat
from probe_agent.pytorch.hooks.mode_stacks import FUNCTION_MODES
from probe_agent.pytorch.hooks.module_hooks import ModuleHook, UpdateHook
from probe_agent.pytorch.hooks.replaced_apis import NATIVE_TYPES, original_of
from probe_agent.runtime.patches import Function, Patch
from probe_proto.call import leaves


class _Thread(threading.local):
    has_hooks = False
    mode: "_ModelWorkMode | None" = None


class OtherThreads:
    """The hooks that watch all threads but the one that makes it, which has the modes."""

    def __init__(
        self,
        on_computing: Callable[[list[torch.Tensor]], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        """`on_computing` is given some of the tensors that such a thread computes with."""
        self._on_computing = on_computing
        self._on_error = on_error
        self._thread = _Thread()
        self._thread.has_hooks = True  # Not by its id, which a later thread may be given.
        self._hooks: list[ModuleHook | UpdateHook] = []
        self._thread_start = Patch(threading.Thread, "_bootstrap_inner", self._watching_thread)

    def set(self, installed: bool) -> None:
        if installed and not self._hooks:
            self._hooks = [ModuleHook(self._before_module), UpdateHook(self._after_update)]
            self._thread_start.apply()
        elif not installed and self._hooks:
            hooks, self._hooks = self._hooks, []
            for hook in hooks:
                hook.remove()
            self._thread_start.undo()

    def _watching_thread(self, original: Function) -> Function:
        def run(thread: threading.Thread) -> None:
            with suppress(Exception):  # `start` would wait for ever.
                self._thread.mode = _ModelWorkMode(self._report)
                FUNCTION_MODES.push(self._thread.mode)
            try:
                original(thread)
            finally:
                with suppress(Exception):  # The interpreter may be shutting down.
                    self._remove_mode()

        return run

    def _before_module(self, module: torch.nn.Module, args: Any) -> None:
        if self._thread.has_hooks:
            return
        # DataParallel's replicas and frozen scripts keep their weights elsewhere.
        hides_weights = "_is_replica" in vars(module) or isinstance(module, torch.jit.ScriptModule)
        weights = islice(torch.nn.Module.parameters(module), 1)
        if self._report(lambda: leaves(args) if hides_weights else weights):
            self._remove_mode()  # Under any mode, attention layers leave their fast path.

    def _after_update(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._thread.has_hooks:
            self._report(lambda: (w for g in optimizer.param_groups for w in g["params"][:1]))

    def _remove_mode(self) -> None:
        if self._thread.mode is not None and FUNCTION_MODES.remove(self._thread.mode):
            self._thread.mode = None

    def _report(self, find_values: Callable[[], Iterable[object]]) -> bool:
        """Return whether there were tensors among the values."""
        # Autograd's threads inherit the hooks, or else the mode of the thread that they serve.
        if compat.current_graph_task() != -1:
            return False
        try:
            with compat.DisableTorchFunction():
                tensors = [value for value in find_values() if isinstance(value, torch.Tensor)]
                if tensors and self._hooks:
                    self._on_computing(tensors)
            return bool(tensors)
        except Exception as error:
            self._on_error(error)
            return True


class _ModelWorkMode(TorchFunctionMode):
    """A mode for a new thread, which sees the work of a model that is made of no modules."""

    def __init__(self, report: Callable[[Callable[[], Iterable[object]]], bool]) -> None:
        super().__init__()
        self._report = report

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not compat.is_compiling():
            if type(func) not in NATIVE_TYPES:
                func = original_of(func, sys._getframe().f_back)
            if is_model_work(getattr(func, "__name__", "")):
                self._report(lambda: leaves([args, list((kwargs or {}).values())]))
        return func(*args, **(kwargs or {}))
