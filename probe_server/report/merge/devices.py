"""The suspect devices and the blame that several servers' summaries give together."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from probe_server.report.devices import blame_wording
from probe_server.report.summary import Finding, Summary

# A fault is peculiar to some servers' ranks if the others should have shown it this often.
_MISSING_ERRORS = 10


def merged(summaries: Sequence[Summary]) -> dict[str, Any]:
    """Return `suspect_devices` for several servers' summaries, with all their ranks as peers.

    Only a server can name one, since ranks on another have had no trials to compare.
    """
    suspects = []
    for summary in summaries:
        for suspect in summary.suspect_devices:
            others = [other for other in summaries if other is not summary]
            pairs = [(other, operator) for other in others for operator in suspect.operators]
            errors = sum(found.count for pair in pairs if (found := _errors(*pair)))
            checked = sum(_checked(*pair) for pair in pairs)
            errors, checked = errors + suspect.peers_errors, checked + suspect.peers_checked
            suspects.append(replace(suspect, peers_errors=errors, peers_checked=checked))
    return {"suspect_devices": sorted(suspects, key=lambda suspect: suspect.rank)}


def with_merged_blame(whole: Finding, summaries: Sequence[Summary]) -> Finding:
    """Return a finding that was merged from those of several servers, with its blame."""
    operator = whole.operator
    whole = replace(whole, checked=sum(_checked(summary, operator) for summary in summaries))
    errors = [found for summary in summaries if (found := _errors(summary, operator))]
    if whole.across_ranks or not errors:
        return whole
    if all(part.blame_message == blame_wording.OF_FORMULA for part in errors):
        return replace(whole, blame="kernel", blame_message=blame_wording.OF_FORMULA)
    answers = {part.repeats for part in errors} - {None}
    repeats = all(answers) if answers else None
    clean = [s for s in summaries if _checked(s, operator) and not _errors(s, operator)]
    passed = sum(_checked(summary, operator) for summary in clean)
    is_telling = whole.count * passed >= _MISSING_ERRORS * max(whole.checked - passed, 1)
    is_local = is_telling and _ranks(clean) >= len(whole.ranks)
    devices = [part.blame_message for part in errors if part.blame == "device"]
    most = not devices and len(whole.ranks) > max(_ranks(summaries) / 2, 1)
    if most or (not is_local and any(part.blame == "kernel" for part in errors)):
        whose, message = "kernel", blame_wording.of_kernel(len(whole.ranks), repeats)
    elif devices:
        whose, message = "device", "; ".join(devices)
    else:
        whose, message = "undecided", blame_wording.of_several_servers(whole, passed, repeats)
    return replace(whole, blame=whose, repeats=repeats, blame_message=message)


def _errors(summary: Summary, operator: str) -> Finding | None:
    return next(
        (f for f in summary.findings if (f.operator, f.status) == (operator, "error")), None
    )


def _checked(summary: Summary, operator: str) -> int:
    """An earlier release counts only the operators that have a finding."""
    counts = (finding.checked for finding in summary.findings if finding.operator == operator)
    return next(counts, summary.checked_by_operator.get(operator, 0))


def _ranks(summaries: Iterable[Summary]) -> int:
    return len({start.rank for summary in summaries for start in summary.ranks})
