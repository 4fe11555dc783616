"""Chooses the runs of any backend's graph that are sent whole, and has them traced."""

import time
from collections.abc import Sequence
from typing import Any

import torch

from probe_agent.online.budget import HEAD_START_SECONDS
from probe_agent.online.gaps import Unreadable
from probe_agent.pytorch import compat
from probe_agent.pytorch.hooks.labels import Place
from probe_agent.pytorch.online.compiled import compiler, tracing
from probe_agent.pytorch.online.compiled.checks import MOST_SAMPLED_BYTES, Checks
from probe_agent.pytorch.online.compiled.compiled_graph import CompiledGraph
from probe_agent.pytorch.online.compiled.graph_run import NOT_WHOLE, GraphRun
from probe_agent.pytorch.online.compiled.tracing import Setting, Trace
from probe_proto.call import Fate
from probe_proto.torch_values import PLAIN_TYPES, tensors_in

_MOST_TRACES = 16
# Of the budget. Tracing a graph again for other sizes or scalars costs far more than its copies.
_RETRACING_SHARE = 0.25


class WholeGraphs:
    """The check of whole graphs. Its caller contains errors."""

    def __init__(self, checks: Checks) -> None:
        self._checks = checks
        self._began = time.monotonic()
        self._retracing = 0.0

    def begin(
        self, compiled: CompiledGraph, args: Sequence[Any], place: Place, early: bool, hides: bool
    ) -> GraphRun | None:
        """Return the run, if it is taken. The backend `hides` its kernels from the dispatcher."""
        checks, name = self._checks, compiled.graph.name
        args = compiled.graph.inputs(args)
        tensors = tensors_in(*args)
        if (device_type := checks.checked_device(tensors)) is None:
            return None
        obstacle = compiled.graph.obstacle or _obstacle(args)
        setting = None if obstacle else tracing.setting_of(compiled.graph, args)
        if setting and compiled.traces and setting not in compiled.traces and not self._may_trace():
            checks.task.count(Fate.OVER_BUDGET)
            return None
        signature = (
            id(compiled),
            tuple([args[at] for at in compiled.graph.scalars if type(args[at]) is int]),
        )
        if (site := checks.take(name, place, False, signature, early)) is None:
            return None
        try:
            if setting is None:
                raise Unreadable(obstacle)
            trace = self._trace(compiled, setting)
            is_hidden = compiled.is_hidden or (hides and not compiled.by_inductor)
            limit = checks.limit(device_type if is_hidden or checks.task.checks_all else None)
            taken = site, place, signature
            run = GraphRun(checks, compiled, trace, limit, tensors, device_type, taken)
        except Unreadable as error:
            compiled.obstacle = str(error)
            checks.skip(name, site, f"{NOT_WHOLE}: {error}")
            return None
        compiled.obstacle = ""
        if run.size > MOST_SAMPLED_BYTES:
            compiled.end_early_runs()
        return run

    def _may_trace(self) -> bool:
        task = self._checks.task
        earned = (time.monotonic() - self._began) * task.settings.budget / 100
        return task.checks_all or self._retracing < HEAD_START_SECONDS + _RETRACING_SHARE * earned

    def _trace(self, compiled: CompiledGraph, setting: Setting) -> Trace:
        """Raises Unreadable."""
        traces, task = compiled.traces, self._checks.task
        if (trace := traces.get(setting)) is None:
            trace, seconds = tracing.trace(compiled.graph, setting, self._checks.has_reference)
            (task.spend if traces and task.wanted else task.note_overhead)(seconds)
            self._retracing += seconds if traces else 0.0
            if len(traces) >= _MOST_TRACES:
                traces.pop(next(iter(traces)), None)
            traces[setting] = trace
        if isinstance(trace, str):
            raise Unreadable(trace)
        return trace


def _obstacle(args: Sequence[Any]) -> str:
    local = [compat.local_tensor(value) for value in args]
    for value in local:
        if type(value) not in (*PLAIN_TYPES, int, float, bool) and not compiler.is_mesh(value):
            return f"it takes a {type(value).__name__}"
    if not all(map(compiler.can_be_traced, tensors_in(*args))):
        return "it takes a DTensor whose placement keeps a state"
    tensors = tensors_in(*local)
    if any(t.layout is not torch.strided or t.is_nested for t in tensors):
        return "it takes a sparse or nested tensor"
    if any(t.numel() and not compiler.has_values(t) for t in tensors):
        return "it takes a tensor that has no memory"
    return "it runs under a function transform" if compat.in_functorch_transform() else ""
