"""Judges a call that carries a graph: each output, from the stored values before it."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from probe_proto import host
from probe_proto.call import Call
from probe_proto.graph import HIDDEN, LEFT_OUT, MASK, NARROWED
from probe_proto.stale_buffers import STALE_BUFFER
from probe_server.replay import formats
from probe_server.replay.graphs import carries_graph
from probe_server.replay.graphs.kernels import Kernel
from probe_server.replay.graphs.program import Program
from probe_server.replay.graphs.regions import GraphOutput, blocks, outputs_of, regions
from probe_server.replay.graphs.steps import OutOfTime, Unknown, steps_for
from probe_server.replay.replay import Replay
from probe_server.replay.rule import Law, Rule
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import failed, reason_of
from probe_server.verdict import magnitudes, stale_buffers, standards, tolerance
from probe_server.verdict.allowance.graph_noise import GraphDeviations, gain
from probe_server.verdict.error_scan import scan
from probe_server.verdict.lazy_reference import LazyReference
from probe_server.verdict.metrics import ErrorTotals
from probe_server.verdict.outcome import HABIT, Method, Row, Status
from probe_server.verdict.output_checker import describe, describe_random
from probe_server.verdict.output_pair import Decision, OutputPair
from probe_server.verdict.output_verdict import Fault, OutputVerdict
from probe_server.verdict.tolerance import DEVIATIONS_ALLOWED

# The trials and the wide pairs of each estimate, and the share of an honest output's elements that
# so few trials may underrate.
_ESTIMATES = ((2, 0, 0.03), (4, 0, 0.005), (8, 2, 0.0005), (16, 4, 0.0001))
_MOST_TRIALS, _MOST_PAIRS = 32, 8
# More trials cannot clear an output that has this share of its elements off after eight.
_HOPELESS = 0.1
# With a typical deviation of this share of the value, a fault of 10% would pass.
_WIDEST = 0.08
_MOST_IN_DOUBT = 0.25  # Of whole numbers.
# Equal values all round one way, which no trial shows. Five roundings of bfloat16 could do this.
_LEAST_GAIN = 0.02
_MANY = 32
_OVERTIME_SECONDS = 240  # For a region that was begun in time.
_SHARE_FOR_OUTPUTS, _SHARE_FOR_INPUTS = 0.5, 0.1  # Of memory. The inputs' is for wide copies.
_SAMPLE = 4096
NO_VIEW = "but is no view of it"
_NARROWED = (
    "the product at {} is in float32, but torch.compile runs its backward under the autocast of "
    "the forward, in 16 bits; for eager's precision, set torch._functorch.config."
    'backward_pass_autocast = "off"'
)
TOO_WIDE = (
    "rounding and branching in the graph allow it so wide an error that a pass would say little"
)


def is_judged_here(call: Call) -> bool:
    return carries_graph(call) or call.operator == STALE_BUFFER


def verdicts(call: Call, method: Method, on_progress: Callable[[], None]) -> list[OutputVerdict]:
    """Return a verdict for each result and each changed input. Raises NotJudged or WireError."""
    if call.operator == STALE_BUFFER:
        return [OutputVerdict(row, None, None) for row in stale_buffers.rows(call)]
    program = Program(call)
    groups = list(regions(outputs_of(call, program)))
    start = call.site.step % max(len(groups), 1)  # So that time does not always run out for one.
    end = time.monotonic() + method.call_seconds
    last_moment = end + _OVERTIME_SECONDS
    memory = int(_memory() * _SHARE_FOR_OUTPUTS)
    found: dict[int, OutputVerdict | None] = {}

    def in_time() -> None:
        on_progress()
        if time.monotonic() > last_moment:
            raise OutOfTime("its graph takes the server too long")

    def of_block(block: list[GraphOutput]) -> list[OutputVerdict | None]:
        try:
            return _in_best_form(call, program, block, method, in_time)
        except Exception as error:
            return [_skipped(reason_of(error)) for _ in block]

    for number, outputs in enumerate(groups[start:] + groups[:start]):
        if number and time.monotonic() > end:
            judged = [_skipped(f"it was not reached in {method.call_seconds:g} s") for _ in outputs]
        else:
            judged = [verdict for block in blocks(outputs, memory) for verdict in of_block(block)]
        found.update(zip((output.position for output in outputs), judged, strict=True))
    given = [verdict for _, verdict in sorted(found.items()) if verdict]
    if call.kwargs.get(HIDDEN) is True:
        own = [found[out.position] for group in groups for out in group if _is_own(call, out)]
        _mark_gaps([verdict.row for verdict in given], [verdict.row for verdict in own if verdict])
    if isinstance(reason := call.kwargs.get(LEFT_OUT), str):  # The agent reports any gap.
        given.append(OutputVerdict(Row(Status.SKIP, reason[:500]), None, None))
    if isinstance(source := call.kwargs.get(NARROWED), str):
        habit = _NARROWED.format(source[:200])
        given.append(OutputVerdict(Row(Status.WARNING, HABIT + habit, habit=habit), None, None))
    return given


@cache
def _memory() -> int:
    """A worker's limit is set before its first call."""
    return host.usable_memory()


