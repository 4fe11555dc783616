"""Judges each output of one replay, by the test that fits it."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import torch

from probe_server.replay import formats
from probe_server.replay.deviation import Deviations
from probe_server.replay.replay import Output, Replay
from probe_server.replay.rule import Law
from probe_server.verdict import distribution, metrics, msprobe, tolerance
from probe_server.verdict.comparison import Comparison, Decision, same
from probe_server.verdict.outcome import Method, Row, Status

_CPU = torch.device("cpu")
# Trials run on the suspect elements alone when those are fewer than this share.
_FEW = 1 / 8
_MASKS = ("output_mask", "grad_input_mask")


class Examination:
    def __init__(self, replay: Replay, method: Method, on_progress: Callable[[], None]) -> None:
        self.replay = replay
        self.on_progress = on_progress
        self._method = method
        self._exact = replay.rule.exact(replay.arguments)
        self._raw_expected = replay.expected(torch.device(method.device))
        self._deviations: dict[bool, Deviations] = {}

    def rows(self) -> list[Row]:
        judged = [index for index in range(len(self.replay.outputs)) if self._is_judged(index)]
        rows = [row for index in judged if (row := self._misshapen(index))]
        if not rows:
            rows = [self._row(i) for i in judged if self.expected[i] is not None]
        return rows + [_overwritten(name, output) for name, output in self.replay.overwritten]

    @cached_property
    def expected(self) -> list[Any]:
        return self._comparable(self._raw_expected)

    def deviations(self, ordered: bool) -> Deviations:
        if ordered not in self._deviations:
            self._deviations[ordered] = Deviations(self.replay, self.expected, ordered)
        return self._deviations[ordered]

    def _comparable(self, outputs: list[Any]) -> list[Any]:
        replay = self.replay
        arguments = replay.wide_arguments() if replay.rule.invariant else replay.arguments
        return replay.comparable(arguments, outputs)

    @cached_property
    def _actual(self) -> list[Any]:
        return self._comparable([output.actual for output in self.replay.outputs])

    @cached_property
    def _witness(self) -> list[Any] | None:
        return self.replay.witness(_CPU)

    @cached_property
    def _second_device(self) -> list[Any] | None:
        outputs = self.replay.witness(torch.device(self._method.device))
        return outputs and self._comparable(outputs)

    def _is_judged(self, index: int) -> bool:
        arguments, rule = self.replay.arguments, self.replay.rule
        wanted: list[bool] = next((arguments[key] for key in _MASKS if key in arguments), [])
        if index < len(wanted) and not wanted[index]:
            return False
        expected, actual = self._raw_expected[index], self.replay.outputs[index].actual
        if actual is None and isinstance(expected, torch.Tensor) and not expected.numel():
            return False
        return expected is not None and not (rule.unjudged and index in rule.unjudged(arguments))

    def _misshapen(self, index: int) -> Row | None:
        actual, expected = self.replay.outputs[index].actual, self._raw_expected[index]
        if actual is None:
            return Row(Status.ERROR, "the output is missing", error_to_allowed=torch.inf)
        if tuple(actual.shape) != tuple(expected.shape):
            problem = f"wrong shape: {tuple(actual.shape)}, expected {tuple(expected.shape)}"
        elif (dtype := self._other_dtype(index, actual)) is not None:
            problem = f"wrong dtype: {actual.dtype}, expected {dtype}"
        else:
            return None
        return _describe(actual, expected, Decision(Status.ERROR, torch.inf, problem))

    def _other_dtype(self, index: int, actual: torch.Tensor) -> torch.dtype | None:
        """Return the dtype that output `index` should have had, if it has another."""
        replay, expected = self.replay, self._raw_expected[index]
        if replay.outputs[index].before is not None:
            return None
        if isinstance(expected, torch.Tensor) and not formats.holds_fractions(expected):
            narrow_index = index > 0 and actual.dtype == torch.int32  # As NPUs return them.
            return None if actual.dtype == expected.dtype or narrow_index else expected.dtype
        asked = replay.arguments.get("dtype")
        given = {
            tensor.dtype for tensor in replay.arguments.tensors() if tensor.is_floating_point()
        }
        if actual.dtype == asked or (asked is None and given == {actual.dtype}):
            return None
        if index > 0 and actual.dtype in (torch.float32, *given):  # Saved statistics vary.
            return None
        shapes_only = replay.witness(torch.device("meta"))
        if shapes_only and getattr(shapes_only[index], "dtype", None) == actual.dtype:
            return None
        dtype = getattr(self._witness[index], "dtype", None) if self._witness else None
        return None if dtype == actual.dtype else dtype

    def _row(self, index: int) -> Row:
        self.on_progress()
        output, expected = self.replay.outputs[index], self.expected[index]
        assert output.actual is not None
        if not output.actual.numel() or not math.prod(expected.shape):
            nothing = Comparison(output.actual, output.actual, output.actual.dtype)
            return _describe(output.actual, expected, Decision(Status.PASS), nothing)
        if isinstance(expected, Law):
            quantiles, decision = distribution.decide(output.actual, expected)
            return _describe(output.actual, quantiles.expected, decision, quantiles)

        actual, dtype = self._actual[index], output.actual.dtype
        if formats.holds_fractions(actual) and not formats.is_inexact(dtype):
            dtype = actual.dtype  # Indices, which are judged by the values that they select.
        if self.replay.precision.get("saturation") == "true" and dtype.is_floating_point:
            largest = formats.number_format(dtype).largest
            expected = torch.where(actual.isinf(), expected, expected.clamp(-largest, largest))
        before = None if self.replay.rule.invariant else formats.converted(output.before)
        comparison = Comparison(actual, expected.to(actual.dtype), dtype, before)
        if self._exact or not formats.is_inexact(dtype):
            decision = self._decide_exact(index, comparison)
        else:
            decision = self._decide_computed(index, comparison)
        row = _describe(output.actual, expected, decision, comparison)
        if self._method.three_way:
            second = self._second_device and self._second_device[index]
            row.three_way = msprobe.three_way(
                self.replay.name, self._exact, comparison, row, second
            )
        if self._method.standard == "msprobe":
            row.status, row.message = msprobe.two_way(comparison, row)
        return row

    def _agrees_with(self, witness: list[Any] | None, index: int, c: Comparison) -> torch.Tensor:
        other = witness and self._comparable(witness)[index]
        if not isinstance(other, torch.Tensor) or other.shape != c.actual.shape:
            return torch.zeros(c.actual.shape, dtype=torch.bool)
        return same(c.actual, formats.rounded(other.to(c.actual.dtype), c.dtype))

    def _decide_exact(self, index: int, comparison: Comparison) -> Decision:
        """A scalar may be rounded to the tensor's dtype before it is compared, or may not be."""
        right = comparison.right
        if not right.all():
            right = right | self._agrees_with(self._witness, index, comparison)
        if right.all():
            return Decision(Status.PASS)
        gap = (
            comparison.actual.to(torch.complex128) - comparison.expected.to(torch.complex128)
        ).abs()
        excess = (gap.nan_to_num(torch.inf) + 2).masked_fill(right, 0)
        return Decision(
            Status.ERROR, torch.inf, comparison.describe("not the exact result", excess)
        )

    def _decide_computed(self, index: int, comparison: Comparison) -> Decision:
        excused = torch.zeros((), dtype=torch.bool)
        if self.replay.rule.jumps and not comparison.right.all():
            excused = self._agrees_with(self._witness, index, comparison) & ~comparison.right
        beyond_single = None
        finite = comparison.actual.isfinite() & comparison.nearest.isfinite()
        if not (finite | comparison.right).all():
            # What comes of an overflow on the way, or of a NaN or infinity that was put in, depends
            # on the formula. It is no fault if float32 arithmetic on the server gives the same.
            single = self._agrees_with(self.replay.in_single(), index, comparison)
            inputs = formats.converted(self.replay.arguments.tensors())
            if all(tensor.isfinite().all() for tensor in inputs):
                beyond_single = single & ~finite & ~comparison.right
            else:
                single |= ~comparison.actual.isfinite() & ~comparison.nearest.isfinite()
            excused = excused | (single & ~finite)
        decision = tolerance.decide(comparison, excused, _Evidence(self, index))
        if decision.status is Status.PASS and beyond_single is not None and beyond_single.any():
            cause = "float32 overflows or underflows on the way to this result, on the server too"
            return Decision(
                Status.WARNING, torch.inf, comparison.describe(cause, beyond_single * 2.0)
            )
        return decision


