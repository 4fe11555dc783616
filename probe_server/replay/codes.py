"""The number formats of 8 bits and fewer, as tables of the exact numbers that their bits mean."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from probe_server.replay.skip_reasons import NotJudged

# How far towards the next larger number, and towards the next smaller, a value may lie.
_REACH = {
    **dict.fromkeys(("rint", "round"), (0.5, 0.5)),
    "floor": (1.0, 0.0),
    "ceil": (0.0, 1.0),
    "hybrid": (1.0, 1.0),  # HiFloat8's, which picks a neighbour by the bits that it drops.
}
_TRUNCATION = "trunc"


@dataclass(frozen=True, eq=False)
class Code:
    """A format, and the dtype of the tensors that hold it. The lowest bits hold the first."""

    name: str
    dtype: torch.dtype
    bits: int
    meaning: Callable[[int], float]

    @property
    def per_element(self) -> int:
        return self.dtype.itemsize * 8 // self.bits

    @cached_property
    def table(self) -> Tensor:
        """The number for each pattern of bits. bfloat16 holds them all."""
        numbers = [self.meaning(pattern) for pattern in range(1 << self.bits)]
        return torch.tensor(numbers, dtype=torch.float64).bfloat16()

    @cached_property
    def steps(self) -> Tensor:
        """Its finite numbers, in ascending order."""
        return torch.tensor(sorted(self._patterns), dtype=torch.float64)

    @cached_property
    def largest(self) -> float:
        return max(self._patterns)

    @cached_property
    def _patterns(self) -> dict[float, int]:
        descending = range(1 << self.bits)[::-1]  # So that zero is the positive one.
        return {n: pattern for pattern in descending if math.isfinite(n := self.meaning(pattern))}

    def holds(self, dtype: torch.dtype) -> bool:
        """Only a newer torch has a dtype of its own for some formats."""
        return dtype == self.dtype or str(dtype) == f"torch.{self.name}"

    def decode(self, stored: Tensor, dim: int = -1) -> Tensor:
        """Return the numbers in `stored`, which is packed along `dim`."""
        if self.bits == 4:
            return self._looked_up(nibbles(stored.movedim(dim, -1))).movedim(-1, dim)
        return self._looked_up(stored.view(torch.uint8))

    def encode(self, numbers: Tensor) -> Tensor:
        """Return the tensor that holds these of its `steps`, packed along the last dimension."""
        patterns = torch.tensor([p for _, p in sorted(self._patterns.items())], dtype=torch.uint8)
        found = patterns[torch.bucketize(numbers.double().contiguous(), self.steps[:-1])]
        return (packed(found) if self.bits == 4 else found).view(self.dtype)

    def _looked_up(self, patterns: Tensor) -> Tensor:
        return self.table.index_select(0, patterns.flatten().int()).view(patterns.shape)


def nibbles(stored: Tensor) -> Tensor:
    """Return the groups of 4 bits along the last dimension, the lowest first."""
    size = stored.shape[-1] * stored.element_size() * 2
    data = stored.flatten().contiguous().view(torch.uint8)
    return torch.stack([data & 15, data >> 4], -1).view(*stored.shape[:-1], size)


def packed(patterns: Tensor) -> Tensor:
    """Undo `nibbles`, as far as the bytes."""
    return (patterns[..., ::2] | patterns[..., 1::2] << 4).contiguous()


class Quantised(NamedTuple):
    """The declaration of an output that is rounded to a `Code`.

    The reference gives its values before that rounding and saturation, unpacked. A NaN there stands
    for a value that is not specified.
    """

    code: Code
    rounding: str = "rint"
    # The most that a kernel's own arithmetic may move each value, where its source shows that.
    # By default it is estimated as for any other output.
    slack: Callable[[], Tensor] | None = None

    def nearest(self, values: Tensor) -> Tensor:
        """Return `values` rounded."""
        upper = _bounds(self.code, self.rounding)[1][:-1]
        numbers = values.nan_to_num(0).contiguous()
        return self.code.steps[torch.bucketize(numbers, upper, right=self.rounding == "floor")]

    def distance(self, actual: Tensor, values: Tensor) -> Tensor:
        """Return how far each of `values` is from any that is rounded to the number in `actual`."""
        actual, largest = actual.double().contiguous(), self.code.largest
        lower, upper = _bounds(self.code, self.rounding)
        at = torch.bucketize(actual, self.code.steps[:-1])
        gap = (values - values.clamp(lower[at], upper[at])).abs_().nan_to_num_(0, torch.inf)
        if actual.isfinite().all():
            return gap
        # A value beyond the format's range may saturate, or may not.
        overflows = (values.abs() > largest) & ~(values * actual < 0)
        return gap.masked_fill_(~actual.isfinite(), torch.inf).masked_fill_(
            ~actual.isfinite() & (overflows | values.isnan()), 0
        )


@cache
def _bounds(code: Code, rounding: str) -> tuple[Tensor, Tensor]:
    """Return the least and the greatest value that is rounded to each of the code's steps."""
    steps, endless = code.steps, torch.tensor([torch.inf], dtype=torch.float64)
    if rounding == _TRUNCATION:
        up, down = (steps[:-1] >= 0).double(), (steps[1:] <= 0).double()
    elif rounding in _REACH:
        up, down = (torch.tensor(reach) for reach in _REACH[rounding])
    else:
        raise NotJudged("the reference does not know its mode of rounding")
    lower, upper = steps[1:] - steps.diff() * down, steps[:-1] + steps.diff() * up
    return torch.cat([-endless, lower]), torch.cat([upper, endless])


