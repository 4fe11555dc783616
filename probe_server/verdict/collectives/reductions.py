"""The verdict on a collective that reduces, from the sketches of its inputs and results."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from probe_proto.collectives import EVERY_RANK, Kind, Part, Sketch, sample_positions
from probe_proto.formats import FORMATS
from probe_server.replay.skip_reasons import NotJudged
from probe_server.verdict.collectives import references
from probe_server.verdict.collectives.explanations import explain_sum, narrower_formats, scaled_by
from probe_server.verdict.collectives.references import SUMS, Array, Reference, array
from probe_server.verdict.collectives.rows import (
    NOT_ITS_TURN,
    ONLY_SENT,
    STRIDES,
    UNLIKE_TENSORS,
    meant_for,
    staleness,
    wrong,
)
from probe_server.verdict.collectives.scale import scale_to_allowed
from probe_server.verdict.outcome import Row, Status

KINDS = (Kind.ALL_REDUCE, Kind.REDUCE, Kind.REDUCE_SCATTER)
_MOST_EXPLAINED = 16  # Each takes time in proportion to the ranks.
_CLEARLY = 4.0  # By this factor, one of two results is the one that is off.
_CHANGED_BEFORE_USE = (
    "the result arrived right, but had changed on this rank when the job used it",
    "something that is no operator, such as a communication hook, wrote to it on this rank only",
)


class _Expected:
    """The right result for one receiver, or for all, in one dtype."""

    def __init__(self, inputs: Sequence[Sketch], reduction: str, factors: Array) -> None:
        self._elements = inputs[0].elements
        self._summed_in = FORMATS.get(inputs[0].dtype) if reduction in SUMS else None
        self._of_sample = partial(references.of_sample, inputs, reduction, factors)
        self.sample = self._of_sample(FORMATS.get(inputs[0].dtype))
        self.sums = references.of_sums(inputs, reduction, factors) if reduction in SUMS else None

    def pairs(self, output: Sketch) -> list[tuple[Reference, Array]]:
        """Return the reference and what was received: of the sample, and then of the sums."""
        if output.elements != self._elements:
            raise NotJudged(UNLIKE_TENSORS)
        pairs = [(self.sample, array(output.sample, output.dtype))]
        if self.sums is not None and output.sums:
            pairs.append((self.sums, array(output.sums, output.dtype)))
        return pairs

    def scale_to_allowed(self, sample: Array) -> float:
        return scale_to_allowed(self.sample, sample, self._summed_in) if self._summed_in else 0.0

    def explain(self, part: Part, output: Sketch, reference: Reference, got: Array) -> str:
        formats = narrower_formats(output.dtype) if reference is self.sample else {}
        narrower = {name: partial(self._of_sample, number) for name, number in formats.items()}
        return explain_sum(part, reference, got, narrower)


class _Reduction:
    """One call, with the inputs of all its ranks."""

    def __init__(self, parts: Sequence[Part]) -> None:
        first, inputs = parts[0], defaultdict(list)
        for part in parts:
            for sketch in part.inputs:
                inputs[sketch.receiver, sketch.dtype].append(sketch)
        for each in inputs.values():
            if len(each) != len(parts) or len({sketch.elements for sketch in each}) > 1:
                raise NotJudged(UNLIKE_TENSORS)
        divisor = len(parts) if first.reduction == "avg" else 1
        factors = np.array([[part.factor / divisor] for part in parts])
        self.expected = {
            key: _Expected(each, first.reduction, factors) for key, each in inputs.items()
        }
        self.receivers = {receiver for receiver, _ in inputs}
        self._explained = 0

    def row(self, part: Part) -> Row:
        worst, read, judged, elements = 0.0, 0, 0.0, 0
        for output in part.outputs:
            if (expected := self.expected.get((output.receiver, output.dtype))) is None:
                raise NotJudged(UNLIKE_TENSORS)
            pairs = expected.pairs(output)
            for reference, got in pairs:
                errors = reference.errors(got)
                if (worst := max(worst, float(errors.max(initial=0)))) > 1:
                    message = _where(part, output, errors, reference is expected.sample)
                    return wrong(message, self._diagnose(part, output, reference, got), worst)
            if (ratio := expected.scale_to_allowed(pairs[0][1])) > 1:
                got, values = pairs[0][1], expected.sample.values
                return wrong(f"it received a wrong {part.reduction}", scaled_by(got, values), ratio)
            read += (covered := output.elements if pairs[1:] else len(pairs[0][1]))
            judged += covered and covered * float(np.isfinite(pairs[-1][0].allowed).mean())
            elements += output.elements
        message = (
            f"{judged / elements:.1%} of its elements were checked" if judged < elements else ""
        )
        if judged < read:
            message += "; others are near inputs that are not finite, or may overflow"
        checked = read / elements if elements else 1.0
        return Row(Status.PASS, message, "torch.float64", error_to_allowed=worst, checked=checked)

    def _diagnose(self, part: Part, output: Sketch, reference: Reference, got: Array) -> str:
        stale = staleness(part)
        self._explained += 1
        if self._explained > _MOST_EXPLAINED or (stale and part.received == part.earlier):
            return stale
        expected = self.expected[output.receiver, output.dtype]
        sample = array(output.sample, output.dtype)
        for (receiver, dtype), other in self.expected.items():
            is_alike = dtype == output.dtype and other.sample.values.shape == sample.shape
            if other is not expected and is_alike and (other.sample.errors(sample) <= 1).all():
                return meant_for(part, receiver)
        if part.reduction in SUMS:
            found = expected.explain(part, output, reference, got)
        else:
            found = _left_out(part, expected, got)
        if stale and part.kind != Kind.REDUCE_SCATTER:
            return ", and ".join(
                filter(None, [found, "the buffer still holds its own, stale input"])
            )
        return stale or found or (STRIDES if part.strided else "")

    def is_further_off(self, part: Part, other: Part) -> bool:
        """Whether the first of two allowed results is clearly off where they differ."""
        for mine, theirs in zip(part.outputs, other.outputs, strict=False):
            expected = self.expected[mine.receiver, mine.dtype]
            pairs = zip(expected.pairs(mine), expected.pairs(theirs), strict=False)
            for (reference, a), (_, b) in pairs:
                if (differs := (a != b) & np.isfinite(reference.allowed + reference.values)).any():
                    usual = reference.errors(b)
                    bar = max(usual[differs].max(), float(np.sqrt(np.mean(usual**2))))
                    return bool(reference.errors(a)[differs].max() > _CLEARLY * bar)
        return False


def judge(parts: Mapping[int, Part]) -> dict[int, Row]:
    first = next(iter(parts.values()))
    if not all(index in parts and parts[index].inputs for index in range(first.size)):
        return {}
    reduction, rows = _Reduction([parts[index] for index in range(first.size)]), {}
    alike: dict[tuple[int, ...], Row] = {}
    for index, part in parts.items():
        if reduction.receivers.isdisjoint((index, EVERY_RANK)):
            rows[index] = Row(Status.SKIP, NOT_ITS_TURN)
        elif part.outputs and first.kind == Kind.ALL_REDUCE:
            if part.received not in alike:
                alike[part.received] = reduction.row(part)
            rows[index] = replace(alike[part.received])
        elif part.outputs:
            rows[index] = reduction.row(part)
    if first.kind == Kind.REDUCE and rows:
        rows = {index: rows.get(index) or Row(Status.PASS, ONLY_SENT) for index in parts}
    if first.kind == Kind.ALL_REDUCE:
        right = [parts[index] for index, row in rows.items() if row.status is Status.PASS]
        rows |= _changed_before_use(right) | _apart(right, reduction)
    return rows


def _apart(right: Sequence[Part], reduction: _Reduction) -> dict[int, Row]:
    """PyTorch promises each rank the same bits. Return an error for those that stand apart."""
    groups = defaultdict(list)
    for part in right:
        groups[part.received].append(part)
    if len(groups) < 2:
        return {}
    first, second, *_ = sorted(groups.values(), key=_votes, reverse=True)
    message = "its result differs from the other ranks', though by no more than rounding could"
    if _votes(first) > _votes(second) or reduction.is_further_off(second[0], first[0]):
        del groups[first[0].received]
    elif reduction.is_further_off(first[0], second[0]):
        del groups[second[0].received]
    else:
        message = "the ranks' results differ, and no majority tells which is wrong"
    diagnosis = "an all-reduce must give each rank the same bits, or replicas drift apart"
    return {part.index: wrong(message, diagnosis) for each in groups.values() for part in each}


def _votes(parts: Sequence[Part]) -> int:
    return sum(not part.read_late for part in parts)


def _changed_before_use(right: Sequence[Part]) -> dict[int, Row]:
    """A hook may work on the result, but then on each rank."""
    if not any(part.at_use == part.received for part in right):
        return {}
    changed = (part for part in right if part.at_use not in ((), part.received))
    return {part.index: wrong(*_CHANGED_BEFORE_USE) for part in changed}


def _where(part: Part, output: Sketch, errors: Array, is_sample: bool) -> str:
    at, failing = int((errors > 1).argmax()), int((errors > 1).sum())
    head = f"it received a wrong {part.reduction[:40]}: {failing} of {len(errors)}"
    if not is_sample:
        near = at * output.elements // len(errors)
        return f"{head} stretches of elements are off, the first near element {near:,}"
    position = sample_positions(output.elements, len(errors), part.count)[at]
    which = "elements" if len(errors) == output.elements else "sampled elements"
    return f"{head} {which} are off, the first at {position:,}"


def _left_out(part: Part, expected: _Expected, got: Array) -> str:
    """Explain a reduction that is no sum: where it is wrong, one rank's data alone decides."""
    reference = expected.sample
    is_wrong = reference.errors(got) > 1
    terms, values = reference.terms[:, is_wrong], reference.values[is_wrong]
    if part.reduction == "product":
        fits = np.isclose(terms * got[is_wrong], values, rtol=0.05, atol=0).all(1)
    else:
        fits = (terms == values).all(1) & (terms == got[is_wrong]).any(0).all()
    if fits.sum() != 1:
        return ""
    return f"the data of rank {part.rank_at(int(fits.argmax()))} was left out"
