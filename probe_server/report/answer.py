"""The answer of a check: a fault, no fault, or an incomplete check.

The terminal, the page, summary.json and the exit status all take it from `Answer`, and decide
nothing themselves.
"""

import argparse
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from probe_proto import indices
from probe_proto.command_line import Exit
from probe_proto.errors import UsageError
from probe_server.replay.skip_reasons import is_failure
from probe_server.report.tables import printable
from probe_server.report.wording import listed, named, percent, several

UNFINISHED = "it has not finished"
NOTHING_CHECKED = "no call was checked"
_OF_RANK = re.compile(r"rank (\d{1,18})(:? .*)")
_MOST_SKIP_REASONS = 3
_OTHER_REASONS = "for other reasons, which the details files give"
_UNNAMED = "other operators"


@dataclass(frozen=True)
class Coverage:
    """How much of a job was checked, in calls, ranks and steps, and what that cost it."""

    share: float | None = None  # Of the whole job's calls. An estimate, if they are `uncounted`.
    uncounted: str = "these results do not record the job's size"  # Empty if all were counted.
    ranks: int = 0  # That the job has, or 0 if that is not known.
    ranks_sampled: int = 0
    steps_known: bool = False  # Whether `steps` are all that those ranks ran.
    # The rest are sums over the ranks.
    steps: int = 0
    steps_sampled: int = 0
    operators: int = 0
    operators_sampled: int = 0
    signatures: int = 0
    signatures_sampled: int = 0
    agent_seconds: float = 0.0
    job_seconds: float = 0.0

    def statement(self, checked: int, seen: int) -> str:
        """Say how much was checked. Only a job whose calls were all counted gets a share."""
        if not checked:
            return "No call was checked."
        verb = "was" if checked == 1 else "were"
        if not self.uncounted:
            share = percent(checked / max(seen, checked))
            return f"{checked:,} of {several(seen, 'call')} {verb} checked ({share})."
        known = [f"{several(checked, 'call')} {verb} checked", self._steps(), self._ranks()]
        unknown = f"Their share of the job is not known: {self.uncounted}."
        return f"{', '.join(filter(None, known))}. {unknown}"

    def sampling(self) -> str:
        if not self.signatures:
            return ""
        return (
            f"Sampled, summed over the ranks: {self.operators_sampled:,} of {self.operators:,} "
            f"operators seen, {self.signatures_sampled:,} of {self.signatures:,} signatures."
        )

    def cost(self) -> str:
        """Say what the agent cost. There is nothing for a dump, whose calls no agent chose."""
        if not self.job_seconds:
            return ""
        share = percent(self.agent_seconds / self.job_seconds)
        return f"The agent took {self.agent_seconds:,.2f} s, or {share} of the job's time."

    def _steps(self) -> str:
        if not self.steps_sampled:
            return ""
        text = f"in {several(self.steps_sampled, 'step')}"
        if self.steps_known:
            text = f"in {self.steps_sampled:,} of {several(self.steps, 'step')}"
        if self.ranks_sampled > 1:
            text += " over all ranks"
        if self.steps_known and self.steps_sampled < self.steps and not self._ranks():
            text += f" ({percent(self.steps_sampled / self.steps)} of the steps)"
        return text

    def _ranks(self) -> str:
        some = self.ranks_sampled < self.ranks
        return f"on {self.ranks_sampled:,} of {self.ranks:,} ranks" if some else ""


@dataclass(frozen=True)
class LeftOut:
    """What a check left out by choice, or for want of a reference. None of it is a gap."""

    reasons: list[str]  # A phrase for each thing, and why.
    advice: str = ""  # How to check more.
    operators: list[str] = field(default_factory=list)
    ranks: list[list[int]] = field(default_factory=list)  # Inclusive ranges.
    steps: list[list[int | None]] = field(default_factory=list)  # The last may have no end.

    @classmethod
    def of_calls(
        cls, reasons: Mapping[str, Mapping[str, int]], partly: Mapping[str, int]
    ) -> "LeftOut":
        """Word what a summary's `reasons` and `partly_checked` leave out."""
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
            lines.append(f"parts of {_calls_of(Counter(partly))}: too large to check whole")
        for reason, calls in reasons.get("not_sampled", {}).items():
            lines.append(f"{several(calls, 'call')}: {reason}")
        every = {operator for operators in skipped.values() for operator in operators} - {_UNNAMED}
        return cls([printable(line) for line in lines], operators=sorted(every))


