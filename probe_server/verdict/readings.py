"""The verdict on a call that may be right in several documented forms."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from probe_server.replay.habits import Reading
from probe_server.replay.replay import Replay
from probe_server.verdict.fault import Judgement
from probe_server.verdict.outcome import HABIT, Status

_SEVERITY = list(Status)


def best(
    readings: Sequence[Reading], examine: Callable[[Replay], list[Judgement]]
) -> list[Judgement]:
    """The first reading under which nothing fails stands, or else the one that comes nearest."""
    failed: list[list[Judgement]] = []
    for reading in readings:
        judgements = examine(reading.replay)
        if not _failing(judgements):
            return (
                _warned(judgements, failed[0], reading.warning) if reading.warning else judgements
            )
        failed.append(judgements)
    return min(failed[::-1], key=_distance)


def _failing(judgements: list[Judgement]) -> list[Judgement]:
    return [j for j in judgements if j.row.status in (Status.WARNING, Status.ERROR)]


def _distance(judgements: list[Judgement]) -> tuple[int, int, float]:
    rows = [judgement.row for judgement in _failing(judgements)]
    severity = max(_SEVERITY.index(row.status) for row in rows)
    return severity, len(rows), max(row.error_to_allowed or 0.0 for row in rows)


def _warned(habitual: list[Judgement], asked: list[Judgement], warning: str) -> list[Judgement]:
    """An output that the habit changes keeps its figures against what the user asked for."""
    if any(judgement.row.status is Status.SKIP for judgement in habitual):
        return habitual
    changed = {j.fault.position: j.row for j in _failing(asked) if j.fault}
    rows = [judgement.row for judgement in habitual]
    for position, row in changed.items():
        same = rows[position] if position is not None and position < len(rows) else None
        warned = replace(
            row,
            status=Status.WARNING,
            message=HABIT + warning,
            three_way=same.three_way if same else None,
            habit=warning,
            within_cann_bar=False,
        )
        rows = [warned if other is same else other for other in rows] + [warned] * (same is None)
    return [Judgement(row, None, None) for row in rows]
