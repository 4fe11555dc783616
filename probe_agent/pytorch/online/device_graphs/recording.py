"""Remembers the calls that are captured in a device graph, and those that update them."""

import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, ClassVar

import torch

from probe_agent.online.gaps import Unreadable
from probe_agent.pytorch import compat, devices, graph_captures
from probe_agent.pytorch.hooks.labels import Place, Places
from probe_agent.pytorch.hooks.mode_stacks import DISPATCH_MODES
from probe_agent.pytorch.hooks.modes import Modes, unseen
from probe_agent.pytorch.hooks.threads import current
from probe_agent.pytorch.online.device_graphs.memory import Buffer, Memory, View, address_of
from probe_agent.pytorch.online.device_graphs.stale_buffers import Holders
from probe_agent.pytorch.online.outside_kernels.calls import UNNAMED, custom_operator
from probe_agent.pytorch.operators import Operator
from probe_proto.call import Tensor, leaves, map_leaves
from probe_proto.torch_precision import precision_flags
from probe_proto.torch_values import dtype_name, is_swapped, read_elements, tensors_in, to_symbol

_MOST_CALLS = 50_000
_MOST_CONSTANT_BYTES = 64 << 10
_MOST_PLACES = 200_000
# These read no value of their first argument.
_IGNORES_FIRST = re.compile(r"aten\.(\w+_like|new_\w+|copy_|fill_|zero_|normal_|uniform_)\.")
_COPIES = ("aten.copy_.default", "aten._to_copy.default")
_PLAIN_VALUES = (bool, int, float, complex, str)
_ADDRESS_TAKEN = "the job took a tensor's address, so a kernel that no hook sees may write to it"
# It stands for whatever the job does with an address, such as a launch through ctypes.
ADDRESS = custom_operator("data_ptr", "default", ("tensor",), frozenset(), _ADDRESS_TAKEN)
_ON_HOST = "it has a tensor in the host's memory"
_OTHER_UPDATE = "an update of the graph put other calls in its place"


@dataclass(frozen=True)
class Blank:
    """A tensor whose values do not matter: it has none, or they are only overwritten."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: str


@dataclass
class RecordedCall:
    """A call in a graph. A tensor is a `View`, a `Blank`, or the `Tensor` that the host passed."""

    operator: Operator
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    place: Place
    backward: bool
    precision: Mapping[str, str]
    obstacle: str  # Why no reference can be computed for it.
    result: Any = None
    written: dict[int, View] = field(default_factory=dict)  # By position among the tensors.
    made: list[View] = field(default_factory=list)  # The results that are in new memory.

    @property
    def reads(self) -> list[View]:
        return [v for v in leaves([self.args, list(self.kwargs.values())]) if isinstance(v, View)]

    @property
    def writes(self) -> list[View]:
        return [*self.written.values(), *self.made]


@dataclass(eq=False)
class Group:
    """The calls that one update of a graph replaces."""

    recording: "Recording"
    handle: object
    indices: range
    outdated: bool = False  # Whether its last update was not recorded.
    recorded_in: int = 0  # The second of the last one that was, by the wall clock.


class Shared:
    """What the recordings of one job have in common."""

    def __init__(self, enclosing: bool, fail: Callable[[BaseException], None]) -> None:
        self.fail = fail
        self.places = Places(enclosing)
        self.storages: dict[int, Any] = {}
        self._forward: dict[int, Place] = {}  # By the number of its autograd node.

    def locate(self) -> tuple[Place, bool]:
        """Return the running call's place, which for a backward call is that of its forward."""
        place = self.places.here()
        if (node := compat.current_node()) is None:
            if len(self._forward) > _MOST_PLACES:
                self._forward.clear()
            self._forward.setdefault(compat.next_node_number() - 1, place)
            return place, False
        if place.recomputing:
            return place, False
        return self._forward.get(node._sequence_nr(), place), True


