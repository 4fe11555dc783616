"""Numbers, ranges and long names, as the page says them."""

import math
from collections.abc import Iterable

from probe_server.report.spans import joined, size

_MAX_RANGES = 12


def ratio(value: float) -> str:
    """An error over its allowance. Just above 1 never reads as 1."""
    if value < 0:
        return ""
    if math.isinf(value):
        return "∞"
    if 1 < value < 1.01:
        return "1.01"
    return f"{value:,.0f}" if 100 <= value < 1e6 else f"{value:.3g}".replace("e+0", "e")


def span(first: int, last: int) -> str:
    return str(first) if first == last else f"{first}\N{EN DASH}{last}"


def ranges(spans: Iterable[tuple[int, int]]) -> str:
    """Merge inclusive ranges, and name the first few."""
    merged = joined(spans)
    text = ", ".join(span(first, last) for first, last in merged[:_MAX_RANGES])
    rest = size(merged[_MAX_RANGES:])
    return f"{text} and {rest:,} more, up to {merged[-1][1]}" if rest else text


def numbers(values: Iterable[int]) -> str:
    return ranges((value, value) for value in values)


def cut(text: str, length: int = 200) -> str:
    """Shorten in the middle, since a path's end says as much as its start."""
    return text if len(text) <= length else f"{text[: length // 2]}…{text[1 - length // 2 :]}"
