"""Follows two runs call by call, and tells rounding from the place where they part.

Honest runs drift apart, so no fixed limit serves. An output is allowed its own rounding, and what
its operator can make of the differences in its inputs. A tensor that is seen again keeps its
verdict. One that is new is allowed the drift that honest rows have shown so far.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from probe_proto.formats import FLOAT32
from probe_server.compare import allowance, exact_checks
from probe_server.compare.allowance import Deviation, ErrorModel, TensorScale, largest
from probe_server.compare.rows import (
    FLOAT32_ROUNDOFF,
    Distance,
    Mode,
    RowOutcome,
    RowPair,
    unit_roundoff,
)
from probe_server.dumps.elements import TensorRecord
from probe_server.dumps.names import Name

_DIFFERING = (RowOutcome.DIVERGES, RowOutcome.INHERITS, RowOutcome.TIE)
# Once the runs have parted, inputs that just pass may explain an output that just fails.
_CLEARLY = 4
# Each framework approximates functions in its own way. MindSpore's `tanh` on a CPU errs by 1e-4.
_CROSS_FRAMEWORK_ROUNDOFF = 1024 * FLOAT32.unit
_PARTED_ALREADY = "the runs have parted already"

_Fingerprint = tuple[object, ...]


class _State(IntEnum):
    """How far two runs have come apart. It never goes back."""

    TOGETHER = 0
    PARTED = 1  # In an integer, a shape or an argument. Floating values may still agree.
    SPREADING = 2  # In floating values too, so later drift is no longer honest.


class _Seen(NamedTuple):
    """The verdict on a tensor when it was last judged."""

    outcome: RowOutcome
    message: str
    noise: Deviation


@dataclass(slots=True)
class _Inputs:
    """What a call's inputs hand on to its outputs."""

    operands: list[TensorScale] = field(default_factory=list)
    noise: Deviation = field(default_factory=Deviation)
    roundoff: float = 0.0
    differ: bool = False
    uninitialized: bool = False
    integers: bool = False
    chosen: bool = False  # One is a choice that rounding may have turned unseen.


