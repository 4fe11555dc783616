"""Knows whether any thread is capturing a device graph.

Meanwhile no thread may query an event or allocate pinned memory, or the capture fails. PyTorch
tells only of the calling thread's stream, so the graph's two methods are wrapped for good.
"""

import threading
from functools import cache
from typing import Any
from weakref import WeakSet

import torch

from probe_agent.runtime.patches import Function, Patch

_CLASSES = {"cuda": "CUDAGraph", "npu": "NPUGraph"}
_PATIENCE_SECONDS = 5.0

# Whoever holds it, and has found no capture under way, knows that none begins.
lock = threading.RLock()
_graphs: WeakSet[Any] = WeakSet()


@cache
def watch(device_type: str) -> None:
    graph = getattr(getattr(torch, device_type, None), _CLASSES.get(device_type, ""), None)
    if graph is not None:
        Patch(graph, "capture_begin", _beginning).apply()
        Patch(graph, "capture_end", _ending).apply()


def under_way() -> bool:
    return bool(_graphs)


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
