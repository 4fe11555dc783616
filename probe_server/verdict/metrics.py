"""msprobe's figures for one output. They describe it; the verdict does not depend on them."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from probe_server.replay import formats
from probe_server.verdict.outcome import Metrics

_CHUNK = 1 << 15  # Temporaries of this size stay in the cache.


class MetricLimits(NamedTuple):
    """msprobe's thresholds for one dtype."""

    small: float  # Values up to here are judged by their absolute error.
    relative: float
    absolute: float
    benchmark_absolute: float
    ulps: float
    guard: float  # Added to the divisor of a relative error.


_SINGLE = MetricLimits(2.0**-20, 2.0**-20, 2.0**-30, 2.0**-30, 32, 2.0**-52)
_LIMITS = {
    torch.float16: MetricLimits(2.0**-10, 2.0**-10, 2.0**-16, 1e-16, 1, 2.0**-52),
    # msprobe's absolute limit is 1e-16, which fails every small value for its ordinary rounding.
    torch.bfloat16: MetricLimits(2.0**-10, 2.0**-8, 2.0**-18, 1e-16, 1, 2.0**-8),
}


class ErrorTotals(NamedTuple):
    """The counts, sums and maxima that the figures follow from. native/comparison.h repeats it.

    An element that is NaN or infinite on either side counts only in `size`, `non_finite` and the
    last two.
    """

    size: float = 0
    products: float = 0
    actual_squares: float = 0
    expected_squares: float = 0
    non_finite: float = 0
    non_finite_wrong: float = 0
    off_hundredth: float = 0
    off_thousandth: float = 0
    off_ten_thousandth: float = 0
    above: float = 0  # The correctly rounded result.
    below: float = 0
    normal: float = 0  # Neither small nor non-finite.
    small_off: float = 0
    small_failing: float = 0
    squared_errors: float = 0
    relative: float = 0
    relative_failing: float = 0
    ulps: float = 0
    ulps_failing: float = 0
    max_error: float = 0
    max_relative: float = 0
    max_ulps: float = 0
    actual_non_finite: float = 0
    max_actual: float = 0  # The largest finite magnitude.

    @property
    def unequal(self) -> float:
        return self.above + self.below + self.non_finite_wrong

    def joined(self, other: "ErrorTotals") -> "ErrorTotals":
        pairs = zip(self._fields, self, other, strict=True)
        return ErrorTotals(
            *(max(a, b) if name.startswith("max_") else a + b for name, a, b in pairs)
        )


def limits_of(dtype: torch.dtype) -> MetricLimits:
    return _LIMITS.get(dtype, _SINGLE)


def measure(actual: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> Metrics:
    """Return the figures. `expected` is widened, and `dtype` is what the device returned."""
    return from_totals(plain_totals(actual, expected, dtype))


def plain_totals(actual: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> ErrorTotals:
    totals = ErrorTotals()
    chunks = (side.reshape(-1).split(_CHUNK) for side in (actual, expected))
    for a, r in zip(*chunks, strict=True):
        sides = [a.cpu(), r.cpu(), formats.rounded(r.cpu(), dtype)]
        if a.is_complex():
            sides = [torch.view_as_real(side.resolve_conj()).flatten() for side in sides]
        with np.errstate(all="ignore"):
            arrays = (side.double().numpy(force=True) for side in sides)
            totals = totals.joined(_of_chunk(dtype, *arrays))
    return totals


def _of_chunk(dtype: torch.dtype, a: Any, r: Any, nearest: Any) -> ErrorTotals:
    def count(marks: Any) -> int:
        return int(np.count_nonzero(marks))

    limits, elements, wrong = limits_of(dtype), a.size, 0
    finite = np.isfinite(a)
    actual_non_finite, max_actual = a.size - count(finite), np.abs(a).max(initial=0, where=finite)
    finite &= np.isfinite(nearest)
    if not finite.all():
        wrong = count(~finite & (a != nearest) & ~(np.isnan(a) & np.isnan(nearest)))
        a, r, nearest = a[finite], r[finite], nearest[finite]
    error, size = np.abs(a - r), np.abs(r)
    relative = error / (size + limits.guard)
    small = size <= limits.small
    normal_relative, normal_error = np.where(small, 0, relative), error * ~small
    ulps = error
    if formats.is_inexact(dtype):
        number = formats.number_format(dtype)
        binade = np.maximum(size, number.smallest_normal).view(np.int64) & (0x7FF << 52)
        ulps = error / (binade.view(np.float64) * (2 * number.unit))
    return ErrorTotals(
        size=elements,
        products=float(np.einsum("i,i", a, r)),
        actual_squares=float(np.einsum("i,i", a, a)),
        expected_squares=float(np.einsum("i,i", r, r)),
        non_finite=elements - a.size,
        non_finite_wrong=wrong,
        off_hundredth=count(relative >= 1e-2),
        off_thousandth=count(relative >= 1e-3),
        off_ten_thousandth=count(relative >= 1e-4),
        above=count(a > nearest),
        below=count(a < nearest),
        normal=a.size - count(small),
        small_off=count(small & (error > limits.benchmark_absolute)),
        small_failing=count(small & (error > limits.absolute)),
        squared_errors=float(np.einsum("i,i", normal_error, normal_error)),
        relative=float(normal_relative.sum()),
        relative_failing=count(normal_relative > limits.relative),
        ulps=float(ulps.sum()),
        ulps_failing=count(ulps > limits.ulps),
        max_error=float(error.max(initial=0)),
        max_relative=float(normal_relative.max(initial=0)),
        max_ulps=float(ulps.max(initial=0)),
        actual_non_finite=actual_non_finite,
        max_actual=float(max_actual),
    )


def from_totals(totals: ErrorTotals) -> Metrics:
    def rate(part: float, among: float) -> float:
        return part / among if among else 0.0

    size, wrong = totals.size, totals.non_finite_wrong
    if not totals.max_error and not totals.unequal:
        return Metrics()
    small = size - totals.normal - totals.non_finite
    lengths = math.sqrt(totals.actual_squares) * math.sqrt(totals.expected_squares)
    cosine = float(totals.actual_squares == totals.expected_squares)  # Zero, or too large.
    if 0 < lengths < math.inf:
        cosine = max(-1.0, min(1.0, totals.products / lengths))
    return Metrics(
        cosine=cosine,
        max_error=math.inf if wrong else totals.max_error,
        within_hundredth=(size - totals.off_hundredth - wrong) / size,
        within_thousandth=(size - totals.off_thousandth - wrong) / size,
        within_ten_thousandth=(size - totals.off_ten_thousandth - wrong) / size,
        unequal=totals.unequal / size,
        balance=abs(totals.above - totals.below) / size,
        rmse=math.sqrt(rate(totals.squared_errors, totals.normal)),
        small_values_off=rate(totals.small_off, small),
        max_relative=float(totals.max_relative),
        mean_relative=rate(totals.relative, totals.normal),
        non_finite_failing=rate(wrong, totals.non_finite),
        relative_failing=rate(totals.relative_failing, totals.normal),
        absolute_failing=rate(totals.small_failing, small),
        max_ulp=float(totals.max_ulps),
        mean_ulp=rate(totals.ulps, size - totals.non_finite),
        ulp_failing=(totals.ulps_failing + wrong) / size,
    )
