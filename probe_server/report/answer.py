"""The answer of a check: a fault, no fault, or an incomplete check.

The terminal, the page, summary.json and the exit status all take it from `Answer`, and decide
nothing themselves.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from probe_proto.command_line import Exit
from probe_server.report import spans
from probe_server.report.accepted import is_accepted, matches
from probe_server.report.coverage import Coverage
from probe_server.report.left_out import LeftOut
from probe_server.report.tables import printable
from probe_server.report.wording import named, several

UNFINISHED = "it has not finished"
NOTHING_CHECKED = "no call was checked"
_OF_RANK = re.compile(r"rank (\d{1,18})(:? .*)")


@dataclass(frozen=True)
class Answer:
    counts: Mapping[str, int]  # As in summary.json.
    errors: Mapping[str, int]  # The calls that were wrong, by operator.
    known_gaps: list[str]
    coverage: Coverage = field(default_factory=Coverage)
    left_out: LeftOut = field(default_factory=LeftOut)
    accept: tuple[str, ...] = ()

    @classmethod
    def from_summary(cls, values: Mapping[str, Any]) -> Answer:
        """Take up the answer in a summary.json, or give one to that of an earlier release."""
        errors = (finding for finding in values["findings"] if finding["status"] == "error")
        return cls(
            {name: int(calls) for name, calls in values["counts"].items()},
            {printable(str(finding["operator"])): int(finding["count"]) for finding in errors},
            [printable(str(gap)) for gap in values.get("gaps", [])],
            Coverage.from_summary(values.get("coverage", {})),
            LeftOut.from_summary(values),
            tuple(map(printable, values.get("answer", {}).get("accept", []))),
        )

    @property
    def status(self) -> Exit:
        if self.faulty or self._unattributed:
            return Exit.FAULT
        return Exit.INCOMPLETE if self.gaps else Exit.NO_FAULT

    @property
    def headline(self) -> str:
        if self.status is Exit.FAULT:
            operators, calls = len(self.faulty), self._unattributed
            text = several(operators, "faulty operator")
            text = text if operators else several(calls, "faulty call")
            return f"{text} so far" if self.unfinished else text
        if self.status is Exit.INCOMPLETE:
            return "The check is still running" if self.unfinished else "The check is incomplete"
        whole = not (self.left_out.reasons or self.coverage.uncounted)
        text = "No fault found" if whole else "No fault in what was checked"
        return f"{text}, other than {len(self.accepted):,} accepted" if self.accepted else text

    @property
    def checked(self) -> int:
        return sum(self.counts.get(name, 0) for name in ("pass", "warning", "error"))

    @property
    def how_much(self) -> str:
        unchecked = sum(self.counts.get(name, 0) for name in ("skip", "not_sampled", "lost"))
        return self.coverage.statement(self.checked, self.checked + unchecked)

    @property
    def gaps(self) -> list[str]:
        """Why the check does not cover all that it was meant to."""
        gaps = [*self.known_gaps, *losses(self.counts.get("lost", 0))]
        if not self.checked:
            gaps.append(NOTHING_CHECKED)
        return list(dict.fromkeys(gaps))

    @property
    def unfinished(self) -> list[int]:
        """The ranks that are still running."""
        return self._ranks_by_gap.get(f": {UNFINISHED}", [])

    def gap_lines(self) -> list[str]:
        """Return the gaps for people: ranks with the same gap share a line."""
        shared = self._ranks_by_gap.items()
        lines = [named("rank", spans.of(ranks)) + gap for gap, ranks in shared]
        return [*lines, *(gap for gap in self.gaps if not _OF_RANK.fullmatch(gap))]

    @property
    def faulty(self) -> list[str]:
        return [operator for operator in self.errors if not is_accepted(operator, self.accept)]

    @property
    def accepted(self) -> list[str]:
        return [operator for operator in self.errors if is_accepted(operator, self.accept)]

    @property
    def unmatched(self) -> list[str]:
        return [name for name in self.accept if not any(matches(name, o) for o in self.errors)]

    def accepted_lines(self) -> list[str]:
        return [
            *(f"{name}, wrong in {several(self.errors[name], 'call')}" for name in self.accepted),
            *(f"--accept {name} matched no faulty operator" for name in self.unmatched),
        ]

    def entry(self) -> dict[str, Any]:
        """Return `answer` of summary.json."""
        return {
            "status": int(self.status),
            "headline": self.headline,
            "checked": self.how_much,
            "gaps": self.gaps,
            "left_out": asdict(self.left_out),
            "accept": list(self.accept),
            "accepted": self.accepted,
            "unmatched": self.unmatched,
        }

    @property
    def _unattributed(self) -> int:
        """The wrong calls that no finding accounts for, which nothing can accept."""
        return max(self.counts.get("error", 0) - sum(self.errors.values()), 0)

    @cached_property
    def _ranks_by_gap(self) -> dict[str, list[int]]:
        ranks: dict[str, list[int]] = {}
        for match in filter(None, map(_OF_RANK.fullmatch, self.gaps)):
            ranks.setdefault(match[2], []).append(int(match[1]))
        return ranks


def losses(calls: int) -> list[str]:
    """Return the gap that lost calls leave, if there are any."""
    return [f"{several(calls, 'call')} {'was' if calls == 1 else 'were'} lost"] if calls else []
