"""What the page opens with: a fault, no fault, or an incomplete check."""

import re
from dataclasses import dataclass

from probe_server.report.page import wording
from probe_server.report.page.details import ERROR, plain
from probe_server.report.page.digest import OTHER_OPERATORS, Digest
from probe_server.report.page.markup import Html, code, note, tag
from probe_server.report.page.summary import Summary
from probe_server.report.page.wording import cut, several

_OF_RANK = re.compile(r"rank (\d{1,18})(:? .*)")
_UNFINISHED = ": it has not finished"
_MAX_LISTED = 8


@dataclass(frozen=True)
class Answer:
    kind: str  # "fault", "clean" or "incomplete".
    headline: str
    unfinished: list[int]
    gaps: list[str]
    unlisted: list[str]  # Operators with errors in the CSVs, of which the summary knows nothing.


def decide(summary: Summary, digest: Digest) -> Answer:
    """The summary may be older than the CSVs, so an error in either is a fault."""
    blamed = {finding.operator for finding in summary.findings if finding.status == "error"}
    in_files = {plain(name) for name, found in digest.operators.items() if found.outputs[ERROR]}
    unlisted = sorted(in_files - blamed - ({OTHER_OPERATORS} if blamed else set()))
    unfinished, gaps = _grouped(summary.gaps)
    if not (summary.checked or summary.gaps):
        gaps.append("no call was checked")
    if summary.counts["lost"] and not summary.gaps:
        gaps.append(f"{several(summary.counts['lost'], 'call')} lost")

    if faulty := len(blamed) + len(unlisted):
        kind, headline = "fault", several(faulty, "faulty operator")
    elif summary.counts["error"]:
        kind, headline = "fault", several(summary.counts["error"], "faulty call")
    elif unfinished:
        kind, headline = "incomplete", "The check is still running"
    elif gaps:
        kind, headline = "incomplete", "The check is incomplete"
    else:
        kind, headline = "clean", "No fault found"
    return Answer(
        kind, headline + " so far" * bool(unfinished and faulty), unfinished, gaps, unlisted
    )


def render(answer: Answer, summary: Summary, caveats: list[str]) -> Html:
    label = {"fault": "Fault", "clean": "No fault", "incomplete": "Incomplete"}[answer.kind]
    return tag(
        f"section.answer.{answer.kind}",
        tag("p.label", label),
        tag("h1", answer.headline),
        tag("p.lead", _lead(answer, summary)),
        _suspects(summary),
        _running(answer),
        _listed("The check is incomplete:" if answer.kind == "fault" else "", answer.gaps),
        _listed("These have errors in the details files, but not in the summary:", answer.unlisted),
        _listed("The charts and the table lack some rows:", caveats),
        id="answer",
    )


def _lead(answer: Answer, summary: Summary) -> str:
    counts = summary.counts
    checked = several(summary.checked, "checked call")
    if counts["error"]:
        text = f"{counts['error']:,} of {checked} gave a wrong result."
    elif answer.kind == "fault" or not summary.checked:
        text = ""
    elif answer.kind == "incomplete":
        text = f"No error in {checked}, but that does not clear the job."
    else:
        text = f"No error in {checked}."
    if counts["warning"]:
        text += f" {several(counts['warning'], 'call')} drew a warning."
    if unchecked := counts["skip"] + counts["not_sampled"] + counts["lost"]:
        text += f" {several(unchecked, 'call')} went unchecked."
    return text.strip()


def _suspects(summary: Summary) -> Html | None:
    """With one finding, its card follows at once and needs no index."""
    if len(summary.findings) < 2:
        return None
    items = [
        tag(
            f"li.{finding.status}",
            tag("span.badge", finding.status),
            tag("a", code(cut(finding.operator)), href=f"#finding-{number}"),
            tag("span.note", f"{several(finding.count, 'call')}, from step {finding.first_step}"),
        )
        for number, finding in enumerate(summary.findings[:_MAX_LISTED], 1)
    ]
    rest = len(summary.findings) - len(items)
    return tag("ul.suspects", *items, tag("li.note", f"and {rest:,} more") if rest else None)


def _running(answer: Answer) -> Html | None:
    if not answer.unfinished:
        return None
    ranks = wording.numbers(answer.unfinished)
    who = f"Rank {ranks} has" if len(set(answer.unfinished)) == 1 else f"Ranks {ranks} have"
    opening = "The check is still running. " if answer.kind == "fault" else ""
    return tag("p.gaps", f"{opening}{who} not finished. Reload this page for the latest.")


def _listed(title: str, lines: list[str]) -> Html | None:
    if not lines:
        return None
    rest = len(lines) - _MAX_LISTED
    return tag(
        "div.gaps",
        title and tag("p", title),
        tag("ul", *(tag("li", cut(line, 600)) for line in lines[:_MAX_LISTED])),
        note(f"and {rest:,} more") if rest > 0 else None,
    )


def _grouped(gaps: list[str]) -> tuple[list[int], list[str]]:
    """Return the ranks that still run, and the other gaps. Ranks with one gap share a line."""
    ranks: dict[str, list[int]] = {}
    others = []
    for gap in gaps:
        if match := _OF_RANK.fullmatch(gap):
            ranks.setdefault(match[2], []).append(int(match[1]))
        else:
            others.append(gap)
    unfinished = ranks.pop(_UNFINISHED, [])
    for what, which in ranks.items():
        others.append(f"rank{'s' * (len(set(which)) > 1)} {wording.numbers(which)}{what}")
    return unfinished, others
