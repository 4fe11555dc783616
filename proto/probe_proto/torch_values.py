"""PyTorch's tensors and constants to and from the values of a call."""

import ctypes
import math
import re
from typing import Any

import torch

from probe_proto.call import Buffer, Symbol, Tensor, memory_order, stored_shape
from probe_proto.errors import WireError

_CONSTANTS = {"dtype": torch.dtype, "layout": torch.layout, "memory_format": torch.memory_format}
_SLICE = re.compile(":".join([r"(-?\d{1,20})?"] * 3), re.ASCII)


def read_elements(tensor: torch.Tensor) -> bytes:
    """Copy a strided tensor on any device to the host, as `Tensor.data` stores it."""
    if tensor.numel() == 0:
        return b""
    if tensor._is_zerotensor():  # It has no memory behind it.
        return bytes(math.prod(stored_shape(tensor.shape, tensor.stride())) * tensor.element_size())
    view = tensor
    if not tensor.is_contiguous():
        # Never as_strided: on an NPU, strides do not describe the memory of a private format.
        view = tensor.detach()
        for dimension, stride in enumerate(tensor.stride()):
            if stride == 0:
                view = view.narrow(dimension, 0, 1)
        view = view.permute(memory_order(tensor.stride()))
    if view.device.type != "cpu" or not view.is_contiguous() or view.is_conj() or view.is_neg():
        view = torch.empty(view.shape, dtype=view.dtype, device="cpu").copy_(view.detach())
    size = view.numel() * view.element_size()
    return bytes((ctypes.c_char * size).from_address(view.data_ptr()))


def to_torch(tensor: Tensor) -> torch.Tensor:
    """Return a dense, row-major copy of `tensor` on the CPU."""
    dtype = from_symbol(Symbol("dtype", tensor.dtype))
    if len(tensor.data) != tensor.elements_stored * dtype.itemsize:
        raise WireError(f"{len(tensor.data)} bytes do not fill {tensor.dtype}{list(tensor.shape)}")
    order = memory_order(tensor.strides)
    sizes = stored_shape(tensor.shape, tensor.strides)
    stored = torch.empty([sizes[dimension] for dimension in order], dtype=dtype)
    _fill(stored, tensor.data)
    if dtype == torch.bool:  # Any other byte than 0 or 1 is undefined behaviour in a kernel.
        stored = stored.view(torch.uint8) != 0
    logical = stored.permute([order.index(dimension) for dimension in range(len(order))])
    return logical.expand(tensor.shape).contiguous()


def _fill(tensor: torch.Tensor, data: Buffer) -> None:
    if data:
        memory = (ctypes.c_ubyte * len(data)).from_address(tensor.data_ptr())
        memoryview(memory).cast("B")[:] = data


def to_symbol(value: object) -> Symbol | None:
    """Return the symbol for one of PyTorch's constants, or None for anything else."""
    for kind, cls in _CONSTANTS.items():
        if isinstance(value, cls):
            return Symbol(kind, str(value).removeprefix("torch."))
    if type(value).__name__ == "device":  # torch_npu can replace `torch.device` by a wrapper.
        return Symbol("device", str(value))
    if isinstance(value, torch._C.Generator):
        return Symbol("generator", "")
    if value is Ellipsis:
        return Symbol("ellipsis", "")
    if isinstance(value, slice):
        bounds = (value.start, value.stop, value.step)
        if all(bound is None or isinstance(bound, int) for bound in bounds):
            return Symbol("slice", ":".join("" if b is None else str(int(b)) for b in bounds))
    return None


def from_symbol(symbol: Symbol) -> Any:
    """Return the constant that stands for `symbol` in a replay on the CPU."""
    if symbol.kind == "device":
        return torch.device("cpu")
    if symbol.kind == "generator":
        return None
    if symbol.kind == "ellipsis":
        return Ellipsis
    if symbol.kind == "slice" and (bounds := _SLICE.fullmatch(symbol.name)):
        return slice(*(int(bound) if bound else None for bound in bounds.groups()))
    # Not getattr, which would import any submodule that the name happens to match.
    constant = vars(torch).get(symbol.name)
    if not isinstance(constant, _CONSTANTS.get(symbol.kind, ())):
        raise WireError(f"torch {torch.__version__} has no {symbol.kind} {symbol.name!r}")
    return constant