class _Evidence:
    def __init__(self, examination: Examination, index: int) -> None:
        self._examination = examination
        self._index = index
        self._latest = torch.zeros(())

    def deviations(self, trials: tuple[int, ...], suspects: torch.Tensor) -> Iterator[torch.Tensor]:
        exam = self._examination
        if exam.replay.elementwise and suspects.sum() < _FEW * suspects.numel():
            source = Deviations(exam.replay, exam.expected, ordered=False, only=suspects)
        else:
            source = exam.deviations(ordered=False)
        for count in trials if source.needs_trials else trials[:1]:
            exam.on_progress()
            self._latest = source.of(self._index, count)
            yield self._latest

    def deviation_in_worst_order(self, trials: int) -> torch.Tensor:
        exam = self._examination
        if exam.replay.elementwise or not exam.deviations(ordered=False).depends_on_order:
            return self._latest
        return exam.deviations(ordered=True).of(self._index, trials)


def _describe(
    actual: torch.Tensor, expected: Any, decision: Decision, comparison: Comparison | None = None
) -> Row:
    figures = None
    if comparison is not None:
        figures = metrics.measure(comparison.actual, comparison.expected, comparison.dtype)
    return Row(
        status=decision.status,
        message=decision.message,
        bench_dtype=str(getattr(expected, "dtype", torch.float64)),
        device_dtype=str(actual.dtype),
        shape=str(tuple(actual.shape)),
        metrics=figures,
        error_to_allowed=decision.error_to_allowed,
    )


def _overwritten(name: str, output: Output) -> Row:
    assert output.actual is not None and output.before is not None
    cause = f"the input `{name}` was overwritten"
    after, before = formats.converted([output.actual, output.before])
    if after.shape != before.shape:
        return _describe(output.actual, before, Decision(Status.ERROR, torch.inf, cause))
    comparison = Comparison(after, before, output.actual.dtype)
    message = comparison.describe(cause, ~comparison.right * 2.0)
    return _describe(output.actual, before, Decision(Status.ERROR, torch.inf, message), comparison)
