"""What the page opens with: a fault, no fault, or an incomplete check."""

from dataclasses import replace

from probe_proto.command_line import Exit
from probe_server.report import wording
from probe_server.report.answer import UNFINISHED, Answer
from probe_server.report.page.details import ERROR
from probe_server.report.page.digest import OTHER_OPERATORS, Digest
from probe_server.report.page.markup import Html, code, note, sentence, tag
from probe_server.report.summary import Summary
from probe_server.report.wording import cut, several

_MAX_LISTED = 8
# The style sheet's class, and the label.
LOOKS = {
    Exit.FAULT: ("fault", "Fault"),
    Exit.NO_FAULT: ("clean", "No fault"),
    Exit.INCOMPLETE: ("incomplete", "Incomplete"),
}


def with_errors_in_files(answer: Answer, digest: Digest) -> Answer:
    """The summary may be older than the CSVs, so an error in either counts."""
    errors = {name: found.outputs[ERROR] for name, found in digest.operators.items()}
    if answer.errors:
        errors.pop(OTHER_OPERATORS, None)
    unlisted = {name: n for name, n in sorted(errors.items()) if n and name not in answer.errors}
    return replace(answer, errors={**answer.errors, **unlisted})


def render(answer: Answer, summary: Summary, caveats: list[str]) -> Html:
    kind, label = LOOKS[answer.status]
    gaps = [line for line in answer.gap_lines() if not line.endswith(UNFINISHED)]
    unlisted = [name for name in answer.errors if name not in summary.answer.errors]
    return tag(
        f"section.answer.{kind}",
        tag("p.label", "Kernels" if answer.event else label),
        tag("h1", answer.of_kernels),
        tag("p.lead", _lead(answer)),
        _watched(summary),
        _suspects(summary),
        _running(answer),
        _listed("The check is incomplete:" if answer.status is Exit.FAULT else "", gaps),
        _listed("Accepted:", answer.accepted_lines()),
        # With a fault, the findings matter more, and this is under Coverage.
        None if answer.status is Exit.FAULT else left_out(answer),
        _listed("These have errors in the details files, but not in the summary:", unlisted),
        _listed("The charts and the table lack some rows:", caveats),
        id="answer",
    )


def left_out(answer: Answer) -> Html | None:
    return _listed("Left out:", answer.left_out.reasons, answer.left_out.advice)


def _lead(answer: Answer) -> str:
    checked, sentences = several(answer.checked, "checked call"), []
    if errors := answer.counts.get("error"):
        sentences.append(f"{errors:,} of {checked} gave a wrong result.")
    elif answer.status is Exit.INCOMPLETE and answer.checked:
        sentences.append("No call was wrong, but that does not clear the job.")
    if warnings := answer.counts.get("warning"):
        sentences.append(f"{several(warnings, 'call')} drew a warning.")
    if answer.checked:
        sentences.append(answer.how_much)
    return " ".join(sentences)


def _watched(summary: Summary) -> Html | None:
    lines = [sentence(cut(line, 400)) for line in summary.watch.lines()]
    return tag("p.note.watched", " ".join(lines)) if lines else None


def _suspects(summary: Summary) -> Html | None:
    """With one finding, its card follows at once and needs no index."""
    if len(summary.findings) < 2:
        return None
    items = [
        tag(
            f"li.{finding.status}",
            tag("span.badge", finding.badge),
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
    opening = "The check is still running. " if answer.status is Exit.FAULT else ""
    return tag("p.gaps", f"{opening}{who} not finished. Reload this page for the latest.")


def _listed(title: str, lines: list[str], last: str = "") -> Html | None:
    if not lines:
        return None
    rest = len(lines) - _MAX_LISTED
    return tag(
        "div.gaps",
        title and tag("p", title),
        tag("ul", *(tag("li", cut(line, 600)) for line in lines[:_MAX_LISTED])),
        note(f"and {rest:,} more") if rest > 0 else None,
        last and tag("p", cut(last, 600)),
    )
