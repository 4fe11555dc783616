"""A card for each finding: what is wrong, where, and how to see it again."""

from pathlib import Path, PurePosixPath

from probe_server.report import wording
from probe_server.report.history import MOST_CASES, MOST_MODULES
from probe_server.report.page import charts
from probe_server.report.page.digest import Digest, OperatorDigest
from probe_server.report.page.markup import (
    Html,
    code,
    facts,
    folded,
    join,
    note,
    sentence,
    table,
    tag,
)
from probe_server.report.summary import Finding, InputCase, Summary
from probe_server.report.tables import printable
from probe_server.report.wording import cut, fallback_flag, reproduce_command, several

_MAX_CARDS = 20
_MAX_LINES = 200
_OPEN_CASES = 6
_OPEN_MODULES = 2


def render(summary: Summary, digest: Digest, folder: Path) -> Html | None:
    if not summary.findings:
        return None
    ranks = len({start.rank for start in summary.ranks})
    cards = [
        tag(
            f"article.finding.{finding.status}",
            _description(finding, ranks),
            _history(finding.operator, digest),
            _cases(finding.cases[:MOST_CASES]),
            _reproducer(finding, folder),
            _way_round(finding),
            id=f"finding-{number}",
        )
        for number, finding in enumerate(summary.findings[:_MAX_CARDS], 1)
    ]
    rest = _further(summary.findings[_MAX_CARDS:])
    return tag("section", tag("h2", "Findings"), *cards, rest, id="findings")


def _description(finding: Finding, all_ranks: int) -> Html:
    calls = several(finding.count, "call")
    if finding.checked:
        calls = f"{finding.count:,} of {several(finding.checked, 'checked call')}"
    ranks: str = wording.numbers(finding.ranks)
    if ranks and all_ranks > 1:
        ranks = join(ranks, tag("span.note", f" ({len(finding.ranks):,} of {all_ranks:,} ranks)"))
    remarks = [remark for remark in finding.remarks() if remark != finding.blame_message]
    known = facts(
        [
            ("Affects", calls),
            ("Since", f"step {finding.first_step}"),
            ("Rank" if len(finding.ranks) == 1 else "Ranks", ranks),
            (f"First {finding.status}", finding.api and code(cut(finding.api))),
            ("Module", finding.module and code(cut(finding.module))),
            ("Source", finding.source and code(cut(finding.source))),
            ("Also in", _modules(finding)),
        ]
    )
    return join(
        tag("header", tag("span.badge", finding.badge), tag("h3", code(cut(finding.operator)))),
        finding.diagnosis and tag("p.diagnosis", sentence(cut(finding.diagnosis, 600))),
        finding.message and tag("p.message", cut(finding.message, 1000)),
        *(note(sentence(cut(remark, 600))) for remark in remarks),
        _blame(finding),
        tag("div.evidence", known, charts.error_map(finding.map) if finding.map else None),
    )


def _blame(finding: Finding) -> Html | None:
    """Its words up to a colon are the verdict."""
    if not finding.blame_message:
        return None
    verdict, colon, evidence = sentence(cut(finding.blame_message, 1500)).partition(": ")
    return tag("p.blame", tag("strong", verdict, colon), evidence)


def _modules(finding: Finding) -> Html:
    names = list(filter(None, finding.modules[:MOST_MODULES]))
    lines = [tag("div", code(cut(name))) for name in names if name != printable(finding.module)]
    rest = lines[_OPEN_MODULES:]
    limit = _limit(len(names), MOST_MODULES, "modules")
    return join(*lines[:_OPEN_MODULES], folded(f"{len(rest)} more", *rest, limit) if rest else None)


def _limit(count: int, most: int, things: str) -> Html | None:
    return (
        note(f"Only {most} {things} are kept, so there may be others.") if count >= most else None
    )


