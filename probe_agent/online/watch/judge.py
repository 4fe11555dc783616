"""Decides whether a trail is an anomaly, and where in it the numbers first went wrong.

Only what the job depends on decides: the loss, the gradients, the parameters, and outputs that no
loss follows. The rest of a trail says where. So a NaN that the model masks out is no anomaly.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from probe_agent.online.watch.spikes import Series
from probe_agent.online.watch.trail import FACTOR, LOSS, SCALE, Point, Trail, magnitude

NON_FINITE, SPIKE = "non_finite", "spike"
_LOSS_SPIKE, _SIZE_SPIKE = 2.0, 10.0
# Within a trail that is a spike, a size is wrong from this many times its largest before.
_WRONG_FACTOR = 3.0
_TRAILS_KEPT = 16
_MOST_SERIES = 64
_MOST_MAGNITUDES = 2000
# A power of two from here on is a loss scale, and no weight of a loss.
_LEAST_INFERRED_SCALE = 32.0
# A scaler halves its scale at each overflow, so after this many it is not the scale that is wrong.
MOST_OVERFLOWS = 32


@dataclass(slots=True)
class Verdict:
    """The sizes of a trail that go into its step's `Reading`, and its `Anomaly` if it has one."""

    losses: list[float] = field(default_factory=list)
    gradient_norm: float | None = None
    accumulates: bool = False
    output: float | None = None
    overflow_expected: bool = False
    anomaly: dict[str, Any] | None = None


