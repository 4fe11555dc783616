"""Ties what a finding's card says to the table rows that it is about, for the search."""

from dataclasses import dataclass, field

from probe_server.report.history import MOST_PER_CASE, module_pattern
from probe_server.report.page.details import PASS, STATUSES, WARNING, plain
from probe_server.report.page.digest import Group
from probe_server.report.page.summary import Case, Finding
from probe_server.report.page.wording import cut


@dataclass
class CardTexts:
    """The parts of a card that hold for one row."""

    outputs: list[str] = field(default_factory=list)  # The first failure's API name and shape.
    inputs: list[str] = field(default_factory=list)  # Shapes, dtypes and layouts.
    sentences: list[str] = field(default_factory=list)


def by_row(findings: list[Finding], groups: list[Group]) -> list[CardTexts]:
    cards = [CardTexts() for _ in groups]
    of_operator: dict[str, list[tuple[Group, CardTexts]]] = {}
    for group, card in zip(groups, cards, strict=True):
        of_operator.setdefault(plain(group.worst.operator), []).append((group, card))
    for finding in findings:
        rows = of_operator.get(finding.operator, [])
        failing = [(group, card) for group, card in rows if group.worst.severity >= WARNING]
        passing = [(group, card) for group, card in rows if group.worst.severity == PASS]
        for group, card in failing:
            card.sentences.append(cut(finding.diagnosis, 600))
            if _is_first_failure(finding, group):
                card.sentences.append(cut(finding.message, 1000))
                card.outputs += _first_output(finding, group)
        _add_inputs([case for case in finding.cases if case.failed], failing)
        _add_inputs([case for case in finding.cases if case.passed], passing)
    return cards


def _is_first_failure(finding: Finding, group: Group) -> bool:
    worst = group.worst
    place = (STATUSES[worst.severity].value, plain(worst.module), plain(worst.source))
    return place == (finding.status, finding.module, finding.source)


def _first_output(finding: Finding, group: Group) -> list[str]:
    """Return what the row may have had no room for."""
    texts = [] if group.members.names.exact else [finding.api]
    if finding.map and not group.members.shapes.exact:
        texts.append(str(finding.map.shape))
    return texts


def _add_inputs(cases: list[Case], rows: list[tuple[Group, CardTexts]]) -> None:
    """The details files hold no inputs, so a case's rows are told by their module and outputs."""
    for group, card in rows:
        pattern = module_pattern(plain(group.worst.module))
        shapes = group.members.shapes
        outputs = set(map(plain, shapes.kept))
        for case in cases:
            if _allows(case.module_patterns, {pattern}) and (
                _allows(case.outputs, outputs) or not shapes.exact
            ):
                card.inputs += (case.shapes, case.dtypes, case.layout)


def _allows(listed: list[str], texts: set[str]) -> bool:
    """A full list may lack some, and an older summary has none."""
    return not 0 < len(listed) < MOST_PER_CASE or not texts.isdisjoint(listed)
