"""PyTorch's tensors and constants to and from the values of a call."""

import ctypes
import io
import math
import re
import sys
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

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
        return bytes(stored_bytes(tensor))
    if (lent := elements_in_place(tensor)) is not None:
        return bytes(lent)
    if tensor.is_cpu:
        dense = _dense(_as_stored(tensor, tensor.stride()))
        return bytes(_memory(dense))
    if is_swapped(tensor):
        raise RuntimeError(SWAPPED)
    data = io.BytesIO()
    for source, arrange, _ in parts_of(tensor):
        if source.nbytes <= STAGING_BYTES:
            host = _staging.memory()[: source.nbytes].view(source.dtype).view(source.shape)
        else:
            host = torch.empty(source.shape, dtype=source.dtype, device="cpu")
        dense = _dense(arrange(host.copy_(source)))
        data.write(_memory(dense))
    return data.getvalue()


def stored_bytes(tensor: torch.Tensor) -> int:
    """Return the size of its `Tensor.data`."""
    return math.prod(stored_shape(tensor.shape, tensor.stride())) * tensor.element_size()


def elements_in_place(tensor: torch.Tensor) -> memoryview | None:
    """Return the tensor's own memory, if that is just what `read_elements` would give.

    The tensor must outlive it.
    """
    if not tensor.is_cpu or tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor():
        return None
    count = tensor.numel() if tensor.is_contiguous() else gapless(tensor.shape, tensor.stride())
    return memory_at(tensor.data_ptr(), count * tensor.element_size()) if count else None


@lru_cache(maxsize=1024)
def gapless(shape: Sequence[int], strides: Sequence[int]) -> int:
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
        return tensor.device.type in ("cpu", "cuda", "xpu", "meta")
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
    return memory_at(dense.data_ptr(), dense.numel() * dense.element_size())


def memory_at(address: int, size: int) -> memoryview:
    """Return a view of the host's memory, which must outlive it."""
    if not address:
        raise RuntimeError("the tensor has no memory behind it")
    view: memoryview = _view_maker()(address, size, _READ_ONLY)
    return view


@cache
def _view_maker() -> Any:
    """A ctypes array would need a new class for each size."""
    kinds = (ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)
    return ctypes.PYFUNCTYPE(*kinds)(("PyMemoryView_FromMemory", ctypes.pythonapi))


def _toggled(tensor: torch.Tensor, conj: bool, neg: bool) -> torch.Tensor:
    """Flip its lazy conjugation and negation. No value is computed."""
    tensor = tensor.conj() if conj else tensor
    return torch._neg_view(tensor) if neg else tensor


Arrange = Callable[[torch.Tensor], torch.Tensor]


class Part(NamedTuple):
    """A part of a device's tensor that one copy brings to the host."""

    source: torch.Tensor
    arrange: Arrange  # From a contiguous copy of `source` to a view of the elements, in order.
    in_order: bool  # Whether that copy is just those elements.


def parts_of(tensor: torch.Tensor, whole: bool = False) -> Iterator[Part]:
    """Yield the consecutive parts of a device's tensor that has elements.

    Unless they may be `whole`, those of plain memory are no longer than `STAGING_BYTES`.
    """
    conj, neg, strides = tensor.is_conj(), tensor.is_neg(), tensor.stride()
    owner, as_it_is = _toggled(tensor.detach(), conj, neg), not (conj or neg)
    if not has_plain_memory(owner):  # Only the device knows how to undo its format.
        in_order = as_it_is and owner.is_contiguous()
        yield Part(owner, lambda host: _toggled(_as_stored(host, strides), conj, neg), in_order)
        return
    order, sizes = memory_order(strides), stored_shape(owner.shape, strides)
    all_of_it = int(owner.storage_offset()), [sizes[d] for d in order], [strides[d] for d in order]
    longest = sys.maxsize if whole else STAGING_BYTES
    for offset, span, shape, steps in _blocks(*all_of_it, owner.element_size(), longest):
        in_order = as_it_is and gapless(tuple(shape), tuple(steps)) == span
        arrange = partial(_arranged, shape, steps, conj, neg)
        yield Part(owner.as_strided([span], [1], offset), arrange, in_order)


def put_in_order(copies: Iterable[tuple[Arrange, torch.Tensor]], data: bytearray) -> None:
    """Fill `data` from the host's copy of each of a tensor's parts."""
    rest = memoryview(data)
    for arrange, host in copies:
        dense = _dense(arrange(host))
        rest[: dense.nbytes], rest = _memory(dense), rest[dense.nbytes :]


def _arranged(
    shape: list[int], steps: list[int], conj: bool, neg: bool, host: torch.Tensor
) -> torch.Tensor:
    return _toggled(host.as_strided(shape, steps), conj, neg)


def _blocks(
    offset: int, shape: list[int], steps: list[int], element_size: int, longest: int
) -> Iterator[tuple[int, int, list[int], list[int]]]:
    """Yield the stretch of memory that a block lies in, or halve one that is too long for that."""
    span = 1 + sum((size - 1) * step for size, step in zip(shape, steps, strict=True))
    length = span * element_size
    mostly_gaps = span > _MOST_SPAN_PER_ELEMENT * math.prod(shape) and length > _CHEAP_BYTES
    if length <= longest and not mostly_gaps:
        yield offset, span, shape, steps
        return
    outer = next(dimension for dimension, size in enumerate(shape) if size > 1)
    half = shape[outer] // 2
    for start, size in (0, half), (half, shape[outer] - half):
        part = [*shape[:outer], size, *shape[outer + 1 :]]
        yield from _blocks(offset + start * steps[outer], part, steps, element_size, longest)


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
