"""PyTorch's tensors and constants to and from the values of a call."""

import ctypes
import io
import math
import re
import sys
import threading
import warnings
from collections.abc import Hashable, Iterator, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import torch

from probe_proto.call import Buffer, Symbol, Tensor, leaves, memory_order, stored_shape
from probe_proto.errors import WireError

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)  # Any other may have rules of its own.
_CONSTANTS = {"dtype": torch.dtype, "layout": torch.layout, "memory_format": torch.memory_format}
_SLICE = re.compile(":".join([r"(-?\d{1,20})?"] * 3), re.ASCII)
_PLAIN_NPU_FORMATS = (0, 1, 2, 30)  # NCHW, NHWC, ND and NCDHW.
STAGING_BYTES = 16 << 20
# A view's gaps are copied with it, unless they are most of a stretch that takes longer to copy
# than a second copy takes to start.
_MOST_SPAN_PER_ELEMENT = 8
_CHEAP_BYTES = 1 << 20
_BORROWED_BYTES = 16 << 20
_PAGE_BYTES = 4096  # At least.
SWAPPED = "it has a tensor in swapped memory, which supports no copy"


class _Staging(threading.local):
    """A thread's host memory for copies from a device, which writes to pinned pages directly."""

    _memory: torch.Tensor | None = None

    def memory(self) -> torch.Tensor:
        if self._memory is None:
            allocate = partial(torch.empty, STAGING_BYTES, dtype=torch.uint8, device="cpu")
            with torch.inference_mode(False):  # Or it could be written only in that mode.
                try:
                    self._memory = allocate(pin_memory=True)
                except RuntimeError:  # There is a limit on pinned pages.
                    self._memory = allocate()
        return self._memory


_staging = _Staging()
_READ_ONLY = 0x100  # PyBUF_READ


def read_elements(tensor: torch.Tensor) -> bytes:
    """Copy a strided tensor on any device to the host, as `Tensor.data` stores it.

    Plain memory is only copied, and is put in order on the host. So no kernel runs on the device
    that could be wrong itself, run out of memory, or set the overflow flag.
    """
    if tensor.numel() == 0:
        return b""
    if tensor._is_zerotensor():  # It has no memory behind it.
        return bytes(math.prod(stored_shape(tensor.shape, tensor.stride())) * tensor.element_size())
    if (lent := elements_in_place(tensor)) is not None:
        return bytes(lent)
    if tensor.is_cpu:
        dense = _dense(_as_stored(tensor, tensor.stride()))
        return bytes(_memory(dense))
    if is_swapped(tensor):
        raise RuntimeError(SWAPPED)
    data = io.BytesIO()
    for piece in _download(_toggled(tensor.detach(), tensor)):
        dense = _dense(_toggled(piece, tensor))
        data.write(_memory(dense))
    return data.getvalue()


def elements_in_place(tensor: torch.Tensor) -> memoryview | None:
    """Return the tensor's own memory, if that is just what `read_elements` would give.

    The tensor must outlive it.
    """
    if not tensor.is_cpu or tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor():
        return None
    count = tensor.numel() if tensor.is_contiguous() else _gapless(tensor.shape, tensor.stride())
    return _view_of(tensor.data_ptr(), count * tensor.element_size()) if count else None


