"""What the watch read on one start of a rank, thinned to a bounded size."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from probe_proto.errors import WireError
from probe_server.report.summary import RankWatch
from probe_server.report.tables import printable

_POINTS_OF_A_JOB, _MOST_POINTS, _LEAST_POINTS = 16_000, 1000, 12
_POINTS_A_BUCKET = 12  # The most that one can keep, and about thrice what it usually does.
_MOST_REASONS, _LONGEST_REASON = 20, 200
_OTHER_REASONS = "other reasons"
_LONGEST_TRAIL = 4096
_LAST_STEP = 1 << 53

# A step, and its loss, gradient norm and size of outputs.
Point = tuple[int, float | None, float | None, float | None]


def validate(watch: Any) -> None:
    """Refuse a `Watch` that no agent could have meant. Raises WireError."""
    counts = [part.step for part in (*watch.readings, *watch.anomalies)]
    if max([*counts, *watch.unwatched.values(), *watch.partly.values()], default=0) > _LAST_STEP:
        raise WireError("the watch tells of more steps than any job runs")
    for anomaly in watch.anomalies:
        if len(anomaly.trail) > _LONGEST_TRAIL:
            raise WireError(f"the trail of an anomaly has over {_LONGEST_TRAIL:,} entries")
        if anomaly.first >= max(len(anomaly.trail), 1):
            raise WireError("the first wrong value of an anomaly lies outside its trail")


def points_allowed(ranks: int) -> int:
    return max(min(_POINTS_OF_A_JOB // max(ranks, 1), _MOST_POINTS), _LEAST_POINTS)


@dataclass
class Series:
    """One start's readings, by rising step. The names of its fields are stored."""

    points: list[Point] = field(default_factory=list)
    watched: int = 0
    unwatched: dict[str, int] = field(default_factory=dict)
    partly: dict[str, int] = field(default_factory=dict)
    has_anomaly: bool = False

    @property
    def trains(self) -> bool:
        return any(norm is not None for _, _, norm, _ in self.points)

    def add(self, reading: Any) -> None:
        """Take a `Reading`. Another of the same step replaces it, and an earlier one is dropped."""
        loss, norm, output = (
            getattr(reading, name) if reading.HasField(name) else None
            for name in ("loss", "gradient_norm", "output")
        )
        if reading.overflow_expected and norm is not None and not math.isfinite(norm):
            norm = None
        if not self.points or reading.step > self.points[-1][0]:
            self.points.append((reading.step, loss, norm, output))
            self.watched += 1
        elif reading.step == self.points[-1][0]:
            self.points[-1] = reading.step, loss, norm, output

    def note_totals(self, watch: Any) -> None:
        self.unwatched = _bounded(watch.unwatched) or self.unwatched
        self.partly = _bounded(watch.partly) or self.partly

    def thin(self, limit: int) -> None:
        """Keep at most `limit` points: the ends, and the extremes of equal spans of steps."""
        if len(self.points) <= limit:
            return
        first, last = self.points[0], self.points[-1]
        width = (last[0] - first[0]) // max(limit // _POINTS_A_BUCKET, 1) + 1
        kept = {first[0], last[0]}
        for _, bucket in groupby(self.points, lambda point: (point[0] - first[0]) // width):
            kept |= _extremes(list(bucket))
        self.points = [point for point in self.points if point[0] in kept]

    def snapshot(self) -> RankWatch:
        return RankWatch(*map(list, zip(*self.points, strict=True)))  # type: ignore[arg-type]


def _bounded(totals: Mapping[str, int]) -> dict[str, int]:
    ordered = sorted((item for item in totals.items() if item[1]), key=lambda i: (-i[1], i[0]))
    known = {printable(why[:_LONGEST_REASON]): n for why, n in ordered[:_MOST_REASONS]}
    if rest := sum(totals.values()) - sum(known.values()):
        known[_OTHER_REASONS] = known.get(_OTHER_REASONS, 0) + rest
    return known


def _extremes(points: Sequence[Point]) -> set[int]:
    """Return the steps of each quantity's least and greatest value, and first non-finite one."""
    steps = set()
    for at in (1, 2, 3):
        read = [(value, point[0]) for point in points if (value := point[at]) is not None]
        if finite := [pair for pair in read if math.isfinite(pair[0])]:
            steps |= {min(finite)[1], max(finite)[1]}
        steps.update([step for value, step in read if not math.isfinite(value)][:1])
    return steps
