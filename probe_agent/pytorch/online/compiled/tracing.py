"""Turns Dynamo's graph into the kernels that eager PyTorch would run, forward and backward.

It runs on fake tensors, so nothing is computed. No decomposition and no pass of the compiler's has
a part in it, and the backward is autograd's own.
"""

import _thread
import threading
import time
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from probe_agent.online.gaps import Unreadable
from probe_agent.pytorch import compat
from probe_agent.pytorch.hooks.threads import current
from probe_agent.pytorch.online.compiled import compiler, opaque_calls
from probe_agent.pytorch.online.compiled.dynamo_graph import DynamoGraph
from probe_agent.pytorch.online.compiled.opaque_calls import OpaqueCall
from probe_agent.pytorch.online.compiled.recorder import Recorder
from probe_agent.pytorch.online.compiled.tables import Cut, Cutter
from probe_agent.pytorch.online.compiled.traced_graph import Role, Slot, Step, TracedGraph
from probe_agent.pytorch.online.excerpt_reader import Layout as Memory
from probe_agent.pytorch.online.excerpt_reader import can_be_cut
from probe_agent.runtime import job_errors
from probe_proto.call import leaves
from probe_proto.graph import Graph
from probe_proto.torch_values import gapless

_PATIENCE_SECONDS = 300.0
_LEAST_CUT_BYTES = 1 << 20
Autocasts = tuple[tuple[str, torch.dtype], ...]


class Layout(NamedTuple):
    """All that a trace depends on of a tensor. Of a DTensor it describes this rank's part."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: torch.device
    requires_grad: bool
    is_leaf: bool
    item: float | None  # If the graph takes it as a number.
    overlaps: int  # The first of the tensors whose memory it shares, which may be itself.
    has_rows: bool  # Whether they can be read apart.
    sharding: Hashable


class Setting(NamedTuple):
    """All that a trace depends on."""

    args: tuple[Any, ...]  # A `Layout` for each tensor.
    grad_enabled: bool
    autocasts: Autocasts
    backward_autocasts: Autocasts


@dataclass
class Direction:
    """A forward, or the graph from its inputs and the incoming gradients to those of the inputs."""

    graph: TracedGraph
    first_call: int  # The opaque calls before it are the forward's.
    expected: dict[Hashable, list[int]]  # The opaque calls that a run of it is to show.
    placements: dict[Slot, Hashable]  # Of the values that are a DTensor's.
    gradients: dict[Slot, tuple[torch.dtype, torch.Size]]  # Those that come in, and go out.
    obstacle: str  # Why none of it can be judged.
    unseen: frozenset[Slot]  # The values that its runs do not show.
    last_unseen: frozenset[Slot] = frozenset()

    @property
    def incoming(self) -> list[int]:
        return [slot.number for slot in self.gradients if slot.role is Role.INCOMING]

    def note_unseen(self, slots: frozenset[Slot]) -> None:
        """Look no more for what two runs in a row have lacked. A first one may only warm up."""
        self.unseen |= slots & self.last_unseen
        self.last_unseen = slots


class Trace(NamedTuple):
    """Its arguments are the tensors among the graph's, and then the `constants`."""

    forward: Direction
    backward: Direction | None
    constants: list[torch.Tensor]
    calls: list[OpaqueCall]
    masks: dict[int, tuple[int, ...]]  # The shapes of those that can be told in a run.
    cuts: list[Cut]
    narrowed: Step | None  # A product that only autocast makes 16-bit in the backward.


def setting_of(graph: DynamoGraph, args: Sequence[Any]) -> Setting:
    described = list(args)
    places = [at for at, value in enumerate(args) if isinstance(value, torch.Tensor)]
    tensors = [compat.local_tensor(args[at]) for at in places]
    for at, t, first in zip(places, tensors, _overlaps(tensors), strict=True):
        described[at] = Layout(
            *(t.dtype, tuple(t.shape), t.stride(), t.device),
            *(args[at].requires_grad, args[at].is_leaf),
            t.item() if at in graph.scalars else None,
            first,
            t.nbytes >= _LEAST_CUT_BYTES and t.is_contiguous() and can_be_cut(t),
            compiler.sharding_of(args[at]),
        )
    devices = sorted({"cpu", *(tensor.device.type for tensor in tensors)})
    autocasts = [(kind, compat.autocast_dtype(kind)) for kind in devices]
    narrowed = tuple((kind, dtype) for kind, dtype in autocasts if dtype is not None)
    in_backward = narrowed if narrowed and compiler.autocasts_backward() else ()
    return Setting(tuple(described), torch.is_grad_enabled(), narrowed, in_backward)