class Judge:
    """One rank's judge, which is given its trails in order."""

    def __init__(self) -> None:
        self.trains = False
        self._before: deque[tuple[Trail, float]] = deque(maxlen=_TRAILS_KEPT)  # With their scales.
        self._loss, self._gradients = Series(_LOSS_SPIKE), Series(_SIZE_SPIKE)
        self._outputs: dict[Point, Series] = {}
        self._has_scaler = False
        self._overflows: list[dict[str, Any]] = []  # One for each update that was skipped in a row.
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
            elif point is FACTOR and self._is_scale(value):
                scale, scaled = value, True
                verdict.losses[-1] /= scale
        self.trains |= trail.has_backward
        scale = scale if 0 < scale < math.inf else 1.0
        if squares is not None:
            verdict.gradient_norm = math.sqrt(squares) / scale
        outputs = self._deciding_outputs(trail, last_loss)
        if outputs and not self.trains:
            verdict.output = largest([size for _, size in outputs])

        forward = sum(verdict.losses) + sum(size for _, size in outputs)
        if not math.isfinite(forward) or (not math.isfinite(parameters) and self._is_new(trail)):
            verdict.anomaly = self._anomaly(trail, scale, NON_FINITE, scaled)
        elif not math.isfinite((squares or 0.0) + reduced):
            # A pipeline's earlier stage has no loss, and gets its gradients already scaled.
            verdict.overflow_expected = scaled or (not verdict.losses and _has_float16(trail))
            if verdict.overflow_expected:
                verdict.anomaly = self._note_overflow(trail, scale)
            else:
                verdict.anomaly = self._anomaly(trail, scale, NON_FINITE)
        else:
            if squares is not None and self._overflowed != (trail.step, scale):
                self._overflows.clear()
            if self._is_spike(verdict, outputs):
                verdict.anomaly = self._anomaly(trail, scale, SPIKE)
            elif len(trail.entries) > len(verdict.losses):
                self._before.append((trail, scale))
        return verdict

    def non_finite(self, trail: Trail) -> dict[str, Any]:
        """Return the anomaly of a trail that is known to be one."""
        scales = (value for point, _, _, value in trail.entries if point is SCALE and value > 0)
        return self._anomaly(trail, next(scales, 1.0), NON_FINITE)

    def _is_scale(self, factor: float) -> bool:
        if math.frexp(factor)[0] != 0.5:
            return False
        self._has_scaler |= factor >= _LEAST_INFERRED_SCALE
        return self._has_scaler

    def _deciding_outputs(self, trail: Trail, last_loss: int) -> list[tuple[Point, float]]:
        """Return those that no loss follows, as when a job skips a batch whose loss is NaN."""
        if not trail.outputs:
            return []
        last = {trail.entries[index][0]: index for index in trail.outputs}
        return [
            (point, magnitude(low, high))
            for index in trail.outputs
            for point, _, low, high in (trail.entries[index],)
            if not trail.has_backward or last[point] > index or index > last_loss > -1
        ]

    def _is_new(self, trail: Trail) -> bool:
        """Whether a parameter has turned non-finite. One may hold infinities by design."""
        finite = {
            point
            for earlier, _ in self._before
            for point, _, _, value in earlier.entries
            if point.quantity == "parameter" and math.isfinite(value)
        }
        return any(
            math.isnan(value) or (math.isinf(value) and point in finite)
            for point, _, _, value in trail.entries
            if point.quantity == "parameter"
        )

    def _is_spike(self, verdict: Verdict, outputs: list[tuple[Point, float]]) -> bool:
        spike = False
        for loss in verdict.losses:
            spike |= self._loss.is_spike(abs(loss))
        if verdict.gradient_norm is not None:
            spike |= self._gradients.is_spike(verdict.gradient_norm)
        for point, size in () if self.trains else outputs:
            if point not in self._outputs and len(self._outputs) < _MOST_SERIES:
                self._outputs[point] = Series(_SIZE_SPIKE)
            if point in self._outputs:
                spike |= self._outputs[point].is_spike(size)
        return spike

    def _note_overflow(self, trail: Trail, scale: float) -> dict[str, Any] | None:
        """Return an anomaly once there were too many: the first that is where the last one is."""
        overflows = self._overflows
        if len(overflows) >= MOST_OVERFLOWS:
            return None
        # Where only updates end steps, those that are skipped all fall into one.
        if self._overflowed != (trail.step, scale) or (scale == 1 and self._has_scaler):
            self._overflowed = trail.step, scale
            overflows.append(self._anomaly(trail, scale, NON_FINITE))
        if len(overflows) < MOST_OVERFLOWS:
            return None
        place = _first_place(overflows[-1])
        return next(anomaly for anomaly in overflows if _first_place(anomaly) == place)

    def _anomaly(
        self, trail: Trail, scale: float, kind: str, scaled: bool = False
    ) -> dict[str, Any]:
        history, masked = defaultdict(list), set()
        for earlier, its_scale in self._before:
            for point, _, size, has_mask in _sizes(earlier, its_scale):
                history[point].append(size)
                if has_mask:
                    masked.add(point)
        magnitudes, wrongness = [], []
        for point, dtype, size, has_mask in _sizes(trail, scale):
            usual = [each for each in history.get(point, ()) if math.isfinite(each)]
            if has_mask and usual and point not in masked and kind == NON_FINITE:
                size = -math.inf
            fields = {**point._asdict(), "value": size, "dtype": _name(dtype)}
            magnitudes.append(fields | ({"usual": median(usual)} if usual else {}))
            if kind == SPIKE:
                wrongness.append(abs(size) / max(usual) if any(usual) else 0.0)
            else:  # Not where it was always so, nor where a scaler expects it, unless it must be.
                expected = len(usual) < len(history.get(point, ()))
                expected |= scaled and point.phase == "backward"
                wrongness.append(0.0 if math.isfinite(size) else 1.0 if expected else math.inf)
        # A batch may be a few times the usual size, and be unrelated to a spike of a thousand.
        worst = max(wrongness)
        least = min(max(_WRONG_FACTOR, worst**0.25), worst)
        first = next(index for index, each in enumerate(wrongness) if each >= least)
        start = max(min(first - _MOST_MAGNITUDES // 2, len(magnitudes) - _MOST_MAGNITUDES), 0)
        shown = magnitudes[start : start + _MOST_MAGNITUDES]
        return {"step": trail.step, "kind": kind, "trail": shown, "first": first - start}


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


def _first_place(anomaly: dict[str, Any]) -> tuple[str, str]:
    first = anomaly["trail"][anomaly["first"]]
    return first["module"], first["quantity"]
