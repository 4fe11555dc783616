"""What a check left out by choice, or for want of a reference. None of it is a gap."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from probe_server.replay.failure import is_failure
from probe_server.report.tables import printable
from probe_server.report.wording import several

_MOST_OPERATORS = 8
_MOST_SKIP_REASONS = 3
_OTHER_REASONS = "for other reasons, which the details files give"
_UNNAMED = "other operators"


@dataclass(frozen=True)
class LeftOut:
    """`answer.left_out` in summary.json."""

    reasons: list[str] = field(default_factory=list)  # A phrase for each thing, and why.
    advice: str = ""  # How to check more.
    operators: list[str] = field(default_factory=list)
    ranks: list[list[int]] = field(default_factory=list)  # Inclusive ranges.
    steps: list[list[int | None]] = field(default_factory=list)  # The last may have no end.

    @classmethod
    def from_summary(cls, values: Mapping[str, Any]) -> LeftOut:
        """`values` are the whole summary. That of an earlier release tells only of calls."""
        if (saved := values.get("answer", {}).get("left_out")) is None:
            return of_calls(values.get("reasons", {}), values.get("partly_checked", {}))
        return cls(
            [printable(reason) for reason in saved["reasons"]],
            printable(saved["advice"]),
            saved["operators"],
            saved["ranks"],
            saved["steps"],
        )


def of_calls(reasons: Mapping[str, Mapping[str, int]], partly: Mapping[str, int]) -> LeftOut:
    """The arguments are summary.json's `reasons` and `partly_checked`."""
    skipped: dict[str, Counter[str]] = defaultdict(Counter)  # The operators, by reason.
    for text, calls in reasons.get("skip", {}).items():
        operator, _, reason = text.partition(": ")
        if not reason:  # The entry for those that there was no room to list.
            operator, reason = _UNNAMED, _OTHER_REASONS
        if not is_failure(reason):
            room = reason in skipped or len(skipped) < _MOST_SKIP_REASONS
            skipped[reason if room else _OTHER_REASONS][operator] += calls
    lines = [f"{_calls_of(operators)}, skipped: {why}" for why, operators in skipped.items()]
    if partly:
        lines.append(f"parts of {_calls_of(Counter(partly))}: too large for --call-seconds")
    for reason, calls in reasons.get("not_sampled", {}).items():
        lines.append(f"{several(calls, 'call')}: {reason}")
    named = {operator for operators in skipped.values() for operator in operators} - {_UNNAMED}
    return LeftOut([printable(line) for line in lines], operators=sorted(named))


def listed(operators: list[str]) -> str:
    rest = len(operators) - _MOST_OPERATORS
    names = ", ".join(operators[:_MOST_OPERATORS])
    return f"{names} and {several(rest, 'other operator')}" if rest > 0 else names


def _calls_of(operators: Counter[str]) -> str:
    names = [name for name, _ in operators.most_common()]
    return f"{several(operators.total(), 'call')} of {listed(names)}"
