"""The worst verdict of each rank in each step, as a grid."""

import math
from itertools import groupby

from probe_server.report.page import wording
from probe_server.report.page.details import ERROR, PASS, STATUSES, WARNING
from probe_server.report.page.digest import NOTHING, Digest, Series, merged
from probe_server.report.page.markup import Html, join, note, tag
from probe_server.report.page.step_chart import AXIS_HEIGHT, describe, percent, step_axis

_MAX_ROWS = 32
_MOST_LABELS = 16


def render(digest: Digest) -> Html | None:
    ranks = sorted(rank for rank in digest.ranks if rank is not None)
    if len(ranks) < 2:
        return None
    together = math.ceil(len(ranks) / _MAX_ROWS)
    rows = [ranks[start : start + together] for start in range(0, len(ranks), together)]
    pitch = 18 if len(rows) <= _MOST_LABELS else 9
    parts = []
    for number, row in enumerate(rows):
        y = number * pitch
        series = merged(digest.ranks[rank] for rank in row)
        parts.append(_row(series, digest, f"rank {wording.numbers(row)}", y, pitch - 2))
        if len(rows) <= _MOST_LABELS or number % 4 == 0:
            label = f"rank {row[0]}" if ranks[-1] < 10_000 else str(row[0])
            parts.append(tag("text.end", label, x=-8, y=y + pitch / 2 + 3))
    picture = tag(
        "svg",
        *parts,
        step_axis(digest, len(rows) * pitch - 4),
        width="100%",
        height=len(rows) * pitch + AXIS_HEIGHT,
        role="img",
        aria_label="The worst verdict by rank and step",
    )
    return join(
        tag("div.heading", tag("h4", "By rank"), _legend(digest)),
        tag("div.chart", picture),
        note(f"Each row shows the worst of {together} ranks.") if together > 1 else None,
    )


def _legend(digest: Digest) -> Html:
    drawn = {severity for series in digest.ranks.values() for severity, _ in series.values()}
    names = [STATUSES[s].value for s in sorted(drawn | {ERROR, WARNING, PASS}, reverse=True)]
    keys = [tag(f"span.key.{name}", name) for name in names]
    return tag("p.legend.cells", *keys, tag("span.key.blank", "nothing checked"))


def _row(series: Series, digest: Digest, who: str, y: int, height: int) -> Html:
    """Neighbouring steps with the same verdict are one rectangle."""
    bins, parts = digest.bins, []
    for severity, indices in groupby(bins, key=lambda index: series.get(index, NOTHING)[0]):
        run = list(indices)
        if severity < 0:
            continue
        steps = wording.span(digest.steps_in(run[0])[0], digest.steps_in(run[-1])[1])
        worst = max(series[index] for index in run)
        parts.append(
            tag(
                f"rect.{STATUSES[severity].value}",
                tag("title", f"{who}, step {steps}: {describe(worst)}"),
                x=percent((run[0] - bins.start) / len(bins)),
                y=y,
                width=percent(len(run) / len(bins)),
                height=height,
            )
        )
    return join(*parts)
