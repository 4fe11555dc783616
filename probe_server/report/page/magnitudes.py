"""What the charts of a job's own numbers share: their wording, their scale and their lines."""

import math
from collections.abc import Iterable, Sequence
from itertools import groupby

from probe_server.report.page.markup import Html, join, tag

_LANE = 24  # The height of the strip above the scale, for NaNs and infinities.
_MARGIN = 8
_TICK_DISTANCE = 26
_LOGARITHMIC_FROM = 30  # The largest value over the smallest.
_LIMIT = 1e300  # Beyond it, a difference of two values could overflow.
_WIDTH = 1000  # Of the lines' own coordinates.

Point = tuple[float, float]  # A share of the width, and a value.


def worded(value: float) -> str:
    if math.isnan(value):
        return "NaN"
    if math.isinf(value):
        return "∞" if value > 0 else "-∞"
    return _short(value, 3)


def _short(value: float, digits: int) -> str:
    if 1000 <= abs(value) < 1e5 and digits <= 5:
        return f"{value:,.0f}"
    mantissa, _, power = f"{value:.{digits}g}".partition("e")
    return f"{mantissa}e{int(power)}" if power else mantissa


class Scale:
    """A vertical axis for any values. It is logarithmic if they span orders of magnitude."""

    def __init__(self, values: Sequence[float], height: int, logarithmic: bool = False) -> None:
        finite = [min(max(value, -_LIMIT), _LIMIT) for value in values if math.isfinite(value)]
        low, high = min(finite, default=0.0), max(finite, default=1.0)
        least = min((value for value in finite if value > 0), default=0.0)
        self.has_lane = len(finite) < len(values)
        self.is_logarithmic = low >= 0 < least and (logarithmic or high > _LOGARITHMIC_FROM * least)
        self.top = _MARGIN + _LANE * self.has_lane
        self.bottom = self.top + (height if finite else 0)
        self._empty = not finite
        intervals = max(height // _TICK_DISTANCE, 2)
        if self.is_logarithmic:
            first = math.floor(math.log10(least))
            last = max(math.ceil(math.log10(high)), first + 1)
            stride = math.ceil((last - first) / intervals)
            self._ticks: list[float] = [p for p in range(first, last + 1) if p % stride == 0]
            low, high = first, last
        else:
            margin = max(abs(high) / 100 - (high - low), 1e-300 if high or low else 1.0)
            low, high = max(low - margin, 0.0) if low >= 0 else low - margin, high + margin
            step = _round_step((high - low) / intervals)
            numbers = range(math.floor(low / step), math.ceil(high / step) + 1)
            self._ticks = [number * step for number in numbers]
            low, high = self._ticks[0], self._ticks[-1]
        self._low, self._high = low, high

    def y(self, value: float) -> float:
        if not math.isfinite(value):
            return _MARGIN + 2
        if self.is_logarithmic:
            value = math.log10(value) if value > 0 else -math.inf
        return self._position(value)

    def grid(self) -> Html:
        parts = [tag("text.end.bad", "NaN, ∞", x=-8, y=self.y(math.nan) + 4)] * self.has_lane
        for value in () if self._empty else self._ticks:
            y, label = self._position(value), _short(value, 4)
            if self.is_logarithmic:
                label = f"{10.0**value:g}" if abs(value) < 4 else f"1e{value:.0f}"
            parts += tag("line.rule", x2="100%", y1=y, y2=y), tag("text.end", label, x=-8, y=y + 4)
        return join(*parts)

    def line(self, classes: str, points: Iterable[Point]) -> Html:
        """It breaks at a NaN or an infinity. A point with no neighbour is a dot."""
        runs = [list(run) for ok, run in groupby(points, lambda p: math.isfinite(p[1])) if ok]
        lines = "".join(f"M{self._pairs(run)}" for run in runs if len(run) > 1)
        dots = "".join(f"M{self._pairs(run)}h.01" for run in runs if len(run) == 1)
        return join(
            lines and tag(f"path.line.{classes}", d=lines),
            dots and tag(f"path.line.lone.{classes}", d=dots),
        )

    def area(self, upper: Sequence[Point], lower: Sequence[Point]) -> Html:
        return tag("path.band", d=f"M{self._pairs([*upper, *reversed(lower)])}z")

    def stretched(self, *paths: str | None) -> Html:
        """A path takes no percentages, so it needs a frame that is stretched to the width."""
        box = f"0 0 {_WIDTH} {self.bottom}"
        return tag("svg", *paths, viewBox=box, preserveAspectRatio="none", height=self.bottom)

    def _pairs(self, points: Iterable[Point]) -> str:
        return " ".join(f"{x * _WIDTH:.1f},{self.y(value):g}" for x, value in points)

    def _position(self, value: float) -> float:
        share = min(max((value - self._low) / (self._high - self._low), 0), 1)
        return round(self.bottom - share * (self.bottom - self.top), 1)


def _round_step(least: float) -> float:
    unit = 10.0 ** math.floor(math.log10(least))
    return next(unit * m for m in (1, 2, 5, 10, 20) if unit * m >= least)
