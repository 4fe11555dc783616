"""Copies what a kernel reads before it runs, and what it wrote afterwards, even out of bounds."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from probe_agent.online.gaps import Unreadable
from probe_agent.pytorch import compat, devices
from probe_agent.pytorch.operators import Operator
from probe_proto.call import Buffer, Call, Site, Tensor, Value, leaves
from probe_proto.torch_precision import precision_flags
from probe_proto.torch_values import (
    SWAPPED,
    dtype_name,
    elements_in_place,
    has_plain_memory,
    is_swapped,
    read_elements,
    storage_key,
    to_symbol,
)

_LEAST_BYTES = 1 << 20
_MOST_BYTES = 32 << 20
_ALIGNMENT = 64
_PLAIN_VALUES = (bool, int, float, complex, str)
# Watched on each side of a written view, within its storage.
_BAND_BYTES = 4096
# The gaps inside a strided view are watched too, if they come to no more than this.
_GAP_BYTES = 16 << 20


class Copy(NamedTuple):
    """A stretch of bytes that were copied before a kernel ran."""

    holder: bytes | bytearray
    start: int
    size: int

    @property
    def view(self) -> memoryview:
        return memoryview(self.holder)[self.start : self.start + self.size]

    def equals(self, other: Buffer) -> bool:
        # Comparing two memoryviews would go byte by byte.
        return len(other) == self.size and self.holder.startswith(other, self.start)


class Scratch:
    """A buffer for the copies of one call, which is reused to spare fresh pages."""

    def __init__(self) -> None:
        self._memory = bytearray()
        self._used = 0

    def keep(self, data: memoryview) -> Copy:
        """Return a copy that lasts until `clear`."""
        start, end = self._used, self._used + len(data)
        if end > _MOST_BYTES:
            return Copy(bytes(data), 0, len(data))
        if end > len(self._memory):  # The earlier copies hold on to the old memory.
            self._memory = bytearray(min(max(2 * end, _LEAST_BYTES), _MOST_BYTES))
        memoryview(self._memory)[start:end] = data
        self._used = end + -end % _ALIGNMENT
        return Copy(self._memory, start, len(data))

    def clear(self) -> None:
        self._used = 0


class _Input(NamedTuple):
    live: torch.Tensor
    declared_written: bool
    copy: Copy


class Snapshot:
    """One call's values. Make it just before the kernel runs, and `finish` it just after."""

    def __init__(
        self,
        operator: Operator,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        device_type: str,
        busy_storages: set[Hashable],
        scratch: Scratch | None = None,
    ) -> None:
        """`busy_storages` may be written by something else while the kernel runs.

        With a `scratch` the call only borrows its bytes, from that and from the job's own tensors.
        It must then be sent before either is used again.
        """
        self._operator = operator
        self._scratch = scratch
        self._places = set() if device_type == "cpu" else _places([args, list(kwargs.values())])
        devices.wait_for(self._places)  # A non-blocking copy may still be filling a host tensor.
        self._storages: dict[Hashable, int] = {}
        self._read: dict[Hashable, tuple[Tensor, Copy | None]] = {}
        self._inputs: list[_Input] = []
        written = operator.written
        self._args = tuple([self._value(value, key in written) for key, value in enumerate(args)])
        self._kwargs = {key: self._value(value, key in written) for key, value in kwargs.items()}
        self._precision = precision_flags(device_type)
        self._guard = None
        if declared := [live for live, declared, _ in self._inputs if declared]:
            idle = [t for t in declared if not busy_storages or storage_key(t) not in busy_storages]
            self._guard = _GuardBand(idle)

    def finish(self, site: Site, result: object) -> Call:
        if self._places or not (isinstance(result, torch.Tensor) and result.is_cpu):
            devices.wait_for(self._places | _places(result))
        self._read = {}
        writes = {}
        for position, (live, declared, before) in enumerate(self._inputs):
            if not declared and (now := elements_in_place(live)) and before.equals(now):
                continue
            after, _ = self._tensor(live, keep=False)
            if declared or not before.equals(after.data):
                writes[position] = after
        return Call(
            operator=self._operator.name,
            site=site,
            schema=self._operator.schema,
            args=self._args,
            kwargs=self._kwargs_as_run(result),
            result=self._value(result, None),
            writes=writes,
            precision=self._precision,
            stray_bytes=self._guard.changed_bytes() if self._guard else 0,
        )

    def _kwargs_as_run(self, result: object) -> Mapping[str, Value]:
        """Return what the kernel got. With no float64, torch_npu asks its cast for float32."""
        if (
            self._operator.name == "aten._to_copy.default"
            and self._kwargs.get("dtype") == to_symbol(torch.float64)
            and isinstance(result, torch.Tensor)
            and (result.device.type, result.dtype) == ("npu", torch.float32)
        ):
            return {**self._kwargs, "dtype": to_symbol(torch.float32)}
        return self._kwargs

    def _value(self, value: object, declared_written: bool | None) -> Value:
        """Return a value for the wire. `declared_written` is None for a result."""
        if value is None or isinstance(value, _PLAIN_VALUES):
            return value
        if isinstance(value, torch.Tensor):
            tensor, copy = self._tensor(value, keep=declared_written is not None)
            if copy is not None:
                self._inputs.append(_Input(value, bool(declared_written), copy))
            return tensor
        if isinstance(value, list | tuple):
            items = [self._value(item, declared_written) for item in value]
            return items if isinstance(value, list) else tuple(items)
        if symbol := to_symbol(value):
            return symbol
        raise Unreadable(f"a value of type {type(value).__name__} cannot be sent")

    def _tensor(self, live: torch.Tensor, keep: bool) -> tuple[Tensor, Copy | None]:
        """Return a tensor for the wire. `keep` asks for a copy that outlasts the kernel."""
        if live.layout is not torch.strided or live.is_nested or live.is_quantized:
            raise Unreadable("sparse, nested, quantized and mkldnn tensors cannot be sent")
        if not live.is_cpu and is_swapped(live):
            raise Unreadable(SWAPPED)
        storage, shape, strides = storage_key(live), tuple(live.shape), live.stride()
        offset, dtype, requires_grad = int(live.storage_offset()), live.dtype, live.requires_grad
        view = storage, offset, shape, strides, dtype, live.is_conj(), live.is_neg(), requires_grad
        if (known := self._read.get(view)) is None:
            data, copy = self._elements(live, keep)
            number = self._storages.setdefault(storage, len(self._storages))
            device = "cpu" if live.is_cpu else str(live.device)
            tensor = Tensor(
                dtype_name(dtype), shape, strides, data, number, offset, device, requires_grad
            )
            known = self._read[view] = tensor, copy
        return known

    def _elements(self, live: torch.Tensor, keep: bool) -> tuple[Buffer, Copy | None]:
        if self._scratch is None or (lent := elements_in_place(live)) is None:
            data = read_elements(live)
            return data, Copy(data, 0, len(data)) if keep else None
        if not keep:
            return lent, None
        copy = self._scratch.keep(lent)
        return copy.view, copy


