"""What a reduction should give at each position of a sketch, and how far an honest one may be off.

An honest sum adds in any order, and rounds each partial sum to the tensor's own format. Whatever
the order, its k-th smallest partial sum has at most k + 1 terms, which bounds each rounding. So no
honest result is outside the allowance of an element. A bucket's sum is of such errors under random
signs, which Hoeffding's inequality bounds by a multiple of their norm.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from probe_proto.collectives import Sketch
from probe_proto.errors import WireError
from probe_proto.formats import FLOAT32, FLOAT64, FORMATS, NumberFormat
from probe_server.replay.skip_reasons import NotJudged
from probe_server.verdict.collectives.rows import UNLIKE_TENSORS

Array: TypeAlias = "np.ndarray[Any, Any]"
SUMS = ("sum", "avg", "premul_sum")
_NORMS_OF_ERROR = 8.0  # Beyond it lies a chance of 2 exp(-32).
_EXACT: dict[str, np.ufunc] = {
    "sum": np.add, "product": np.multiply, "min": np.minimum, "max": np.maximum,
    "band": np.bitwise_and, "bor": np.bitwise_or, "bxor": np.bitwise_xor,
}  # fmt: skip


@dataclass
class Reference:
    """The expected values of one array of a sketch."""

    terms: Array  # A line for each rank, scaled as it enters the result.
    values: Array
    allowed: Array  # Infinite where any result is honest.
    may_overflow: Array | bool = False  # Where a result that is not finite is honest.
    largest: float = math.inf  # A chip that saturates gives this for an infinity.
    mask: int = -1  # The bits of an integer that count.

    def errors(self, got: Array) -> Array:
        """Return each error over its allowance."""
        if got.shape != self.values.shape:
            raise NotJudged(UNLIKE_TENSORS)
        if self.values.dtype.kind != "f":
            return np.where((got ^ self.values) & self.mask, math.inf, 0.0)
        error = np.abs(got - self.values)
        ratios = np.where(error == 0, 0.0, np.nan_to_num(error / self.allowed, nan=math.inf))
        is_beyond = ~(np.abs(got) < self.largest)
        excused = is_beyond & (self.may_overflow | ~np.isfinite(self.values))
        return np.where(excused | np.isinf(self.allowed), 0.0, ratios)


def array(data: bytes, dtype: str) -> Array:
    if len(data) % 8:
        raise WireError("an array of a sketch is cut short")
    return np.frombuffer(data, "<f8" if dtype in FORMATS else "<i8")


def of_sample(
    inputs: Sequence[Sketch], reduction: str, factors: Array, number: NumberFormat | None
) -> Reference:
    """`number` is the format that it rounds to, unless it is of integers."""
    dtype = inputs[0].dtype
    terms = _stacked([each.sample for each in inputs], dtype)
    if number is None:
        return _of_integers(terms, reduction, dtype)
    if reduction in SUMS:
        return _of_sum(terms, factors, number)
    if reduction == "product":
        return _of_product(terms, number)
    if reduction not in ("min", "max"):
        raise NotJudged(f"the reduction {reduction[:40]} of {dtype} has no reference")
    values = _EXACT[reduction].reduce(terms)
    # Backends differ in whether a NaN wins, and some flush the smallest numbers.
    allowed = np.where(np.isnan(values), math.inf, _flushed(values, number))
    return Reference(terms, values, allowed, largest=number.largest)


def of_sums(inputs: Sequence[Sketch], reduction: str, factors: Array) -> Reference | None:
    """Return the reference for the buckets' sums, if each rank has made them."""
    first = inputs[0]
    if not all(each.sums for each in inputs):
        return None
    sums = _stacked([each.sums for each in inputs], first.dtype)
    if (number := FORMATS.get(first.dtype)) is None:
        return _of_integers(sums, reduction, first.dtype)
    ranks, buckets = sums.shape
    root = math.sqrt(max(first.elements / max(buckets - 1, 1), 1))  # Of a bucket's elements.
    own = FLOAT32 if max(each.unit for each in inputs) > FLOAT64.unit else FLOAT64
    norms = _stacked([each.norms for each in inputs], first.dtype)
    norms = norms + root * math.sqrt(own.smallest_normal)  # Their squares may have underflowed.
    partial = _largest_sums(norms * np.abs(factors)) * _growth(ranks, number)
    roundings = partial[1:].sum(0) + (0 if _scale_exactly(factors) else 2 * partial[-1])
    norm_of_error = (number.unit + FLOAT64.unit) * roundings + 2 * ranks * root * number.floor
    of_sketches = 2 * root * own.unit * partial[-1]
    allowed = min(root, _NORMS_OF_ERROR) * (norm_of_error + of_sketches)
    terms = sums * factors
    values = terms.sum(0)
    allowed = np.where(np.isfinite(values + allowed), allowed, math.inf)
    may_overflow = np.maximum(partial[-1], 2 * norms.sum(0)) > number.largest
    return Reference(terms, values, allowed, may_overflow)


