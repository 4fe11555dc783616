"""Others' standards: msprobe's, for those who must report in them, and CANN's published bar.

docs/msprobe.md lists the departures from msprobe. CANN's bar is far looser than our allowance, and
changes no verdict. Its figures are from CANN's opbase at aa3cd74, in
docs/zh/ops_precision_standard/experimental_standard.md.
"""

import math
from typing import Any, NamedTuple

import torch

from probe_server.replay import formats
from probe_server.verdict import metrics
from probe_server.verdict.outcome import Metrics, Row, Status, ThreeWay, worst
from probe_server.verdict.output_pair import OutputPair

BINARY, ABSOLUTE, THOUSANDTH = "二进制一致法", "绝对阈值法", "双千指标法"
ULP, RATIO = "ULP误差比对法", "标杆比对法"
# By the bare names of kernels and of APIs. Any other operator is judged by the ratio.
_STANDARDS = {
    name: standard
    for standard, names in {
        BINARY: "abs absolute broadcast_to ceil fill flatten floor gather histc masked_fill "
        "max_pool3d maximum minimum neg one_hot pad relu reshape round select sign sort tile topk "
        "transpose tril triu type_as",
        ABSOLUTE: "add radd iadd sub isub rsub mul imul rmul div idiv divide leaky_relu prelu "
        "prelu_kernel reciprocal rsqrt square",
        THOUSANDTH: "convolution conv1d conv2d",
        ULP: "addbmm addmm baddbmm bilinear bmm chain_matmul hspmm linear matmul mm mv smm "
        "sspaddmm trilinear",
    }.items()
    for name in names.split()
}
# The least divisor of a ratio between the two devices' figures.
_FLOORS = {torch.float16: 2.0**-11, torch.bfloat16: 2.0**-8, torch.float32: 2.0**-14}
CANN_BAR_NOTE = (
    "it is within CANN's published bar, so the kernel may only be less accurate than we allow"
)


def two_way(pair: OutputPair, row: Row) -> tuple[Status, str]:
    """Return `run_ut`'s verdict. `row` has our own, which closes the gaps in msprobe's rules."""
    figures = row.metrics
    if figures is None or not formats.is_inexact(pair.dtype) or figures.non_finite_failing:
        return row.status, row.message
    if pair.right.all():
        return Status.PASS, ""
    if figures.max_error < 1e-3 and row.status is not Status.ERROR:
        return Status.PASS, ""
    if figures.cosine <= 0.99 and pair.actual.numel() > 1:
        return Status.ERROR, f"the cosine is {figures.cosine:.6g}, not above 0.99"
    size = pair.expected.abs().nan_to_num(0, 0, 0)
    if row.status is Status.ERROR and figures.max_error > size.square().mean().sqrt():
        return row.status, row.message
    half = formats.number_format(pair.dtype).unit > formats.SINGLE_UNIT
    for status, limit in (Status.ERROR, 1e-3), (Status.WARNING, 1e-4):
        limit *= 10 if half else 1
        if (share := _share(pair, limit)) <= 1 - limit:
            return status, (
                f"only {share:.4%} of the elements have a relative error below {limit:g}; "
                f"over {1 - limit:.2%} must"
            )
    return Status.PASS, ""


def _share(pair: OutputPair, limit: float) -> float:
    """An element within one rounding counts, though bfloat16's rounding is above the limit."""
    number = formats.number_format(pair.dtype)
    bound = pair.expected.abs() * max(limit, 2 * number.unit) + number.floor
    near = (pair.actual - pair.expected).abs() < bound
    return float((near | pair.right).double().mean())


def standard_of(name: str) -> str:
    """Return the standard for a bare name, such as `addmm`, `_foreach_mul_` or `__add__`."""
    return _STANDARDS.get(name.removeprefix("_foreach_").strip("_"), RATIO)


def has_standard(dtype: torch.dtype) -> bool:
    return dtype in _FLOORS


def three_way(name: str, exact: bool, pair: OutputPair, row: Row, second: Any) -> ThreeWay:
    """Return `api_precision_compare`'s verdict. `second` is the server's own result, widened."""
    ours, dtype = row.metrics, pair.dtype
    assert ours is not None
    if exact or not formats.is_inexact(dtype):
        return by_limits(BINARY, ours if row.status is Status.ERROR else Metrics())
    if not has_standard(dtype):
        return ThreeWay(Status.SKIP, message=f"msprobe has no standard for {dtype}")
    standard = standard_of(name)
    if standard == THOUSANDTH:
        ours = ours._replace(within_thousandth=_share(pair, 1e-3))
    if standard in (ABSOLUTE, THOUSANDTH):
        return by_limits(standard, ours)
    if not isinstance(second, torch.Tensor) or second.shape != pair.expected.shape:
        return ThreeWay(Status.SKIP, message=f"the server's device cannot run it in {dtype}")
    theirs = metrics.measure(second, pair.expected, dtype)
    typical = float(pair.expected.nan_to_num(0, 0, 0).square().mean().sqrt())
    return by_second_device(standard, ours, theirs, dtype, typical)


