"""Turns Dynamo's graph into the kernels that eager PyTorch would run, forward and backward.

It runs on fake tensors, so nothing is computed. No decomposition and no pass of the compiler's has
a part in it, and the backward is autograd's own.
"""

import _thread
import threading
import time
import warnings
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from probe_agent.online.gaps import Unreadable
from probe_agent.pytorch import compat
from probe_agent.pytorch.hooks.threads import current
from probe_agent.pytorch.online.compiled import compiler
from probe_agent.pytorch.online.compiled.dynamo_graph import DynamoGraph
from probe_agent.pytorch.online.compiled.places import PlacedGraph, Spot
from probe_agent.pytorch.operators import describe
from probe_agent.runtime import job_errors
from probe_proto.call import leaves
from probe_proto.graph import INPUT, ITEM, Graph, Node, Ref
from probe_proto.torch_graph import to_argument
from probe_proto.torch_values import dtype_name, gapless, tensors_in

_PATIENCE_SECONDS = 300.0


class Layout(NamedTuple):
    """All that a trace depends on of a tensor."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: torch.device
    requires_grad: bool
    is_leaf: bool
    item: float | None  # If the graph takes it as a number.


class Setting(NamedTuple):
    """All that a trace depends on."""

    args: tuple[Any, ...]  # A `Layout` for each tensor.
    grad_enabled: bool
    autocasts: tuple[tuple[str, torch.dtype], ...]


class Backward(NamedTuple):
    """The graph from forward's inputs and the incoming gradients to those of the inputs."""

    graph: PlacedGraph
    incoming: dict[int, tuple[str, tuple[int, ...]]]  # By output: the dtype and the shape.
    inputs: list[int]  # Whose gradients it returns, by their position among the tensors.


class Trace(NamedTuple):
    """Its graphs take the tensors among the arguments, and then the `constants`."""

    forward: PlacedGraph
    outputs: list[int]  # The positions of those that it returns.
    backward: Backward | None
    constants: list[torch.Tensor]
    returned_bytes: int
    computed_bytes: int
    obstacle: str  # Why some of its results are left out.


def setting_of(graph: DynamoGraph, args: Sequence[Any]) -> Setting:
    described = list(args)
    devices = {"cpu"}
    for at, t in enumerate(args):
        if isinstance(t, torch.Tensor):
            item = t.item() if at in graph.scalars else None
            described[at] = Layout(
                t.dtype, tuple(t.shape), t.stride(), t.device, t.requires_grad, t.is_leaf, item
            )
            devices.add(t.device.type)
    autocasts = [(kind, compat.autocast_dtype(kind)) for kind in sorted(devices)]
    narrowed = tuple((kind, dtype) for kind, dtype in autocasts if dtype is not None)
    return Setting(tuple(described), torch.is_grad_enabled(), narrowed)


def trace(graph: DynamoGraph, setting: Setting) -> tuple[Trace | str, float]:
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
                outcome = _trace(graph, setting)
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


def _trace(graph: DynamoGraph, setting: Setting) -> Trace:
    current.thread.in_own_kernel = True
    torch.autocast_increment_nesting()  # The outermost autocast would empty the job's cache.
    with ExitStack() as stack:
        layouts = [value for value in setting.args if isinstance(value, Layout)]
        for place in {layout.device for layout in layouts}:
            if module := getattr(torch, place.type, None) if place.index is not None else None:
                module.set_device(place)
        stack.enter_context(compiler.fake_mode())
        inputs = [_fake(layout) for layout in layouts]
        recorder, given = _Recorder(inputs, layouts), iter(inputs)
        args = [next(given) if isinstance(value, Layout) else value for value in setting.args]
        stack.enter_context(recorder)
        with ExitStack() as forward:
            forward.enter_context(torch.set_grad_enabled(setting.grad_enabled))
            for kind, dtype in setting.autocasts:
                forward.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
            returned = list(leaves(graph.run(args, recorder.enter)))
        outputs = {at: t for at, t in enumerate(returned) if isinstance(t, torch.Tensor)}
        known = {at: t for at, t in outputs.items() if recorder.is_known(t)}
        is_complete = len(known) == len(outputs) and all(map(recorder.is_known, inputs))
        changes = any(recorder.is_written(t) and recorder.is_known(t) for t in inputs)
        if recorder.obstacle and not (known or changes):
            raise Unreadable(recorder.obstacle)
        described = recorder.graph(list(known.values()), graph.backend)
        constants = list(recorder.constants)
        backward = _backward(recorder, inputs, outputs, graph.backend) if is_complete else None
    size = sum(tensor.numel() * tensor.element_size() for tensor in known.values())
    return Trace(
        described, list(known), backward, constants, size, recorder.bytes, recorder.obstacle
    )


def _backward(
    recorder: "_Recorder",
    inputs: Sequence[torch.Tensor],
    outputs: dict[int, torch.Tensor],
    backend: str,
) -> Backward | None:
    outputs = {at: t for at, t in outputs.items() if t.grad_fn is not None}
    wanted = {at: t for at, t in enumerate(inputs) if t.requires_grad}
    if not (outputs and wanted):
        return None
    constants = len(recorder.constants)
    incoming = [recorder.new_input(t) for t in outputs.values()]
    ends = [recorder.leaves.get(id(t), t) for t in wanted.values()]
    parts = compiler.gradients_of(list(outputs.values()), incoming, ends)
    if len(recorder.constants) > constants:
        recorder.obstacle = "its backward makes a tensor of constants"
        return None
    found = {at: t for at, t in zip(wanted, parts, strict=True) if t is not None}
    known = {at: t for at, t in found.items() if recorder.is_known(t)}
    layouts = {at: (dtype_name(t.dtype), tuple(t.shape)) for at, t in outputs.items()}
    described = recorder.graph(list(known.values()), backend)
    return Backward(described, layouts, list(known)) if known else None


