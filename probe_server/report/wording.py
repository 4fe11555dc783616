"""Counts, shares, ranges and commands, as the terminal, the page and summary.json word them."""

import math
import re
import shlex
from collections.abc import Iterable

from probe_proto.indices import Indices, Span, joined, size
from probe_server.report.tables import printable

_MOST_RANGES, _MOST_RANGES_ON_PAGE = 8, 12
_MOST_OPERATORS = 8
_KERNEL = re.compile(r"(aten|npu)\.\w+\.\w+|compiled\.\w+(\.backward)?", re.ASCII)


def several(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def percent(share: float) -> str:
    """Word a share. Nearly all is never rounded up to all."""
    if 0.99 < share < 1:
        return "over 99%"
    if 0 < share < 1e-6:
        return "under 0.0001%"
    return f"{share * 100:.{3 if share >= 0.1 else 2}g}%"


def named(noun: str, ranges: Iterable[Span]) -> str:
    """Return `rank 1` or `ranks 0,2-3`, in the form that the flags take."""
    whole = joined(ranges)
    text = f"{noun}{'' if size(whole) == 1 else 's'} {Indices(tuple(whole[:_MOST_RANGES]))}"
    rest = size(whole[_MOST_RANGES:])
    return f"{text} and {rest:,} more" if rest else text


def listed(operators: list[str]) -> str:
    rest = len(operators) - _MOST_OPERATORS
    names = ", ".join(operators[:_MOST_OPERATORS])
    return f"{names} and {several(rest, 'other operator')}" if rest > 0 else names


def ratio(value: float) -> str:
    """Word an error over its allowance. Just above 1 never reads as 1."""
    if value < 0:
        return ""
    if math.isinf(value):
        return "∞"
    if 1 < value < 1.01:
        return "1.01"
    return f"{value:,.0f}" if 100 <= value < 1e6 else f"{value:.3g}".replace("e+0", "e")


def magnitude(value: float) -> str:
    return "NaN" if math.isnan(value) else f"{value:.3g}".replace("e+0", "e").replace("e+", "e")


def span(first: int, last: int) -> str:
    return str(first) if first == last else f"{first}\N{EN DASH}{last}"


def ranges(spans: Iterable[Span]) -> str:
    """Merge inclusive ranges, and name the first few."""
    merged = joined(spans)
    text = ", ".join(span(first, last) for first, last in merged[:_MOST_RANGES_ON_PAGE])
    rest = size(merged[_MOST_RANGES_ON_PAGE:])
    return f"{text} and {rest:,} more, up to {merged[-1][1]}" if rest else text


def numbers(values: Iterable[int]) -> str:
    return ranges((value, value) for value in values)


def cut(text: str, length: int = 200) -> str:
    """Return text fit to show, shortened in the middle: a path's end says as much as its start."""
    text = printable(text)
    return text if len(text) <= length else f"{text[: length // 2]}…{text[1 - length // 2 :]}"


def reproduce_command(script: str, repeat: int) -> str:
    """Return the command that runs a reproducer often enough to show its fault."""
    words = ["python", f"./{script}" if script.startswith("-") else script]
    return shlex.join([*words, "--repeat", str(repeat)] if repeat > 1 else words)


def fallback_flag(operator: str) -> str:
    """Return probe-agent's flag for going round an operator, or nothing if it is no kernel."""
    return f"--fallback {operator}" if _KERNEL.fullmatch(operator) else ""
