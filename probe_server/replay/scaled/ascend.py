"""How torch_npu names quantised dtypes, and how CANN's kernels store factors and scales."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from probe_proto.call import leaves
from probe_proto.torch_values import dtype_name
from probe_server.replay import codes
from probe_server.replay.codes import Code
from probe_server.replay.scaled import product
from probe_server.replay.scaled.product import MX_BLOCK, Factors
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged

# PyTorch's own numbers for dtypes, then from 256 on those of Ascend's runtime.
_CODES = {
    0: codes.UINT8, 1: codes.INT8, 12: codes.INT8, 13: codes.UINT8, 16: codes.INT4, 23: codes.E5M2,
    24: codes.E4M3, 44: codes.E8M0, 45: codes.E2M1, 258: codes.INT8, 260: codes.UINT8,
    285: codes.INT4, 290: codes.HIFLOAT8, 291: codes.E5M2, 292: codes.E4M3, 293: codes.E8M0,
    296: codes.E2M1, 297: codes.E1M2,
}  # fmt: skip
_WIDE = {
    3: torch.int32, 5: torch.float16, 6: torch.float32, 15: torch.bfloat16,
    256: torch.float32, 257: torch.float16, 259: torch.int32, 283: torch.bfloat16,
}  # fmt: skip
_NUMBERS = {
    "uint8": 0, "int8": 1, "int32": 3, "qint8": 12, "quint8": 13, "qint32": 14, "quint4x2": 16,
    "float8_e5m2": 23, "float8_e4m3fn": 24,
}  # fmt: skip
FLOAT4_IN_FLOAT32 = replace(codes.E2M1, dtype=torch.float32)
INT32 = (3, 14, 259)  # Where it is asked of a quantiser, it mostly holds eight int4.
BLOCK = 128
_SCALE_BITS = -(1 << 13)  # The matrix unit reads the first 19 bits of a float32 scale.
_OFFSET_SHIFT, _OFFSET_LIMIT, _SIGNED_OUTPUT = 37, 256, 1 << 46


def numbered(leaf: Any) -> Any:
    """A whole API gives a dtype by name, where its kernel gets a number."""
    return _NUMBERS.get(dtype_name(leaf), leaf) if isinstance(leaf, torch.dtype) else leaf


def code_of(dtype: int | torch.dtype | None) -> Code:
    code = codes.INT8 if dtype is None else _CODES.get(numbered(dtype))
    if code is None:
        raise NotJudged(f"the reference does not cover quantising to or from the dtype {dtype}")
    return code


def output_of(number: int | torch.dtype | None, default: torch.dtype) -> torch.dtype | Code:
    if number is None or isinstance(number, torch.dtype):
        return number or default
    return _WIDE.get(number) or code_of(number)


def code_in(factor: Tensor, number: int | torch.dtype | None) -> Code | None:
    """Return the code of a quantised factor, or None if it has 16-bit floats."""
    if isinstance(number, int) and number not in _WIDE:
        code = code_of(number)
        return replace(code, dtype=factor.dtype) if code.bits == 4 else code
    by_dtype = {torch.int32: codes.INT4, torch.uint8: codes.E2M1, torch.float32: FLOAT4_IN_FLOAT32}
    return by_dtype.get(factor.dtype) or codes.of_dtype(factor.dtype)


def unpacked(factor: Tensor, code: Code | None, dim: int = -1) -> Tensor:
    if code is None or code is codes.of_dtype(factor.dtype):
        return product.numbers(factor)
    return code.decode(factor, dim)


def packed_along(weight: Tensor, code: Code | None, terms: int) -> int:
    """Return the dimension that a weight is packed along: -2 if it was transposed afterwards."""
    return -2 if code and weight.shape[-2] * code.per_element == terms else -1


def packing(**factors: tuple[int, Code | None]) -> dict[str, tuple[int, Code]]:
    return {name: (dim, code) for name, (dim, code) in factors.items() if code and code.bits == 4}


def shortened(scale: Tensor) -> Tensor:
    return (scale.float().view(torch.int32) & _SCALE_BITS).view(torch.float32)


def whole_offset(offset: Tensor) -> Tensor:
    return offset.round().clamp(-_OFFSET_LIMIT, _OFFSET_LIMIT - 1)


def as_parameters(scale: Tensor, offset: Tensor | None) -> Tensor:
    """Return the 64 bits in which the matrix unit takes a scale and an offset."""
    bits = shortened(scale).view(torch.int32).long() & 0xFFFFFFFF | _SIGNED_OUTPUT
    if offset is None:
        return bits
    return bits | whole_offset(offset).long() % (2 * _OFFSET_LIMIT) << _OFFSET_SHIFT


def offset_in(parameters: Tensor) -> Tensor:
    field = parameters.view(torch.int64) >> _OFFSET_SHIFT
    return ((field + _OFFSET_LIMIT) % (2 * _OFFSET_LIMIT) - _OFFSET_LIMIT).float()


def has_parameters(scale: Tensor | None) -> bool:
    return scale is not None and scale.element_size() == 8 and not scale.is_floating_point()


def is_mx(scale: Tensor | None) -> bool:
    return scale is not None and scale.element_size() == 1


def scale_values(scale: Tensor) -> Tensor:
    if has_parameters(scale):
        return shortened(scale.view(torch.int64).int().view(torch.float32))
    return codes.E8M0.decode(scale) if is_mx(scale) else scale


def left_scale(scale: Tensor | None) -> Tensor | None:
    """Return it as [rows, blocks of terms]. MX has the scales of two blocks side by side."""
    if scale is None:
        return None
    if is_mx(scale) and scale.dim() > 2 and scale.shape[-1] == 2:
        return scale_values(scale).flatten(-2)
    return scale_values(scale) if scale.dim() > 1 else scale_values(scale).reshape(-1, 1)


def right_scale(scale: Tensor | None) -> Tensor | None:
    """Return it as [blocks of terms, columns]."""
    if scale is None:
        return None
    if is_mx(scale) and scale.dim() > 2 and scale.shape[-1] == 2:
        return scale_values(scale).mT.flatten(-3, -2)
    return scale_values(scale) if scale.dim() > 1 else scale_values(scale).reshape(1, -1)


def blocks(given: Sequence[int] | None, *scales: Tensor | None) -> list[int]:
    """Return the sizes of a block of rows, columns and terms, where the call leaves them out."""
    in_blocks = scales[0] is not None and scales[0].dim() > 1 and scales[0].shape[-1] > 1
    # Where only the weight has blocks of terms, they may be of any size.
    usual = BLOCK, BLOCK, MX_BLOCK if any(map(is_mx, scales)) else BLOCK if in_blocks else 0
    return [size or own for size, own in zip(given or (0, 0, 0), usual, strict=True)]


def as_multiplied(factors: Factors, observed: Any) -> Factors:
    """The matrix unit may apply scales that are for a whole tensor, as one short float."""
    left, right = factors.left_scale, factors.right_scale
    left = torch.ones(1, 1, dtype=torch.float32) if left is None else left
    if right is None or right.numel() * left.numel() != 1 or not left.any():
        return factors
    merged = shortened(left.float() * right.float()).double() / left
    return product.best_fitting([factors, replace(factors, right_scale=merged)], observed)


def splits_in_place(x: str, weight: str) -> Callable[[Arguments], tuple[str, ...]]:
    """Beside int4 weights the kernel splits each int8 where it lies, as op-plugin's tests say."""

    def overwrites(a: Arguments) -> tuple[str, ...]:
        dtypes = [getattr(next(leaves(a[key]), None), "dtype", None) for key in (x, weight)]
        return (x,) if dtypes == [torch.int8, torch.int32] else ()

    return overwrites