def _fake(layout: Layout) -> torch.Tensor:
    dtype, shape, strides, place, requires_grad, _, _ = layout
    return torch.empty_strided(
        shape, strides, dtype=dtype, device=place, requires_grad=requires_grad
    )


class _Recorder(compat.TorchDispatchMode):
    """Makes a node of each kernel that is called on fake tensors."""

    def __init__(self, inputs: list[torch.Tensor], layouts: Sequence[Layout]) -> None:
        """It replaces those of the `inputs` that the graph may change, but a leaf would forbid."""
        compat.TorchDispatchMode.__init__(self)
        self.constants: list[torch.Tensor] = []
        self.leaves: dict[int, torch.Tensor] = {}  # Behind each input that was replaced.
        self.bytes = 0
        self.obstacle = ""  # Why some values cannot be known.
        self._nodes: list[Node] = []
        self._refs: dict[int, tuple[Ref, torch.Tensor]] = {}  # The tensor keeps its id in use.
        self._schemas: dict[str, str] = {}
        self._items: dict[int, float] = {}
        self._unknown: set[int] = set()  # Storages.
        self._written: set[int] = set()
        self._spots: list[Spot] = []
        self._first_nodes: list[int] = []  # Autograd's, for each of the spots.
        for at, layout in enumerate(layouts):
            if not layout.is_leaf and gapless(layout.shape, layout.strides) == inputs[at].numel():
                leaf, inputs[at] = inputs[at], inputs[at].clone()
                self.leaves[id(inputs[at])] = leaf
            self._add(INPUT, (), {}, inputs[at])
            if layout.item is not None:
                self._items[id(inputs[at])] = layout.item

    def enter(self, spot: Spot) -> None:
        self._spots.append(spot)
        self._first_nodes.append(compat.next_node_number())

    def is_known(self, tensor: torch.Tensor) -> bool:
        return not compiler.is_fake(tensor) or compiler.storage_of(tensor) not in self._unknown

    def is_written(self, tensor: torch.Tensor) -> bool:
        return compiler.storage_of(tensor) in self._written

    def new_input(self, like: torch.Tensor) -> torch.Tensor:
        """Return one more input, whose strides in the call may be any."""
        tensor = torch.empty(like.shape, dtype=like.dtype, device=like.device)
        self._nodes.pop()
        self._add(INPUT, (), {}, tensor)
        return tensor.clone(memory_format=torch.contiguous_format)

    def graph(self, outputs: Sequence[torch.Tensor], backend: str) -> PlacedGraph:
        refs = tuple(self._find(output) for output in outputs)
        nodes, schemas = tuple(self._nodes), dict(self._schemas)
        return PlacedGraph(Graph(nodes, refs, schemas=schemas, backend=backend))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, operator = kwargs or {}, describe(func)
        if operator.name == "aten._local_scalar_dense.default" and id(args[0]) in self._items:
            return self._items[id(args[0])]
        result = func(*args, **kwargs)
        if not (made := tensors_in(result)) and not operator.written:
            return result
        arguments = {**dict(enumerate(args)), **kwargs}
        written = tensors_in([value for key, value in arguments.items() if key in operator.written])
        self._written.update(map(compiler.storage_of, filter(compiler.is_fake, written)))
        if operator.random or operator.collective:
            what = "random numbers" if operator.random else "other ranks"
            self.obstacle = self.obstacle or f"its results depend on {what}, by {operator.name}"
        operands = tensors_in(*arguments.values())
        if operator.random or operator.collective or not all(map(self.is_known, operands)):
            self._unknown.update(map(compiler.storage_of, [*made, *written]))
        if operator.computes and not written:
            self.bytes += sum(tensor.numel() * tensor.element_size() for tensor in made)
        if func.namespace != "aten":
            self._schemas[operator.name] = operator.schema
        # A constant is copied, so that the graph may change it.
        name = "aten.clone.default" if "lift_fresh" in operator.name else operator.name
        self._add(name, args, kwargs, result)
        return result

    def _add(self, operator: str, args: Any, kwargs: Any, result: Any) -> None:
        convert = partial(to_argument, find=self._find)
        given, keywords = tuple(map(convert, args)), {k: convert(v) for k, v in kwargs.items()}
        dtypes = tuple(dtype_name(v.dtype) if torch.is_tensor(v) else "" for v in leaves(result))
        ref, spot = Ref(len(self._nodes)), self._spot()
        name = f"{operator.split('.')[:2][-1]}_{ref.node}"
        self._nodes.append(Node(name, operator, given, keywords, dtypes, spot.module, spot.source))
        if isinstance(result, torch.Tensor):
            self._refs[id(result)] = ref, result
        elif isinstance(result, list | tuple):
            for at, item in enumerate(result):
                if item is not None:
                    self._add(ITEM, (ref, at), {}, item)

    def _find(self, value: Any) -> Ref | None:
        if isinstance(value, torch.Tensor) and id(value) not in self._refs:
            if compiler.is_fake(value):
                raise Unreadable("it makes a tensor outside the dispatcher")
            self.constants.append(value)
            self._add(INPUT, (), {}, value)
        return value if isinstance(value, Ref) else self._refs.get(id(value), (None,))[0]

    def _spot(self) -> Spot:
        at = len(self._spots)
        if (node := compat.current_node()) is not None:
            at = bisect_right(self._first_nodes, node._sequence_nr())
        return self._spots[at - 1] if at else Spot()
