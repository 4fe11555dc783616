"""Judges each output of one replay, by the test that fits it."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch

from probe_server.replay import formats
from probe_server.replay.replay import GpuUse, Replay
from probe_server.replay.rule import Law
from probe_server.replay.skip_reasons import NotJudged, reason_of
from probe_server.verdict import magnitudes, metrics, quantised, standards, tolerance
from probe_server.verdict.error_scan import scan
from probe_server.verdict.lazy_reference import LazyReference
from probe_server.verdict.metrics import ErrorTotals
from probe_server.verdict.outcome import Method, Row, Status
from probe_server.verdict.output_pair import Decision, OutputPair
from probe_server.verdict.output_verdict import Fault, OutputVerdict

# An honest generator fails one quantile's test with probability exp(-32), about 10^-14.
_LOG_ODDS = 32.0
# Beyond about 8 standard deviations of a normal law.
_IMPOSSIBLE = 1e-16
_MISSING = "the output is missing"
_BLOCK_NOT_RUNNABLE = "the server's own kernel cannot run a block of this large call"


def _decide_random(actual: torch.Tensor, law: Law) -> tuple[OutputPair, Decision]:
    """Return the sorted quantiles of the values beside those expected, and the decision."""
    if actual.is_complex():
        actual = torch.view_as_real(actual)
    values = actual.double()
    unit = formats.number_format(actual.dtype).unit if actual.is_floating_point() else 0.0
    if law.whole:
        # Some values are too large to count exactly.
        slack = values.abs() * (2 * unit) * (values.abs() * unit >= 1)
        low, high = law.cdf(values - slack - 1), law.cdf(values + slack)
        possible = (high > low) & (values == values.round())
        possible |= (values.abs() > 2**52) & (high > 0) & (low < 1)
    else:
        number = formats.number_format(actual.dtype)
        slack = (values.abs() + law.scale) * (4 * unit) + number.floor
        low, high = law.cdf(values - slack), law.cdf(values + slack)
        # Zero is in range wherever a law starts there, though no mass lies that close.
        possible = ((high > _IMPOSSIBLE) | ((values == 0) & (high > 0))) & (low < 1 - _IMPOSSIBLE)
        nearest_finite = values.clamp(-number.largest, number.largest)
        possible |= values.isinf() & (law.cdf(nearest_finite) % 1 > _IMPOSSIBLE)

    count = values.numel()
    expected = (torch.arange(count, dtype=torch.float64) + 0.5) / count
    bounds = (bound.double().flatten().nan_to_num(0).sort().values for bound in (low, high))
    quantiles = OutputPair(expected.clamp(*bounds), expected, torch.float64)
    if not possible.all():
        flat = int((~possible).flatten().int().argmax())
        index = [int(i) for i in formats.unravel_index(torch.tensor(flat), values.shape)]
        message = (
            f"outside the range of its distribution: {int((~possible).sum()):,} of {count:,} "
            f"elements are off; first at {index}: actual {values.flatten()[flat].item():.9g}"
        )
        return quantiles, Decision(Status.ERROR, torch.inf, message)

    # Bernstein's bound on the share of values below each quantile, plus the generator's rounding.
    variance = quantiles.actual * (1 - quantiles.actual) / count
    allowed = (2 * _LOG_ODDS * variance).sqrt() + (2 * _LOG_ODDS / 3 + 1) / count + 2 * unit
    excess = (quantiles.actual - expected).abs() / allowed
    if (ratio := float(excess.max())) <= 1:
        return quantiles, Decision(Status.PASS, ratio)
    cause = "not distributed as it should be (the figures are quantiles)"
    return quantiles, quantiles.failure(Status.ERROR, ratio, cause, excess, allowed)


def describe_random(actual: torch.Tensor, law: Law) -> tuple[Decision, Row, ErrorTotals]:
    quantiles, decision = _decide_random(actual, law)
    totals = scan(quantiles).totals
    row = describe(actual, quantiles.expected, decision, totals)
    return decision._replace(off=None, mismatch=None), row, totals


class OutputChecker:
    """The judge of one replay or block, which `judge` makes and uses once."""

    def __init__(
        self,
        replay: Replay,
        method: Method,
        gpu: GpuUse | None,
        on_progress: Callable[[], None],
        on_npu: bool,
    ) -> None:
        self._replay = replay
        self._on_progress = on_progress
        self._method = method
        self._gpu = gpu
        self._on_npu = on_npu
        self._exact = replay.rule.exact(replay.arguments)
        self._reference = LazyReference(replay, gpu, on_progress)
        self._quantised = replay.rule.quantised(replay.arguments) if replay.rule.quantised else {}

    def verdicts(self) -> dict[int, OutputVerdict]:
        """Return the verdicts by the outputs' positions."""
        judged = [index for index in range(len(self._replay.outputs)) if self._is_judged(index)]
        misshapen = {index: found for index in judged if (found := self._misshapen(index))}
        return misshapen or self._judge_each(judged)

    def _judge_each(self, indices: list[int]) -> dict[int, OutputVerdict]:
        """A failure skips the whole call, unless another output has a fault to be told."""
        found: dict[int, OutputVerdict] = {}
        failure = None
        for index in [i for i in indices if self._reference.expected[i] is not None]:
            try:
                found[index] = self._judge(index)
            except Exception as error:
                failure = reason_of(error)
                found[index] = OutputVerdict(Row(Status.SKIP, failure), ErrorTotals(), None)
        if failure is not None and not any(verdict.fault for verdict in found.values()):
            raise NotJudged(failure)
        return found

    @cached_property
    def _actual(self) -> list[Any]:
        outputs: list[Any] = [output.actual for output in self._replay.outputs]
        for index, form in self._quantised.items():
            if self._is_judged(index):
                outputs[index] = form.code.decode(outputs[index])
        return self._replay.comparable(outputs) if self._replay.rule.invariant else outputs

    @cached_property
    def _second_device(self) -> list[Any] | None:
        if self._replay.kernel_can_run:
            with suppress(RuntimeError, MemoryError, NotJudged):  # The verdict does not need it.
                outputs = self._replay.same_precision_result(self._gpu)
                return outputs and self._replay.comparable(outputs)
        return None

    def _is_judged(self, index: int) -> bool:
        expected, actual = self._reference.outputs[index], self._replay.outputs[index].actual
        if actual is None and isinstance(expected, torch.Tensor) and not expected.numel():
            return False
        return expected is not None and self._replay.is_wanted(index)

    def _misshapen(self, index: int) -> OutputVerdict | None:
        actual, expected = self._replay.outputs[index].actual, self._reference.outputs[index]
        if actual is None:
            decision = Decision(Status.ERROR, torch.inf, _MISSING, pattern=_MISSING)
            return self._verdict(
                index, decision, Row(Status.ERROR, _MISSING, error_to_allowed=torch.inf)
            )
        due = None
        if form := self._quantised.get(index):
            expected = quantised.stored_like(form, expected, actual.dtype)
        if tuple(actual.shape) != tuple(expected.shape):
            problem = f"wrong shape: {tuple(actual.shape)}, expected {tuple(expected.shape)}"
        elif (due := self._other_dtype(index, actual, expected)) is not None:
            problem = f"wrong dtype: {actual.dtype}, expected {due}"
        else:
            return None
        decision = Decision(Status.ERROR, torch.inf, problem, pattern=problem)
        return self._verdict(index, decision, describe(actual, expected, decision), dtype=due)

    def _verdict(
        self,
        index: int,
        decision: Decision,
        row: Row,
        totals: ErrorTotals | None = None,
        dtype: torch.dtype | None = None,
    ) -> OutputVerdict:
        if not row.status.is_fault:
            return OutputVerdict(row, totals, None)
        output, expected = self._replay.outputs[index], self._reference.outputs[index]
        if form := self._quantised.get(index):
            expected = quantised.stored(form, expected, output.actual)
        fault = Fault(row, decision, self._replay, output, expected, index, dtype)
        return OutputVerdict(row, totals, fault)

    def _other_dtype(self, index: int, actual: torch.Tensor, expected: Any) -> torch.dtype | None:
        """Return the dtype that output `index` should have had, if it has another."""
        replay = self._replay
        if index in self._quantised:
            return None if actual.dtype == expected.dtype else expected.dtype
        if replay.outputs[index].before is not None or replay.dtypes == "unknown":
            return None
        if isinstance(expected, torch.Tensor) and not formats.holds_fractions(expected):
            narrow_index = index > 0 and actual.dtype == torch.int32  # As NPUs return them.
            return None if actual.dtype == expected.dtype or narrow_index else expected.dtype
        if replay.dtypes == "usual" and self._is_usual_dtype(index, actual.dtype):
            return None
        own = self._reference.same_precision_result
        dtype = getattr(own[index], "dtype", None) if own else None
        return None if dtype == actual.dtype else dtype

    def _is_usual_dtype(self, index: int, dtype: torch.dtype) -> bool:
        arguments = self._replay.arguments
        asked, tensors = arguments.get("dtype", arguments.get("out_dtype")), arguments.tensors()
        given = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
        if dtype == asked or (asked is None and given == {dtype}):
            return True
        if index > 0 and dtype in (torch.float32, *given):  # Saved statistics vary.
            return True
        shapes_only = self._replay.same_precision_result(shapes_only=True)
        return shapes_only is not None and getattr(shapes_only[index], "dtype", None) == dtype

    def _judge(self, index: int) -> OutputVerdict:
        self._on_progress()
        output, expected = self._replay.outputs[index], self._reference.expected[index]
        assert output.actual is not None
        if not output.actual.numel() or not math.prod(expected.shape):
            row = describe(output.actual, expected, Decision(Status.PASS), ErrorTotals())
            return OutputVerdict(row, ErrorTotals(), None)
        if isinstance(expected, Law):
            return self._verdict(index, *describe_random(output.actual, expected))
        if index in self._quantised:
            return self._judge_quantised(index, output.actual)

        actual, dtype = self._actual[index], output.actual.dtype
        if formats.holds_fractions(actual) and not formats.is_inexact(dtype):
            dtype = actual.dtype  # Indices, which are judged by the values that they select.
        if self._replay.precision.get("saturation") == "true" and dtype.is_floating_point:
            actual, largest = formats.converted(actual), formats.number_format(dtype).largest
            expected = torch.where(actual.isinf(), expected, expected.clamp(-largest, largest))
            expected = expected.masked_fill(expected.isnan() & (actual == 0), 0)
        before = None if self._replay.rule.invariant else output.before
        pair = OutputPair(actual, expected.to(formats.at_precision(actual.dtype)), dtype, before)
        found = scan(pair)
        if self._exact or not formats.is_inexact(dtype):
            decision = self._decide_exact(index, pair, found.totals)
        else:
            decision = tolerance.decide(pair, found, self._reference, index)
        scanned = not self._replay.rule.invariant and formats.is_inexact(dtype)
        row = describe(output.actual, expected, decision, found.totals, scanned)
        if row.non_finite:
            row.overflowed = magnitudes.overflowed(expected, dtype)
        if self._method.three_way:
            second = self._second_device and self._second_device[index]
            row.three_way = standards.three_way(self._replay.name, self._exact, pair, row, second)
            if row.three_way.status is Status.SKIP and not self._replay.kernel_can_run:
                row.three_way.message = _BLOCK_NOT_RUNNABLE
        if self._method.standard == "msprobe":
            row.status, row.message = standards.two_way(pair, row)
        if self._on_npu and row.status.is_fault and not self._exact:
            # A small update that is lost meets the bar too, but not for lack of accuracy.
            lost = tolerance.lost_write(pair)
            row.within_cann_bar = lost is None and standards.meets_cann_bar(pair)
        return self._verdict(index, decision, row, found.totals)

    def _judge_quantised(self, index: int, stored: torch.Tensor) -> OutputVerdict:
        form = self._quantised[index]
        pair, decision = quantised.decide(form, self._actual[index], self._reference, index)
        totals = scan(pair).totals
        row = describe(pair.actual, pair.expected, decision, totals, scanned=True)
        row.device_dtype, row.shape = str(stored.dtype), str(tuple(stored.shape))
        if self._method.three_way:
            row.three_way = standards.three_way(self._replay.name, True, pair, row, None)
        return self._verdict(index, decision, row, totals)

    def _decide_exact(self, index: int, pair: OutputPair, totals: ErrorTotals) -> Decision:
        """A scalar may be rounded to the tensor's dtype before it is compared, or may not be."""
        if pair.dtype.is_floating_point and not totals.unequal:
            return Decision(Status.PASS)
        right = pair.right
        if not right.all():
            right = right | self._reference.matches_same_precision(index, pair)
        if right.all():
            return Decision(Status.PASS)
        gap = (pair.actual.to(torch.complex128) - pair.expected.to(torch.complex128)).abs()
        excess = (gap.nan_to_num(torch.inf) + 2).masked_fill(right, 0)
        return pair.failure(Status.ERROR, torch.inf, "not the exact result", excess)


def describe(
    actual: torch.Tensor,
    expected: Any,
    decision: Decision,
    totals: ErrorTotals | None = None,
    scanned: bool = False,
) -> Row:
    """With `scanned`, `totals` are of the output's own values, which need no other pass."""
    if totals is not None and scanned:
        largest, non_finite = totals.max_actual, int(totals.actual_non_finite)
    else:
        largest, non_finite = magnitudes.measure(actual)
    return Row(
        status=decision.status,
        message=decision.message,
        bench_dtype=str(getattr(expected, "dtype", torch.float64)),
        device_dtype=str(actual.dtype),
        shape=str(tuple(actual.shape)),
        metrics=None if totals is None else metrics.from_totals(totals),
        error_to_allowed=decision.error_to_allowed,
        largest=largest,
        non_finite=non_finite,
    )
