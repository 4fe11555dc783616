"""Knows whether any thread is capturing a device graph.

Meanwhile no thread may query an event or allocate pinned memory, or the capture fails. PyTorch
tells only of the calling thread's stream, so the graph's two methods are wrapped for good.
"""

import threading
from functools import cache
from typing import Any
from weakref import WeakSet

from probe_agent.pytorch import compat
from probe_agent.runtime.patches import Function, Patch

# By the type of device, a module and its class of graphs.
CLASSES = {"cuda": ("torch.cuda", "CUDAGraph"), "npu": ("torch_npu.npu", "NPUGraph")}
_PATIENCE_SECONDS = 5.0

# Whoever holds it, and has found no capture under way, knows that none begins.
lock = threading.RLock()
_graphs: WeakSet[Any] = WeakSet()
_hidden_runs = 0


def watch(device_type: str) -> None:
    if device_type in CLASSES and (graph := compat.loaded(*CLASSES[device_type])) is not None:
        _watch(graph)


@cache
def _watch(graph: type) -> None:
    Patch(graph, "capture_begin", _beginning).apply()
    Patch(graph, "capture_end", _ending).apply()


def under_way() -> bool:
    return bool(_graphs)


def note_hidden_kernels() -> None:
    """Note that kernels were launched that no hook sees. A capture under way now holds them."""
    global _hidden_runs
    _hidden_runs += 1


def hidden_runs() -> int:
    return _hidden_runs


def _beginning(original: Function) -> Function:
    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> Any:
        _graphs.add(graph)
        try:
            if lock.acquire(timeout=_PATIENCE_SECONDS):  # For a query that has already begun.
                lock.release()
            return original(graph, *args, **kwargs)
        except BaseException:
            _graphs.discard(graph)
            raise

    return capture_begin


def _ending(original: Function) -> Function:
    def capture_end(graph: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(graph, *args, **kwargs)
        finally:
            _graphs.discard(graph)

    return capture_end
