"""The loss and the gradients' size over the steps, by rank, with the events marked."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import median_low

from probe_server.report import wording
from probe_server.report.page.charts import percent, step_labels
from probe_server.report.page.magnitudes import Scale, worded
from probe_server.report.page.markup import Html, join, note, tag
from probe_server.report.summary import Event, Summary

_TITLES = {"loss": "Loss", "gradient_norm": "Gradient norm", "output": "Size of the outputs"}
_MOST_COLUMNS = 160
_MOST_LINES = 4  # With more ranks, a band stands for all but those that are singled out.
_MOST_SINGLED_OUT = 3
_MOST_MARKS = 20
_AXIS_HEIGHT = 24

Reading = tuple[int, float]  # A step, and its value.
Column = dict[int, list[Reading]]  # By rank.


class _Steps:
    """The horizontal axis, cut into columns of equally many steps."""

    def __init__(self, first: int, last: int) -> None:
        self.first, self.last = first, last
        self.per_column = (last - first) // _MOST_COLUMNS + 1

    def x(self, step: float) -> float:
        return (step - self.first + 0.5) / (self.last - self.first + 1)

    def column(self, step: int) -> int:
        return (step - self.first) // self.per_column

    def span(self, column: int) -> tuple[int, int]:
        first = self.first + column * self.per_column
        return first, min(first + self.per_column - 1, self.last)

    def box(self, column: int) -> dict[str, str]:
        first, last = self.span(column)
        left, right = self.x(first - 0.5), self.x(last + 0.5)
        return {"x": percent(left), "width": percent(right - left)}


def render(summary: Summary, event: Event | None) -> Html | None:
    """Return the charts, with `event` named in them. They are lower if there is none."""
    series = {name: found for name in _TITLES if (found := _series(summary, name))}
    if not series:
        return None
    every = [s for of in series.values() for run in of.values() for s, _ in (run[0], run[-1])]
    every += [each.step for each in summary.events[:_MOST_MARKS]]
    steps = _Steps(min(every), max(every))
    ranks = sorted({rank for of in series.values() for rank in of})
    origin = trail_rank(event) if event else None
    special = [origin, *(device.rank for device in summary.suspect_devices)]
    first = [rank for rank in dict.fromkeys(special) if rank in ranks][:_MOST_SINGLED_OUT]
    lined = first if len(ranks) > _MOST_LINES else list(dict.fromkeys([*first, *ranks]))
    # Red is kept for the rank where an event began.
    is_origin = bool(event and len(ranks) > 1 and event.rank is not None and lined[:1] == [origin])
    colours = {rank: f"hue{at}" for at, rank in enumerate(lined, not is_origin)}
    parts: list[str | None] = []
    for name, by_rank in series.items():
        chart = _Chart(by_rank, steps, colours, 104 if event else 64)
        remark = tag("span.note", "logarithmic") if chart.scale.is_logarithmic else None
        legend = None if parts else _legend(colours, len(ranks))
        parts += (
            tag("div.heading", tag("h4", _TITLES[name], " ", remark), legend),
            chart.render(_TITLES[name], _marks(summary.events, event, steps, chart, not parts)),
        )
    if any(len(watch.steps) < watch.watched for watch in summary.watch.ranks.values()):
        parts.append(note("Of a long run, only the extremes of each span of steps are kept."))
    return join(*parts)


def section(summary: Summary) -> Html | None:
    """Return the curves of a job that has no event."""
    if summary.events or not (charts := render(summary, None)):
        return None
    return tag("section", tag("h2", "The job's own numbers"), tag("div.panel", charts), id="watch")


def _series(summary: Summary, name: str) -> dict[int, list[Reading]]:
    found = {}
    for rank, watch in summary.watch.ranks.items():
        pairs = zip(watch.steps, getattr(watch, name), strict=False)
        readings = [(step, value) for step, value in pairs if value is not None]
        if readings and rank.isdecimal():
            found[int(rank)] = sorted(readings, key=lambda reading: reading[0])
    return found


def _legend(colours: Mapping[int, str], ranks: int) -> Html | None:
    if ranks < 2:
        return None
    keys = [tag(f"span.key.{colours[rank]}", f"rank {rank}") for rank in sorted(colours)]
    if ranks > len(colours):
        others = f"{ranks - len(colours):,} {'other ' if colours else ''}ranks"
        keys += tag("span.key.middle", f"median of {others}"), tag("span.key.range", "their range")
    return tag("p.legend.lines", *keys)


def _marks(
    events: Sequence[Event], event: Event | None, steps: _Steps, chart: "_Chart", named: bool
) -> Html | None:
    if not event:
        return None
    lines = []
    for step in {event.step, *(each.step for each in events[:_MOST_MARKS])}:
        x, kind = percent(steps.x(step)), "line.event" if step == event.step else "line.limit"
        lines.append(tag(kind, x1=x, x2=x, y1=-6, y2=chart.scale.bottom))
    return join(*lines, flag(f"step {event.step}", steps.x(event.step)) if named else None)


def trail_rank(event: Event) -> int | None:
    """The rank where it began, or the first of those that saw it alike."""
    return event.rank if event.rank is not None else next(iter(event.began_on), None)


def flag(text: str, x: float) -> Html:
    """The label of a mark, above its chart and on the side that has room."""
    side = "end" if x > 0.8 else "start" if x < 0.2 else "middle"
    return tag(f"text.bad.{side}", text, x=percent(x), y=-10)


class _Chart:
    """One quantity of all ranks. Each column keeps its extremes, so no spike is lost."""

    def __init__(
        self, by_rank: dict[int, list[Reading]], steps: _Steps, colours: dict[int, str], height: int
    ) -> None:
        self._by_rank, self._steps, self._colours = by_rank, steps, colours
        columns: dict[int, Column] = defaultdict(lambda: defaultdict(list))
        for rank, readings in by_rank.items():
            for reading in readings:
                columns[steps.column(reading[0])][rank].append(reading)
        self._columns = dict(sorted(columns.items()))
        values = [value for readings in by_rank.values() for _, value in readings]
        self.scale = Scale(values, height)

    def render(self, title: str, marks: Html | None) -> Html:
        scale, steps = self.scale, self._steps
        lines = [self._line(rank, colour) for rank, colour in reversed(self._colours.items())]
        picture = tag(
            "svg",
            scale.grid(),
            marks,
            scale.stretched(self._band(), *lines),
            *map(self._column, self._columns),
            step_labels(steps.first, steps.last, steps.x, scale.bottom),
            width="100%",
            height=scale.bottom + _AXIS_HEIGHT,
            role="img",
            aria_label=f"{title} by step{', with NaNs or infinities' if scale.has_lane else ''}",
        )
        return tag("div.chart.curve.flagged" if marks else "div.chart.curve", picture)

    def _line(self, rank: int, colour: str) -> Html:
        kept = (r for column in self._columns.values() for r in _extremes(column.get(rank, [])))
        return self.scale.line(colour, ((self._steps.x(step), value) for step, value in kept))

    def _band(self) -> Html | None:
        """The range and the median of the other ranks' lines, as if all were drawn."""
        values: dict[int, list[float]] = {}
        for rank, readings in self._by_rank.items():
            if rank not in self._colours:
                for index, value in _along(readings, self._steps):
                    values.setdefault(index, []).append(value)
        upper, middle, lower = [], [], []
        for index in range(min(values, default=0), max(values, default=-1) + 1):
            x, found = self._steps.x(sum(self._steps.span(index)) / 2), values.get(index)
            middle.append((x, median_low(found) if found else math.nan))
            if found:
                upper.append((x, max(found)))
                lower.append((x, min(found)))
        if not upper:
            return None
        return join(self.scale.area(upper, lower), self.scale.line("middle", middle))

    def _others(self, column: Column) -> list[float]:
        return [v for rank, run in column.items() if rank not in self._colours for _, v in run]

    def _column(self, index: int) -> Html:
        """Its mark of NaNs and infinities, and the figures that a pointer finds there."""
        column, box = self._columns[index], self._steps.box(index)
        figures = [
            f"rank {rank}: {_range([value for _, value in column[rank]])}"
            for rank in sorted(self._colours.keys() & column.keys())
        ]
        bad = [(s, rank) for rank, run in column.items() for s, v in run if not math.isfinite(v)]
        if others := self._others(column):
            theirs = [rank for _, rank in bad if rank not in self._colours]
            where = f" (not finite on rank {wording.numbers(theirs)})" if theirs else ""
            figures.append(f"{'others' if self._colours else 'all ranks'}: {_range(others)}{where}")
        title = f"step {wording.span(*self._steps.span(index))} · {' · '.join(figures)}"
        x = bad and percent(self._steps.x(min(bad)[0]))
        return join(
            tag("circle.error", cx=x, cy=self.scale.y(math.nan), r=3.5) if bad else None,
            tag("rect.column", tag("title", title), height=self.scale.bottom, **box),
        )


def _along(readings: list[Reading], steps: _Steps) -> Iterator[tuple[int, float]]:
    """Yield the columns and finite values of a rank's line. Thinned ranks keep different steps."""
    before, earlier = 0, math.nan
    for step, value in readings:
        index = steps.column(step)
        if math.isfinite(value):
            yield index, value
            for between in range(before + 1, index) if math.isfinite(earlier) else ():
                share = (between - before) / (index - before)
                yield between, earlier * (1 - share) + value * share
        before, earlier = index, value


def _finite(values: list[float]) -> list[float]:
    return list(filter(math.isfinite, values))


def _extremes(readings: list[Reading]) -> list[Reading]:
    """Return the least and the greatest in their order, or a break if none is finite."""
    if not (finite := [reading for reading in readings if math.isfinite(reading[1])]):
        return readings[:1]
    return sorted({pick(finite, key=lambda reading: reading[1]) for pick in (min, max)})


def _range(values: list[float]) -> str:
    finite = _finite(values)
    ends = dict.fromkeys(map(worded, (min(finite), max(finite)))) if finite else {}
    odd = dict.fromkeys(worded(value) for value in values if not math.isfinite(value))
    return ", ".join(filter(None, [" to ".join(ends), *odd]))
