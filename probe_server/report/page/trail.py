"""The size of the numbers at each place of one step, against what is usual there."""

import math
from collections.abc import Sequence
from itertools import groupby

from probe_server.report import wording
from probe_server.report.page.charts import percent
from probe_server.report.page.curves import flag, trail_rank
from probe_server.report.page.magnitudes import Scale, worded
from probe_server.report.page.markup import Html, code, folded, join, note, tag
from probe_server.report.summary import Event, Magnitude
from probe_server.report.wording import cut

_HEIGHT = 104
_AXIS_HEIGHT = 26
_MOST_PLACES = 400  # Around the first that is wrong.
_MOST_DOTS = 60  # With more places, the lines alone are clearer.
_BEFORE, _AFTER = 3, 2  # The rows that are in sight.
_NARROWEST_PHASE = 0.2  # The share of the width that its name needs on a phone.
_MOST_PHASES = 4
# The words before a module's name, and those for a place that has none.
_QUANTITIES = {
    "input": ("input of", "input"),
    "output": ("output of", "output"),
    "intermediate": ("a value inside", "a value"),
    "loss": ("loss of", "loss"),
    "input_gradient": ("input's gradient of", "gradient from the loss"),
    "intermediate_gradient": ("a gradient inside", "a gradient"),
    "parameter_gradient": ("gradient of", "parameters' gradient"),
    "reduced_gradient": ("reduced gradient of", "reduced gradient"),
    "parameter": ("value of", "parameters"),
}


def render(event: Event) -> Html | None:
    if not event.trail:
        return None
    first = event.trail_first if event.trail_first is not None else -1
    start = max(min(first - _MOST_PLACES // 2, len(event.trail) - _MOST_PLACES), 0)
    places, first = event.trail[start : start + _MOST_PLACES], first - start
    on = "" if (rank := trail_rank(event)) is None else f" on rank {rank}"
    keys = [tag("span.key.now", "this step")]
    if any(place.usual is not None for place in places):
        keys.append(tag("span.key.usual", "usual"))
    near = range(max(first - _BEFORE, 0), max(first, _BEFORE) + _AFTER + 1)
    hidden = len(places) > len(near) + 2
    left_out = len(event.trail) - len(places)
    return join(
        tag(
            "div.heading",
            tag("h4", "Through the model ", tag("span.note", f"step {event.step}{on}")),
            tag("p.legend.lines", *keys),
        ),
        _chart(places, first),
        _table(places, first, near if hidden else range(len(places))),
        folded(f"All {len(places):,} places", _table(places, first, range(len(places))))
        if hidden
        else None,
        note(f"{left_out:,} more places are in summary.json.") if left_out else None,
    )


def _chart(places: Sequence[Magnitude], first: int) -> Html:
    values = [place.value for place in places]
    usual = [math.nan if place.usual is None else place.usual for place in places]
    scale = Scale([*values, *filter(math.isfinite, usual)], _HEIGHT, logarithmic=True)
    phases, edges = _phases(places, scale.bottom)
    xs = [(left + right) / 2 for left, right in edges]
    marks = []
    for at, (place, value, x) in enumerate(zip(places, values, xs, strict=True)):
        is_bad = at == first or not math.isfinite(value)
        if is_bad or len(places) <= _MOST_DOTS:
            radius = 5.5 if at == first else 3
            kind = "circle.error" if is_bad else "circle.now"
            marks.append(tag(kind, cx=percent(x), cy=scale.y(value), r=radius))
        left, right = edges[at]
        box = {"x": percent(left), "width": percent(right - left), "height": scale.bottom}
        marks.append(tag("rect.column", tag("title", _described(place)), **box))
    pointer = None
    if 0 <= first < len(places):
        where = percent(xs[first])
        line = tag("line.event", x1=where, x2=where, y1=-6, y2=scale.bottom)
        pointer = join(line, flag(_first(places[first]), xs[first]))
    lines = [
        scale.line(n, zip(xs, ys, strict=True)) for n, ys in (("usual", usual), ("now", values))
    ]
    picture = tag(
        "svg",
        phases,
        scale.grid(),
        pointer,
        scale.stretched(*lines),
        *marks,
        width="100%",
        height=scale.bottom + _AXIS_HEIGHT,
        role="img",
        aria_label="The size of the numbers at each place, in the order of computing",
    )
    return tag("div.chart.curve.flagged", picture)


def _phases(places: Sequence[Magnitude], y: int) -> tuple[Html, list[tuple[float, float]]]:
    """Return the horizontal axis, and each place's edges. A short phase is widened for its name."""
    runs = [(phase, len(list(run))) for phase, run in groupby(place.phase for place in places)]
    least = min(_NARROWEST_PHASE * (len(runs) <= _MOST_PHASES), 1 / len(runs))
    parts, edges, left = [], [], 0.0
    for phase, count in runs:
        width = least + (1 - least * len(runs)) * count / len(places)
        edges += [(left + width * i / count, left + width * (i + 1) / count) for i in range(count)]
        ends = {"x1": percent(left + width / 50), "x2": percent(left + width * 49 / 50)}
        parts.append(tag("line.phase", y1=y + 7, y2=y + 7, **ends))
        if width >= _NARROWEST_PHASE:
            parts.append(tag("text.middle", cut(phase, 12), x=percent(left + width / 2), y=y + 22))
        left += width
    return join(*parts), edges


def _name(place: Magnitude) -> tuple[str, str]:
    """Return what was read, and of which parameter or module."""
    quantity, owner = cut(place.quantity, 60), cut(place.parameter or place.module)
    before, alone = _QUANTITIES.get(quantity, (f"{quantity} of", quantity))
    if quantity in ("parameter", "parameter_gradient") and not place.parameter:
        before = f"{alone} of"
    return before if owner else alone, owner


def _first(place: Magnitude) -> str:
    """Values before the first NaN may be far from usual too, so the mark says what is first."""
    return "first spike" if math.isfinite(place.value) else "first non-finite"


def _described(place: Magnitude) -> str:
    name = " ".join(filter(None, _name(place)))
    usual = "" if place.usual is None else f", usually {worded(place.usual)}"
    return f"{name}: {worded(place.value)}{usual}"


def _table(places: Sequence[Magnitude], first: int, shown: range) -> Html:
    figures = ["This step", "Usual", "Times usual"]
    del figures[3 if any(place.usual is not None for place in places) else 1 :]
    head = tag(
        "tr", tag("th", "Phase"), tag("th", "Place"), *(tag("th.figure", f) for f in figures)
    )
    rows = []
    for at, place in enumerate(places[shown.start : shown.stop], shown.start):
        value, usual = place.value, math.nan if place.usual is None else place.usual
        times = value / usual if usual else math.nan
        cells = (
            tag("span" if math.isfinite(value) else "span.bad", worded(value)),
            "" if place.usual is None else worded(usual),
            wording.ratio(times) if math.isfinite(times) else "",
        )
        what, owner = _name(place)
        name = join(
            join(tag("span.note", what), " ", code(owner)) if owner else what,
            join(" ", tag("span.badge", _first(place))) if at == first else None,
        )
        rows.append(
            tag(
                "tr.error" if at == first else "tr",
                tag("td.note", cut(place.phase, 40)),
                tag("td.place", name),
                *(tag("td.figure", c, data_label=f) for f, c in zip(figures, cells, strict=False)),
            )
        )
    return tag("table.listing.trail", tag("thead", head), tag("tbody", *rows))
