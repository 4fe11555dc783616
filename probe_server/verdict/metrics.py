"""msprobe's figures for one output. They describe it; the verdict does not depend on them."""

import math
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch

from probe_server.replay import formats
from probe_server.verdict.outcome import Metrics

_BLOCK = 1 << 15  # Temporaries of this size stay in the cache.


class Limits(NamedTuple):
    small: float  # Values up to here are judged by their absolute error.
    relative: float
    absolute: float
    benchmark_absolute: float
    ulps: float
    guard: float  # Added to the divisor of a relative error.


_SINGLE = Limits(2.0**-20, 2.0**-20, 2.0**-30, 2.0**-30, 32, 2.0**-52)
_LIMITS = {
    torch.float16: Limits(2.0**-10, 2.0**-10, 2.0**-16, 1e-16, 1, 2.0**-52),
    # msprobe's absolute limit is 1e-16, which fails every small value for its ordinary rounding.
    torch.bfloat16: Limits(2.0**-10, 2.0**-8, 2.0**-18, 1e-16, 1, 2.0**-8),
}


def measure(actual: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> Metrics:
    """`actual` and `expected` are widened, and `dtype` is the one that the device returned."""
    if not actual.numel() or torch.equal(actual, expected):
        return Metrics()
    sides = [actual, expected, formats.rounded(expected, dtype)]
    if actual.is_complex():
        sides = [torch.view_as_real(side.resolve_conj()) for side in sides]
    a, r, nearest = (side.reshape(-1).double().numpy() for side in sides)
    totals: Counter[str] = Counter()
    peaks = dict.fromkeys(("error", "relative", "ulp"), 0.0)
    with np.errstate(all="ignore"):
        for start in range(0, a.size, _BLOCK):
            block = slice(start, start + _BLOCK)
            sums, maxima = _measure_block(a[block], r[block], nearest[block], dtype)
            totals.update(sums)
            peaks = {key: max(peak, float(maxima[key])) for key, peak in peaks.items()}
    return _combine(totals, peaks, a.size)


def _measure_block(
    a: Any, r: Any, nearest: Any, dtype: torch.dtype
) -> tuple[dict[str, Any], dict[str, Any]]:
    count, limits = np.count_nonzero, _LIMITS.get(dtype, _SINGLE)
    finite = np.isfinite(a) & np.isfinite(nearest)
    alike: Any = 0
    wrong: Any = 0
    if not finite.all():  # These are right if they match, and take no part in the other figures.
        alike = count(((a == nearest) | (np.isnan(a) & np.isnan(nearest))) & ~finite)
        wrong = a.size - count(finite) - alike
        a, r, nearest = a[finite], r[finite], nearest[finite]
    error, size = np.abs(a - r), np.abs(r)
    relative = error / (size + limits.guard)
    small = size <= limits.small
    normal_relative, normal_error = relative * ~small, error * ~small
    ulps = error
    if formats.is_inexact(dtype):
        number = formats.number_format(dtype)
        binade = np.maximum(size, number.smallest_normal).view(np.int64) & (0x7FF << 52)
        ulps = error / (binade.view(np.float64) * (2 * number.unit))
    above, below = count(a > nearest), count(a < nearest)
    sums: dict[str, Any] = {
        "ar": np.einsum("i,i", a, r),
        "aa": np.einsum("i,i", a, a),
        "rr": np.einsum("i,i", r, r),
        "non_finite": alike + wrong,
        "non_finite_wrong": wrong,
        "hundredth": count(relative < 1e-2) + alike,
        "thousandth": count(relative < 1e-3) + alike,
        "ten_thousandth": count(relative < 1e-4) + alike,
        "above": above,
        "below": below,
        "small": count(small),
        "small_off": count(small & (error > limits.benchmark_absolute)),
        "small_failing": count(small & (error > limits.absolute)),
        "squared": np.einsum("i,i", normal_error, normal_error),
        "relative": normal_relative.sum(),
        "relative_failing": count(normal_relative > limits.relative),
        "ulps": ulps.sum(),
        "ulps_failing": count(ulps > limits.ulps) + wrong,
    }
    maxima = {
        "error": math.inf if wrong else error.max(initial=0),
        "relative": normal_relative.max(initial=0),
        "ulp": ulps.max(initial=0),
    }
    return sums, maxima


def _combine(totals: Counter[str], peaks: dict[str, float], size: int) -> Metrics:
    def rate(key: str, among: float) -> float:
        return float(totals[key] / among) if among else 0.0

    normal = size - totals["small"] - totals["non_finite"]
    lengths = math.sqrt(totals["aa"]) * math.sqrt(totals["rr"])
    cosine = float(totals["aa"] == totals["rr"])  # Both zero, or too large to square.
    if 0 < lengths < math.inf:
        cosine = max(-1.0, min(1.0, rate("ar", lengths)))
    return Metrics(
        cosine=cosine,
        max_error=peaks["error"],
        within_hundredth=rate("hundredth", size),
        within_thousandth=rate("thousandth", size),
        within_ten_thousandth=rate("ten_thousandth", size),
        unequal=float(totals["above"] + totals["below"] + totals["non_finite_wrong"]) / size,
        balance=float(abs(totals["above"] - totals["below"])) / size,
        rmse=math.sqrt(rate("squared", normal)),
        small_values_off=rate("small_off", totals["small"]),
        max_relative=peaks["relative"],
        mean_relative=rate("relative", normal),
        non_finite_failing=rate("non_finite_wrong", totals["non_finite"]),
        relative_failing=rate("relative_failing", normal),
        absolute_failing=rate("small_failing", totals["small"]),
        max_ulp=peaks["ulp"],
        mean_ulp=rate("ulps", size - totals["non_finite"]),
        ulp_failing=rate("ulps_failing", size),
    )
