"""A tensor's statistics. Call everything here unseen by any mode, on detached tensors."""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch

from probe_agent.dump import native_statistics
from probe_agent.dump.elements import NO_STATISTICS, Element, not_finite
from probe_agent.pytorch import devices
from probe_agent.pytorch.hooks.gradients import copy_to_host
from probe_proto.call import memory_order
from probe_proto.torch_values import to_torch

Sizes = tuple[int, ...]
# A piece stays in the CPU's cache for all its passes, and its float32 sums stay short.
_PIECE = 1 << 17
_NARROW_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_WIDTHS = {torch.float32: 4, torch.bfloat16: 2}
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
# Beyond these, squares leave the range of float32.
_SMALLEST, _LARGEST = 1e-15, 1e15


def measure(tensor: torch.Tensor) -> Element:
    if not (count := tensor.numel()):
        return dict(NO_STATISTICS)
    if not tensor.is_cpu:
        if (found := _on_device(tensor, count)) is not None:
            return found
        tensor = on_host(tensor)
    if tensor.dtype == torch.bool or tensor.dtype in _INTEGERS:
        return _of_integers(tensor, count)
    if tensor.dtype in _NARROW_FLOATS and (found := _in_float32(tensor, count)) is not None:
        return found
    return _in_float64(tensor, count)


def measure_in_place(tensor: torch.Tensor, shape: Sizes, strides: Sizes) -> Element | None:
    """Read a plain strided host tensor's memory as it lies, which runs no operator.

    Return None for other dtypes, and if that memory has gaps or may be gone.
    """
    library, width = native_statistics.library(), _WIDTHS.get(tensor.dtype)
    if not (library and width) or tensor.is_neg() or tensor.storage_offset():
        return None
    if (count := _count_if_dense(shape, strides)) and (address := tensor.data_ptr()):
        return _from_totals(library.measure([(address, count)], width), count)
    return None


@lru_cache(maxsize=4096)
def _count_if_dense(shape: Sizes, strides: Sizes) -> int:
    count = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size != 1 and stride != count:
            return 0
        count *= size
    return count


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """Return the same values, contiguous in memory that holds nothing else."""
    if not tensor.is_cpu:
        return to_torch(copy_to_host(tensor))
    if (
        tensor.is_contiguous()
        and tensor.untyped_storage().nbytes() == tensor.numel() * tensor.element_size()
        and not (tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor())
    ):
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)


def _on_device(tensor: torch.Tensor, count: int) -> Element | None:
    """Measure on the device, and copy only four numbers. Return None if the host has to do it."""
    if devices.saturates(tensor.device.type):
        return None
    try:
        if tensor.dtype == torch.bool or tensor.dtype in _INTEGERS:
            return _of_integers(tensor, count)
        if tensor.dtype not in _NARROW_FLOATS:
            return None
        extremes = [extreme.float() for extreme in (tensor.amin(), tensor.amax())]
        total = tensor.sum(dtype=torch.float32)
        norm = torch.linalg.vector_norm(tensor, dtype=torch.float32)
        low, high, total_value, norm_value = torch.stack([*extremes, total, norm]).tolist()
    except RuntimeError:  # The device is out of memory, or lacks the kernel.
        return None
    return _if_in_range(low, high, total_value / count, norm_value)


def _of_integers(tensor: torch.Tensor, count: int) -> Element:
    if tensor.dtype == torch.bool:
        true = int(tensor.count_nonzero())
        return {**NO_STATISTICS, "Max": true > 0, "Min": true == count, "nonzero": true}
    return {**NO_STATISTICS, "Max": tensor.amax().item(), "Min": tensor.amin().item()}


def _pieces(tensor: torch.Tensor, count: int) -> Sequence[torch.Tensor]:
    if not tensor.is_contiguous():
        tensor = tensor.permute(memory_order(tensor.stride()))
    flat = tensor.ravel()
    if count <= _PIECE:
        return (flat,)
    return flat.split_with_sizes([min(_PIECE, count - at) for at in range(0, count, _PIECE)])


def _from_totals(totals: native_statistics.Totals, count: int) -> Element | None:
    low, high, total, squares, *counts = totals
    if any(counts):
        kinds = zip(("nan", "posinf", "neginf"), counts, strict=True)
        return not_finite(low, high, {kind: int(number) for kind, number in kinds if number})
    return _if_in_range(low, high, total / count, math.sqrt(squares))


def _in_float32(tensor: torch.Tensor, count: int) -> Element | None:
    # Autograd's lazy zeros have no memory.
    if (library := native_statistics.library()) and tensor.data_ptr() and not tensor.is_neg():
        pieces = (piece.float() for piece in _pieces(tensor, count))
        return _from_totals(library.measure(((p.data_ptr(), p.numel()) for p in pieces), 4), count)
    low, high, total, squares = math.inf, -math.inf, 0.0, 0.0
    narrower = tensor.dtype != torch.float32
    for piece in _pieces(tensor, count):
        piece = piece.float() if narrower else piece
        total += piece.sum().item()
        if not math.isfinite(total):
            return _masked(tensor, count) if total == -math.inf else None
        least, most = piece.aminmax()
        low, high = min(low, least.item()), max(high, most.item())
        squares += piece.dot(piece).item()
    return _if_in_range(low, high, total / count, math.sqrt(squares))


def _masked(tensor: torch.Tensor, count: int) -> Element | None:
    """Measure a tensor with -inf and no NaN or +inf, such as the large attention scores."""
    low, high, hidden = math.inf, -math.inf, 0
    for piece in _pieces(tensor, count):
        if not (most := piece.amax().item()) < math.inf:
            return None
        flipped = piece.float().nan_to_num(neginf=math.inf)
        low, high = min(low, flipped.amin().item()), max(high, most)
        # Faster than counting a comparison's bools, and exact for a piece's length.
        hidden += int(flipped.mul_(0).nan_to_num_(nan=1).sum().item())
    return not_finite(low, high, {"neginf": hidden}) if hidden else None


def _if_in_range(low: float, high: float, mean: float, norm: float) -> Element | None:
    size = max(-low, high)
    if not math.isfinite(mean + norm) or not (size == 0 or _SMALLEST < size < _LARGEST):
        return None
    return {"Max": high, "Min": low, "Mean": mean, "Norm": norm}


def _in_float64(tensor: torch.Tensor, count: int) -> Element:
    """Measure the slow way: for masks, NaNs, extreme values and the rarer dtypes."""
    low, high, mean, norm = math.inf, -math.inf, 0.0, 0.0
    counts = {"nan": 0, "posinf": 0, "neginf": 0}
    for piece in _pieces(tensor, count):
        piece = piece.to(torch.complex128).abs() if piece.is_complex() else piece.double()
        if not math.isfinite(piece.sum().item()):
            for kind, found in zip(counts, (piece != piece, piece == math.inf), strict=False):
                counts[kind] += int(found.count_nonzero())
            counts["neginf"] += int((piece == -math.inf).count_nonzero())
        low = min(low, piece.nan_to_num(math.inf, math.inf, math.inf).amin().item())
        high = max(high, piece.nan_to_num(-math.inf, -math.inf, -math.inf).amax().item())
        if not any(counts.values()) and (scale := max(-low, high)) > 0:
            piece = piece / scale
            mean += piece.sum().item() / count * scale
            norm = math.hypot(norm, math.sqrt(torch.dot(piece, piece).item()) * scale)
    if not any(counts.values()):
        return {"Max": high, "Min": low, "Mean": mean, "Norm": norm}
    return not_finite(low, high, {kind: number for kind, number in counts.items() if number})
