"""Copies what a kernel reads before it runs, and what it wrote afterwards, even out of bounds."""

from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch

from probe_agent.online.gaps import Unreadable
from probe_agent.online.tensor_store import TensorStore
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
    gapless,
    is_swapped,
    read_elements,
    storage_key,
    to_symbol,
)

_PLAIN_VALUES = (bool, int, float, complex, str)
_SEQUENCES = (list, tuple)
_COPIES = ("aten.copy_.default", "aten._to_copy.default")
PINNED = (
    "it has a tensor in pinned host memory, which cannot be read without waiting for the device"
)


# A tensor among the arguments, whether it is to be written, its value before, and its address.
_Input = tuple[torch.Tensor, bool, Tensor, int]


class Snapshot:
    """One call's values. Make it just before the kernel runs, and `read_outputs` just after."""

    def __init__(
        self,
        operator: Operator,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        device_type: str,
        busy_storages: set[Hashable],
        store: TensorStore | None = None,
        download: Download | None = None,
    ) -> None:
        """`busy_storages` may be written by something else while the kernel runs.

        With a `store` the call only borrows its bytes, from that and from the job's own tensors.
        It must then be sent before either is used again. With a `download` nothing waits for the
        device, and `call` must wait until that is complete.
        """
        self._operator = operator
        self._store = store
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
        self._read: dict[Hashable, Tensor] = {}
        self._inputs: list[_Input] = []
        written = operator.written
        self._args = tuple([self._value(value, key in written) for key, value in enumerate(args)])
        self._kwargs = {key: self._value(value, key in written) for key, value in kwargs.items()}
        self._precision = precision_flags(device_type)
        self._guard = None
        if written and (declared := [live for live, declared, _, _ in self._inputs if declared]):
            idle = [t for t in declared if not busy_storages or storage_key(t) not in busy_storages]
            self._guard = GuardBand.around(idle, self._fetch)

    def number_storages(self, keys: Sequence[Hashable]) -> None:
        self._storages = {key: number for number, key in enumerate(keys)}

    def inputs_only(self, site: Site) -> Call:
        """Return the call with no outputs. With a download, its bytes are there once that is."""
        name, schema = self._operator.name, self._operator.schema
        return Call(name, site, schema, self._args, self._kwargs, precision=self._precision)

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
        store = self._store
        for position, (live, declared, before, address) in enumerate(inputs):
            if (
                address
                and store
                and not declared
                and (live.data_ptr(), live.shape) == (address, before.shape)
                and store.is_unchanged(before.data, address)
            ):
                continue
            after = self._tensor(live, keep=False)[0]
            self._afters.append((position, after, None if declared else before.data))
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
                    raise Unreadable(PINNED)
                writes[position] = after
        if (stray_bytes := self._guard.changed_bytes() if self._guard else 0) and self._has_pinned:
            raise Unreadable(PINNED)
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
        if isinstance(value, torch.Tensor):
            tensor, address = self._tensor(value, declared_written is not None)
            if declared_written is not None:
                self._inputs.append((value, declared_written, tensor, address))
            return tensor
        if value is None or isinstance(value, _PLAIN_VALUES):
            return value
        if isinstance(value, _SEQUENCES):
            items = [self._value(item, declared_written) for item in value]
            return items if isinstance(value, list) else tuple(items)
        if symbol := to_symbol(value):
            return symbol
        raise Unreadable(f"a value of type {type(value).__name__} cannot be sent")

    def _tensor(self, live: torch.Tensor, keep: bool) -> tuple[Tensor, int]:
        """Return a tensor for the wire, and its address if it lies there just as it is sent.

        `keep` asks for a copy that outlasts the kernel.
        """
        if live.layout is not torch.strided or live.is_nested or live.is_quantized:
            raise Unreadable("sparse, nested, quantized and mkldnn tensors cannot be sent")
        if not (on_host := live.is_cpu) and is_swapped(live):
            raise Unreadable(SWAPPED)
        dtype, strides, offset = live.dtype, live.stride(), int(live.storage_offset())
        name, shape, size = _described(dtype, live.shape, strides)
        conj, neg, requires_grad = live.is_conj(), live.is_neg(), live.requires_grad
        in_place = on_host and size and not (conj or neg or live._is_zerotensor())
        address = live.data_ptr() if in_place else 0
        storage = address - offset * dtype.itemsize if address else storage_key(live)
        view = storage, offset, shape, strides, dtype, conj, neg, requires_grad
        if (tensor := self._read.get(view)) is None:
            data: Buffer | None = None
            if address and self._store:
                data = self._store.keep(address, size)
                if data is None and not keep:
                    data = elements_in_place(live)
            if data is None:
                data = self._fetch(live)
            number = self._storages.setdefault(storage, len(self._storages))
            device = "cpu" if on_host else str(live.device)
            tensor = Tensor(name, shape, strides, data, number, offset, device, requires_grad)
            self._read[view] = tensor
        return tensor, address

    def _fetch(self, live: torch.Tensor) -> Buffer:
        if self._download is None:
            return read_elements(live)
        if not live.is_cpu:
            return self._download.read(live)
        # The device reaches pageable memory only while a call lasts, but pinned memory later too.
        if live.numel() and live.is_pinned():
            if not self._blocks:
                raise Unreadable(PINNED)
            self._has_pinned = True
        data = read_elements(live)
        self.host_bytes += len(data)
        return data


def is_non_blocking(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether it is a copy that may go on after it has returned."""
    return operator.name in _COPIES and bool(any(args[2:]) or kwargs.get("non_blocking"))


@lru_cache(4096)
def _described(
    dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]
) -> tuple[str, tuple[int, ...], int]:
    """Return its dtype's name, its shape, and its bytes unless it has gaps or overlaps."""
    return dtype_name(dtype), tuple(shape), gapless(shape, strides) * dtype.itemsize


def _places(value: object) -> set[torch.device]:
    found = (leaf.device if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves(value))
    return {place for place in found if isinstance(place, compat.Device)}