def _overlaps(tensors: Sequence[torch.Tensor]) -> list[int]:
    firsts, groups, end = list(range(len(tensors))), list[list[int]](), ("", 0)
    starts = [(str(t.device), t.data_ptr(), at) for at, t in enumerate(tensors) if t.numel()]
    for device, start, at in sorted(starts):
        if (device, start) >= end:
            groups.append([])
        groups[-1].append(at)
        end = max(end, (device, start + Memory.of(tensors[at]).span * tensors[at].element_size()))
    for group in groups:
        for at in group:
            firsts[at] = min(group)
    return firsts


def trace(
    graph: DynamoGraph, setting: Setting, has_reference: Callable[[str], bool]
) -> tuple[Trace | str, float]:
    """Return its trace or why there is none, and the seconds that this took.

    It has a thread of its own, which the job's modes, saved-tensor hooks and profiler do not reach.
    Nor can a graph that fails halfway leave the job in another grad mode or autocast.
    """
    outcomes: list[tuple[Trace | str, float]] = [("tracing it took too long", 0.0)]
    done = threading.Event()

    def work() -> None:
        outcome: Trace | str
        try:
            with _without_warnings():
                outcome = _trace(graph, setting, Recorder(has_reference))
        except Unreadable as error:
            outcome = str(error)
        except BaseException as error:
            outcome = f"it cannot be traced without its values: {error!r}"[:200]
        outcomes.append((outcome, time.thread_time()))
        done.set()

    _thread.start_new_thread(work, ())
    job_errors.wait(partial(done.wait, _PATIENCE_SECONDS))
    return outcomes[-1]


@contextmanager
def _without_warnings() -> Iterator[None]:
    """Silence this thread alone. `catch_warnings` would also have the job's be shown again."""
    thread = threading.get_ident()
    any_text = SimpleNamespace(match=lambda text: threading.get_ident() == thread)
    filters: Any = warnings.filters
    filters.insert(0, entry := ("ignore", any_text, Warning, None, 0))
    try:
        yield
    finally:
        with suppress(ValueError):
            filters.remove(entry)


def _trace(graph: DynamoGraph, setting: Setting, recorder: Recorder) -> Trace:
    current.thread.in_own_kernel = True
    torch.autocast_increment_nesting()  # The outermost autocast would empty the job's cache.
    layouts = [value for value in setting.args if isinstance(value, Layout)]
    for place in {layout.device for layout in layouts}:
        if module := getattr(torch, place.type, None) if place.index is not None else None:
            module.set_device(place)
    with compiler.fake_mode():
        ends = [_fake(layout) for layout in layouts]
        inputs = list(map(_changeable, ends, layouts))
        local = list(map(compat.local_tensor, inputs))
        arguments = [
            recorder.add_argument(tensor, local[layout.overlaps], layout.item)
            for tensor, layout in zip(local, layouts, strict=True)
        ]
        wanted = {at: tensor for at, tensor in enumerate(ends) if tensor.requires_grad}
        nodes = [tensor.grad_fn for tensor in inputs]
        with recorder:
            outputs = _run(graph, setting, inputs, recorder)
            forward = _Recorded(
                recorder, 0, {Slot(Role.RETURNED, n): t for n, t in outputs.items()}
            )
            outputs |= {~at: t for at, t in enumerate(inputs) if t.grad_fn is not nodes[at]}
            with _under(setting.backward_autocasts):
                backward = _backward(recorder, wanted, outputs, forward)
    shared = {layout.overlaps for at, layout in enumerate(layouts) if layout.overlaps != at}
    pairs = zip(arguments, layouts, strict=True)
    plain = [step for step, layout in pairs if layout.has_rows and layout.overlaps not in shared]
    cutter = Cutter(recorder.steps, recorder.lookups, plain)
    first = forward.direction(cutter, graph.backend)
    second = backward.direction(cutter, graph.backend) if backward else None
    # A uniform draw that the graph compares with a number would pass for a mask.
    drawn = {s for c in recorder.calls if c.cause == opaque_calls.RANDOM for _, s in c.results[:1]}
    used = first.graph.part(first.graph.length, frozenset()).outputs
    masks = {
        slot.number: recorder.masks[slot.number]
        for slot in used
        if slot.role is Role.MASK and recorder.masks[slot.number] not in drawn
    }
    narrowed = recorder.narrowed if setting.backward_autocasts else None
    return Trace(first, second, recorder.constants, recorder.calls, masks, cutter.cuts, narrowed)


