"""The searchable table: its frame, its data, and its links to the findings' cards."""

import json
from dataclasses import dataclass, field

from probe_server.report import wording
from probe_server.report.history import MOST_PER_CASE, module_pattern
from probe_server.report.page.details import PASS, STATUSES, WARNING
from probe_server.report.page.digest import MAX_TEXTS, Digest, Group
from probe_server.report.page.magnitudes import worded
from probe_server.report.page.markup import Html, note, tag
from probe_server.report.summary import Finding, InputCase, Summary
from probe_server.report.tables import printable
from probe_server.report.wording import cut, several

_HEADERS = (
    "Verdict", "Operator and place", "Worst output", "Ranks", "Steps", "Largest", "NaN or ∞",
    "Outputs", "Error/Allowed",
)  # fmt: skip


@dataclass
class _CardTexts:
    """The parts of a card that hold for one row."""

    outputs: list[str] = field(default_factory=list)  # The first failure's API name and shape.
    inputs: list[str] = field(default_factory=list)  # Shapes, dtypes and layouts.
    sentences: list[str] = field(default_factory=list)


def render(summary: Summary, digest: Digest) -> Html | None:
    if not digest.groups:
        return None
    groups = sorted(digest.groups.values(), key=lambda g: (-g.worst.severity, -g.worst.ratio))
    present = sorted({group.worst.severity for group in groups}, reverse=True)
    options = [tag("option", STATUSES[severity].value) for severity in present]
    headers = [tag("th.figure" if i > 2 else "th", text) for i, text in enumerate(_HEADERS)]
    interactive = tag(
        "div",
        tag(
            "div.controls",
            Html('<input id="search" type="search" aria-label="Search" autocomplete="off" '
                 'placeholder="Name, shape, rank 1, step 2…">'),
            tag("select", tag("option", "All verdicts", value=""), *options, id="only",
                aria_label="Verdict", autocomplete="off"),
        ),
        tag("p.note", id="longer", aria_live="polite"),
        tag("table.verdicts", tag("thead", tag("tr", *headers)), id="rows"),
        tag(
            "div.controls",
            tag("p.note", id="shown", aria_live="polite"),
            tag("button", "Show more", id="more", type="button"),
        ),
        _approximate(groups),
        id="interactive",
        hidden="",
    )  # fmt: skip
    outputs = several(sum(group.count for group in groups), "output")
    return tag(
        "section",
        tag("h2", "Verdicts"),
        tag(
            "div.panel",
            note(
                f"{outputs}, grouped by verdict, operator, module and source line. A row shows "
                "the worst of its group, the largest finite magnitude in any, and their count of "
                "NaNs and infinities. The details files hold every output."
            ),
            _left_out(digest),
            tag("noscript", note("This table needs JavaScript.")),
            interactive,
        ),
        tag("script", _data(groups, summary.findings), type="application/json", id="data"),
        id="verdicts",
    )


def _left_out(digest: Digest) -> Html | None:
    counts = zip(STATUSES, digest.ungrouped, strict=True)
    parts = [f"{count:,} {status.value}" for status, count in counts if count]
    if not parts:
        return None
    return tag(
        "p.gaps",
        f"To keep the page small, the table leaves out {several(sum(digest.ungrouped), 'output')}: "
        f"{', '.join(reversed(parts))}. The counts and charts above include them.",
    )


def _approximate(groups: list[Group]) -> Html | None:
    every = [group.members for group in groups]
    lines = []
    if count := sum(not (m.steps.exact and m.ranks.exact) for m in every):
        lines.append(
            f"In {several(count, 'row')} the steps or ranks are too scattered to keep, so a search "
            "also finds some that lie between them."
        )
    if count := sum(not (m.names.exact and m.dtypes.exact and m.shapes.exact) for m in every):
        lines.append(
            f"In {several(count, 'row')} a search knows only the worst output, the cards above, "
            f"and the first {MAX_TEXTS} API names and shapes."
        )
    return note(" ".join(lines)) if lines else None


