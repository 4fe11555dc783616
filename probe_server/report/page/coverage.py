"""What was checked, what was not, and why."""

from probe_proto.command_line import Exit
from probe_server.report import wording
from probe_server.report.answer import Answer
from probe_server.report.page.answer import left_out
from probe_server.report.page.charts import percent
from probe_server.report.page.details import ERROR, PASS, SKIP, WARNING
from probe_server.report.page.digest import NOTHING, Digest, OperatorDigest
from probe_server.report.page.markup import Html, code, facts, folded, join, note, table, tag
from probe_server.report.summary import Summary
from probe_server.report.wording import cut, several

_MEANINGS = {
    "pass": ("Passed", "within what rounding explains"),
    "warning": (
        "Warning",
        "further off than usual, but an honest kernel could be so, or a documented habit",
    ),
    "error": ("Error", "no honest kernel gives this"),
    "skip": ("Skipped", "received, but could not be checked"),
    "not_sampled": ("Not sampled", "seen, but not chosen for checking"),
    "lost": ("Lost", "chosen, but never checked"),
}
_IN_PART = "checked only in part, for their size"
_LEFT_ASIDE = "with nothing to compute, such as views"
_OPEN_REASONS = 4
_MAX_REASONS = 100
_MAX_OPERATORS = 300


def render(answer: Answer, summary: Summary, digest: Digest) -> Html:
    counts, starts = answer.counts, summary.ranks
    partly, idle = sum(summary.partly_checked.values()), counts["not_computing"]
    frameworks = sorted({start.framework for start in starts} - {""})
    scope = [
        ("Sampling", answer.coverage.sampling()),
        ("Cost", answer.coverage.cost()),
        ("Steps", _steps(summary)),
        ("In part", f"{several(partly, 'large call')} {_IN_PART}" if partly > 0 else None),
        ("Ranks", wording.numbers(start.rank for start in starts)),
        ("Framework", cut(", ".join(frameworks))),
        *(("Chip", cut(str(chip), 400)) for chip in summary.chips),
        ("Left aside", f"{several(idle, 'call')} {_LEFT_ASIDE}" if idle > 0 else None),
    ]
    lines = [_line(name, summary) for name in _MEANINGS if counts[name]]
    return tag(
        "section",
        tag("h2", "Coverage"),
        tag(
            "div.panel",
            tag("h4", answer.how_much),
            _bar(answer),
            tag("ul.account", *lines) if lines else note("No call that computes was seen."),
            facts(scope),
            left_out(answer) if answer.status is Exit.FAULT else None,
            _operators(digest),
        ),
        id="coverage",
    )


def _steps(summary: Summary) -> str | None:
    if not (steps := [span for start in summary.ranks for span in start.steps_sampled]):
        return None
    text = wording.ranges(steps)
    if len({tuple(start.steps_sampled) for start in summary.ranks}) > 1:
        text += ", though not each on every rank"
    if summary.answer.coverage.steps_sampled > sum(last - first + 1 for first, last in steps):
        text += ", and more in between"
    return f"{text}. Calls in other steps were not seen."


def _bar(answer: Answer) -> Html | None:
    """The bar stands for the whole job, so there is none if the job's size is not known."""
    counts = [(name, answer.counts[name]) for name in _MEANINGS if answer.counts[name]]
    total, coverage = sum(calls for _, calls in counts), answer.coverage
    if not total or coverage.share is None or not coverage.steps_known:
        return None
    seen = 1.0
    if coverage.uncounted:
        seen = min(coverage.steps_sampled / max(coverage.steps, 1), 1)
        seen *= coverage.ranks_sampled / max(coverage.ranks, 1)
    # A few errors among a million calls still get a sliver.
    widths = [(name, max(calls / total * seen, 0.006)) for name, calls in counts]
    if seen < 1:
        widths.append(("not_sampled", 1 - seen))
    x, whole, parts = 0.0, sum(width for _, width in widths), []
    for name, width in widths:
        parts.append(tag(f"rect.{name}", x=percent(x), width=percent(width / whole), height=10))
        x += width / whole
    return join(
        tag("svg.bar", *parts, width="100%", height=10, aria_hidden="true"),
        note("The bar is the whole job, with every step of every rank equally wide.")
        if coverage.uncounted
        else None,
    )


def _line(name: str, summary: Summary) -> Html:
    title, meaning = _MEANINGS[name]
    reasons = sorted(summary.reasons.get(name, {}).items(), key=lambda pair: -pair[1])
    lines = [
        tag("div.reason", tag("span.figure", f"{calls:,}"), tag("span", cut(reason, 400)))
        for reason, calls in reasons[:_MAX_REASONS]
    ]
    if (unlisted := len(reasons) - len(lines)) > 0:
        lines.append(note(f"{unlisted:,} more are left out here; see summary.json."))
    rest = lines[_OPEN_REASONS:]
    return tag(
        "li",
        tag("strong.figure", f"{summary.answer.counts[name]:,}"),
        tag(
            "div",
            tag(f"span.key.{name}", title),
            tag("span.note", f" {meaning}"),
            *lines[:_OPEN_REASONS],
            folded(several(len(reasons) - _OPEN_REASONS, "more reason"), *rest) if rest else None,
        ),
    )


def _operators(digest: Digest) -> Html | None:
    if not digest.operators:
        return None

    def urgency(pair: tuple[str, OperatorDigest]) -> tuple[int, int, int, str]:
        name, operator = pair
        return -operator.outputs[ERROR], -operator.outputs[WARNING], -operator.outputs[SKIP], name

    rows = [
        (
            code(cut(name)),
            *(f"{operator.outputs[severity]:,}" for severity in (ERROR, WARNING, SKIP, PASS)),
            wording.ratio(max(operator.series.values(), default=NOTHING)[1]),
        )
        for name, operator in sorted(digest.operators.items(), key=urgency)[:_MAX_OPERATORS]
    ]
    rest = len(digest.operators) - len(rows)
    return folded(
        "Outputs by operator",
        table(("Operator", "Error", "Warning", "Skip", "Pass", "Error/Allowed"), rows, figures=5),
        note("Further operators are left out here; see the details files.") if rest else None,
    )