def _integer(bits: int) -> Callable[[int], float]:
    return lambda pattern: pattern - (pattern >> (bits - 1) << bits)


def _as_torch(dtype: torch.dtype) -> Callable[[int], float]:
    return lambda pattern: float(torch.tensor(pattern, dtype=torch.uint8).view(dtype).float())


def _float4(*sizes: float) -> Callable[[int], float]:
    return lambda pattern: -sizes[pattern - 8] if pattern > 7 else sizes[pattern]


def _hifloat8(pattern: int) -> float:
    """After the sign, a prefix gives the exponent's width. The fraction has the bits left over.

    The exponent is a sign and a magnitude, whose leading one is not stored.
    """
    sign, body = -1.0 if pattern > 127 else 1.0, pattern & 127
    if body < 8:  # The powers of two below the normal numbers.
        return sign * 2.0 ** (body - 23) if body else math.nan if sign < 0 else 0.0
    if body == 0b1101111:
        return sign * math.inf
    width = body // 32 + 1 if body >= 32 else body // 16
    fraction_bits = min(3, 5 - width)
    field, fraction = divmod(body % (1 << width + fraction_bits), 1 << fraction_bits)
    exponent = 0
    if width:
        is_negative, rest = divmod(field, 1 << width - 1)
        exponent = (rest + (1 << width - 1)) * (-1 if is_negative else 1)
    return sign * math.ldexp(1 + fraction / (1 << fraction_bits), exponent)


def _native(name: str) -> Code:
    return Code(name, getattr(torch, name), 8, _as_torch(getattr(torch, name)))


INT8, UINT8 = _native("int8"), _native("uint8")
E4M3, E5M2 = _native("float8_e4m3fn"), _native("float8_e5m2")
INT4 = Code("int4", torch.int32, 4, _integer(4))
E2M1 = Code("float4_e2m1", torch.uint8, 4, _float4(0, 0.5, 1, 1.5, 2, 3, 4, 6))
E1M2 = Code("float4_e1m2", torch.uint8, 4, _float4(*(n / 4 for n in range(8))))
E8M0 = Code("float8_e8m0fnu", torch.uint8, 8, lambda p: 2.0 ** (p - 127) if p < 255 else math.nan)
HIFLOAT8 = Code("hifloat8", torch.uint8, 8, _hifloat8)


@cache
def of_dtype(dtype: torch.dtype) -> Code | None:
    """Return the code that one of torch's own dtypes of 8 bits is, or None for a wider dtype."""
    known = next((code for code in (INT8, UINT8, E4M3, E5M2, E8M0) if code.holds(dtype)), None)
    is_8_bit_float = dtype.is_floating_point and dtype.itemsize == 1
    return known or (_native(str(dtype).removeprefix("torch.")) if is_8_bit_float else None)
