"""One job's results from the folders of several servers, each of which had some of its ranks."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from probe_server.report import events
from probe_server.report.answer import Answer, is_accepted
from probe_server.report.merge import devices
from probe_server.report.merge.extent import MergedExtent
from probe_server.report.merge.findings import merged_findings
from probe_server.report.summary import ChipUse, Summary


def merged(summaries: Sequence[Summary]) -> Summary:
    """Return what one server would have said of all their ranks, as far as the summaries tell.

    No rank may have come to two of them.
    """
    extent, accept = MergedExtent(summaries), _accepted_by_all(summaries)
    findings = merged_findings(summaries, accept)
    counts = _sums(summary.answer.counts for summary in summaries)
    reasons = _sums_by_group([summary.reasons for summary in summaries])
    partly = _sums(summary.partly_checked for summary in summaries)
    errors = {finding.operator: finding.count for finding in findings if finding.status == "error"}
    coverage, left_out = extent.coverage(counts), extent.left_out(reasons, partly)
    starts = [start for summary in summaries for start in summary.ranks]
    return Summary(
        job=next((summary.job for summary in summaries if summary.ranks), summaries[0].job),
        answer=Answer(counts, errors, extent.gaps(), coverage, left_out, accept, extent.absent),
        bytes_received=sum(summary.bytes_received for summary in summaries),
        outputs=sum(summary.outputs for summary in summaries),
        findings=findings,
        reasons=reasons,
        partly_checked=partly,
        checked_by_operator=_sums(summary.checked_by_operator for summary in summaries),
        gradient_checks=_sums_by_group([summary.gradient_checks for summary in summaries]),
        ranks=sorted(starts, key=lambda start: start.rank),
        chips=_chips(summaries),
        **events.merged(summaries),
        **devices.merged(summaries),
    )


def _sums_by_group(tables: list[dict[str, dict[str, int]]]) -> dict[str, dict[str, int]]:
    groups = dict.fromkeys(group for table in tables for group in table)
    return {group: _sums(table.get(group, {}) for table in tables) for group in groups}


def _sums(tallies: Iterable[Mapping[str, int]]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for tally in tallies:
        total.update(tally)
    return dict(total)


def _accepted_by_all(summaries: Sequence[Summary]) -> tuple[str, ...]:
    """One server's --accept does not excuse the errors of a server that was not given it."""
    faulty = {operator for summary in summaries for operator in summary.answer.faulty}
    names = dict.fromkeys(name for summary in summaries for name in summary.answer.accept)
    return tuple(name for name in names if not any(is_accepted(o, [name]) for o in faulty))


def _chips(summaries: Sequence[Summary]) -> list[ChipUse]:
    uses: dict[object, ChipUse] = {}
    for use in (use for summary in summaries for use in summary.chips):
        key = use.chip, *sorted(use.switches.items())
        total = uses.setdefault(key, replace(use, ranks=[], calls=0))
        total.ranks, total.calls = sorted({*total.ranks, *use.ranks}), total.calls + use.calls
    return list(uses.values())
