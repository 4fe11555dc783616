"""Numbers, ranges and long names, as the page says them."""

import math
from collections.abc import Iterable

_MAX_RANGES = 12


def several(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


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
    joined = _joined(spans)
    text = ", ".join(span(first, last) for first, last in joined[:_MAX_RANGES])
    rest = size(joined[_MAX_RANGES:])
    return f"{text} and {rest:,} more, up to {joined[-1][1]}" if rest else text


def size(spans: Iterable[tuple[int, int]]) -> int:
    return sum(last - first + 1 for first, last in _joined(spans))


def numbers(values: Iterable[int]) -> str:
    return ranges((value, value) for value in values)


def cut(text: str, length: int = 200) -> str:
    """Shorten in the middle, since a path's end says as much as its start."""
    return text if len(text) <= length else f"{text[: length // 2]}…{text[1 - length // 2 :]}"


def _joined(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for first, last in sorted(set(spans)):
        if joined and first <= joined[-1][1] + 1:
            joined[-1] = (joined[-1][0], max(last, joined[-1][1]))
        else:
            joined.append((first, last))
    return joined
