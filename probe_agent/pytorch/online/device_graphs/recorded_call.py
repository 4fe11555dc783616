"""Describes a call in a graph by the places of its tensors."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch

from probe_agent.online.gaps import Unreadable
from probe_agent.pytorch import compat
from probe_agent.pytorch.hooks.labels import Place
from probe_agent.pytorch.online.device_graphs.memory import Buffer, Memory, View, address_of
from probe_agent.pytorch.online.outside_kernels.calls import UNNAMED, custom_operator
from probe_agent.pytorch.operators import Operator
from probe_proto.call import Tensor, leaves, map_leaves
from probe_proto.torch_precision import precision_flags
from probe_proto.torch_values import dtype_name, is_swapped, read_elements, tensors_in, to_symbol

_MOST_CONSTANT_BYTES = 64 << 10
# These read no value of their first argument.
_IGNORES_FIRST = re.compile(r"aten\.(\w+_like|new_\w+|copy_|fill_|zero_|normal_|uniform_)\.")
_COPIES = ("aten.copy_.default", "aten._to_copy.default")
_PLAIN_VALUES = (bool, int, float, complex, str)
_ADDRESS_TAKEN = "the job took a tensor's address, so a kernel that no hook sees may write to it"
# It stands for whatever the job does with an address, such as a launch through ctypes.
ADDRESS = custom_operator("data_ptr", "default", ("tensor",), frozenset(), _ADDRESS_TAKEN)
_ON_HOST = "it has a tensor in the host's memory"
_ELSEWHERE = "it has a tensor that wraps others, has no memory, or is on another kind of device"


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
    obstacle: str = ""  # Why no reference can be computed for it.
    result: Any = None
    written: dict[int, View] = field(default_factory=dict)  # By position among the tensors.
    made: list[View] = field(default_factory=list)  # The results that are in new memory.

    @property
    def reads(self) -> list[View]:
        return [v for v in leaves([self.args, list(self.kwargs.values())]) if isinstance(v, View)]

    @property
    def writes(self) -> list[View]:
        return [*self.written.values(), *self.made]


class CallReader:
    """Reads one call. Make it just before the kernel is launched, and `finish` just after."""

    def __init__(
        self,
        memory: Memory,
        among: Sequence[Buffer],
        operator: Operator,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> None:
        """`among` are the buffers of the calls that it is to replace."""
        if operator.name.startswith(("npu.", "atb.")):  # It is scratch memory, and may be large.
            kwargs = {key: value for key, value in kwargs.items() if key != "workspace"}
        self._memory, self._among = memory, among
        self._operator, self._args, self._kwargs = operator, args, kwargs
        self._addresses = {address_of(t) for t in tensors_in(args, list(kwargs.values()))}
        self._written = _written(operator, args, kwargs)
        self._obstacle = _ADDRESS_TAKEN if operator is ADDRESS else UNNAMED if operator.gap else ""
        if operator.collective:
            self._obstacle = "a collective in a graph cannot be replayed from one rank's data"
        self._call: RecordedCall | None = None

    def read_arguments(self, place: Place, backward: bool) -> RecordedCall:
        ignored = _ignored(self._operator, self._kwargs)

        def argument(key: int | str, value: Any) -> Any:
            return map_leaves(_blank if key in ignored else self._value, value)

        args = tuple(argument(at, value) for at, value in enumerate(self._args))
        kwargs = {key: argument(key, value) for key, value in self._kwargs.items()}
        flags = precision_flags(self._memory.device_type)
        self._call = RecordedCall(self._operator, args, kwargs, place, backward, flags)
        return self._call

    def finish(self, result: object) -> RecordedCall | None:
        """Note its new memory. Return the call, if it was read and is the graph's."""
        outputs = [t for t in tensors_in(result, [*self._written.values()]) if self._is_in_graph(t)]
        new = [tensor for tensor in outputs if address_of(tensor) not in self._addresses]
        self._memory.note_launch(new)
        if (call := self._call) is None or not (outputs or call.reads):
            return None
        call.result = map_leaves(self._value, result)
        views = {at: self._value(tensor) for at, tensor in self._written.items()}
        call.written = {at: view for at, view in views.items() if isinstance(view, View)}
        made = [view for view in map(self._value, new) if view not in call.written.values()]
        call.made = [view for view in made if isinstance(view, View)]
        on_host = any(isinstance(v, Tensor) for v in leaves([call.result, *views.values()]))
        call.obstacle = self._obstacle or _ON_HOST * on_host
        return call

    def _value(self, value: Any) -> Any:
        try:
            if isinstance(value, torch.Tensor):
                return self._tensor(value)
            if value is None or isinstance(value, _PLAIN_VALUES):
                return value
            if symbol := to_symbol(value):
                return symbol
            raise Unreadable(f"a value of type {type(value).__name__} cannot be sent")
        except Unreadable as error:
            self._obstacle = self._obstacle or str(error)
            return None

    def _tensor(self, tensor: torch.Tensor) -> View | Blank | Tensor:
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            raise Unreadable("sparse, nested and quantized tensors cannot be sent")
        if not tensor.numel() or tensor._is_zerotensor():
            return _blank(tensor)  # type: ignore[no-any-return]
        if self._is_in_graph(tensor):
            view = self._memory.view_of(tensor, self._among)
            # A weak reference of torch_npu's looks like swapped memory, unless its owner is known.
            if tensor.is_conj() or tensor.is_neg() or (not view.buffer.owns and is_swapped(tensor)):
                self._obstacle = "it has a tensor that is conjugated, negated or in swapped memory"
            return view
        if not (tensor.is_cpu and address_of(tensor)):  # A read would break the capture.
            raise Unreadable(_ELSEWHERE)
        # A kernel gets a host's tensor by value at the capture, but a copy reads it at each replay.
        if self._operator.name in _COPIES or tensor.nbytes > _MOST_CONSTANT_BYTES:
            raise Unreadable(_ON_HOST)
        shape, data = tuple(tensor.shape), read_elements(tensor)
        return Tensor(dtype_name(tensor.dtype), shape, tensor.stride(), data)

    def _is_in_graph(self, tensor: torch.Tensor) -> bool:
        return tensor.device.type == self._memory.device_type and bool(
            tensor.numel() and address_of(tensor)
        )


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
    if not (written := operator.written | _statistics(operator)):
        return {}
    given = [*enumerate(args), *kwargs.items()]
    tensors = [(key, tensor) for key, value in given for tensor in tensors_in(value)]
    return {at: tensor for at, (key, tensor) in enumerate(tensors) if key in written}


@cache
def _statistics(operator: Operator) -> frozenset[int]:
    """Return the positions of a batch norm's running statistics, which few schemas mark."""
    if not (is_aten(operator) and re.search(r"batch_norm(?!.*backward)", operator.name)):
        return frozenset()
    arguments = compat.parse_schema(operator.schema).arguments
    return frozenset(at for at, each in enumerate(arguments) if each.name.startswith("running_"))