def by_limits(standard: str, ours: Metrics) -> ThreeWay:
    """Judge by one of the three standards that need no second device."""
    if standard == BINARY:
        rate = ours.unequal
        return _by(BINARY, [("二进制一致错误率", "二进制一致错误率判定结果", rate, rate == 0)])
    if standard == THOUSANDTH:
        share = ours.within_thousandth
        return _by(THOUSANDTH, [("双千指标", "双千指标判定结果", share, share >= 0.999)], ours)
    rates = {
        "inf/nan": ours.non_finite_failing,
        "相对误差": ours.relative_failing,
        "绝对误差": ours.absolute_failing,
    }
    return _by(ABSOLUTE, [(f"{k}错误率", f"{k}判定结果", v, v == 0) for k, v in rates.items()])


def by_second_device(
    standard: str, ours: Metrics, theirs: Metrics, dtype: torch.dtype, typical: float = 1.0
) -> ThreeWay:
    """Judge by ULP or by the ratio. `typical` is the RMS of the reference, if it is known."""
    if standard == ULP:
        return _by_ulp(ours, theirs, dtype)
    return _by_ratio(ours, theirs, dtype, typical)


def _by_ulp(ours: Metrics, theirs: Metrics, dtype: torch.dtype) -> ThreeWay:
    ratio = ours.ulp_failing / max(theirs.ulp_failing, _FLOORS[dtype])
    if dtype == torch.float32:
        passes = ours.mean_ulp < 64 or ours.ulp_failing < 0.05
    else:
        passes = ours.ulp_failing < 0.001
    test = ("ULP误差大于阈值占比比值", "ULP误差判定结果", ratio, passes or ratio <= 1)
    verdict = _by(ULP, [test], ours)
    verdict.cells |= {"ULP误差平均值": ours.mean_ulp, "ULP误差大于阈值占比": ours.ulp_failing}
    return verdict


def _by_ratio(ours: Metrics, theirs: Metrics, dtype: torch.dtype, typical: float) -> ThreeWay:
    # msprobe's floor is absolute, so that the RMSE of any small tensor passes.
    floor = _FLOORS[dtype]
    tests = []
    for subject, verdict, figure, least, limit in (
        ("小值域错误比值", "小值域判定结果", "small_values_off", floor, 2),
        ("均方根误差比值", "均方根误差判定结果", "rmse", floor * (min(typical, 1) or 1), 2),
        ("相对误差最大值比值", "相对误差最大值判定结果", "max_relative", floor, 10),
        ("相对误差平均值比值", "相对误差平均值判定结果", "mean_relative", floor, 2),
        ("误差均衡性比值", "误差均衡性判定结果", "balance", floor, 2),
    ):
        mine, other = getattr(ours, figure), getattr(theirs, figure)
        ratio = mine / max(other, least)
        # An undefined ratio is no excuse where only the first device's figure is at fault.
        excused = math.isnan(ratio) and not math.isfinite(other)
        tests.append((subject, verdict, ratio, ratio <= limit or excused))
    result = _by(RATIO, tests[:-1], ours)
    result.cells |= _by("", tests[-1:]).cells  # The balance is shown, but does not count.
    return result


def _by(
    standard: str, tests: list[tuple[str, str, float, bool]], figures: Metrics | None = None
) -> ThreeWay:
    """A test is its figure's column, its verdict's column, the figure, and whether it passes."""
    result = ThreeWay(Status.PASS, standard)
    if figures is not None and figures.non_finite_failing:  # These standards leave them out.
        tests = [*tests, ("inf/nan错误率", "inf/nan判定结果", figures.non_finite_failing, False)]
    for subject, verdict, figure, passes in tests:
        status = Status.PASS if passes else Status.ERROR
        result.cells |= {subject: figure, verdict: status.value}
        result.status = worst([result.status, status])
    failing = [f"{subject} is {figure:.6g}" for subject, _, figure, passes in tests if not passes]
    result.message = "; ".join(failing)
    return result


class _CannBar(NamedTuple):
    relative: float
    absolute: float
    largest: float  # No error may exceed both this and `_MOST_ULPS`.


_CANN_BARS = {
    torch.float16: _CannBar(2.0**-9, 2.0**-9, 0.1),
    torch.bfloat16: _CannBar(2.0**-6, 2.0**-6, 1.0),
    torch.float32: _CannBar(2.0**-10, 2.0**-16, 0.01),
    torch.float8_e4m3fn: _CannBar(2.0**-2, 2.0**-4, 1.0),
    torch.float8_e5m2: _CannBar(2.0**-1, 2.0**-3, 0.1),
}
_LEAST_SHARE = 0.99
_MOST_ULPS = 32


def meets_cann_bar(pair: OutputPair) -> bool:
    if (bar := _CANN_BARS.get(pair.dtype)) is None:
        return False
    error, size = pair.error(), pair.expected.abs().nan_to_num(0, 0, 0)
    # The bar is made for values near 1. Its absolute part would pass any output that is small,
    # such as a gradient that is all wrong, so the output as a whole must meet the relative part.
    if not error.norm() <= bar.relative * size.norm():
        return False
    ulp = size.log2().floor().exp2() * (2 * formats.number_format(pair.dtype).unit)
    if (error > (ulp * _MOST_ULPS).clamp(min=bar.largest)).any():
        return False
    return bool((error <= bar.absolute + bar.relative * size).double().mean() >= _LEAST_SHARE)
