"""Sends a run of any backend's graph as one call, and its backward as another."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from probe_agent.online.budget import HEAD_START_SECONDS
from probe_agent.online.gaps import Unreadable
from probe_agent.pytorch import compat
from probe_agent.pytorch.hooks import gradients
from probe_agent.pytorch.hooks.labels import Place
from probe_agent.pytorch.online.api_capture import Finish
from probe_agent.pytorch.online.compiled import compiler, tracing
from probe_agent.pytorch.online.compiled.checks import Checks, operator
from probe_agent.pytorch.online.compiled.dynamo_graph import DynamoGraph
from probe_agent.pytorch.online.compiled.places import Alignment, PlacedGraph
from probe_agent.pytorch.online.compiled.tracing import Backward, Setting, Trace
from probe_agent.pytorch.online.whole_backward import WholeBackward
from probe_agent.pytorch.operators import Operator
from probe_proto.call import Call, Fate, Tensor, Value, leaves
from probe_proto.graph import HIDDEN
from probe_proto.torch_values import PLAIN_TYPES, stored_bytes, tensors_in

# So many runs with other sizes or scalars need no window. A stale scalar shows at its third value.
_EARLY_RUNS = 4
_MOST_TRACES = 16
# Of the budget. Tracing a graph again for other sizes or scalars costs far more than its copies.
_RETRACING_SHARE = 0.25
_INCOMING_STORAGES = 1 << 30  # Beyond the numbers that a snapshot gives.
_COMPUTED_PER_SENT_BYTE = 8


class CompiledGraph:
    """One of Dynamo's graphs, and what has been learnt of it."""

    def __init__(self, graph: DynamoGraph) -> None:
        self.graph = graph
        self.alignment = Alignment(graph.spots)
        self.obstacle = ""  # Why its last call that was taken is not checked in full.
        self.is_hidden = False  # Whether it has kernels that are checked only as part of it.
        self.traces: dict[Setting, Trace | str] = {}
        self._scalars: set[Hashable] = set()

    def is_new(self, args: Sequence[Any]) -> bool:
        """Whether it is one of the first runs with these sizes and scalars."""
        if len(seen := self._scalars) >= _EARLY_RUNS:
            return False
        key = tuple([_number(args[at]) for at in self.graph.scalars])
        is_new = key not in seen
        seen.add(key)
        return is_new


