"""msprobe's standards, for those who must report in them. docs/verdict.md lists the departures."""

import math
from typing import Any

import torch

from probe_server.replay import formats
from probe_server.verdict import metrics
from probe_server.verdict.comparison import Comparison
from probe_server.verdict.outcome import Metrics, Row, Status, ThreeWay, worst

_ABSOLUTE = frozenset({
    "add", "sub", "mul", "div", "rsub", "leaky_relu", "_prelu_kernel", "reciprocal", "rsqrt",
    "square",
})  # fmt: skip
_ULP = frozenset(
    {"addbmm", "addmm", "baddbmm", "bmm", "linear", "matmul", "mm", "mv", "_trilinear"}
)
_THOUSANDTH = frozenset({"convolution", "_convolution"})
# The least divisor of a ratio between the two devices' figures.
_FLOORS = {torch.float16: 2.0**-11, torch.bfloat16: 2.0**-8, torch.float32: 2.0**-14}


def two_way(comparison: Comparison, row: Row) -> tuple[Status, str]:
    """Return `run_ut`'s verdict. `row` has our own, which closes the gaps in msprobe's rules."""
    figures = row.metrics
    if figures is None or not formats.is_inexact(comparison.dtype) or figures.non_finite_failing:
        return row.status, row.message
    if comparison.right.all():
        return Status.PASS, ""
    if figures.max_error < 1e-3 and row.status is not Status.ERROR:
        return Status.PASS, ""
    if figures.cosine <= 0.99 and comparison.actual.numel() > 1:
        return Status.ERROR, f"the cosine is {figures.cosine:.6g}, not above 0.99"
    size = comparison.expected.abs().nan_to_num(0, 0, 0)
    if row.status is Status.ERROR and figures.max_error > size.square().mean().sqrt():
        return row.status, row.message
    half = formats.number_format(comparison.dtype).unit > formats.SINGLE_UNIT
    for status, limit in (Status.ERROR, 1e-3), (Status.WARNING, 1e-4):
        limit *= 10 if half else 1
        if (share := _share(comparison, limit)) <= 1 - limit:
            return status, (
                f"only {share:.4%} of the elements have a relative error below {limit:g}; "
                f"over {1 - limit:.2%} must"
            )
    return Status.PASS, ""


def _share(comparison: Comparison, limit: float) -> float:
    """An element within one rounding counts, though bfloat16's rounding is above the limit."""
    number = formats.number_format(comparison.dtype)
    bound = comparison.expected.abs() * max(limit, 2 * number.unit) + number.floor
    near = (comparison.actual - comparison.expected).abs() < bound
    return float((near | comparison.right).double().mean())


def three_way(name: str, exact: bool, comparison: Comparison, row: Row, second: Any) -> ThreeWay:
    """Return `api_precision_compare`'s verdict. `second` is the server's own result, widened."""
    ours, dtype = row.metrics, comparison.dtype
    assert ours is not None
    if exact or not formats.is_inexact(dtype):
        rate = ours.unequal if row.status is Status.ERROR else 0.0
        return _by(
            "二进制一致法", [("二进制一致错误率", "二进制一致错误率判定结果", rate, rate == 0)]
        )
    if dtype not in _FLOORS:
        return ThreeWay(Status.SKIP, message=f"msprobe has no standard for {dtype}")
    name = name.removeprefix("_foreach_")
    if name in _ABSOLUTE:
        rates = {
            "inf/nan": ours.non_finite_failing,
            "相对误差": ours.relative_failing,
            "绝对误差": ours.absolute_failing,
        }
        return _by(
            "绝对阈值法", [(f"{k}错误率", f"{k}判定结果", v, v == 0) for k, v in rates.items()]
        )
    if name in _THOUSANDTH:
        share = _share(comparison, 1e-3)
        return _by("双千指标法", [("双千指标", "双千指标判定结果", share, share >= 0.999)], ours)
    if not isinstance(second, torch.Tensor) or second.shape != comparison.expected.shape:
        return ThreeWay(Status.SKIP, message=f"the server's device cannot run it in {dtype}")
    theirs = metrics.measure(second, comparison.expected, dtype)
    return _by_ulp(ours, theirs, dtype) if name in _ULP else _by_ratio(ours, theirs, comparison)


def _by_ulp(ours: Metrics, theirs: Metrics, dtype: torch.dtype) -> ThreeWay:
    ratio = ours.ulp_failing / max(theirs.ulp_failing, _FLOORS[dtype])
    if dtype == torch.float32:
        passes = ours.mean_ulp < 64 or ours.ulp_failing < 0.05
    else:
        passes = ours.ulp_failing < 0.001
    test = ("ULP误差大于阈值占比比值", "ULP误差判定结果", ratio, passes or ratio <= 1)
    verdict = _by("ULP误差比对法", [test], ours)
    verdict.cells |= {"ULP误差平均值": ours.mean_ulp, "ULP误差大于阈值占比": ours.ulp_failing}
    return verdict


def _by_ratio(ours: Metrics, theirs: Metrics, comparison: Comparison) -> ThreeWay:
    floor = _FLOORS[comparison.dtype]
    # msprobe's floor is absolute, so that the RMSE of any small tensor passes.
    typical = float(comparison.expected.nan_to_num(0, 0, 0).square().mean().sqrt())
    tests = []
    for subject, verdict, figure, least, limit in (
        ("小值域错误比值", "小值域判定结果", "small_values_off", floor, 2),
        ("均方根误差比值", "均方根误差判定结果", "rmse", floor * (min(typical, 1) or 1), 2),
        ("相对误差最大值比值", "相对误差最大值判定结果", "max_relative", floor, 10),
        ("相对误差平均值比值", "相对误差平均值判定结果", "mean_relative", floor, 2),
        ("误差均衡性比值", "误差均衡性判定结果", "balance", floor, 2),
    ):
        ratio = getattr(ours, figure) / max(getattr(theirs, figure), least)
        tests.append((subject, verdict, ratio, ratio <= limit or math.isnan(ratio)))
    result = _by("标杆比对法", tests[:-1], ours)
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