def _data(groups: list[Group], findings: list[Finding]) -> Html:
    """Each text is stored once, and a row is a list of indices."""
    on_cards = _card_texts_by_row(findings, groups)
    texts: dict[str, int] = {}
    rows = [
        [texts.setdefault(text, len(texts)) for text in _cells(group, card)]
        for group, card in zip(groups, on_cards, strict=True)
    ]
    data = json.dumps(
        {"texts": list(texts), "rows": rows}, ensure_ascii=False, separators=(",", ":")
    )
    return Html(data.replace("<", "\\u003c"))  # No text can then end the script element.


def _cells(group: Group, card: _CardTexts) -> list[str]:
    """In the order of FIELDS in table.js."""
    worst, members = group.worst, group.members
    texts = (worst.operator, worst.module, worst.source, worst.name, worst.dtype, worst.shape)
    rank = "" if worst.rank is None else f", rank {worst.rank}"
    others = [*members.names.kept, *members.dtypes.kept, *members.shapes.kept]
    return [
        STATUSES[worst.severity].value,
        *(cut(text) for text in texts),
        cut(worst.message, 400),
        f"step {worst.step}{rank}",
        _lines([*(text for text in others if text not in texts), *card.outputs]),
        _lines(card.inputs),
        "\n".join(card.sentences),
        str(members.ranks),
        str(members.steps),
        "" if group.largest is None else worded(group.largest),
        "" if group.non_finite is None else f"{group.non_finite:,}",
        f"{group.count:,}",
        wording.ratio(worst.ratio),
    ]


def _lines(texts: list[str]) -> str:
    return "\n".join(cut(text) for text in dict.fromkeys(texts) if text)


def _card_texts_by_row(findings: list[Finding], groups: list[Group]) -> list[_CardTexts]:
    cards = [_CardTexts() for _ in groups]
    of_operator: dict[str, list[tuple[Group, _CardTexts]]] = {}
    for group, card in zip(groups, cards, strict=True):
        of_operator.setdefault(group.worst.operator, []).append((group, card))
    for finding in findings:
        rows = of_operator.get(finding.operator, [])
        failing = [(group, card) for group, card in rows if group.worst.severity >= WARNING]
        passing = [(group, card) for group, card in rows if group.worst.severity == PASS]
        for group, card in failing:
            card.sentences.append(cut(finding.diagnosis or "", 600))
            if _is_first_failure(finding, group):
                card.sentences.append(cut(finding.message, 1000))
                card.outputs += _first_output(finding, group)
        _add_inputs([case for case in finding.cases if case.failed], failing)
        _add_inputs([case for case in finding.cases if case.passed], passing)
    return cards


def _is_first_failure(finding: Finding, group: Group) -> bool:
    worst = group.worst
    place = (STATUSES[worst.severity].value, worst.module, worst.source)
    return place == (finding.status, printable(finding.module), printable(finding.source))


def _first_output(finding: Finding, group: Group) -> list[str]:
    """Return what the row may have had no room for."""
    texts = [] if group.members.names.exact else [finding.api]
    if finding.map and not group.members.shapes.exact:
        texts.append(str(finding.map.shape))
    return texts


def _add_inputs(cases: list[InputCase], rows: list[tuple[Group, _CardTexts]]) -> None:
    """The details files hold no inputs, so a case's rows are told by their module and outputs."""
    for group, card in rows:
        pattern = module_pattern(group.worst.module)
        shapes = group.members.shapes
        outputs = set(shapes.kept)
        for case in cases:
            if _allows(case.module_patterns, {pattern}) and (
                _allows(case.outputs, outputs) or not shapes.exact
            ):
                card.inputs += (case.shapes, case.dtypes, case.layout)


def _allows(listed: list[str], texts: set[str]) -> bool:
    """A full list may lack some, and an older summary has none."""
    return not 0 < len(listed) < MOST_PER_CASE or not texts.isdisjoint(listed)