def _is_own(call: Call, output: GraphOutput) -> bool:
    """Whether it is a result of the call's kernels: no mask, nor in a backward a changed input."""
    step = output.value.step
    is_mask = step is not None and step.node.operator == MASK
    return not is_mask and not (call.site.backward and output.before is not None)


def _mark_gaps(rows: list[Row], own: list[Row]) -> None:
    """Nothing else checks the kernels behind a SKIP. A wide one was judged, if only loosely."""
    are_all_skipped = all(row.status is Status.SKIP for row in own)
    for row in rows:
        was_compared = row.error_to_allowed is not None
        if row.status is Status.SKIP and not row.failed and (are_all_skipped or not was_compared):
            row.message = failed(row.message)


def _skipped(reason: str) -> OutputVerdict | None:
    return OutputVerdict(Row(Status.SKIP, reason), None, None)


def _in_best_form(
    call: Call,
    program: Program,
    outputs: list[GraphOutput],
    method: Method,
    on_progress: Callable[[], None],
) -> list[OutputVerdict | None]:
    """Judge a region as it was asked for and, if that fails, with the chip's habits."""

    def judged(habitual: bool) -> list[OutputVerdict | None]:
        targets, fused = [output.value for output in outputs], program.graph.fused
        room = int(_memory() * _SHARE_FOR_INPUTS)
        deviations = GraphDeviations(targets, call.precision, fused, habitual, on_progress, room)
        region = _Region(call, outputs, deviations, method)
        return [region.verdict(index) for index in range(len(outputs))]

    asked = judged(habitual=False)
    kernels = [s for s in steps_for(output.value for output in outputs) if isinstance(s, Kernel)]
    if not any(v and v.fault for v in asked) or not any(kernel.has_habit for kernel in kernels):
        return asked
    warning = next((kernel.warning for kernel in kernels if kernel.warning), "")
    found = []
    for first, second in zip(asked, judged(habitual=True), strict=True):
        if first and first.fault and second and second.row.status is Status.PASS and warning:
            row = replace(first.row, status=Status.WARNING, message=HABIT + warning, habit=warning)
            second = OutputVerdict(row, None, None)
        found.append(second if first and first.fault else first)
    return found


