"""The free benchmark's operations on tensors. They run in NumPy, and not on the device."""

from typing import Any, NamedTuple

import numpy

from probe_agent.mindspore import values
from probe_agent.mindspore.values import Array
from probe_proto.call import Tensor

_PARTS = {"complex64": "float32", "complex128": "float64"}


class Copy(NamedTuple):
    """A tensor on the host, which free_benchmark.csv describes in MindSpore's words."""

    stored: Tensor

    @property
    def dtype(self) -> str:
        return values.DTYPES[self.stored.dtype]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape


class HostTensors:
    """Implements `free_benchmark.rehearsal.Tensors`."""

    def format(self, tensor: Copy) -> str:
        return _PARTS.get(tensor.stored.dtype, tensor.stored.dtype)

    def values(self, tensor: Copy, beside: Copy) -> Array:
        narrow = self.format(beside) in ("float16", "bfloat16", "float32")
        return _real(tensor).astype("float32" if narrow else "float64")

    def where(self, condition: Any, chosen: Any, other: Any) -> Array:
        return numpy.where(condition, chosen, other)

    def identical(self, one: Copy, other: Copy) -> bool:
        if one.dtype != other.dtype:
            return not one.stored.data
        first, second = _real(one), _real(other)
        return bool(((first == second) | (first != first) & (second != second)).all())

    def scaled(self, tensor: Copy, factor: float, seed: int | None = None) -> Copy:
        parts = _real(tensor)
        chosen = self._movable(tensor)
        if seed is not None:
            coins = numpy.random.default_rng(seed).random(parts.size) < 0.5
            coins[:1] = True
            chosen = chosen & coins.reshape(parts.shape)
        return _like(tensor, numpy.where(chosen, parts.astype("float64") * factor, parts))

    def flipped(self, tensor: Copy) -> Copy:
        parts = _real(tensor)
        lowest = 1 << 16 if self.format(tensor) == "bfloat16" else 1
        bits = parts.reshape(-1).view(f"u{parts.itemsize}")
        changed = (bits ^ bits.dtype.type(lowest)).view(parts.dtype).reshape(parts.shape)
        return _like(tensor, numpy.where(self._movable(tensor), changed, parts))

    def swapped(self, tensor: Copy) -> Copy:
        before = values.to_array(tensor.stored)
        after = before.copy()
        if before.size > 1:
            depth = min(before.ndim, 2)
            first, last = (0,) * depth, (-1,) * depth
            after[first], after[last] = before[last], before[first]
        return Copy(values.from_array(after, tensor.stored.dtype))

    def _movable(self, tensor: Copy) -> Array:
        size = abs(_real(tensor))
        info = numpy.finfo(size.dtype)
        return (size > info.tiny) & (size < info.max / 2.02) & (size != 1)


def _real(tensor: Copy) -> Array:
    array = values.to_array(tensor.stored)
    return numpy.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


def _like(tensor: Copy, parts: Array) -> Copy:
    dtype = tensor.stored.dtype
    array = parts[..., 0] + 1j * parts[..., 1] if dtype in _PARTS else parts
    return Copy(values.from_array(array, dtype))
