"""The free benchmark's operations on PyTorch's tensors."""

from typing import Any

import torch

from probe_proto.torch_precision import precision_flags

_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_PARTS = {torch.complex64: "float32", torch.complex128: "float64"}
# Some kernels add in another order when their data is aligned differently.
_ALIGNMENT = 64


class TorchTensors:
    """Implements `free_benchmark.rehearsal.Tensors`."""

    def format(self, tensor: torch.Tensor) -> str:
        return _PARTS.get(tensor.dtype) or str(tensor.dtype).removeprefix("torch.")

    def values(self, tensor: torch.Tensor, beside: torch.Tensor) -> torch.Tensor:
        place = beside.device
        # Such a chip has no infinity, and our arithmetic must not raise its overflow flag.
        if place.type == "npu" and precision_flags("npu").get("saturation") == "true":
            place = torch.device("cpu")
        narrow = self.format(beside) in ("float16", "bfloat16", "float32")
        if narrow:
            return _real(tensor).float().to(place)
        return _real(tensor).cpu().double()

    def where(self, condition: Any, chosen: Any, other: Any) -> torch.Tensor:
        return torch.where(condition, chosen, other)

    def identical(self, one: torch.Tensor, other: torch.Tensor) -> bool:
        one, other = _real(one), _real(other)
        if one.dtype != other.dtype:
            return not one.numel()
        other = other.to(one.device)
        return torch.equal(one, other) or bool(((one == other) | one.isnan() & other.isnan()).all())

    def scaled(self, tensor: torch.Tensor, factor: float, seed: int | None = None) -> torch.Tensor:
        parts = _real(tensor)
        chosen = _movable(parts)
        if seed is not None:
            generator = torch.Generator().manual_seed(seed)
            coins = torch.empty(parts.shape, dtype=torch.bool, device="cpu")
            coins.bernoulli_(generator=generator).view(-1)[:1] = True
            chosen &= coins.to(parts.device)
        return _like(tensor, torch.where(chosen, parts * factor, parts))

    def flipped(self, tensor: torch.Tensor) -> torch.Tensor:
        parts = _real(tensor)
        bits = parts.view(_BITS[parts.element_size()]) ^ 1
        return _like(tensor, torch.where(_movable(parts), bits.view(parts.dtype), parts))

    def swapped(self, tensor: torch.Tensor) -> torch.Tensor:
        result = tensor.clone()
        if tensor.numel() > 1:
            depth = min(tensor.dim(), 2)
            first, last = (0,) * depth, (-1,) * depth
            result[first], result[last] = tensor[last], tensor[first]
        return result


def exact_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Copy the strides and the alignment too, so that the same kernel runs in the same way."""
    tensor = tensor.detach()
    offset = int(tensor.storage_offset())
    lead = offset % _ALIGNMENT
    if not tensor.numel() or (tensor.is_contiguous() and not lead):
        return tensor.clone()
    sizes, strides = tensor.shape, tensor.stride()
    extent = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    memory = tensor.as_strided((lead + extent,), (1,), offset - lead).clone()
    return memory.as_strided(sizes, strides, lead).detach()


def _real(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach().resolve_conj().resolve_neg()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _like(tensor: torch.Tensor, parts: torch.Tensor) -> torch.Tensor:
    return torch.view_as_complex(parts.contiguous()) if tensor.is_complex() else parts


def _movable(parts: torch.Tensor) -> torch.Tensor:
    """Past 1, a probability would trip an assertion in the kernel, which ends a CUDA process."""
    info, size = torch.finfo(parts.dtype), parts.abs()
    return (size > info.smallest_normal) & (size < info.max / 2) & (size != 1)
