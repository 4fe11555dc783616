"""All the verdicts of one operator, boiled down to what sets its failures apart."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from probe_proto.call import Site
from probe_server.report.summary import ErrorMap, Finding, InputCase
from probe_server.report.tables import printable
from probe_server.verdict.outcome import Insight, Row, Status, worst

MOST_CASES = 64
MOST_PER_CASE = 16
MOST_MODULES = 20
_MOST_DIAGNOSES = 64
# A condition is named only if at least this share of the calls that meet it fail.
_MOSTLY = 0.8
# A rare fault is blamed on its ranks only if the others should have shown it this often.
_MISSING_FAILURES = 5
# A reproducer is run so often that a fault should show this many times.
_EXPECTED_FAILURES = 20
_MOST_REPEATS = 100_000
# With fewer failures than this, a fault that has always shown may still come and go.
_SURELY_LASTING = 10
# The part of a diagnosis that says which calls fail, as opposed to how.
ABOUT_SOME_CALLS = re.compile(r"only on ranks? \d|fails only |right until step |in only \d")

Tally = list[int]  # The calls that passed, and those that failed.


@dataclass
class History:
    """One operator's passes and failures, by rank, input and step. The ledger keeps it.

    A failure is an error, or a warning while there is no error. Beside errors, a warning counts
    neither as a failure nor as a pass. The fields are stored by name, and hold only what JSON can.
    """

    cases: dict[str, Tally] = field(default_factory=dict)
    # By case, its outputs' shapes and its modules' patterns. They tie it to the page's table.
    outputs: dict[str, list[str]] = field(default_factory=dict)
    patterns: dict[str, list[str]] = field(default_factory=dict)
    # The calls that passed, those that did not, and the errors among those. A rank's tally is
    # saved only when that rank has a call, so the first error cannot clear them like the others.
    ranks: dict[str, list[int]] = field(default_factory=dict)
    layouts: dict[str, Tally] = field(default_factory=dict)
    dtypes: dict[str, Tally] = field(default_factory=dict)
    last_pass: int = -1  # Steps.
    first_failure: int = -1
    modules: list[str] = field(default_factory=list)
    erred: bool = False
    diagnoses: dict[str, int] = field(default_factory=dict)
    evidence: dict[str, Any] = field(default_factory=dict)
    unsaved: dict[str, int] = field(default_factory=dict)
    habit: str = ""
    habitual: int = 0  # The calls whose only warning is of that habit. They count as passed.
    within_cann_bar: int = 0  # Of the calls that failed.
    across_ranks: bool = False  # Whether its verdicts are those of joins.

    def note(
        self, rank: int, site: Site, status: Status, insight: Insight, shapes: Iterable[str] = ()
    ) -> None:
        failed = status is not Status.PASS
        tally = self.ranks.setdefault(str(rank), [0, 0, 0])
        tally[:] = tally[0] + (not failed), tally[1] + failed, self._errors(tally)
        tally[2] += status is Status.ERROR
        if reason := insight.get("unsaved"):
            self.unsaved[reason] = self.unsaved.get(reason, 0) + 1
        if status is Status.ERROR and not self.erred:
            self._forget_warnings()
        if status is Status.WARNING and self.erred:
            return
        if case := insight.get("case"):
            key = json.dumps([printable(part) for part in case])
            if failed and key not in self.cases and len(self.cases) >= MOST_CASES:
                passing = next((k for k, t in self.cases.items() if not t[1]), "")
                for by_case in (self.cases, self.outputs, self.patterns):
                    by_case.pop(passing, None)
            for tallies, name in (
                (self.cases, key),
                (self.dtypes, case[0]),
                (self.layouts, case[2]),
            ):
                if name in tallies or len(tallies) < MOST_CASES:
                    tallies.setdefault(name, [0, 0])[failed] += 1
            if key in self.cases:
                _extend(self.outputs.setdefault(key, []), shapes)
                _extend(self.patterns.setdefault(key, []), [module_pattern(site.module)])
        if failed:
            self._note_failure(site, insight)
        else:
            self.last_pass = max(self.last_pass, site.step)

    def note_rows(self, rank: int, site: Site, rows: list[Row]) -> None:
        status = worst(row.status for row in rows)
        failing = [row for row in rows if row.status.is_fault]
        if failing and all(row.habit for row in failing):
            self.habit, self.habitual, status = failing[0].habit, self.habitual + 1, Status.PASS
        self.within_cann_bar += bool(failing) and all(row.within_cann_bar for row in failing)
        self.note(rank, site, status, rows[0].insight or {}, (row.shape for row in rows))

    def _forget_warnings(self) -> None:
        self.erred, self.diagnoses, self.evidence = True, {}, {}
        self.first_failure, self.modules = -1, []
        self.cases, self.dtypes, self.layouts = (
            {name: [passed, 0] for name, (passed, _) in tallies.items() if passed}
            for tallies in (self.cases, self.dtypes, self.layouts)
        )

    def _errors(self, tally: list[int]) -> int:
        """An earlier release saved no count of errors."""
        return tally[2] if len(tally) > 2 else tally[1] * self.erred

    def _by_rank(self) -> dict[int, Tally]:
        return {
            int(rank): [tally[0], self._errors(tally) if self.erred else tally[1]]
            for rank, tally in self.ranks.items()
        }

    def _note_failure(self, site: Site, insight: Insight) -> None:
        if not 0 <= self.first_failure <= site.step:
            self.first_failure = site.step
        module = printable(site.module)
        if module and module not in self.modules and len(self.modules) < MOST_MODULES:
            self.modules.append(module)
        if (text := insight.get("diagnosis")) is not None and (
            text in self.diagnoses or len(self.diagnoses) < _MOST_DIAGNOSES
        ):
            self.diagnoses[text] = self.diagnoses.get(text, 0) + 1
        for key in insight.keys() & {"map", "reproducer", "no_reproducer"}:
            self.evidence.setdefault(key, dict(insight)[key])

    @property
    def diagnosis(self) -> str | None:
        parts = [self._how(), self._where() or self._when()]
        return printable("; ".join(filter(None, parts))) or None

    @property
    def repeat(self) -> int:
        """How often to run the reproducer, from how rarely the ranks that fail do so."""
        passed, failed = _total(tally for tally in self._by_rank().values() if tally[1])
        if not failed or (not passed and failed >= _SURELY_LASTING):
            return 1
        runs = _EXPECTED_FAILURES * (passed + failed + 1) / failed
        unit: int = 10 ** int(math.log10(runs))
        return min(math.ceil(runs / unit) * unit, _MOST_REPEATS)

    def explained(self, finding: Finding, prefix: str) -> Finding:
        """Return `finding` with what is known here. `prefix` is the ledger's."""
        script, wrong = self.evidence.get("reproducer"), self.evidence.get("map")
        cases = sorted(self.cases, key=lambda key: -self.cases[key][1])
        why_none = self.evidence.get("no_reproducer")
        if self.habit and self.first_failure < 0:
            cases, why_none = [], "a healthy device does the same"
        return replace(
            finding,
            across_ranks=self.across_ranks,
            diagnosis=self.diagnosis,
            reproducer=script and prefix + script,
            no_reproducer=None if script else why_none,
            repeat=self.repeat,
            checked=sum(tally[0] + tally[1] for tally in self.ranks.values()),
            modules=list(self.modules),
            cases=[self._case(key) for key in cases],
            map=ErrorMap(**wrong) if wrong else None,
            unsaved=dict(self.unsaved),
            habit=self.habit or None,
            habitual=self.habitual,
            within_cann_bar=self.within_cann_bar,
        )

    def _case(self, key: str) -> InputCase:
        (dtypes, shapes, layout), (passed, failed) = json.loads(key), self.cases[key]
        outputs, patterns = list(self.outputs.get(key, [])), list(self.patterns.get(key, []))
        return InputCase(passed, failed, dtypes, shapes, layout, outputs, patterns)

    def _how(self) -> str:
        """What most of the calls that were looked into have in common."""
        said, total = Counter(self.diagnoses), sum(self.diagnoses.values())
        kinds: Counter[str] = Counter()
        for text, count in said.items():
            kinds[_without_numbers(text)] += count
        for text, count in said.most_common():
            if text and count > total / 2:
                return text
            if text and kinds[_without_numbers(text)] > total / 2:
                return f"{text}, for example"
        return ""

    def _where(self) -> str:
        by_rank = self._by_rank()
        bad = sorted(rank for rank, (_, failed) in by_rank.items() if failed)
        passed, failed = _total(by_rank[rank] for rank in bad)
        elsewhere = _total(by_rank.values())[0] - passed
        rate = failed / max(passed + failed, 1)
        due = elsewhere * rate >= (_MOSTLY if rate >= _MOSTLY else _MISSING_FAILURES)
        due &= rate >= _MOSTLY or failed >= 3 * len(bad)  # A lone failure has to land somewhere.
        due &= not self.across_ranks  # No rank runs a collective by itself.
        if due and len(bad) <= 8 and self._in_failing_cases()[0] > passed:
            ranks = f"{'ranks' if len(bad) > 1 else 'rank'} {', '.join(map(str, bad))}"
            return f"only on {ranks}, where the same kernel passes elsewhere"
        if _sole_failing(self.layouts) == "strided":
            return "fails only on non-contiguous input"
        return f"fails only in {dtypes}" if (dtypes := _sole_failing(self.dtypes)) else ""

    def _when(self) -> str:
        passed, failed = self._in_failing_cases()
        if min(passed, failed) >= 4 and 0 < self.first_failure >= self.last_pass:
            return f"right until step {self.first_failure}, and wrong ever since"
        if failed and passed >= 4 * failed:
            return f"in only {failed:,} of {passed + failed:,} calls with such inputs"
        return ""

    def _in_failing_cases(self) -> Tally:
        return _total(tally for tally in self.cases.values() if tally[1])


def module_pattern(module: str) -> str:
    """Return `layers.*.mlp` for `layers.3.mlp`."""
    return re.sub(r"\b\d+\b", "*", module)


def _extend(known: list[str], texts: Iterable[str]) -> None:
    for text in map(printable, texts):
        if text not in known and len(known) < MOST_PER_CASE:
            known.append(text)


def _total(tallies: Iterable[Tally]) -> Tally:
    return [sum(column) for column in zip([0, 0], *tallies, strict=True)]


def _sole_failing(tallies: dict[str, Tally]) -> str:
    """Return the one group that fails, if it mostly does and there is another."""
    failing = [name for name, (_, failed) in tallies.items() if failed]
    if len(failing) != 1 or len(tallies) < 2:
        return ""
    passed, failed = tallies[failing[0]]
    return failing[0] if failed >= max(2, _MOSTLY * (passed + failed)) else ""


def _without_numbers(text: str) -> str:
    return re.sub(r"\d[\d.,]*", "", text)