class DivergenceTracker:
    """The judge of one rank's rows, which `RowBuilder` gives it in order, step after step."""

    def __init__(self) -> None:
        self._seen: dict[_Fingerprint, _Seen] = {}
        self._choices: set[_Fingerprint] = set()  # Integers that rounding may have turned.
        self._touched: set[_Fingerprint] = set()  # They pass, but a real difference reached them.
        self._state = _State.TOGETHER
        self.begin_step("statistics", coarse=False, trained=False, across_frameworks=False)

    def begin_step(self, mode: Mode, coarse: bool, trained: bool, across_frameworks: bool) -> None:
        """Start on a pair of dumps: `coarse` if one is msprobe's, `trained` if after an update."""
        self._mode, self._coarse, self._trained = mode, coarse, trained
        self._forwards: dict[str, _Inputs] = {}
        self._drift = {False: Deviation(), True: Deviation()}  # By whether it is backward.
        self._coarsest = self._finest = _CROSS_FRAMEWORK_ROUNDOFF if across_frameworks else 0.0
        self._largest_gradient = 0.0

    def note_unjudged(self, row: RowPair) -> None:
        """Take note of a row with no partner, whose rounding reaches the rows after it."""
        if isinstance(row.side.value, TensorRecord):
            self._coarsest = max(self._coarsest, unit_roundoff(row.side.value))

    def judge(self, name: Name, rows: Sequence[RowPair], contexts: Sequence[Any]) -> None:
        """Give each row its outcome. `contexts` are what our dumps add to the two entries."""
        kinds = allowance.families(name.api)
        inputs = [row for row in rows if row.side.role != "output"]
        for row in inputs:
            unread = row.side.name.endswith(".input.out") or (
                "overwriting" in kinds and row.side.name.endswith(".forward.input.0")
            )
            self._judge_input(name, row, unread)
        whole = self._gather(name, inputs)
        whole.roundoff = max(whole.roundoff, self._finest, allowance.inner_roundoff(name, contexts))
        if name.direction == "forward":
            self._forwards[name.call] = whole
        by_position: dict[str, list[RowPair]] = {}
        if name.api.startswith("_foreach_"):  # Each tensor of its lists is a call of its own.
            for row in inputs:
                by_position.setdefault(_list_position(row), []).append(row)
        outputs = [row for row in rows if row.side.role == "output"]
        for row in outputs:
            at_position = by_position.get(_list_position(row))
            own = self._gather(name, at_position) if at_position else whole
            self._judge_output(name, row, own, outputs)
            exact = row.outcome is RowOutcome.AGREES and self._mode != "md5" and not self._coarse
            if exact and (message := exact_checks.lost_write(name, at_position or inputs, row)):
                row.settle(self._blame(), message)
                self._state = _State.SPREADING
        for row in rows:
            if row.outcome is RowOutcome.AGREES and row.damage:
                row.settle(RowOutcome.DAMAGED, f"only its statistics agree: {row.damage}")
            elif row.outcome is RowOutcome.AGREES and (remark := exact_checks.remark(row)):
                row.settle(RowOutcome.REMARK, f"{remark}; the values agree")

    def _blame(self, at_first: RowOutcome = RowOutcome.DIVERGES) -> RowOutcome:
        """Return the outcome of a row that differs. Only the first difference is a cause."""
        return at_first if self._state is _State.TOGETHER else RowOutcome.INHERITS

    def _judge_input(self, name: Name, row: RowPair, unread: bool) -> None:
        if self._judge_exactly(name, row, self._blame()):
            return
        if unread:
            return row.settle(RowOutcome.UNJUDGED, "the call does not read its values")
        is_weight = row.side.role == "parameter" and not self._trained
        backward = name.direction != "forward" or self._largest_gradient > 0
        ratio = math.inf
        if roundoff := row.roundoff:
            model = ErrorModel(roundoff, Deviation(), simple=True)
            if not is_weight:
                model = self._unknown_origin(name, row, max(roundoff, self._coarsest), backward)
            ratio = allowance.excess(row, model)
        blame = RowOutcome.DIVERGES if is_weight else self._blame()
        may_have_turned = not roundoff and self._drift[True].rms and self._choices
        if blame is RowOutcome.DIVERGES and may_have_turned:
            blame = RowOutcome.TIE
        cause = "it arrives so" if self._state is _State.TOGETHER else _PARTED_ALREADY
        self._conclude(name, row, ratio, blame, cause)
        if self._state is _State.SPREADING:
            self._touched.add(_fingerprint(row))

    def _unknown_origin(
        self, name: Name, row: RowPair, roundoff: float, backward: bool
    ) -> ErrorModel:
        """Model an input that comes from calls that the dumps lack, or is a sum of gradients."""
        assert row.records and row.distance
        cancellation = 1.0
        if len(row.records[0].shape) < 2 and row.distance.size:
            # A bias, or its gradient, may hold nothing but rounding. It counts beside the rest.
            beside = self._largest_gradient if backward else float(self._trained)
            cancellation = max(1.0, beside / row.distance.size)
        hides_kinks = name.is_module and name.direction == "backward"
        return ErrorModel(
            roundoff,
            self._drift[backward],
            simple=not (backward or self._trained or name.is_module or self._coarse),
            cancellation=cancellation,
            turning=self._drift[False].rms if hides_kinks else 0.0,
            keeps_scale=not backward,
        )

    def _judge_output(
        self, name: Name, row: RowPair, inputs: _Inputs, outputs: Sequence[RowPair]
    ) -> None:
        kinds = allowance.families(name.api)
        forward = (
            self._forwards.get(name.call, _Inputs()) if name.direction != "forward" else inputs
        )
        floating = bool(row.roundoff)
        has_choice = bool(inputs.operands) and (inputs.noise.rms > 0 or "ordering" in kinds)
        may_turn = inputs.chosen or forward.chosen or (has_choice and not floating)
        if may_turn and row.records and not floating and self._mode == "statistics":
            self._choices.add(_fingerprint(row))
        blame, cause = RowOutcome.DIVERGES, "its inputs agree"
        if inputs.differ or forward.differ:
            blame, cause = RowOutcome.INHERITS, "its inputs differ already"
        elif may_turn:
            blame, cause = RowOutcome.TIE, "rounding may have turned a near tie"
        elif "random" in kinds:
            cause = "it draws random numbers; see seed_all(rm_dropout=True)"
        if self._judge_exactly(name, row, self._blame(blame), blame):
            return
        if "allocating" in kinds or inputs.uninitialized:
            row.settle(RowOutcome.UNINITIALIZED, "it is memory that nothing has written yet")
            self._seen[_fingerprint(row)] = _Seen(
                RowOutcome.UNINITIALIZED, row.message, Deviation()
            )
            return
        ratio = math.inf
        if floating and blame is RowOutcome.INHERITS and self._state is _State.SPREADING:
            drift = self._drift[name.direction != "forward"]
            roundoff = max(row.roundoff, self._coarsest)
            ratio = allowance.excess(row, ErrorModel(roundoff, drift, simple=True))
        elif floating:
            ratio = allowance.excess(row, self._error_model(name, row, inputs, forward, outputs))
        unsure = ratio < _CLEARLY or name.is_module or (inputs.integers and self._mode != "tensor")
        if self._state >= _State.PARTED and blame is RowOutcome.DIVERGES and unsure:
            blame, cause = RowOutcome.INHERITS, _PARTED_ALREADY
        self._conclude(name, row, ratio, blame, cause)
        if blame is RowOutcome.INHERITS:
            self._touched.add(_fingerprint(row))

    def _error_model(
        self,
        name: Name,
        row: RowPair,
        inputs: _Inputs,
        forward: _Inputs,
        outputs: Sequence[RowPair],
    ) -> ErrorModel:
        kinds, output = allowance.families(name.api), allowance.scale_of(row)
        backward = name.direction != "forward"
        roundoff = max(inputs.roundoff, forward.roundoff, row.roundoff)
        noise, whole = largest([inputs.noise, forward.noise]), 0.0
        if name.is_module or not inputs.operands:  # What runs inside may not be in the dumps.
            roundoff = max(roundoff, self._coarsest if name.is_module or backward else 0.0)
            noise = largest([noise, self._drift[backward]])
        if not backward:
            whole = allowance.uncancelled(kinds, inputs.operands, output)
        elif inputs.operands:
            arriving = max(inputs.operands, key=lambda operand: operand.size)
            whole = allowance.uncancelled_gradient(kinds, forward.operands, arriving, output)
        if backward and output.dimensions < 2:  # A bias sums what its weight's gradient sums.
            whole = max(whole, *(other.distance.size for other in outputs if other.distance))
        longest = max((operand.elements for operand in inputs.operands), default=1)
        if roundoff == FLOAT32_ROUNDOFF:  # The rounding of a sum grows with the root of its length.
            roundoff = max(roundoff, FLOAT32.unit * math.sqrt(longest / output.elements))
        turns = "kinked" in kinds or name.is_module if backward else "stepping" in kinds
        at_turn = max(forward.noise.rms, self._drift[False].rms if name.is_module else 0.0)
        simple = "simple" in kinds and not name.is_module and (not backward or "product" in kinds)
        gain = allowance.amplification(kinds, forward.operands, output, backward)
        return ErrorModel(
            roundoff,
            noise,
            simple=simple,
            amplification=2 * gain if name.is_module else gain,
            cancellation=max(1.0, whole / output.size) if output.size else 1.0,
            turning=at_turn if turns else 0.0,
            keeps_scale=not backward and "simple" in kinds,
        )

    def _judge_exactly(
        self, name: Name, row: RowPair, blame: RowOutcome, blame_for_bits: RowOutcome | None = None
    ) -> bool:
        """Settle a row that needs no allowance."""
        records, distance = row.records, row.distance
        tolerance = 4 * max(FLOAT32_ROUNDOFF, self._drift[True].rms, self._drift[True].peak)
        verdict = exact_checks.difference(row, tolerance)
        undecided = verdict is None or verdict[0] is RowOutcome.UNJUDGED
        if self._mode == "md5" and records and undecided:
            if records[0].md5 and records[0].md5 == records[1].md5:
                verdict = RowOutcome.AGREES, ""
            elif records[0].md5 and records[1].md5:
                seen = self._seen.get(_fingerprint(row))
                verdict = (seen.outcome, seen.message) if seen else None
                blame = blame_for_bits or blame
            elif verdict is None and records[0].size:
                verdict = RowOutcome.UNJUDGED, "a dump has no checksum for it"
            if verdict is None and records[0].size and distance:
                return False
        if verdict is not None:
            row.settle(blame if verdict[0] is RowOutcome.DIVERGES else verdict[0], verdict[1])
            if row.outcome is RowOutcome.TIE:
                row.message += "; rounding may have turned a near tie"
            if row.outcome in _DIFFERING:
                self._state = max(self._state, _State.PARTED)
            return True
        assert records and distance
        self._note_sizes(name, row, distance)
        if distance.same:
            row.settle(RowOutcome.AGREES)
            return True
        seen = self._seen.get(_fingerprint(row))
        if seen is None or (
            seen.outcome is not RowOutcome.UNINITIALIZED
            and self._noise(row).rms > 2 * seen.noise.rms
        ):
            return False
        if seen.outcome not in _DIFFERING and _fingerprint(row) in self._touched:
            return False  # It may have passed in a coarser dtype.
        again = seen.outcome in _DIFFERING and row.side.role != "parameter"
        row.settle(RowOutcome.INHERITS if again else seen.outcome, seen.message)
        return True

    def _note_sizes(self, name: Name, row: RowPair, distance: Distance) -> None:
        assert row.records
        roundoff = row.roundoff
        if self._state is _State.SPREADING or math.isinf(distance.rms) or not roundoff:
            return
        self._coarsest = max(self._coarsest, roundoff)
        if name.direction != "forward" and math.prod(row.records[0].shape) > 1:
            self._largest_gradient = max(self._largest_gradient, distance.size)
        if self._coarse and not distance.cells and roundoff > FLOAT32_ROUNDOFF:
            # Such figures hide small differences.
            self._widen(Deviation(roundoff / 2, roundoff / 2), backward=False)

    def _conclude(
        self, name: Name, row: RowPair, ratio: float, blame: RowOutcome, cause: str
    ) -> None:
        assert row.records and row.distance
        noise, roundoff = self._noise(row), row.roundoff
        if self._mode == "md5":
            within = ", though the statistics agree within rounding" if ratio <= 1 else ""
            outcome, symptom = blame, f"the checksums differ{within}"
        elif ratio > 1:
            outcome, symptom = blame, _how_far(row.distance, roundoff, ratio)
        elif noise.rms > allowance.TOO_NOISY:
            outcome, symptom = RowOutcome.TOO_NOISY, "rounding may be as large as its values"
        else:
            outcome, symptom = RowOutcome.AGREES, ""
        row.settle(outcome, f"{symptom}; {cause}" if outcome in _DIFFERING else symptom)
        if outcome in _DIFFERING:
            self._state = max(self._state, _State.SPREADING if roundoff else _State.PARTED)
        elif self._state < _State.SPREADING and len(row.records[0].shape) > 1:
            steady = allowance.averaging(row) < 1
            least = Deviation(roundoff / 2, roundoff / 2) if not row.distance.cells else Deviation()
            found = noise if steady else noise._replace(scale=0.0)
            self._widen(largest([found, least]), name.direction != "forward")
        outcome = RowOutcome.INHERITS if self._mode == "md5" else outcome
        self._seen[_fingerprint(row)] = _Seen(outcome, symptom, noise)

    def _widen(self, noise: Deviation, backward: bool) -> None:
        for direction in {backward, True}:
            self._drift[direction] = largest([self._drift[direction], noise])

    def _noise(self, row: RowPair) -> Deviation:
        """Return a row's deviation. An extreme's change is a sample of the other elements'."""
        assert row.distance
        found = allowance.measured(row.distance)
        return found if row.distance.cells else found._replace(rms=max(found.rms, found.peak))

    def _gather(self, name: Name, rows: Sequence[RowPair]) -> _Inputs:
        inputs, noises = _Inputs(), []
        reads = "overwriting" not in allowance.families(name.api)
        for row in rows:
            inputs.differ |= row.outcome in _DIFFERING
            inputs.uninitialized |= reads and row.outcome is RowOutcome.UNINITIALIZED
            if row.outcome is RowOutcome.UNPAIRED or (row.records and not row.distance):
                noises.append(self._drift[name.direction != "forward"])
            if not (row.records and row.distance):
                continue
            if self._touched and not row.distance.same and _fingerprint(row) in self._touched:
                inputs.differ = True
            if not (roundoff := row.roundoff):
                inputs.integers = True
                inputs.chosen = inputs.chosen or _fingerprint(row) in self._choices
                continue
            inputs.roundoff = max(inputs.roundoff, roundoff)
            if row.records[0].size:
                inputs.operands.append(allowance.scale_of(row))
            noise = self._noise(row)
            if not row.distance.cells and (self._coarse or not row.distance.same):
                noise = largest([noise, self._drift[name.direction != "forward"]])
            share = allowance.averaging(row)
            if row.outcome not in _DIFFERING:
                noises.append(noise._replace(scale=noise.scale + noise.rms * share))
        inputs.noise = largest(noises)
        return inputs


def _fingerprint(row: RowPair) -> _Fingerprint:
    """Return what tells a tensor through views and widening casts: its size and its extremes."""
    assert row.records
    return tuple((r.size, _bits(r.max), _bits(r.min)) for r in row.records)


def _bits(figure: float | None) -> object:
    """Return a key under which a NaN equals a NaN, and an integer no float or boolean."""
    return figure.hex() if isinstance(figure, float) else (type(figure), figure)


def _list_position(row: RowPair) -> str:
    return row.side.name.rpartition(".")[2] if row.records else ""


def _how_far(distance: Distance, roundoff: float, ratio: float) -> str:
    if math.isinf(distance.rms):
        return "its NaNs or infinities do not match"
    if not roundoff:
        return "its integers differ"
    found = max(allowance.measured(distance))
    times = f"{ratio:,.0f}" if ratio > 10 else f"{ratio:.2f}"
    return f"it differs by {found * 100:.3g}%, {times} times what rounding explains"
