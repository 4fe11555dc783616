"""Judges each output of one replay, by the test that fits it."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch

from probe_proto.errors import WireError
from probe_server.replay import formats, memory
from probe_server.replay.failure import failed, log_first
from probe_server.replay.replay import Replay
from probe_server.replay.rule import Law, NotJudged
from probe_server.verdict import cann_bar, distribution, metrics, msprobe, patterns, tolerance
from probe_server.verdict.comparison import Comparison, Decision
from probe_server.verdict.evidence import Evidence
from probe_server.verdict.fault import Fault, Judgement
from probe_server.verdict.metrics import Totals
from probe_server.verdict.outcome import Method, Row, Status
from probe_server.verdict.survey import survey

_MASKS = ("output_mask", "grad_input_mask")
_MISSING = "the output is missing"
_NO_WITNESS = "the server's own kernel cannot run a block of this large call"


class Examination:
    """`has_witness` is false for a block that the server's own kernel would get wrong."""

    def __init__(
        self,
        replay: Replay,
        method: Method,
        on_progress: Callable[[], None],
        has_witness: bool = True,
        on_npu: bool = False,
    ) -> None:
        self._replay = replay
        self._on_progress = on_progress
        self._method = method
        self._has_witness = has_witness
        self._on_npu = on_npu
        self._exact = replay.rule.exact(replay.arguments)
        self._evidence = Evidence(replay, torch.device(method.device), on_progress)

    def judgements(self) -> dict[int, Judgement]:
        """Return them by the outputs' positions."""
        judged = [index for index in range(len(self._replay.outputs)) if self._is_judged(index)]
        misshapen = {index: found for index in judged if (found := self._misshapen(index))}
        return misshapen or self._judge_each(judged)

    def _judge_each(self, indices: list[int]) -> dict[int, Judgement]:
        """A failure skips the whole call, unless another output has a fault to be told."""
        found: dict[int, Judgement] = {}
        failure = None
        for index in [i for i in indices if self._evidence.expected[i] is not None]:
            try:
                found[index] = self._judge(index)
            except Exception as error:
                failure = reason_of(error)
                found[index] = Judgement(Row(Status.SKIP, failure), Totals(), None)
        if failure is not None and not any(judgement.fault for judgement in found.values()):
            raise NotJudged(failure)
        return found

    @cached_property
    def _actual(self) -> list[Any]:
        outputs = [output.actual for output in self._replay.outputs]
        return self._evidence.comparable(outputs) if self._replay.rule.invariant else outputs

    @cached_property
    def _second_device(self) -> list[Any] | None:
        if self._has_witness:
            with suppress(RuntimeError, MemoryError, NotJudged):  # The verdict does not need it.
                outputs = self._replay.witness(torch.device(self._method.device))
                return outputs and self._evidence.comparable(outputs)
        return None

    def _is_judged(self, index: int) -> bool:
        arguments, rule = self._replay.arguments, self._replay.rule
        wanted: list[bool] = next((arguments[key] for key in _MASKS if key in arguments), [])
        if index < len(wanted) and not wanted[index]:
            return False
        expected, actual = self._evidence.reference[index], self._replay.outputs[index].actual
        if actual is None and isinstance(expected, torch.Tensor) and not expected.numel():
            return False
        return expected is not None and not (rule.unjudged and index in rule.unjudged(arguments))

    def _misshapen(self, index: int) -> Judgement | None:
        actual, expected = self._replay.outputs[index].actual, self._evidence.reference[index]
        if actual is None:
            decision = Decision(Status.ERROR, torch.inf, _MISSING, pattern=_MISSING)
            return self._noted(
                index, decision, Row(Status.ERROR, _MISSING, error_to_allowed=torch.inf)
            )
        due = None
        if tuple(actual.shape) != tuple(expected.shape):
            problem = f"wrong shape: {tuple(actual.shape)}, expected {tuple(expected.shape)}"
        elif (due := self._other_dtype(index, actual)) is not None:
            problem = f"wrong dtype: {actual.dtype}, expected {due}"
        else:
            return None
        decision = Decision(Status.ERROR, torch.inf, problem, pattern=problem)
        return self._noted(index, decision, describe(actual, expected, decision), dtype=due)

    def _noted(
        self,
        index: int,
        decision: Decision,
        row: Row,
        totals: Totals | None = None,
        dtype: torch.dtype | None = None,
    ) -> Judgement:
        if row.status not in (Status.WARNING, Status.ERROR):
            return Judgement(row, totals, None)
        output, expected = self._replay.outputs[index], self._evidence.reference[index]
        fault = Fault(row, decision, self._replay, output, expected, index, dtype)
        return Judgement(row, totals, fault)

    def _other_dtype(self, index: int, actual: torch.Tensor) -> torch.dtype | None:
        """Return the dtype that output `index` should have had, if it has another."""
        replay, expected = self._replay, self._evidence.reference[index]
        if replay.outputs[index].before is not None or replay.dtypes == "unknown":
            return None
        if isinstance(expected, torch.Tensor) and not formats.holds_fractions(expected):
            narrow_index = index > 0 and actual.dtype == torch.int32  # As NPUs return them.
            return None if actual.dtype == expected.dtype or narrow_index else expected.dtype
        if replay.dtypes == "usual" and self._is_usual_dtype(index, actual.dtype):
            return None
        witness = self._evidence.witness
        dtype = getattr(witness[index], "dtype", None) if witness else None
        return None if dtype == actual.dtype else dtype

    def _is_usual_dtype(self, index: int, dtype: torch.dtype) -> bool:
        arguments = self._replay.arguments
        asked, tensors = arguments.get("dtype", arguments.get("out_dtype")), arguments.tensors()
        given = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
        if dtype == asked or (asked is None and given == {dtype}):
            return True
        if index > 0 and dtype in (torch.float32, *given):  # Saved statistics vary.
            return True
        shapes_only = self._replay.witness(torch.device("meta"))
        return shapes_only is not None and getattr(shapes_only[index], "dtype", None) == dtype

    def _judge(self, index: int) -> Judgement:
        self._on_progress()
        output, expected = self._replay.outputs[index], self._evidence.expected[index]
        assert output.actual is not None
        if not output.actual.numel() or not math.prod(expected.shape):
            row = describe(output.actual, expected, Decision(Status.PASS), Totals())
            return Judgement(row, Totals(), None)
        if isinstance(expected, Law):
            quantiles, decision = distribution.decide(output.actual, expected)
            totals = survey(quantiles).totals
            row = describe(output.actual, quantiles.expected, decision, totals)
            return self._noted(index, decision._replace(off=None, flaw=None), row, totals)

        actual, dtype = self._actual[index], output.actual.dtype
        if formats.holds_fractions(actual) and not formats.is_inexact(dtype):
            dtype = actual.dtype  # Indices, which are judged by the values that they select.
        if self._replay.precision.get("saturation") == "true" and dtype.is_floating_point:
            actual, largest = formats.converted(actual), formats.number_format(dtype).largest
            expected = torch.where(actual.isinf(), expected, expected.clamp(-largest, largest))
            expected = expected.masked_fill(expected.isnan() & (actual == 0), 0)
        before = None if self._replay.rule.invariant else output.before
        comparison = Comparison(
            actual, expected.to(formats.at_precision(actual.dtype)), dtype, before
        )
        found = survey(comparison)
        if self._exact or not formats.is_inexact(dtype):
            decision = self._decide_exact(index, comparison, found.totals)
        else:
            decision = tolerance.decide(comparison, found, self._evidence, index)
        row = describe(output.actual, expected, decision, found.totals)
        if self._method.three_way:
            second = self._second_device and self._second_device[index]
            row.three_way = msprobe.three_way(
                self._replay.name, self._exact, comparison, row, second
            )
            if row.three_way.status is Status.SKIP and not self._has_witness:
                row.three_way.message = _NO_WITNESS
        if self._method.standard == "msprobe":
            row.status, row.message = msprobe.two_way(comparison, row)
        if self._on_npu and row.status in (Status.WARNING, Status.ERROR) and not self._exact:
            # A small update that is lost meets the bar too, but not for lack of accuracy.
            lost = patterns.lost_write(comparison)
            row.within_cann_bar = lost is None and cann_bar.is_met(comparison)
        return self._noted(index, decision, row, found.totals)

    def _decide_exact(self, index: int, comparison: Comparison, totals: Totals) -> Decision:
        """A scalar may be rounded to the tensor's dtype before it is compared, or may not be."""
        if comparison.dtype.is_floating_point and not totals.unequal:
            return Decision(Status.PASS)
        right = comparison.right
        if not right.all():
            right = right | self._evidence.seconded(index, comparison)
        if right.all():
            return Decision(Status.PASS)
        gap = (
            comparison.actual.to(torch.complex128) - comparison.expected.to(torch.complex128)
        ).abs()
        excess = (gap.nan_to_num(torch.inf) + 2).masked_fill(right, 0)
        return comparison.failure(Status.ERROR, torch.inf, "not the exact result", excess)


def reason_of(error: Exception) -> str:
    """Word why a call is skipped. Our own failure must not read as the device's."""
    if memory.ran_out(error):
        return memory.RAN_OUT
    if isinstance(error, NotJudged):
        return str(error)
    if isinstance(error, WireError):
        return failed(f"the call cannot be read: {error}")
    log_first(error)
    first_line = str(error).strip().partition("\n")[0][:200]
    return failed(f"the replay failed on the server: {type(error).__name__}: {first_line}")


def describe(
    actual: torch.Tensor, expected: Any, decision: Decision, totals: Totals | None = None
) -> Row:
    return Row(
        status=decision.status,
        message=decision.message,
        bench_dtype=str(getattr(expected, "dtype", torch.float64)),
        device_dtype=str(actual.dtype),
        shape=str(tuple(actual.shape)),
        metrics=None if totals is None else metrics.from_totals(totals),
        error_to_allowed=decision.error_to_allowed,
    )
