"""The gaps and coverage of a job across servers. Each server spoke only for the ranks it had."""

import re
from collections.abc import Mapping, Sequence

from probe_proto import indices
from probe_proto.indices import Span
from probe_server.report.answer import NOTHING_CHECKED, Coverage, LeftOut, absences, losses
from probe_server.report.rank_starts import (
    UNCOUNTED_RANKS,
    UNKNOWN_CHOICES,
    UNKNOWN_RANKS,
    not_chosen,
)
from probe_server.report.summary import Summary
from probe_server.report.wording import named

# The first release has no `absent_ranks`, but a gap like this for each.
_ABSENT = re.compile(r"rank (\d{1,18}) never connected")
_SUMMED = (
    "steps", "steps_sampled", "operators", "operators_sampled", "signatures", "signatures_sampled",
    "agent_seconds", "job_seconds",
)  # fmt: skip


class ServerRanks:
    """The ranks that came to one server, those that it missed, and those that it left out."""

    def __init__(self, summary: Summary) -> None:
        self.summary, answer = summary, summary.answer
        self.unchosen = [(span[0], span[-1]) for span in answer.left_out.ranks if span]
        singly = {gap: int(m[1]) for gap in answer.known_gaps if (m := _ABSENT.fullmatch(gap))}
        self.absent = answer.absent_ranks or indices.spans_of(singly.values())
        derived = {NOTHING_CHECKED, *losses(answer.counts["lost"]), *absences(self.absent), *singly}
        self.other_gaps = [gap for gap in answer.known_gaps if gap not in derived]
        # A process that turned out to be another rank is listed under its first guess too.
        listed = indices.spans_of(start.rank for start in summary.ranks)
        self.came = indices.without(listed, [*self.absent, *self.unchosen])


class MergedExtent:
    """The ranks and steps that several servers saw of one job."""

    def __init__(self, summaries: Sequence[Summary]) -> None:
        self._servers = servers = [ServerRanks(summary) for summary in summaries]
        self._came = indices.joined(span for server in servers for span in server.came)
        self.absent = indices.without((span for s in servers for span in s.absent), self._came)
        unchosen = (span for server in servers for span in server.unchosen)
        self._unchosen = indices.without(unchosen, [*self._came, *self.absent])
        self._used = [server for server in servers if server.summary.ranks] or servers
        # A server that takes its own ranks for the whole job is belied by another's.
        size = max(summary.answer.coverage.ranks for summary in summaries)
        known = indices.size([*self._came, *self.absent, *self._unchosen])
        self._ranks = size if size >= known else 0

    def gaps(self) -> list[str]:
        gaps = absences(self.absent)
        gaps += [gap for server in self._servers for gap in server.other_gaps]
        idle = [span for s in self._servers if not s.summary.answer.checked for span in s.came]
        if idle and any(server.summary.answer.checked for server in self._servers):
            gaps.append(f"{named('rank', idle)}: {NOTHING_CHECKED}")
        return gaps

    def coverage(self, counts: Mapping[str, int]) -> Coverage:
        parts = [server.summary.answer.coverage for server in self._used]
        sums = {name: sum(getattr(part, name) for part in parts) for name in _SUMMED}
        came, steps_known = indices.size(self._came), all(part.steps_known for part in parts)
        reasons = {
            **{part.uncounted: bool(part.uncounted) for part in parts},
            UNCOUNTED_RANKS: self._ranks > came,
            UNKNOWN_RANKS: not self._ranks,
        }
        reasons.setdefault(UNKNOWN_CHOICES, not steps_known)
        share = None
        if self._ranks and steps_known and all(part.share is not None for part in parts):
            checked = sum(server.summary.answer.checked for server in self._servers)
            share = checked / max(sum(counts.values()) - counts["not_computing"], 1)
            share *= min(sums["steps_sampled"] / max(sums["steps"], 1), 1) * came / self._ranks
        return Coverage(
            share=None if share is None else float(f"{share:.4g}"),
            uncounted=next((reason for reason, holds in reasons.items() if holds), ""),
            ranks=self._ranks,
            ranks_sampled=came,
            steps_known=steps_known,
            **sums,
        )

    def left_out(
        self, reasons: Mapping[str, Mapping[str, int]], partly: Mapping[str, int]
    ) -> LeftOut:
        """`reasons` and `partly` are the sums. What only some servers say gets their ranks."""
        speakers: dict[str, list[Span]] = {}
        for server in self._used:
            summary = server.summary
            of_calls = LeftOut.of_calls(summary.reasons, summary.partly_checked).reasons
            derived = {*of_calls, *not_chosen(server.unchosen)}
            for line in summary.answer.left_out.reasons:
                if line not in derived:
                    speakers.setdefault(line, []).extend(server.came)
        lines = not_chosen(self._unchosen)
        for line, ranks in speakers.items():
            everywhere = indices.joined(ranks) in (self._came, [])
            lines.append(line if everywhere else f"on {named('rank', ranks)}, {line}")
        parts = [server.summary.answer.left_out for server in self._used]
        return LeftOut(
            [*lines, *LeftOut.of_calls(reasons, partly).reasons],
            next((part.advice for part in parts if part.advice), ""),
            sorted({operator for part in parts for operator in part.operators}),
            [[*span] for span in self._unchosen],
            _steps([span for part in parts for span in part.steps]),
        )


def _steps(spans: list[list[int | None]]) -> list[list[int | None]]:
    """Join inclusive ranges, of which some may have no end."""
    closed = [(span[0] or 0, span[-1]) for span in spans if span and span[-1] is not None]
    first = min((span[0] or 0 for span in spans if span and span[-1] is None), default=None)
    if first is None:
        return [[*span] for span in indices.joined(closed)]
    before = indices.joined((start, min(end, first - 1)) for start, end in closed)
    steps: list[list[int | None]] = [[*span] for span in before]
    return [*steps, [first, None]]
