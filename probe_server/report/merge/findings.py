"""One finding for each operator, from those of several servers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import TypeVar

from probe_server.report.answer import is_accepted
from probe_server.report.history import ABOUT_SOME_CALLS, MOST_CASES, MOST_MODULES, MOST_PER_CASE
from probe_server.report.merge.devices import with_merged_blame
from probe_server.report.summary import Failures, Finding, InputCase, Summary
from probe_server.verdict.outcome import HABIT

_Failures = TypeVar("_Failures", bound=Failures)


def merged_findings(summaries: Sequence[Summary], accept: Sequence[str]) -> list[Finding]:
    """Errors come first, and then the earliest, as in one server's summary."""
    by_operator: dict[str, list[Finding]] = {}
    for finding in (finding for summary in summaries for finding in summary.findings):
        by_operator.setdefault(finding.operator, []).append(finding)
    findings = [
        with_merged_blame(_finding(each, accept), summaries) for each in by_operator.values()
    ]
    return sorted(findings, key=lambda f: (f.status != "error", f.accepted, f.first_step))


def _finding(every: list[Finding], accept: Sequence[str]) -> Finding:
    errors = [finding for finding in every if finding.status == "error"]
    worst = sorted(errors or every, key=_example_order)
    warnings = [finding.warnings for finding in errors if finding.warnings]
    warnings += [_plain(finding) for finding in every if errors and finding.status != "error"]
    shown = next((finding for finding in worst if finding.reproducer), worst[0])
    return replace(
        _summed(worst),
        diagnosis=_diagnosis(worst),
        reproducer=shown.reproducer,
        no_reproducer=shown.no_reproducer,
        repeat=shown.repeat,
        modules=list(dict.fromkeys(m for finding in worst for m in finding.modules))[:MOST_MODULES],
        devices=[device for finding in errors for device in finding.devices],
        cases=_cases(every, worst[0].status),
        unsaved=dict(sum((Counter(finding.unsaved) for finding in every), Counter())),
        habit=next((finding.habit for finding in every if finding.habit), None),
        habitual=sum(finding.habitual for finding in every),
        within_cann_bar=sum(finding.within_cann_bar for finding in every),
        accepted=bool(errors) and is_accepted(errors[0].operator, accept),
        warnings=_summed(warnings) if warnings else None,
    )


def _example_order(failures: Failures) -> tuple[bool, int]:
    return HABIT in failures.message, failures.example_step or failures.first_step


def _summed(every: Sequence[_Failures]) -> _Failures:
    return replace(
        min(every, key=_example_order),
        count=sum(failures.count for failures in every),
        ranks=sorted({rank for failures in every for rank in failures.ranks}),
        first_step=min(failures.first_step for failures in every),
    )


def _plain(finding: Finding) -> Failures:
    return Failures(**{part.name: getattr(finding, part.name) for part in fields(Failures)})


def _diagnosis(findings: list[Finding]) -> str | None:
    """Which calls fail is kept only where every server that saw a failure says the same."""
    first, *others = ((finding.diagnosis or "").split("; ") for finding in findings)
    kept = [c for c in first if not ABOUT_SOME_CALLS.match(c) or all(c in said for said in others)]
    return "; ".join(kept) or None


def _cases(findings: list[Finding], status: str) -> list[InputCase]:
    """Beside errors, a warning counts neither as a failure nor as a pass."""
    cases: dict[tuple[str, str, str], InputCase] = {}
    for finding in findings:
        for case in finding.cases:
            key = case.dtypes, case.shapes, case.layout
            so_far = cases.get(key, InputCase(0, 0, *key))
            cases[key] = InputCase(
                so_far.passed + case.passed,
                so_far.failed + case.failed * (finding.status == status),
                *key,
                _union(so_far.outputs, case.outputs),
                _union(so_far.module_patterns, case.module_patterns),
            )
    counted = (case for case in cases.values() if case.passed or case.failed)
    return sorted(counted, key=lambda case: -case.failed)[:MOST_CASES]


def _union(one: list[str], other: list[str]) -> list[str]:
    return list(dict.fromkeys([*one, *other]))[:MOST_PER_CASE]