def _stacked(arrays: Sequence[bytes], dtype: str) -> Array:
    if len(set(map(len, arrays))) > 1:
        raise NotJudged(UNLIKE_TENSORS)
    return array(b"".join(arrays), dtype).reshape(len(arrays), len(arrays[0]) // 8)


def _of_integers(terms: Array, reduction: str, dtype: str) -> Reference:
    if dtype == "bool" and reduction == "sum":
        reduction = "max"
    if reduction not in _EXACT:
        raise NotJudged(f"the reduction {reduction[:40]} of {dtype[:40]} has no reference")
    ordered = terms.view(np.uint64) if dtype == "uint64" else terms
    values = _EXACT[reduction].reduce(ordered).view(np.int64)
    bits = re.fullmatch(r"u?int(8|16|32)", dtype)
    mask = (1 << int(bits[1])) - 1 if bits else -1
    return Reference(terms, values, np.zeros(values.shape), mask=mask)


def _of_sum(inputs: Array, factors: Array, number: NumberFormat) -> Reference:
    terms, ranks = inputs * factors, len(inputs)
    values, unit, growth = terms.sum(0), number.unit + FLOAT64.unit, _growth(ranks, number)
    above, below = (_largest_sums(np.maximum(sign * terms, 0)) for sign in (1, -1))
    partial = np.maximum(above, below) * growth
    if _scale_exactly(factors):
        allowed = unit * _binade(partial[1:-1]).sum(0)
        allowed += unit * _binade(np.abs(values) + allowed) * (ranks > 1)
    else:  # A factor is rounded, and so is each product, before the sum or after it.
        allowed = unit * (partial[1:-1].sum(0) + 2 * growth * np.abs(terms).sum(0))
        allowed += unit * (np.abs(values) + allowed)
    allowed = allowed + 2 * ranks * number.floor
    may_overflow = partial[-1] / min(np.abs(factors).min(), 1) >= number.largest
    is_finite = np.isfinite(inputs).all(0)
    allowed = np.where(is_finite, np.where(may_overflow, math.inf, allowed), 0.0)
    return Reference(terms, values, allowed, may_overflow, number.largest)


def _of_product(terms: Array, number: NumberFormat) -> Reference:
    values, ranks = terms.prod(0), len(terms)
    highest = np.maximum(np.abs(terms), 1).prod(0) * _growth(ranks, number)
    relative = math.expm1(min((ranks - 1) * (number.unit + FLOAT64.unit), 700))
    allowed = relative * np.abs(values) + ranks * number.floor * highest
    return Reference(terms, values, np.where(highest < number.largest, allowed, math.inf))


def _largest_sums(sizes: Array) -> Array:
    """Return in line k the largest sum of k + 1 of each column's values, which are not negative."""
    sums: Array = np.sort(sizes, 0)[::-1].cumsum(0)
    return sums


def _growth(ranks: int, number: NumberFormat) -> float:
    """By how much earlier roundings can enlarge a partial sum. None is more than its addend."""
    return min(1 + 2 * max(ranks - 2, 0) * number.unit, 2.0)


def _binade(sizes: Array) -> Array:
    """Return the power of two at or below each. Half an ulp is that times the unit roundoff."""
    return np.where(sizes > 0, np.ldexp(0.5, np.frexp(sizes)[1]), 0.0)


def _scale_exactly(factors: Array) -> bool:
    return bool((np.abs(np.frexp(factors)[0]) == 0.5).all())


def _flushed(values: Array, number: NumberFormat) -> Array:
    return np.where(np.abs(values) < number.floor, number.floor, 0.0)
