"""The NPUs that a job's calls ran on, and what a finding says of their documented behaviour."""

from bisect import insort
from collections.abc import Iterable, Mapping
from typing import Any

from probe_server.report import spans
from probe_server.report.tables import printable
from probe_server.report.wording import named, several
from probe_server.verdict.outcome import Row

# Flags come from the wire, so what is kept of them needs a bound.
_MOST_ENTRIES = 32
_LONGEST_TEXT = 60


class Chips:
    """Each distinct chip with its switches. `entries` holds only what JSON can."""

    def __init__(self, entries: Iterable[dict[str, Any]] = ()) -> None:
        self.entries = list(entries)

    def note(self, rank: int, rows: list[Row]) -> None:
        insight = rows[0].insight or {}
        if "chip" not in insight:
            return
        chip = insight["chip"][:_LONGEST_TEXT] or None
        switches = {key: value[:_LONGEST_TEXT] for key, value in insight["switches"].items()}
        same = (e for e in self.entries if e["chip"] == chip and e["switches"] == switches)
        if (entry := next(same, None)) is None:
            if len(self.entries) >= _MOST_ENTRIES:
                return
            entry = {"chip": chip, "switches": switches, "ranks": [], "calls": 0}
            self.entries.append(entry)
        entry["calls"] += 1
        if rank not in entry["ranks"]:
            insort(entry["ranks"], rank)


def described(entry: Mapping[str, Any]) -> str:
    switches = ", ".join(f"{key}={value}" for key, value in entry["switches"].items())
    chip = entry["chip"] or "an NPU that the calls do not name"
    return printable(f"{chip}, with {switches}" if switches else str(chip))


def remarks(finding: Mapping[str, Any]) -> list[str]:
    """What holds for a finding's calls beyond its example. `finding` is as in summary.json."""
    count, habitual, within = (
        int(finding.get(key) or 0) for key in ("count", "habitual", "within_cann_bar")
    )
    warnings = finding.get("warnings") or {"count": 0}
    lines, total = [], count + int(warnings["count"])
    if warnings["count"]:
        ranks = named("rank", spans.of(map(int, warnings["ranks"])))
        lines.append(
            f"it also drew a warning in {several(total - count, 'call')}, on {ranks}, "
            f"from step {warnings['first_step']}"
        )
    if 0 < habitual < total:
        lines.append(f"{habitual:,} of these calls only show a habit: {finding['habit']}")
    if within:
        lines.append(
            f"within CANN's published bar: {within:,} of the {total - habitual:,} that fail"
        )
    return [printable(line) for line in lines]
