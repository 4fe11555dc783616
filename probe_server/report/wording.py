"""Counts, shares and ranges, as the terminal, the page and summary.json say them."""

from collections.abc import Iterable

from probe_proto.indices import Indices
from probe_server.report import spans
from probe_server.report.spans import Span

_MOST_RANGES = 8


def several(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def percent(share: float) -> str:
    """Nearly all is never rounded up to all."""
    if 0.99 < share < 1:
        return "over 99%"
    if 0 < share < 1e-6:
        return "under 0.0001%"
    return f"{share * 100:.{3 if share >= 0.1 else 2}g}%"


def named(noun: str, ranges: Iterable[Span]) -> str:
    """Return `rank 1` or `ranks 0,2-3`, in the form that the flags take."""
    whole = spans.joined(ranges)
    text = f"{noun}{'' if spans.size(whole) == 1 else 's'} {Indices(tuple(whole[:_MOST_RANGES]))}"
    rest = spans.size(whole[_MOST_RANGES:])
    return f"{text} and {rest:,} more" if rest else text