def _fake(layout: Layout) -> torch.Tensor:
    local = torch.empty_strided(
        layout.shape, layout.strides, dtype=layout.dtype, device=layout.device
    )
    return compiler.sharded(local, layout.sharding).requires_grad_(layout.requires_grad)


def _changeable(leaf: torch.Tensor, layout: Layout) -> torch.Tensor:
    """Return what the graph may change if it may change the job's, which a leaf would forbid."""
    is_dense = not layout.sharding and gapless(layout.shape, layout.strides) == leaf.numel()
    return leaf.clone() if is_dense and not layout.is_leaf else leaf


def _run(
    graph: DynamoGraph, setting: Setting, inputs: Sequence[torch.Tensor], recorder: Recorder
) -> dict[int, torch.Tensor]:
    """Return the tensors among its outputs, by their position."""
    given = iter(inputs)
    args = [next(given) if isinstance(value, Layout) else value for value in setting.args]
    with torch.set_grad_enabled(setting.grad_enabled), _under(setting.autocasts):
        returned = leaves(graph.run(args, recorder.enter))
    return {at: t for at, t in enumerate(returned) if isinstance(t, torch.Tensor)}


@contextmanager
def _under(autocasts: Autocasts) -> Iterator[None]:
    with ExitStack() as stack:
        for kind, dtype in autocasts:
            stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
        yield


class _Recorded:
    """What the recorder has at the end of one direction, whose opaque calls begin at `first`."""

    def __init__(self, recorder: Recorder, first: int, values: dict[Slot, torch.Tensor]) -> None:
        """`values` are its outputs, and the gradients that come in."""
        local = {slot: compat.local_tensor(tensor) for slot, tensor in values.items()}
        self._gradients = {
            slot: (tensor.dtype, tensor.shape)
            for slot, tensor in local.items()
            if slot.role is not Role.RETURNED
        }
        self._outputs: dict[Slot, Step] = {
            **{s: recorder.step_of(t) for s, t in local.items() if s.role is not Role.INCOMING},
            **{slot: step for slot, step in recorder.operands.items() if slot.number >= first},
        }
        self._placements = {slot: compiler.placements_of(t) for slot, t in values.items()}
        self._steps, self._written = list(recorder.steps), set(recorder.written)
        self._first, self._schemas = first, recorder.schemas
        self.calls, self.obstacle = list(recorder.calls), ""

    def direction(self, cutter: Cutter, backend: str) -> Direction:
        """A table that it returns is judged as an input, by its rows."""
        steps, cut = cutter.rewritten(self._steps), cutter.replaced
        outputs = {slot: step for slot, step in self._outputs.items() if step.storage not in cut}
        rows = {storage for each in cut.values() for storage in each}
        written = {at for step in steps if step.slot is None for at in step.writes & rows}
        written |= self._written - cut.keys()
        graph = TracedGraph(steps, outputs, Graph((), (), self._schemas, backend=backend), written)
        expected = opaque_calls.recognisable(self.calls, self._first)
        seen = {*range(self._first), *leaves(list(expected.values()))}
        slots = [*outputs, *(step.slot for step in steps if step.slot)]
        unseen = frozenset(slot for slot in slots if slot.is_of_call and slot.number not in seen)
        return Direction(
            graph, self._first, expected, self._placements, self._gradients, self.obstacle, unseen
        )


def _backward(
    recorder: Recorder,
    wanted: dict[int, torch.Tensor],
    outputs: dict[int, torch.Tensor],
    forward: _Recorded,
) -> _Recorded | None:
    outputs = {at: t for at, t in outputs.items() if t.grad_fn is not None}
    if not (outputs and wanted):
        return None
    first_step = len(recorder.steps)
    incoming = {
        Slot(Role.INCOMING, at): compiler.as_gradient_of(
            output, recorder.add_incoming(at, compat.local_tensor(output))
        )
        for at, output in outputs.items()
    }
    parts = compiler.gradients_of(*(list(each.values()) for each in (outputs, incoming, wanted)))
    found = {Slot(Role.GRADIENT, n): t for n, t in zip(wanted, parts, strict=True) if t is not None}
    if not found:
        return None
    backward = _Recorded(recorder, len(forward.calls), {**incoming, **found})
    if recorder.writes_arguments(first_step):  # They are read only around the forward.
        backward.obstacle = "it changes an input of its forward"
    return backward
