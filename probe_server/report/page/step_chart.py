"""Error over allowance by step, on a logarithmic scale.

Positions across are percentages, so that a chart fits any width and its text keeps its size.
"""

import math
from dataclasses import dataclass

from probe_server.report.page import wording
from probe_server.report.page.details import STATUSES
from probe_server.report.page.digest import Digest, Series, Worst
from probe_server.report.page.markup import Html, join, tag

AXIS_HEIGHT = 24
_MARGIN = 8
_LOWEST, _HIGHEST = -4, 9  # Powers of ten. Whatever lies beyond is drawn at the edge.
_TICK_DISTANCE = 22
_MOST_STEP_LABELS = 6


@dataclass(frozen=True)
class _Scale:
    low: int
    high: int
    height: int

    def y(self, ratio: float) -> float:
        power = min(max(_power(ratio), self.low), self.high)
        return round(_MARGIN + self.height * (self.high - power) / (self.high - self.low), 1)


def render(series: Series, digest: Digest, height: int, backdrop: Series | None = None) -> Html:
    """`backdrop` is drawn in grey, behind `series`."""
    backdrop = backdrop or {}
    ratios = [ratio for _, ratio in (*series.values(), *backdrop.values())]
    powers = [_power(ratio) for ratio in ratios if 0 < ratio < math.inf]
    low = max(math.floor(min([-1.0, *powers])), _LOWEST)
    high = min(math.ceil(max([1.0, *powers])) + (math.inf in ratios), _HIGHEST)
    scale = _Scale(low, high, height)
    picture = tag(
        "svg",
        _grid(scale),
        step_axis(digest, _MARGIN + height),
        _dots(backdrop, digest, scale),
        _dots(series, digest, scale),
        width="100%",
        height=_MARGIN + height + AXIS_HEIGHT,
        role="img",
        aria_label=f"By step. The worst is {describe(max([*series.values(), *backdrop.values()]))}",
    )
    return tag("div.chart", picture)


def step_axis(digest: Digest, y: float) -> Html:
    bins, width = digest.bins, digest.steps_per_bin
    first, last = digest.steps.start, digest.steps.stop - 1
    most = _MOST_STEP_LABELS if last < 10_000 else 3
    distances = (m * 10**power for power in range(len(str(last - first)) + 1) for m in (1, 2, 5))
    distance = next(d for d in distances if (last - first) // d < most)
    labels = [
        tag(
            "text.middle",
            str(step),
            x=percent(((step + 0.5) / width - bins.start) / len(bins)),
            y=y + 19,
        )
        for step in range(-(-first // distance) * distance, last + 1, distance)
    ]
    return join(tag("text.end", "step", x=-12, y=y + 19), *labels)


def dot_span(digest: Digest) -> str:
    return f"{digest.steps_per_bin:,} steps" if digest.steps_per_bin > 1 else "each step"


def percent(share: float) -> str:
    return f"{100 * share:.4g}%"


def describe(worst: Worst) -> str:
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
                tag("title", f"step {steps}: {describe((severity, ratio))}"),
                cx=percent((index - bins.start + 0.5) / len(bins)),
                cy=scale.y(math.inf if ratio < 0 else ratio),  # A failure without a figure.
                r=4 if len(series) <= 40 else 2.5,
            )
        )
    return join(*dots)


def _power(ratio: float) -> float:
    return math.log10(ratio) if ratio > 0 else -math.inf