class Recording:
    """The calls of one graph, and the observer of a dispatch mode while more may come.

    That mode lies above the agent's own, so it is in whatever the sampling says. It launches
    nothing and allocates nothing on the device.
    """

    _running: ClassVar[list["Recording"]] = []

    @classmethod
    def running(cls) -> "Recording | None":
        """Return the one that sees the kernels of the calling code."""
        found = (each for each in cls._running if DISPATCH_MODES.holds(each._mode))
        return next(found, None) if cls._running and not current.thread.in_own_kernel else None

    def __init__(self, device_type: str, shared: Shared) -> None:
        self.device_type = device_type
        self.calls: list[RecordedCall] = []
        self.groups: list[Group] = []
        self.holders = Holders()
        self.obstacle = ""  # Why no replay can be judged.
        self.version = 0  # It rises when an update changes which memory a call has.
        self.active = False
        self.fail = shared.fail
        self._seconds = 0.0
        self._shared = shared
        self._memory = Memory(shared.storages)
        self._modes = Modes(None, self)
        self._mode = self._modes.kernel_mode
        self._hidden_runs = graph_captures.hidden_runs()
        self._updated: Group | None = None
        self._new_calls = self.calls

    def begin(self, updated: Group | None = None) -> None:
        """Record this thread's calls: those of the capture, or those that update a group."""
        self.stop()
        self._updated, self._new_calls = updated, [] if updated else self.calls
        self.active = True
        Recording._running.append(self)
        DISPATCH_MODES.insert_above_ours(self._mode)

    def stop(self) -> None:
        if self.active:
            self.active = False
            Recording._running.remove(self)
            DISPATCH_MODES.remove(self._mode)

    @property
    def is_outdated(self) -> bool:
        return any(group.outdated for group in self.groups)

    def take_seconds(self) -> float:
        """Return the time that the mode has taken since this was last asked."""
        seconds, self._seconds = self._seconds, 0.0
        return seconds

    def end_capture(self, graph: object) -> None:
        if not self.obstacle and graph_captures.hidden_runs() != self._hidden_runs:
            self.obstacle = "it holds compiled code or another graph"
        try:
            self._memory.end_capture(graph, self.device_type)
        except RuntimeError:
            self.obstacle = "the device's allocator does not tell which memory is the graph's"
        self.holders.end_capture()

    def end_update(self, group: Group) -> None:
        old = [self.calls[index] for index in group.indices]
        new = self._new_calls
        if len(new) != len(old):
            new = [replace(call, obstacle=_OTHER_UPDATE) for call in old]
        for index, before, after in zip(group.indices, old, new, strict=True):
            self.calls[index] = replace(after, place=before.place, backward=before.backward)
            self.version += _layout(before) != _layout(after)
        self._updated, group.outdated, group.recorded_in = None, False, int(time.time())

    def run_kernel(
        self, operator: Operator, arguments: Mapping[str, Any], run: Callable[[], object]
    ) -> object:
        """Run and record a kernel that the dispatcher does not see."""
        after = self._contain(partial(self.before_kernel, operator, (), arguments))
        with self._modes.ignoring_kernels():
            result = run()
        if after is not None:
            self._contain(partial(after, result))
        return result

    def _contain(self, action: Callable[[], Any]) -> Any:
        try:
            with unseen():
                return action()
        except Exception as error:
            self.fail(error)

    def before_kernel(
        self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Callable[[object], None] | None:
        began = time.perf_counter()
        if operator.name.startswith(("npu.", "atb.")):  # It is scratch memory, and may be large.
            kwargs = {key: value for key, value in kwargs.items() if key != "workspace"}
        tensors = tensors_in(args, list(kwargs.values()))
        addresses = {address_of(tensor) for tensor in tensors}
        self._memory.note_launch()
        call = None
        if len(self.calls) >= _MOST_CALLS:
            self.obstacle = f"it has more than {_MOST_CALLS:,} calls"
        elif operator.computes and (self._updated or devices.is_recording_graph(self.device_type)):
            call = self._describe(operator, args, kwargs)
        elif not self._updated:
            self._shared.locate()  # A view has a backward too.
        self._seconds += time.perf_counter() - began
        count = len(self._new_calls)
        return partial(self._after_kernel, call, _written(operator, args, kwargs), addresses, count)

    def _after_kernel(
        self,
        call: RecordedCall | None,
        written: dict[int, torch.Tensor],
        addresses: set[int],
        count: int,
        result: object,
    ) -> None:
        began = time.perf_counter()
        outputs = [t for t in (*tensors_in(result), *written.values()) if self._is_in_graph(t)]
        new = [tensor for tensor in outputs if address_of(tensor) not in addresses]
        for tensor in new:
            self._memory.note_result(tensor)
        # An operator that is written in Python is known by the calls that it has made.
        is_whole = call is not None and (len(self._new_calls) == count or call.operator.collective)
        if call is not None and is_whole and (outputs or call.reads):
            describe = partial(self._value, call)
            call.result = map_leaves(describe, result)
            views = {at: describe(tensor) for at, tensor in written.items()}
            call.written = {at: view for at, view in views.items() if isinstance(view, View)}
            made = [view for view in map(describe, new) if view not in call.written.values()]
            call.made = [view for view in made if isinstance(view, View)]
            if any(isinstance(value, Tensor) for value in leaves([call.result, *views.values()])):
                call.obstacle = call.obstacle or _ON_HOST
            self._new_calls.append(call)
        self._seconds += time.perf_counter() - began

    def _describe(
        self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> RecordedCall:
        place, backward = (Place(), False) if self._updated else self._shared.locate()
        obstacle = _ADDRESS_TAKEN if operator is ADDRESS else UNNAMED if operator.gap else ""
        if operator.collective:
            obstacle = "a collective in a graph cannot be replayed from one rank's data"
        flags = precision_flags(self.device_type)
        call = RecordedCall(operator, (), {}, place, backward, flags, obstacle)
        describe, ignored = partial(self._value, call), _ignored(operator, kwargs)

        def argument(key: int | str, value: Any) -> Any:
            return map_leaves(_blank if key in ignored else describe, value)

        call.args = tuple(argument(at, value) for at, value in enumerate(args))
        call.kwargs = {key: argument(key, value) for key, value in kwargs.items()}
        if not self._updated:
            self.holders.note(view.buffer for view in call.reads)
        return call

    def _value(self, call: RecordedCall, value: Any) -> Any:
        try:
            if isinstance(value, torch.Tensor):
                return self._tensor(call, value)
            if value is None or isinstance(value, _PLAIN_VALUES):
                return value
            if symbol := to_symbol(value):
                return symbol
            raise Unreadable(f"a value of type {type(value).__name__} cannot be sent")
        except Unreadable as error:
            call.obstacle = call.obstacle or str(error)
            return None

    def _tensor(self, call: RecordedCall, tensor: torch.Tensor) -> View | Blank | Tensor:
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            raise Unreadable("sparse, nested and quantized tensors cannot be sent")
        if not tensor.numel() or tensor._is_zerotensor():
            return _blank(tensor)  # type: ignore[no-any-return]
        if self._is_in_graph(tensor):
            if tensor.is_conj() or tensor.is_neg() or is_swapped(tensor):
                call.obstacle = "it has a tensor that is conjugated, negated or in swapped memory"
            return self._memory.view_of(tensor, self._buffers_updated())
        # A kernel gets a host's tensor by value at the capture, but a copy reads it at each replay.
        if call.operator.name in _COPIES or tensor.nbytes > _MOST_CONSTANT_BYTES:
            raise Unreadable(_ON_HOST)
        shape, data = tuple(tensor.shape), read_elements(tensor)
        return Tensor(dtype_name(tensor.dtype), shape, tensor.stride(), data)

    def _is_in_graph(self, tensor: torch.Tensor) -> bool:
        return tensor.device.type == self.device_type and bool(
            tensor.numel() and address_of(tensor)
        )

    def _buffers_updated(self) -> Iterator[Buffer]:
        for index in self._updated.indices if self._updated else ():
            call = self.calls[index]
            yield from (view.buffer for view in (*call.reads, *call.writes))


def _layout(call: RecordedCall) -> object:
    return call.operator, call.reads, call.writes, call.obstacle


def _blank(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return Blank(value.dtype, tuple(value.shape), value.stride(), str(value.device))


def _ignored(operator: Operator, kwargs: Mapping[str, Any]) -> set[int | str]:
    """Return the arguments whose values the call does not read."""
    ignored: set[int | str] = {0} if _IGNORES_FIRST.match(operator.name) else set()
    return ignored | (operator.written & kwargs.keys() if is_aten(operator) else set())


def is_aten(operator: Operator) -> bool:
    return operator.name.startswith("aten.")


def _written(
    operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[int, torch.Tensor]:
    """Return the tensors that the call is to write, by their position among all its tensors."""
    written = operator.written | _statistics(operator)
    given = [*enumerate(args), *kwargs.items()]
    tensors = [(key, tensor) for key, value in given for tensor in tensors_in(value)]
    return {at: tensor for at, (key, tensor) in enumerate(tensors) if key in written}


@cache
def _statistics(operator: Operator) -> frozenset[int]:
    """Return the positions of a batch norm's running statistics, which few schemas mark."""
    if not (is_aten(operator) and re.search(r"batch_norm(?!.*backward)", operator.name)):
        return frozenset()
    arguments = torch._C.parse_schema(operator.schema).arguments
    return frozenset(at for at, each in enumerate(arguments) if each.name.startswith("running_"))