def _history(operator: str, digest: Digest) -> Html | None:
    series = digest.operators.get(operator, OperatorDigest()).series
    if not series or len(digest.bins) < 2:
        return None
    span = charts.dot_span(digest)
    title = tag("h4", "Error against allowance ", tag("span.note", f"the worst of {span}"))
    return join(title, charts.step_chart(series, digest, height=96))


def _cases(cases: list[InputCase]) -> Html | None:
    if not cases:
        return None
    failing = sorted((case for case in cases if case.failed), key=lambda case: -case.failed)
    passing = sorted((case for case in cases if not case.failed), key=lambda case: -case.passed)
    # What passes tells as much as what fails, so some of each are in sight.
    shown = max(_OPEN_CASES // 2, _OPEN_CASES - len(passing))
    also = _OPEN_CASES - len(failing[:shown])
    rest = failing[shown:] + passing[also:]
    return join(
        tag("h4", "Which inputs fail"),
        _case_table(failing[:shown] + passing[:also]),
        folded(several(len(rest), "more case"), _case_table(rest)) if rest else None,
        _limit(len(cases), MOST_CASES, "cases"),
    )


def _case_table(cases: list[InputCase]) -> Html:
    rows = [
        (
            _shapes(cut(case.shapes)),
            cut(case.dtypes),
            cut(case.layout),
            tag("strong.tint" if case.failed else "span.note", f"{case.failed:,}"),
            tag("span" if case.passed else "span.note", f"{case.passed:,}"),
        )
        for case in cases
    ]
    return table(("Shapes", "Dtypes", "Layout", "Fail", "Pass"), rows, figures=2)


def _shapes(text: str) -> Html:
    """A line may break between two shapes, but not inside one."""
    return tag(
        "code", text.replace(", ", ",\N{NO-BREAK SPACE}").replace("\N{NO-BREAK SPACE}[", " [")
    )


def _reproducer(finding: Finding, folder: Path) -> Html | None:
    if not finding.reproducer:
        why = finding.no_reproducer
        return tag("p.note.unreproduced", f"No reproducer: {cut(why, 600)}") if why else None
    # It is relative to the server's -o, which is this folder or the one above.
    path = PurePosixPath(printable(finding.reproducer))
    within = PurePosixPath(*path.parts[1:])
    present = [option for option in (path, within) if _is_file(folder / option)]
    guess = within if path.parts[:1] == (folder.name,) else path
    script = str(present[0] if present else guess)
    advice = (
        "Run it in this page's folder, on the suspect device. It exits 1 if the fault is there."
    )
    if finding.repeat > 1:
        advice += " It makes several runs, in case the fault comes and goes."
    absent = "This script was not in the results folder when the page was written."
    return join(
        tag("h4", "Reproduce it"),
        tag("pre", reproduce_command(script, finding.repeat)),
        note(advice if present else absent),
    )


def _way_round(finding: Finding) -> Html | None:
    if finding.status != "error" or not (flag := fallback_flag(finding.operator)):
        return None
    return join(
        tag("h4", "Go round it"),
        tag("pre", flag),
        note(
            "Add this to probe-agent's flags, and the job computes this operator without the "
            "device's kernel. If its loss recovers, this kernel is the cause."
        ),
    )


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # A name too long, or a folder closed to us.
        return False


def _further(findings: list[Finding]) -> Html | None:
    if not findings:
        return None
    rows = [
        (
            tag(f"span.badge.{finding.status}", finding.badge),
            code(cut(finding.operator)),
            cut(finding.diagnosis or finding.message),
            str(finding.first_step),
            f"{finding.count:,}",
        )
        for finding in findings[:_MAX_LINES]
    ]
    rest = len(findings) - len(rows)
    return folded(
        several(len(findings), "further finding"),
        table(("Verdict", "Operator", "What is wrong", "Since step", "Calls"), rows, figures=2),
        note(f"{rest:,} more are left out here; see summary.json.") if rest else None,
    )