class _Region(LazyReference):
    """The judge of a region's outputs, which is also what `tolerance` asks for their allowance."""

    def __init__(
        self, call: Call, outputs: list[GraphOutput], deviations: GraphDeviations, method: Method
    ) -> None:
        self.jumps = False
        self._outputs, self._source, self._method = outputs, deviations, method
        self._last: torch.Tensor | None = None  # The deviations that the output was judged by.
        inputs = deviations.inputs

        def run(arguments: Arguments) -> list[Any]:
            results = deviations.from_inputs(dict(zip(inputs, arguments.values(), strict=True)))
            return [result if torch.is_tensor(result) else None for result in results]

        arguments = Arguments({f"#{at}": value.stored for at, value in enumerate(inputs)})
        working = formats.coarsest(output.actual for output in outputs)
        self._replay = Replay("graph", Rule(), run, arguments, [*outputs], working, call.precision)

    def verdict(self, index: int) -> OutputVerdict | None:
        """Return None for an output that holds nothing to judge."""
        output, expected = self._outputs[index], self._source.expected[index]
        actual, step, dtype = output.actual, output.value.step, output.value.dtype
        assert actual is not None
        if isinstance(expected, Unknown) and expected.law and actual.numel():
            return self._verdict_on_draw(index, expected.law)
        if isinstance(expected, Unknown):
            return None if expected.idle else _skipped(expected.reason)
        if dtype is None or (isinstance(step, Kernel) and step.is_idle(output.value)):
            return None
        due, totals = None, None
        if actual.shape != expected.shape:
            decision = self._decide_shape(index, actual, expected)
        elif actual.dtype != dtype:
            decision, due = _misshapen(f"wrong dtype: {actual.dtype}, expected {dtype}"), dtype
        elif not actual.numel():
            decision = Decision(Status.PASS)
        else:
            expected = expected.resolve_conj().to(formats.at_precision(dtype)).contiguous()
            pair = OutputPair(actual, expected, dtype, output.before)
            found = scan(pair)
            totals, self._last = found.totals, None
            if formats.is_inexact(dtype):
                decision = tolerance.decide(pair, found, self, index)
                if decision.status is Status.PASS and self._last is not None:
                    decision = self._scaled(index, pair) or self._if_narrow(decision, expected)
            else:
                decision = self._decide_whole_numbers(index, pair)
        if output.aliases is not None and not decision.status.is_fault:
            decision = _misshapen(f"it shares the memory of input {output.aliases}, {NO_VIEW}")
        row = describe(actual, expected, decision, totals)
        if totals is not None:
            self._apply_standards(index, pair, row)
        return self._verdict(index, expected, decision, row, totals, due)

    def _verdict_on_draw(self, index: int, law: Law) -> OutputVerdict:
        actual = self._outputs[index].actual
        assert actual is not None
        return self._verdict(index, law, *describe_random(actual, law), None)

    def _verdict(
        self,
        index: int,
        expected: Any,
        decision: Decision,
        row: Row,
        totals: ErrorTotals | None,
        due: torch.dtype | None,
    ) -> OutputVerdict:
        output = self._outputs[index]
        if not row.status.is_fault:
            return OutputVerdict(row, totals, None)
        row.message = "; ".join(filter(None, [row.message, f"it comes from {output.origin()}"]))
        return OutputVerdict(
            row, totals, Fault(row, decision, self._replay, output, expected, index, due)
        )

    def _apply_standards(self, index: int, pair: OutputPair, row: Row) -> None:
        if row.non_finite:
            row.overflowed = magnitudes.overflowed(pair.expected, pair.dtype)
        if self._method.three_way:
            second = pair.matching(self._source.rounded_at_each_step[index])
            exact = not formats.is_inexact(pair.dtype)
            row.three_way = standards.three_way("graph", exact, pair, row, second)
        if self._method.standard == "msprobe":
            row.status, row.message = standards.two_way(pair, row)

    def _decide_shape(self, index: int, actual: torch.Tensor, expected: torch.Tensor) -> Decision:
        if self._source.shape_varies(index, _MOST_PAIRS):
            return Decision(Status.SKIP, 0.0, "its shape depends on rounding")
        return _misshapen(f"wrong shape: {tuple(actual.shape)}, expected {tuple(expected.shape)}")

    def _scaled(self, index: int, pair: OutputPair) -> Decision | None:
        """Find a common factor that hides within each element's allowance."""
        found = gain(pair.actual, pair.expected)
        if abs(found) < _LEAST_GAIN or not tolerance.varied(pair.expected.flatten(), _MANY):
            return None
        limit = _LEAST_GAIN + 2 * self._source.largest_gain(index, _MOST_TRIALS // 2)
        if abs(found) <= limit:
            return None
        cause = f"about {abs(found):.1%} too {'large' if found > 0 else 'small'} throughout"
        errors = pair.error().nan_to_num(0, 0)
        return pair.failure(Status.ERROR, abs(found) / limit, cause, errors / errors.max())

    def _if_narrow(self, decision: Decision, expected: torch.Tensor) -> Decision:
        """Let a pass stand only if the allowance would have shown a fault of some size."""
        assert self._last is not None
        places = expected.flatten().nonzero().flatten()
        places = places[:: len(places) // _SAMPLE + 1]
        shares = self._last[places] / formats.taken(expected, places).abs()
        if len(places) and shares.nan_to_num(0).median() > _WIDEST:
            return Decision(Status.SKIP, decision.error_to_allowed, TOO_WIDE)
        return decision

    def _decide_whole_numbers(self, index: int, pair: OutputPair) -> Decision:
        """A mask, an index or a rounded number may differ where the runs of the reference do."""
        if pair.right.all():
            return Decision(Status.PASS)
        gap = (pair.actual.double() - pair.expected.double()).abs().clamp(min=1) * ~pair.right
        steps = steps_for([self._outputs[index].value])
        is_choice = any(isinstance(step, Kernel) and step.chooses for step in steps)
        for pairs in range(1, _MOST_PAIRS + 1):
            moved = self._source.of(index, 0, pairs).view(pair.shape)
            wrong = gap > (moved > 0) * (gap if is_choice else moved + 1).nan_to_num()
            if not wrong.any():
                is_wide = (moved > 0).double().mean() > _MOST_IN_DOUBT
                return Decision(Status.SKIP, 0.0, TOO_WIDE) if is_wide else Decision(Status.PASS)
        return pair.failure(Status.ERROR, torch.inf, "not the exact result", (gap + 2) * wrong)

    def deviations(
        self, index: int, part: OutputPair, trials: tuple[int, ...]
    ) -> Iterator[torch.Tensor]:
        """Yield a rough estimate, if one clears every element, and then the best."""
        assert part.origin is not None
        places, least = part.origin[1], part.least_allowance()
        error, most_trials = part.error().nan_to_num(0, 0), _MOST_TRIALS
        for count, pairs, chance in _ESTIMATES:
            self._last = self._source.of(index, count, pairs)
            deviation = self._last[places]
            off = error > torch.maximum(deviation * DEVIATIONS_ALLOWED, least)
            if 0 < off.sum() <= chance * len(self._last):
                deviation = _with_typical(deviation, part.expected, off)
            excess = error / torch.maximum(deviation, least / DEVIATIONS_ALLOWED)
            if excess.max() <= DEVIATIONS_ALLOWED and excess.square().mean() <= 1:
                if deviation.isfinite().all():
                    yield deviation
                break
            if pairs and off.sum() > _HOPELESS * len(self._last):
                most_trials = count
                break
        self._last = self._source.of(index, most_trials, _MOST_PAIRS)
        yield self._last[places]

    def deviation_in_worst_order(self, index: int, part: OutputPair, trials: int) -> None:
        """The trials assume that order already."""

    def from_rounded_scalars(self, index: int, pair: OutputPair) -> torch.Tensor:
        return self._agreement(self._source.rounded_at_each_step, index, pair, 0)

    def _agreement(self, outputs: Any, index: int, pair: OutputPair, units: float) -> torch.Tensor:
        tensors = [output if torch.is_tensor(output) else None for output in outputs]
        return super()._agreement(tensors, index, pair, units)

    def excuses(self, index: int, part: OutputPair) -> tuple[torch.Tensor, torch.Tensor]:
        """A NaN or an infinity may differ where it does among honest runs, or by its formula."""
        assert part.origin is not None
        odd = part.error().isinf()
        neither = ~part.actual.isfinite() & ~part.nearest.isfinite()
        excused = odd & neither & (part.actual != -part.nearest)
        if (odd & ~excused).any():
            excused |= odd & self._source.of(index, 0, _MOST_PAIRS)[part.origin[1]].isinf()
        return excused, torch.zeros_like(excused)


def _misshapen(problem: str) -> Decision:
    return Decision(Status.ERROR, torch.inf, problem, pattern=problem)


def _with_typical(
    deviation: torch.Tensor, expected: torch.Tensor, underrated: torch.Tensor
) -> torch.Tensor:
    """Give a few elements that moved little by chance the usual deviation of the rest."""
    sizes = expected.abs()
    usable = (deviation > 0) & (sizes > 0) & sizes.isfinite()
    known, known_sizes = (v[usable][:: len(v) // _SAMPLE + 1] for v in (deviation, sizes))
    if not len(known):
        return deviation
    typical = (sizes * (known / known_sizes).median()).clamp(min=known.median())
    return torch.where(underrated & (deviation > 0), typical.maximum(deviation), deviation)
