"""The page's pictures: error by step, the grid of ranks and steps, and where an output is wrong.

Positions across are percentages, so that a chart fits any width and its text keeps its size.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

from probe_server.report import wording
from probe_server.report.page.details import ERROR, PASS, STATUSES, WARNING
from probe_server.report.page.digest import NOTHING, Digest, Series, Worst, merged
from probe_server.report.page.markup import Html, code, join, note, tag
from probe_server.report.summary import ErrorMap, Summary
from probe_server.report.wording import cut

_AXIS_HEIGHT = 24
_MARGIN = 8
_LOWEST, _HIGHEST = -4, 9  # Powers of ten. Whatever lies beyond is drawn at the edge.
_TICK_DISTANCE = 22
_MOST_STEP_LABELS = 6
# The grid of ranks.
_MAX_ROWS = 32
_MOST_LABELS = 16
# The map of an output.
_MAX_MAP_SIDE = 32
_MAX_DIMENSIONS = 64
_SHADES = 4
_FAINTEST = 0.55  # One wrong element among a million must still catch the eye.
_WIDTH = 224
_TALLEST = 160
_LARGEST_CELL = 28


@dataclass(frozen=True)
class _Scale:
    low: int
    high: int
    height: int

    def y(self, ratio: float) -> float:
        power = min(max(_power(ratio), self.low), self.high)
        return round(_MARGIN + self.height * (self.high - power) / (self.high - self.low), 1)


def step_chart(series: Series, digest: Digest, height: int, backdrop: Series | None = None) -> Html:
    """Draw `series` as dots by step, with `backdrop` in grey behind them."""
    backdrop = backdrop or {}
    every = [*series.values(), *backdrop.values()]
    ratios = [ratio for _, ratio in every]
    powers = [_power(ratio) for ratio in ratios if 0 < ratio < math.inf]
    low = max(math.floor(min([-1.0, *powers])), _LOWEST)
    high = min(math.ceil(max([1.0, *powers])) + (math.inf in ratios), _HIGHEST)
    scale = _Scale(low, high, height)
    picture = tag(
        "svg",
        _grid(scale),
        _step_axis(digest, _MARGIN + height),
        _dots(backdrop, digest, scale),
        _dots(series, digest, scale),
        width="100%",
        height=_MARGIN + height + _AXIS_HEIGHT,
        role="img",
        aria_label=f"By step. The worst is {_describe(max(every))}",
    )
    return tag("div.chart", picture)


def _step_axis(digest: Digest, y: float) -> Html:
    def x(step: int) -> float:
        return ((step + 0.5) / digest.steps_per_bin - digest.bins.start) / len(digest.bins)

    return step_labels(digest.steps.start, digest.steps.stop - 1, x, y)


def step_labels(first: int, last: int, x: Callable[[int], float], y: float) -> Html:
    """`x` gives a step's place, as a share of the width."""
    most = _MOST_STEP_LABELS if last < 10_000 else 3
    distances = (m * 10**power for power in range(len(str(last - first)) + 1) for m in (1, 2, 5))
    distance = next(d for d in distances if (last - first) // d < most)
    labels = [
        tag("text.middle", str(step), x=percent(x(step)), y=y + 19)
        for step in range(-(-first // distance) * distance, last + 1, distance)
    ]
    return join(tag("text.end", "step", x=-12, y=y + 19), *labels)


def dot_span(digest: Digest) -> str:
    return f"{digest.steps_per_bin:,} steps" if digest.steps_per_bin > 1 else "each step"


def percent(share: float) -> str:
    return f"{100 * share:.4g}%"


def _describe(worst: Worst) -> str:
    severity, ratio = worst
    figure = f", {wording.ratio(ratio)} times the allowance" if ratio >= 0 else ""
    return f"{STATUSES[severity].value}{figure}"


def _grid(scale: _Scale) -> Html:
    stride = math.ceil(_TICK_DISTANCE * (scale.high - scale.low) / scale.height)
    parts = []
    for power in range(scale.low, scale.high + 1):
        if power % stride == 0:
            y = scale.y(10.0**power)
            label = f"{10.0**power:g}" if abs(power) < 4 else f"1e{power}"
            parts.append(tag("line.rule" if power else "line.limit", x2="100%", y1=y, y2=y))
            parts.append(tag("text.end", label if power else "allowed", x=-8, y=y + 4))
    return join(*parts)


def _dots(series: Series, digest: Digest, scale: _Scale) -> Html:
    bins, dots = digest.bins, []
    for index, (severity, ratio) in sorted(series.items()):
        steps = wording.span(*digest.steps_in(index))
        dots.append(
            tag(
                f"circle.{STATUSES[severity].value}",
                tag("title", f"step {steps}: {_describe((severity, ratio))}"),
                cx=percent((index - bins.start + 0.5) / len(bins)),
                cy=scale.y(math.inf if ratio < 0 else ratio),  # A failure without a figure.
                r=4 if len(series) <= 40 else 2.5,
            )
        )
    return join(*dots)


def _power(ratio: float) -> float:
    return math.log10(ratio) if ratio > 0 else -math.inf


def _rank_grid(summary: Summary, digest: Digest) -> Html | None:
    with_rows = {rank for rank in digest.ranks if rank is not None}
    ranks = sorted(with_rows | {start.rank for start in summary.ranks})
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
        _step_axis(digest, len(rows) * pitch - 4),
        width="100%",
        height=len(rows) * pitch + _AXIS_HEIGHT,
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
                tag("title", f"{who}, step {steps}: {_describe(worst)}"),
                x=percent((run[0] - bins.start) / len(bins)),
                y=y,
                width=percent(len(run) / len(bins)),
                height=height,
            )
        )
    return join(*parts)


def steps_section(summary: Summary, digest: Digest) -> Html | None:
    every = [operator.series for operator in digest.operators.values()]
    if not any(every):
        return None
    passing = merged({i: w for i, w in series.items() if w[0] == PASS} for series in every)
    failing = merged({i: w for i, w in series.items() if w[0] != PASS} for series in every)
    legend = (
        tag("span.key.error", "error"),
        tag("span.key.warning", "warning"),
        tag("span.key.pass", "operators that pass"),
    )
    return tag(
        "section",
        tag("h2", "Error against allowance"),
        tag(
            "div.panel",
            tag("div.heading", tag("h4", "By step"), tag("p.legend.dots", *legend)),
            step_chart(failing, digest, height=160, backdrop=passing),
            note(
                f"A dot is the worst output of {dot_span(digest)}: its error divided by "
                "its allowance. For a pass that is an upper bound. What is off the scale, such as "
                "zero or infinity, is drawn at the edge."
            ),
            _rank_grid(summary, digest),
        ),
        id="history",
    )


def error_map(wrong: ErrorMap) -> Html | None:
    grid = [row[:_MAX_MAP_SIDE] for row in wrong.cells[:_MAX_MAP_SIDE]]
    if not (grid and grid[0]):
        return None
    rows, columns = len(grid), len(grid[0])
    shapes: dict[int, list[str]] = {}
    shares = []  # For charts.js.
    for y, row in enumerate(grid):
        for x, share in enumerate(row):
            if share > 0:
                shade = math.ceil(min(share, 1) * _SHADES)
                shapes.setdefault(shade, []).append(f"M{x} {y}h1v1h-1z")
                shares.append(f"{x},{y},{min(share, 1):.2g}")
    lines = [f"M{x} 0v{rows}" for x in range(1, columns)]
    lines += [f"M0 {y}h{columns}" for y in range(1, rows)]
    picture = tag(
        "svg",
        tag("rect.right", width=columns, height=rows),
        *(
            tag("path.wrong", d="".join(cells), fill_opacity=_opacity(shade))
            for shade, cells in shapes.items()
        ),
        tag("path.mesh", d="".join(lines)),
        viewBox=f"0 0 {columns} {rows}",
        preserveAspectRatio="none",
        width=columns * min(_WIDTH // columns, _LARGEST_CELL),
        height=rows * min(_TALLEST // rows, _LARGEST_CELL),
        role="img",
        aria_label=f"{len(shares)} of {rows} by {columns} cells hold wrong elements",
        data_shape=" ".join(map(str, wrong.shape[:_MAX_DIMENSIONS])),
        data_shares=" ".join(shares),
    )
    axes = ": last axis across, the others down" if len(wrong.shape) > 1 else ""
    caption = tag(
        "figcaption",
        "Share of wrong elements in the first failing output, ",
        code(cut(str(wrong.shape))),
        f"{axes}.",
    )
    return tag("figure.map", picture, caption)


def _opacity(shade: int) -> str:
    return f"{_FAINTEST + (1 - _FAINTEST) * (shade - 1) / (_SHADES - 1):.2f}"
