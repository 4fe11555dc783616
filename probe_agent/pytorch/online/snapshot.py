"""Copies what a kernel reads before it runs, and what it wrote afterwards, even out of bounds."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from probe_agent.online.gaps import Unreadable
from probe_agent.pytorch import compat, devices
from probe_agent.pytorch.online.downloads import Download
from probe_agent.pytorch.online.guard_band import GuardBand, same_bytes
from probe_agent.pytorch.operators import Operator
from probe_proto.call import Buffer, Call, Site, Tensor, Value, leaves
from probe_proto.torch_precision import precision_flags
from probe_proto.torch_values import (
    SWAPPED,
    dtype_name,
    elements_in_place,
    is_swapped,
    read_elements,
    storage_key,
    to_symbol,
)

_LEAST_BYTES = 1 << 20
_MOST_BYTES = 32 << 20
_ALIGNMENT = 64
_PLAIN_VALUES = (bool, int, float, complex, str)
_COPIES = ("aten.copy_.default", "aten._to_copy.default")
_PINNED = (
    "it has a tensor in pinned host memory, which cannot be read without waiting for the device"
)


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
    before: Buffer
    copy: Copy | None  # Where `before` lies, if it is in the scratch buffer.


class Snapshot:
    """One call's values. Make it just before the kernel runs, and `read_outputs` just after."""

    def __init__(
        self,
        operator: Operator,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        device_type: str,
        busy_storages: set[Hashable],
        scratch: Scratch | None = None,
        download: Download | None = None,
    ) -> None:
        """`busy_storages` may be written by something else while the kernel runs.

        With a `scratch` the call only borrows its bytes, from that and from the job's own tensors.
        It must then be sent before either is used again. With a `download` nothing waits for the
        device, and `call` must wait until that is complete.
        """
        self._operator = operator
        self._scratch = scratch
        self._download = download
        self._places: set[torch.device] = set()
        self._has_pinned = False
        self.host_bytes = 0  # What it holds beside its download.
        if download is not None:
            devices.before_copies(device_type)
            self._blocks = operator.name in _COPIES and not is_non_blocking(operator, args, kwargs)
        elif device_type != "cpu":
            self._places = _places([args, list(kwargs.values())])
            devices.wait_for(
                self._places
            )  # A non-blocking copy may still be filling a host tensor.
        self._storages: dict[Hashable, int] = {}
        self._read: dict[Hashable, tuple[Tensor, Copy | None]] = {}
        self._inputs: list[_Input] = []
        written = operator.written
        self._args = tuple([self._value(value, key in written) for key, value in enumerate(args)])
        self._kwargs = {key: self._value(value, key in written) for key, value in kwargs.items()}
        self._precision = precision_flags(device_type)
        self._guard = None
        if written and (declared := [each.live for each in self._inputs if each.declared_written]):
            idle = [t for t in declared if not busy_storages or storage_key(t) not in busy_storages]
            self._guard = GuardBand.around(idle, self._fetch)

    def finish(self, site: Site, result: object) -> Call:
        self.read_outputs(result)
        return self.call(site)

    def read_outputs(self, result: object) -> None:
        """Read the result, and the arguments again. No tensor of the job's is kept after this."""
        if self._download is None and (
            self._places or not (isinstance(result, torch.Tensor) and result.is_cpu)
        ):
            devices.wait_for(self._places | _places(result))
        inputs, self._inputs, self._read = self._inputs, [], {}
        # Each argument that may have changed, with its bytes before unless it was to be written.
        self._afters: list[tuple[int, Tensor, Buffer | None]] = []
        for position, (live, declared, before, copy) in enumerate(inputs):
            if copy and not declared and (now := elements_in_place(live)) and copy.equals(now):
                continue
            after, _ = self._tensor(live, keep=False)
            self._afters.append((position, after, None if declared else before))
        self._result = self._value(result, None)
        self._kwargs = self._kwargs_as_run(result)
        if self._guard:
            self._guard.read_again(self._fetch)

    @property
    def bytes_to_send(self) -> int:
        """The size of the call's tensors, unless it turns out to have written others too."""
        declared = [after for _, after, before in self._afters if before is None]
        values = leaves([self._args, list(self._kwargs.values()), self._result, declared])
        return sum({id(t.data): len(t.data) for t in values if isinstance(t, Tensor)}.values())

    def call(self, site: Site) -> Call:
        """Raises Unreadable."""
        writes = {}
        for position, after, before in self._afters:
            if before is None:
                writes[position] = after
            elif not same_bytes(before, after.data):
                if self._has_pinned and after.device == "cpu":  # An earlier copy was filling it.
                    raise Unreadable(_PINNED)
                writes[position] = after
        if (stray_bytes := self._guard.changed_bytes() if self._guard else 0) and self._has_pinned:
            raise Unreadable(_PINNED)
        return Call(
            operator=self._operator.name,
            site=site,
            schema=self._operator.schema,
            args=self._args,
            kwargs=self._kwargs,
            result=self._result,
            writes=writes,
            precision=self._precision,
            stray_bytes=stray_bytes,
        )

    def _kwargs_as_run(self, result: object) -> dict[str, Value]:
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
            if declared_written is not None:
                self._inputs.append(_Input(value, declared_written, tensor.data, copy))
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
            return self._fetch(live), None
        if not keep:
            return lent, None
        copy = self._scratch.keep(lent)
        return copy.view, copy

    def _fetch(self, live: torch.Tensor) -> Buffer:
        if self._download is None:
            return read_elements(live)
        if not live.is_cpu:
            return self._download.read(live)
        # The device reaches pageable memory only while a call lasts, but pinned memory later too.
        if live.numel() and live.is_pinned():
            if not self._blocks:
                raise Unreadable(_PINNED)
            self._has_pinned = True
        data = read_elements(live)
        self.host_bytes += len(data)
        return data


def is_non_blocking(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether it is a copy that may go on after it has returned."""
    return operator.name in _COPIES and bool(any(args[2:]) or kwargs.get("non_blocking"))


def _places(value: object) -> set[torch.device]:
    found = (leaf.device if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves(value))
    return {place for place in found if isinstance(place, compat.Device)}