def _number(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        with compat.hidden():
            value = value.item() if type(value) in PLAIN_TYPES else None
    return repr(value)  # A NaN is unequal to itself.


class WholeGraphs:
    """The check of whole graphs. Its caller contains errors."""

    def __init__(self, checks: Checks) -> None:
        self._checks = checks
        self._began = time.monotonic()
        self._retracing = 0.0

    def begin(
        self, compiled: CompiledGraph, args: Sequence[Any], place: Place, early: bool
    ) -> Callable[[object], None] | None:
        """Return what to call with the graph's result, if the run is taken."""
        checks, name = self._checks, compiled.graph.name
        args = compiled.graph.inputs(args)
        tensors = tensors_in(*args)
        if (device_type := checks.checked_device(tensors)) is None:
            return None
        obstacle = compiled.graph.obstacle or self._obstacle(args, tensors)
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
            described = Operator(operator(name), "", "", True, False, False, frozenset())
            values = [*tensors, *trace.constants]
            finish = checks.kernels.sender.begin_whole(described, values, {}, site, device_type)
        except Unreadable as error:
            checks.task.note_unreadable(error)
            compiled.obstacle = str(error)
            checks.skip(name, site, f"the graph is not checked as a whole: {error}")
            return None
        compiled.obstacle = trace.obstacle
        run = _Run(checks, compiled, trace, place, signature)
        return partial(run.send_forward, finish, tensors, compat.next_node_number())

    def _obstacle(self, args: Sequence[Any], tensors: Sequence[torch.Tensor]) -> str:
        for value in args:
            if type(value) not in (*PLAIN_TYPES, int, float, bool):
                return f"it takes a {type(value).__name__}"
        if any(t.layout is not torch.strided or t.is_nested for t in tensors):
            return "it takes a sparse or nested tensor"
        if any(t.numel() and not (compat.has_storage(t) and t.data_ptr()) for t in tensors):
            return "it takes a tensor that has no memory"
        if compat.in_functorch_transform():
            return "it runs under a function transform"
        too_large = sum(map(stored_bytes, tensors)) > self._checks.most_bytes
        return self._checks.too_large() if too_large else ""

    def _may_trace(self) -> bool:
        task = self._checks.task
        earned = (time.monotonic() - self._began) * task.settings.budget / 100
        return task.checks_all or self._retracing < HEAD_START_SECONDS + _RETRACING_SHARE * earned

    def _trace(self, compiled: CompiledGraph, setting: Setting) -> Trace:
        """Raises Unreadable."""
        traces, task = compiled.traces, self._checks.task
        if (trace := traces.get(setting)) is None:
            trace, seconds = tracing.trace(compiled.graph, setting)
            (task.spend if traces and task.wanted else task.note_overhead)(seconds)
            self._retracing += seconds if traces else 0.0
            if len(traces) >= _MOST_TRACES:
                traces.pop(next(iter(traces)), None)
            traces[setting] = trace
        if isinstance(trace, str):
            raise Unreadable(trace)
        most = self._checks.most_bytes
        if trace.returned_bytes > most or trace.computed_bytes > _COMPUTED_PER_SENT_BYTE * most:
            raise Unreadable(self._checks.too_large())
        return trace


class _Run:
    """A run that was taken. Backward's hooks keep it, so it holds no tensor of the job's."""

    def __init__(
        self, checks: Checks, compiled: CompiledGraph, trace: Trace, place: Place, key: Hashable
    ) -> None:
        self._checks, self._compiled, self._trace = checks, compiled, trace
        self._place, self._signature = place, key
        self._name = f"{compiled.graph.name}.backward"
        self._backward: WholeBackward | None = None
        self._writes: dict[int, Tensor] = {}

    def send_forward(
        self, finish: Finish, inputs: Sequence[torch.Tensor], first_node: int, result: object
    ) -> None:
        returned, task = list(leaves(result)), self._checks.task
        if (backward := self._trace.backward) is not None:
            self._watch_backward(backward, finish.bare, inputs, returned, first_node)
        outputs = [returned[at] if at < len(returned) else None for at in self._trace.outputs]
        with task.ordering:
            finish.bare.site.step = task.step
            finish.send(self._as_sent, [t if type(t) in PLAIN_TYPES else None for t in outputs])
        self._checks.host.note_copies()

    def _as_sent(self, call: Call) -> Call:
        if self._backward is not None:
            self._backward.keep(call)
            self._writes = {at: replace(t, data=bytes(t.data)) for at, t in call.writes.items()}
        keywords = {} if call.unreadable else self._keywords(self._trace.forward)
        return replace(call, kwargs=keywords)

    def _keywords(self, graph: PlacedGraph) -> dict[str, Value]:
        return {**graph.keywords(self._place), HIDDEN: self._compiled.is_hidden}

    def _watch_backward(
        self,
        backward: Backward,
        bare: Call,
        inputs: Sequence[torch.Tensor],
        returned: Sequence[Any],
        first_node: int,
    ) -> None:
        outputs = tensors_in([t for at, t in enumerate(returned) if at in backward.incoming])
        nodes = [tensor.grad_fn for tensor in outputs]
        numbers = range(first_node, compat.next_node_number())
        span = None
        if len(outputs) == len(backward.incoming) and not compat.compiles_backward():
            span = gradients.find_span(inputs, outputs, (), numbers)
        if not any(map(compiler.is_custom_node, span.nodes if span else nodes)):
            return  # Autograd runs its kernels one by one.
        if span is None:
            self._compiled.obstacle = "its gradients cannot be told from the job's others"
            return
        size = sum(map(stored_bytes, inputs))
        whole = self._backward = WholeBackward(
            self._checks.task, bare, len(inputs), len(outputs), size
        )
        deliver = partial(self._send_backward, backward)
        gradients.GradientWatch(span, gradients.Covered(), whole.read, deliver, self._contain)

    def _contain(self, action: Callable[[], None]) -> None:
        if self._checks.apply:
            self._checks.contain(action)

    def _send_backward(
        self,
        backward: Backward,
        incoming: Mapping[int, Tensor],
        outgoing: Mapping[int, Sequence[Tensor]],
    ) -> None:
        def as_graph(call: Call) -> Call:
            call = replace(call, operator=operator(self._name), incoming=None)
            if call.unreadable:
                return call
            # A backend takes an output that has no gradient to have one of zeros.
            entering = [
                replace(incoming.get(at) or _zeros(*layout), storage=_INCOMING_STORAGES + at)
                for at, layout in enumerate(backward.incoming.values())
            ]
            parts = [outgoing.get(at, ()) for at in backward.inputs]
            return replace(
                call,
                args=(*call.args, *entering),
                kwargs=self._keywords(backward.graph),
                result=[each[0] if len(each) == 1 else None for each in parts],
                writes=self._writes,
            )

        checks, whole = self._checks, self._backward
        if whole and checks.take(self._name, self._place, True, self._signature, True):
            with checks.task.ordering:
                whole.send(incoming, outgoing, as_graph)
            checks.host.note_copies()


def _zeros(dtype: str, shape: tuple[int, ...]) -> Tensor:
    size = getattr(torch, dtype).itemsize if all(shape) else 0
    return Tensor(dtype, shape, (0,) * len(shape), bytes(size))
