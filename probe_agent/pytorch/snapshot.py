"""Copies what a kernel reads before it runs, and what it wrote afterwards."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

from probe_agent.pytorch import devices
from probe_agent.pytorch.guard_band import GuardBand, storage_key
from probe_agent.pytorch.operators import Operator
from probe_proto.call import Call, Site, Tensor, Value, leaves, map_leaves
from probe_proto.torch_precision import precision_flags
from probe_proto.torch_values import read_elements, to_symbol


class Unreadable(Exception):
    """A call holds something that the record cannot."""


class Snapshot:
    def __init__(
        self,
        operator: Operator,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        device_type: str,
        busy_storages: set[Hashable],
    ) -> None:
        """`busy_storages` may be written by something else while the kernel runs."""
        if devices.forbids_waiting(device_type):
            raise Unreadable(
                f'reading it waits, and torch.{device_type}\'s sync debug mode is "error"'
            )
        self._operator = operator
        self._places = _places([args, list(kwargs.values())])
        devices.wait_for(self._places)  # A non-blocking copy may still be filling a host tensor.
        self._storages: dict[Hashable, int] = {}
        self._read: dict[Hashable, Tensor] = {}
        self._inputs: list[tuple[torch.Tensor, Tensor, bool]] = []  # live, copy, declared written
        self._args = tuple(self._argument(key, value) for key, value in enumerate(args))
        self._kwargs = {key: self._argument(key, value) for key, value in kwargs.items()}
        self._precision = precision_flags(device_type)
        written = [live for live, _, declared in self._inputs if declared]
        self._guard = GuardBand([t for t in written if storage_key(t) not in busy_storages])

    def finish(self, site: Site, result: object) -> Call:
        devices.wait_for(self._places | _places(result))
        self._read = {}
        writes = {}
        for position, (live, before, declared) in enumerate(self._inputs):
            after = self._tensor(live)
            if declared or after.data != before.data:
                writes[position] = after
        return Call(
            operator=self._operator.name,
            site=site,
            schema=self._operator.schema,
            args=self._args,
            kwargs=self._kwargs_as_run(result),
            result=map_leaves(self._value, result),
            writes=writes,
            precision=self._precision,
            stray_bytes=self._guard.changed_bytes(),
        )

    def _kwargs_as_run(self, result: object) -> Mapping[str, Value]:
        """An NPU has no float64, so torch_npu asks its cast kernel for float32 instead."""
        if (
            self._operator.name == "aten._to_copy.default"
            and self._kwargs.get("dtype") == to_symbol(torch.float64)
            and isinstance(result, torch.Tensor)
            and (result.device.type, result.dtype) == ("npu", torch.float32)
        ):
            return {**self._kwargs, "dtype": to_symbol(torch.float32)}
        return self._kwargs

    def _argument(self, key: int | str, value: object) -> Value:
        declared = key in self._operator.written
        for leaf in leaves(value):
            if isinstance(leaf, torch.Tensor):
                self._inputs.append((leaf, self._tensor(leaf), declared))
        converted: Value = map_leaves(self._value, value)
        return converted

    def _value(self, value: object) -> Value:
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if value is None or isinstance(value, bool | int | float | complex | str):
            return value
        if symbol := to_symbol(value):
            return symbol
        raise Unreadable(f"a value of type {type(value).__name__} cannot be sent")

    def _tensor(self, live: torch.Tensor) -> Tensor:
        if live.layout != torch.strided or live.is_nested or live.is_quantized:
            raise Unreadable("sparse, nested, quantized and mkldnn tensors cannot be sent")
        storage, shape, strides = storage_key(live), tuple(live.shape), live.stride()
        offset = int(live.storage_offset())
        marks = (live.is_conj(), live.is_neg(), live.requires_grad)
        view = (storage, offset, shape, strides, live.dtype, marks)
        if view not in self._read:
            self._read[view] = Tensor(
                dtype=str(live.dtype).removeprefix("torch."),
                shape=shape,
                strides=strides,
                data=read_elements(live),
                storage=self._storages.setdefault(storage, len(self._storages)),
                offset=offset,
                device=str(live.device),
                requires_grad=live.requires_grad,
            )
        return self._read[view]


def _places(value: object) -> set[torch.device]:
    found = (leaf.device if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves(value))
    return {place for place in found if isinstance(place, torch._C.device)}