@lru_cache(maxsize=1024)
def _gapless(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Return how many elements are stored, or 0 if there are gaps or overlaps among them."""
    count = 1
    for stride, size in sorted(zip(strides, stored_shape(shape, strides), strict=True)):
        if size != 1 and stride != count:
            return 0
        count *= size
    return count


def tensors_in(*values: object) -> list[torch.Tensor]:
    """Return the tensors among `values`, and inside their lists and tuples."""
    return [leaf for leaf in leaves(values) if isinstance(leaf, torch.Tensor)]


def storage_key(tensor: torch.Tensor) -> Hashable:
    """Return something that is equal for tensors that share memory."""
    if tensor.numel() == 0 or tensor._is_zerotensor():
        return id(tensor)
    start = tensor.data_ptr() - tensor.storage_offset() * tensor.element_size()
    return start if tensor.is_cpu else (tensor.device, start)


def has_plain_memory(tensor: torch.Tensor) -> bool:
    """Whether its strides say where its elements lie. In an NPU's private formats they do not."""
    if tensor.device.type != "npu":
        return tensor.device.type in ("cpu", "cuda", "xpu")
    find_format = getattr(torch.ops.npu, "get_npu_format", None)
    return find_format is not None and find_format(tensor) in _PLAIN_NPU_FORMATS


def is_swapped(tensor: torch.Tensor) -> bool:
    """Whether it is from `torch_npu.empty_with_swapped_memory`: on an NPU, in the host's pages.

    Nothing marks such a tensor. But its storage alone has an allocator, and so can be resized,
    without that being the NPU's own.
    """
    if tensor.device.type != "npu" or not tensor.numel():
        return False
    storage = tensor.untyped_storage()
    if storage.data_ptr() % _PAGE_BYTES or not storage.nbytes():
        return False
    # Every build that has swapped memory has this too.
    is_own = getattr(sys.modules["torch_npu"]._C, "_has_Standard_Deleter", None)
    return is_own is not None and not is_own(storage._cdata) and _is_resizable(storage)


def _is_resizable(storage: torch.UntypedStorage) -> bool:
    ask = getattr(storage, "resizable", None)  # Old releases cannot tell, so caution wins.
    return ask is None or bool(ask())


def _as_stored(host: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """Return a view with the dimensions that `Tensor.data` has for a tensor of these strides."""
    view = host.detach()
    for dimension, stride in enumerate(strides):
        if stride == 0:
            view = view.narrow(dimension, 0, 1)
    return view.permute(memory_order(strides))


def _dense(host: torch.Tensor) -> torch.Tensor:
    if host.is_contiguous() and not host.is_conj() and not host.is_neg():
        return host
    return torch.empty(host.shape, dtype=host.dtype, device="cpu").copy_(host.detach())


def _memory(dense: torch.Tensor) -> memoryview:
    """The tensor must outlive what this returns."""
    return _view_of(dense.data_ptr(), dense.numel() * dense.element_size())


def _view_of(address: int, size: int) -> memoryview:
    if not address:
        raise RuntimeError("the tensor has no memory behind it")
    view: memoryview = _view_maker()(address, size, _READ_ONLY)
    return view


@cache
def _view_maker() -> Any:
    """A ctypes array would need a new class for each size."""
    kinds = (ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)
    return ctypes.PYFUNCTYPE(*kinds)(("PyMemoryView_FromMemory", ctypes.pythonapi))


def _toggled(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Flip the lazy conjugation and negation that `like` has. No value is computed."""
    tensor = tensor.conj() if like.is_conj() else tensor
    return torch._neg_view(tensor) if like.is_neg() else tensor


def _download(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield a device's tensor in consecutive pieces, each of which lasts until the next."""
    strides = tensor.stride()
    if not has_plain_memory(tensor):  # Only the device knows how to undo its format.
        host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        yield _as_stored(host.copy_(tensor), strides)
        return
    order, sizes = memory_order(strides), stored_shape(tensor.shape, strides)
    shape, steps = [sizes[d] for d in order], [strides[d] for d in order]
    yield from _download_block(tensor, int(tensor.storage_offset()), shape, steps)


def _download_block(
    owner: torch.Tensor, offset: int, shape: list[int], steps: list[int]
) -> Iterator[torch.Tensor]:
    """Copy the stretch of memory that a block lies in, or halve one that is too long for that."""
    span = 1 + sum((size - 1) * step for size, step in zip(shape, steps, strict=True))
    length = span * owner.element_size()
    mostly_gaps = span > _MOST_SPAN_PER_ELEMENT * math.prod(shape) and length > _CHEAP_BYTES
    if length <= STAGING_BYTES and not mostly_gaps:
        host = _staging.memory()[:length].view(owner.dtype)
        yield host.copy_(owner.as_strided([span], [1], offset)).as_strided(shape, steps)
        return
    outer = next(dimension for dimension, size in enumerate(shape) if size > 1)
    half = shape[outer] // 2
    for start, size in (0, half), (half, shape[outer] - half):
        part = [*shape[:outer], size, *shape[outer + 1 :]]
        yield from _download_block(owner, offset + start * steps[outer], part, steps)


def to_torch(tensor: Tensor, borrow: bool = False) -> torch.Tensor:
    """Return a dense, row-major copy of `tensor` on the CPU.

    With `borrow`, a large one may share the memory of `tensor.data`, and must only be read.
    """
    dtype = from_symbol(Symbol("dtype", tensor.dtype))
    if len(tensor.data) != tensor.elements_stored * dtype.itemsize:
        raise WireError(f"{len(tensor.data)} bytes do not fill {tensor.dtype}{list(tensor.shape)}")
    order = memory_order(tensor.strides)
    sizes = stored_shape(tensor.shape, tensor.strides)
    shape = [sizes[dimension] for dimension in order]
    stored = _borrowed(tensor.data, dtype) if borrow else None
    if stored is None:
        _fill(stored := torch.empty(shape, dtype=dtype), tensor.data)
    else:
        stored = stored.view(shape)
    if dtype == torch.bool:  # Any other byte than 0 or 1 is undefined behaviour in a kernel.
        stored = stored.view(torch.uint8) != 0
    logical = stored.permute([order.index(dimension) for dimension in range(len(order))])
    return logical.expand(tensor.shape).contiguous()


def _borrowed(data: Buffer, dtype: torch.dtype) -> torch.Tensor | None:
    if len(data) < _BORROWED_BYTES:
        return None
    with warnings.catch_warnings():  # Torch has no read-only tensors, and says so.
        warnings.simplefilter("ignore")
        flat = torch.frombuffer(data, dtype=dtype)
    return None if flat.data_ptr() % dtype.itemsize else flat


def _fill(tensor: torch.Tensor, data: Buffer) -> None:
    if data:
        memory = (ctypes.c_ubyte * len(data)).from_address(tensor.data_ptr())
        memoryview(memory).cast("B")[:] = data


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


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
