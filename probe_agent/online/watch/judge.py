"""Decides whether a trail is an anomaly, and where in it the numbers first went wrong.

Only what the job depends on decides: the loss, the gradients, the parameters, and outputs that no
loss follows. The rest of a trail says where. So a NaN that the model masks out is no anomaly.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median
from typing import Any, NamedTuple

from probe_agent.online.watch import plan
from probe_agent.online.watch.spikes import Divergence, Series
from probe_agent.online.watch.trail import FACTOR, LOSS, SCALE, Point, Trail, magnitude

NON_FINITE, SPIKE = "non_finite", "spike"
_LOSS_SPIKE, _SIZE_SPIKE = 2.0, 10.0
# Within a trail that is a spike, a size is wrong from this many times its largest before.
_WRONG_FACTOR = 3.0
_TRAILS_KEPT = 16
_MOST_SERIES = 64
_MOST_MAGNITUDES = 2000
# With float16, a power of two from here on is a loss scale, and no weight of a loss.
_LEAST_INFERRED_SCALE = 32.0
# A scaler halves its scale at each overflow, so after this many it is not the scale that is wrong.
MOST_OVERFLOWS = 32
_NO_GRADIENTS = "the gradients were computed or kept where the watch cannot read them"


class Anomaly(NamedTuple):
    """A trail whose numbers are wrong. Only one that is sent needs to be described."""

    kind: str
    trail: Trail
    scale: float = 1.0
    may_overflow: bool = False  # In backward, where that is then not what is wrong.


@dataclass(slots=True)
class Verdict:
    """The sizes of a trail that go into its step's `Reading`, and its anomaly if it has one."""

    losses: list[float] = field(default_factory=list)
    gradient_norm: float | None = None
    accumulates: bool = False
    output: float | None = None
    overflow_expected: bool = False
    obstacle: str = ""
    anomaly: Anomaly | None = None


