"""MindSpore's tensors as copies on the host. Only memory is copied, and no kernel computes."""

import math
from collections.abc import Sequence
from typing import Any

import mindspore
import numpy

from probe_agent.dump.elements import leaves_in
from probe_agent.online.gaps import ReadFailed, Unreadable
from probe_proto.call import Tensor

Array = Any
# The wire's names, and MindSpore's.
DTYPES = {
    name.lower(): name
    for name in (
        "Bool", "Int8", "Int16", "Int32", "Int64", "UInt8", "UInt16", "UInt32", "UInt64",
        "BFloat16", "Float16", "Float32", "Float64", "Complex64", "Complex128",
    )
}  # fmt: skip


def is_tensor(value: object) -> bool:
    return isinstance(value, mindspore._c_expression.TensorPy)


def is_dtype(value: object) -> bool:
    return isinstance(value, mindspore.Type)


def tensors_in(value: object) -> list[Any]:
    return [leaf for leaf in leaves_in(value) if is_tensor(leaf)]


def requires_grad(tensor: Any) -> bool:
    return bool(getattr(tensor, "_requires_grad", None) or getattr(tensor, "requires_grad", False))


def read(tensor: Any, storage: int = 0) -> Tensor:
    """Call `runtime.wait` first. The copy is row-major. Raises Unreadable."""
    dtype, shape = str(tensor.dtype).lower(), tuple(tensor.shape)
    if dtype not in DTYPES:
        raise Unreadable(f"its dtype is {tensor.dtype}")
    if getattr(tensor, "has_init", False) or getattr(tensor, "is_meta", False):
        raise Unreadable("it is uninitialized")
    try:
        data = tensor.get_bytes() if math.prod(shape) else b""
    except (MemoryError, RuntimeError, TypeError, ValueError) as error:
        raise ReadFailed(error) from None
    if len(data) != math.prod(shape) * _stored_as(dtype).itemsize:
        raise Unreadable("its memory does not fit its shape")
    device = str(getattr(tensor, "device", "cpu")).lower().replace("ascend", "npu")
    return Tensor(dtype, shape, _row_major(shape), data, storage, 0, device, requires_grad(tensor))


def to_array(tensor: Tensor) -> Array:
    """NumPy has no bfloat16, so that becomes float32. The array may be read-only."""
    array = numpy.frombuffer(tensor.data, _stored_as(tensor.dtype))
    if tensor.dtype == "bfloat16":
        array = (array.astype(numpy.uint32) << 16).view(numpy.float32)
    return array.reshape(tensor.shape)


def from_array(array: Array, dtype: str) -> Tensor:
    """Round to nearest, and to even on a tie."""
    with numpy.errstate(all="ignore"):
        flat = numpy.asarray(array).reshape(-1).astype("float32" if dtype == "bfloat16" else dtype)
    if dtype == "bfloat16":
        bits = flat.view(numpy.uint32)
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        flat = numpy.where(numpy.isnan(flat), 0x7FC0, rounded).astype(numpy.uint16)
    shape = tuple(numpy.shape(array))
    return Tensor(dtype, shape, _row_major(shape), flat.tobytes())


def dtype_named(name: str) -> Any:
    return getattr(mindspore, "bool_" if name == "bool" else name)


def to_mindspore(tensor: Tensor) -> Any:
    return mindspore.Tensor(to_array(tensor).copy(), dtype_named(tensor.dtype))


def total(parts: Sequence[Tensor]) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    with numpy.errstate(all="ignore"):
        return from_array(sum(map(to_array, parts)), parts[0].dtype)


def _stored_as(dtype: str) -> Any:
    return numpy.dtype("uint16" if dtype == "bfloat16" else dtype)


def _row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(max(math.prod(shape[at + 1 :]), 1) for at in range(len(shape)))
