"""The number formats of torch's dtypes, and conversions of values between them."""

import ctypes
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch

from probe_proto.call import map_leaves
from probe_proto.formats import FLOAT32, FORMATS, NumberFormat

SINGLE_UNIT = FLOAT32.unit
# In torch 2.1, `dtype.to_real` and `to_complex` each drop a reference, until the process crashes.
_COMPLEX = {
    torch.float16: torch.complex32,
    torch.float32: torch.complex64,
    torch.float64: torch.complex128,
}


@cache
def number_format(dtype: torch.dtype) -> NumberFormat:
    return FORMATS[str(dtype).removeprefix("torch.")]


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def holds_fractions(value: object) -> bool:
    return isinstance(value, torch.Tensor) and is_inexact(value.dtype)


def coarsest(tensors: Iterable[object]) -> torch.dtype:
    """Return the least precise floating dtype among `tensors`, or float32 if they have none.

    No kernel computes in 8 bits. Those dtypes count as bfloat16, the coarsest that one may use.
    """
    dtypes = [t.dtype for t in tensors if isinstance(t, torch.Tensor) and is_inexact(t.dtype)]
    dtypes = [torch.bfloat16 if dtype.itemsize == 1 else dtype for dtype in dtypes]
    return max(dtypes, key=lambda dtype: number_format(dtype).unit, default=torch.float32)


def at_precision(dtype: torch.dtype, real: torch.dtype = torch.float64) -> torch.dtype:
    if dtype.is_complex:
        return _COMPLEX[real]
    return real if dtype.is_floating_point else dtype


def converted(value: Any, real: torch.dtype = torch.float64) -> Any:
    """Return `value` with each floating tensor and dtype in it at the precision of `real`."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            dtype = at_precision(leaf.dtype, real)
            return leaf if dtype is leaf.dtype else leaf.to(dtype=dtype)
        return at_precision(leaf, real) if isinstance(leaf, torch.dtype) else leaf

    return map_leaves(convert, value) if isinstance(value, (list, tuple)) else convert(value)


def rounded_scalar(value: float, dtype: torch.dtype) -> float:
    if dtype is torch.float32:
        return ctypes.c_float(value).value
    return torch.tensor(value, dtype=torch.float64).to(dtype).item()


def taken(tensor: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """Return `tensor.take(indices)`, several times faster and for the 8-bit floats too."""
    return tensor.reshape(-1).index_select(0, indices)


def rounded(value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return `value` as `dtype` would hold it, without changing its own dtype."""
    return value.to(dtype).to(value.dtype) if is_inexact(dtype) else value


def unravel_index(indices: torch.Tensor, shape: Any) -> tuple[torch.Tensor, ...]:
    """Return what `torch.unravel_index` does, which came only with torch 2.2."""
    coordinates = []
    for size in reversed(shape):
        coordinates.append(indices % size)
        indices = indices // size
    return tuple(reversed(coordinates))