class Judge:
    """One rank's judge, which is given its trails in order."""

    def __init__(self) -> None:
        self.trains = False
        self._before: deque[tuple[Trail, float]] = deque(maxlen=_TRAILS_KEPT)  # With their scales.
        self._loss, self._gradients = Series(_LOSS_SPIKE), Series(_SIZE_SPIKE)
        self._divergence = Divergence()
        self._outputs: dict[Point, Series] = {}
        self._has_scaler = False  # Of the job's own.
        self._overflows: list[Anomaly] = []  # One for each update that was skipped in a row.
        self._overflowed: tuple[int, float] | None = None  # The last one's step and scale.

    def judge(self, trail: Trail) -> Verdict:
        verdict, scale, scaled = Verdict(accumulates=trail.accumulates), 1.0, False
        squares, reduced, parameters, last_loss = None, 0.0, 0.0, -1
        for index, (point, _, _, value) in enumerate(trail.entries):
            if (quantity := point.quantity) == "parameter_gradient":
                squares = (squares or 0.0) + value * value
            elif quantity == "parameter":
                parameters += value
            elif quantity == "reduced_gradient":
                reduced += value
            elif point is LOSS:
                verdict.losses.append(value)
                last_loss = index
            elif point is SCALE:
                scale, scaled = value, True
            elif point is FACTOR and self._is_scale(value, trail):
                scale, scaled = value, True
                verdict.losses[-1] /= scale
        self.trains |= trail.has_backward or trail.has_update
        scale = scale if 0 < scale < math.inf else 1.0
        if squares is not None:
            verdict.gradient_norm = math.sqrt(squares) / scale
        elif (trail.has_backward or trail.has_update) and trail.parts & plan.GRADIENTS:
            verdict.obstacle = _NO_GRADIENTS
        outputs = _deciding_outputs(trail, last_loss) if trail.outputs else []
        if outputs and not self.trains:
            verdict.output = largest([size for _, size in outputs])

        forward = sum(verdict.losses) + sum(size for _, size in outputs)
        if not math.isfinite(forward) or (not math.isfinite(parameters) and self._is_new(trail)):
            verdict.anomaly = Anomaly(NON_FINITE, trail, scale, scaled)
        elif not math.isfinite((squares or 0.0) + reduced):
            verdict.anomaly = Anomaly(NON_FINITE, trail, scale)
            # A scale may be hidden, as from a pipeline's earlier stage. Its skipping is not.
            if scaled or (not trail.has_update and _has_float16(trail)):
                verdict.overflow_expected = True
                verdict.anomaly = self._note_overflow(verdict.anomaly)
        else:
            if self._overflows and squares is not None and self._overflowed != (trail.step, scale):
                self._overflows.clear()
            if self._is_spike(trail.step, verdict, outputs):
                verdict.anomaly = Anomaly(SPIKE, trail, scale)
            elif trail.parts:
                self._before.append((trail, scale))
        return verdict

    def describe(self, anomaly: Anomaly) -> dict[str, Any]:
        """Return the fields of probe.proto's `Anomaly`."""
        kind, trail, scale, may_overflow = anomaly
        history, masked = defaultdict(list), set()
        for earlier, its_scale in list(self._before):
            for point, _, size, has_mask in _sizes(earlier, its_scale):
                history[point].append(size)
                if has_mask:
                    masked.add(point)
        history[LOSS] = history[LOSS] or self._loss.recent[:-1]
        magnitudes, wrongness = [], []
        for point, dtype, size, has_mask in _sizes(trail, scale):
            usual = [each for each in history.get(point, ()) if math.isfinite(each)]
            if has_mask and usual and point not in masked and kind == NON_FINITE:
                size = -math.inf
            fields = {**point._asdict(), "value": size, "dtype": _name(dtype)}
            del fields["position"]
            magnitudes.append(fields | ({"usual": median(usual)} if usual else {}))
            if kind == SPIKE:
                is_known = any(usual) and math.isfinite(size)
                wrongness.append(abs(size) / max(map(abs, usual)) if is_known else 0.0)
            else:  # Not where it was so before, nor where a scaler expects it, unless it must be.
                expected = len(usual) < len(history.get(point, ()))
                expected |= may_overflow and point.phase == "backward"
                wrongness.append(0.0 if math.isfinite(size) else 1.0 if expected else math.inf)
        # A batch may be a few times the usual size, and be unrelated to a spike of a thousand.
        worst = max(wrongness)
        least = min(max(_WRONG_FACTOR, worst**0.25), worst)
        first = next(index for index, each in enumerate(wrongness) if each >= least)
        start = max(min(first - _MOST_MAGNITUDES // 2, len(magnitudes) - _MOST_MAGNITUDES), 0)
        shown = magnitudes[start : start + _MOST_MAGNITUDES]
        return {"step": trail.step, "kind": kind, "trail": shown, "first": first - start}

    def _is_scale(self, factor: float, trail: Trail) -> bool:
        if math.frexp(factor)[0] != 0.5:
            return False
        if not self._has_scaler and factor >= _LEAST_INFERRED_SCALE:
            self._has_scaler = _has_float16(trail)
        return self._has_scaler

    def _is_new(self, trail: Trail) -> bool:
        """Whether a parameter has turned non-finite. One may hold infinities by design."""
        now = {entry[0]: entry[3] for entry in trail.entries if entry[0].quantity == "parameter"}
        return any(map(math.isnan, now.values())) or any(
            math.isfinite(value) and math.isinf(now.get(point, 0.0))
            for earlier, _ in self._before
            for point, _, _, value in earlier.entries
        )

    def _is_spike(self, step: int, verdict: Verdict, outputs: list[tuple[Point, float]]) -> bool:
        spike = False
        for loss in verdict.losses:
            spike |= self._loss.is_spike(abs(loss)) | self._divergence.happens(step, abs(loss))
        if verdict.gradient_norm is not None:
            spike |= self._gradients.is_spike(verdict.gradient_norm)
        for point, size in () if self.trains else outputs:
            if point not in self._outputs and len(self._outputs) < _MOST_SERIES:
                self._outputs[point] = Series(_SIZE_SPIKE)
            if point in self._outputs:
                spike |= self._outputs[point].is_spike(size)
        return spike

    def _note_overflow(self, overflow: Anomaly) -> Anomaly | None:
        """Return an anomaly once there were too many: the first that is where the last one is."""
        overflows, update = self._overflows, (overflow.trail.step, overflow.scale)
        if len(overflows) >= MOST_OVERFLOWS:
            return None
        # Where only updates end steps, those that are skipped all fall into one.
        if self._overflowed != update or (overflow.scale == 1 and self._has_scaler):
            self._overflowed = update
            overflows.append(overflow)
        if len(overflows) < MOST_OVERFLOWS:
            return None
        place = self._first_place(overflow)
        return next(each for each in overflows if self._first_place(each) == place)

    def _first_place(self, anomaly: Anomaly) -> tuple[str, str]:
        fields = self.describe(anomaly)
        first = fields["trail"][fields["first"]]
        return first["module"], first["quantity"]


def _deciding_outputs(trail: Trail, last_loss: int) -> list[tuple[Point, float]]:
    """Return those that no loss follows, as when a job skips a batch whose loss is NaN."""
    entries = trail.entries
    last = {entries[call[0]][0]: call for call in trail.outputs}
    return [
        (entries[index][0], magnitude(*entries[index][2:]))
        for call in trail.outputs
        if not (trail.has_backward and last[entries[call[0]][0]] is call)
        or call[0] > last_loss > -1
        for index in call
    ]


def largest(sizes: list[float]) -> float:
    """Return the largest, or NaN if one is."""
    return math.nan if any(map(math.isnan, sizes)) else max(sizes)


def _sizes(trail: Trail, scale: float) -> Iterator[tuple[Point, Any, float, bool]]:
    """Yield each point, dtype and size without the loss scale, and whether -inf was left out."""
    is_inferred = any(entry[0] is FACTOR for entry in trail.entries)
    for point, dtype, low, high in trail.entries:
        if point is LOSS:
            yield point, dtype, high / scale if is_inferred else high, False
        elif point.quantity in ("input", "output", "intermediate"):
            size = magnitude(low, high)
            yield point, dtype, size, low == -math.inf and math.isfinite(size)
        elif point is not SCALE and point is not FACTOR:
            is_scaled = point.phase == "backward" and point.quantity != "reduced_gradient"
            yield point, dtype, largest([abs(low), abs(high)]) / (scale if is_scaled else 1), False


def _name(dtype: object) -> str:
    return str(dtype).rpartition(".")[2].lower()


def _has_float16(trail: Trail) -> bool:
    return any(_name(dtype) == "float16" for dtype in {entry[1] for entry in trail.entries})