def _places(value: object) -> set[torch.device]:
    found = (leaf.device if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves(value))
    return {place for place in found if isinstance(place, compat.Device)}


class _Band(NamedTuple):
    owner: torch.Tensor
    start: int
    end: int
    before: bytes
    views: Sequence[torch.Tensor]  # Those that may be written, and lie wholly inside.


class _GuardBand:
    """The bytes around a kernel's outputs, which it must leave alone.

    Make one just before the kernel runs, from the tensors that it may write.
    """

    def __init__(self, written: Sequence[torch.Tensor]) -> None:
        self._bands: list[_Band] = []
        if all(t.is_contiguous() and t.nbytes == t.untyped_storage().nbytes() for t in written):
            return  # There is nothing beside them.
        self._layouts = [(tensor, _layout(tensor)) for tensor in written]
        groups = defaultdict(list)
        for tensor in written:
            if tensor.numel() and has_plain_memory(tensor):
                groups[storage_key(tensor)].append(tensor)
        for views in groups.values():
            first = min(_span(view)[0] for view in views)
            end = max(_span(view)[1] for view in views)
            self._watch(views[0], max(first - _BAND_BYTES, 0), first)
            self._watch(views[0], end, min(end + _BAND_BYTES, views[0].untyped_storage().nbytes()))
            if 0 < end - first - sum(view.nbytes for view in views) <= _GAP_BYTES:
                self._watch(views[0], first, end, views)

    def changed_bytes(self) -> int:
        if not self._bands or any(_layout(tensor) != layout for tensor, layout in self._layouts):
            return 0  # An argument was resized or changed format, so its bounds are others now.
        total = 0
        for band in self._bands:
            if (after := _read(band.owner, band.start, band.end)) == band.before:
                continue
            changed = _as_tensor(after) != _as_tensor(band.before)
            for view in band.views:
                size = view.element_size()
                strides = [stride * size for stride in view.stride()]
                start = _span(view)[0] - band.start
                changed.as_strided([*view.shape, size], [*strides, 1], start).fill_(False)
            total += int(changed.count_nonzero())
        return total

    def _watch(
        self, owner: torch.Tensor, start: int, end: int, views: Sequence[torch.Tensor] = ()
    ) -> None:
        if start < end:
            self._bands.append(_Band(owner, start, end, _read(owner, start, end), views))


def _layout(tensor: torch.Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), has_plain_memory(tensor)


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """Return the first byte of the view in its storage, and the byte after its last."""
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    first = int(tensor.storage_offset())
    return first * tensor.element_size(), (first + reach + 1) * tensor.element_size()


def _read(owner: torch.Tensor, start: int, end: int) -> bytes:
    """Return bytes of its storage. An NPU's storage knows its dtype, so they are read in that."""
    size = owner.element_size()
    first, last = start // size, min(-(-end // size), owner.untyped_storage().nbytes() // size)
    elements = read_elements(owner.detach().as_strided([last - first], [1], first))
    return elements[start - first * size : end - first * size]


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