@dataclass(frozen=True)
class Answer:
    """The exit status and the headline of a check, and all that they rest on."""

    counts: dict[str, int]  # As in summary.json.
    errors: dict[str, int]  # The calls that were wrong, by operator.
    known_gaps: list[str]
    coverage: Coverage = field(default_factory=Coverage)
    left_out: LeftOut = field(default_factory=lambda: LeftOut([]))
    accept: tuple[str, ...] = ()  # The names of --accept.
    absent_ranks: list[indices.Span] = field(default_factory=list)  # A known gap words them.
    event: str = ""  # The title of the job's leading event. It changes no status.

    @property
    def status(self) -> Exit:
        if self.faulty or self._unattributed:
            return Exit.FAULT
        return Exit.INCOMPLETE if self.gaps else Exit.NO_FAULT

    @property
    def headline(self) -> str:
        """A job with an event never reads as an all-clear."""
        if self.event and self.status is Exit.NO_FAULT:
            return f"{self.event}; {self.of_kernels[0].lower()}{self.of_kernels[1:]}"
        return self.of_kernels

    @property
    def of_kernels(self) -> str:
        if self.status is Exit.FAULT:
            operators, calls = len(self.faulty), self._unattributed
            text = several(operators, "faulty operator")
            text = text if operators else several(calls, "faulty call")
            return f"{text} so far" if self.unfinished else text
        if self.status is Exit.INCOMPLETE:
            return "The check is still running" if self.unfinished else "The check is incomplete"
        whole = not (self.left_out.reasons or self.coverage.uncounted)
        text = "No faulty operator" if self.event else "No fault"
        text += " found" if whole else " in what was checked"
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
        lines = [named("rank", indices.spans_of(ranks)) + gap for gap, ranks in shared]
        return [*lines, *(gap for gap in self.gaps if not _OF_RANK.fullmatch(gap))]

    @property
    def faulty(self) -> list[str]:
        return [operator for operator in self.errors if not is_accepted(operator, self.accept)]

    @property
    def accepted(self) -> list[str]:
        return [operator for operator in self.errors if is_accepted(operator, self.accept)]

    @property
    def unmatched(self) -> list[str]:
        return [name for name in self.accept if not any(_matches(name, o) for o in self.errors)]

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
            "absent_ranks": self.absent_ranks,
            "left_out": self.left_out,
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


def absences(ranks: list[indices.Span]) -> list[str]:
    """Return the gap that ranks leave which never connected, if there are any."""
    return [f"{named('rank', ranks)} never connected"] if ranks else []


def add_accept_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--accept",
        metavar="OPERATOR",
        action="append",
        default=[],
        help="a known fault: its errors are listed, and do not fail the check; may be repeated",
    )


def parse_accepted(given: Iterable[str]) -> tuple[str, ...]:
    """Take `mm`, `aten::mm`, `aten.mm.default`, `Functional.linear` and lists of those."""
    names = []
    for text in given:
        for word in re.split(r"[,;\s]+", text.strip().strip(",;")):
            name = word.removeprefix("torch.ops.").replace("::", ".")
            if not re.fullmatch(r"\w+(\.\w+)*", name):
                raise UsageError(
                    f"--accept is {word!r}; name an operator as a finding does, like "
                    "aten.mm.default, or aten.mm for all its overloads"
                )
            names.append(name)
    return tuple(dict.fromkeys(names))


def is_accepted(operator: str, names: Iterable[str]) -> bool:
    return any(_matches(name, operator) for name in names)


def _matches(name: str, operator: str) -> bool:
    """A name may lack the overload, or that and the library. It is never only the library."""
    parts = operator.split(".")
    return name in (operator, ".".join(parts[:2]), *parts[1:2])


def _calls_of(operators: Counter[str]) -> str:
    names = [name for name, _ in operators.most_common()]
    return f"{several(operators.total(), 'call')} of {listed(names)}"
