"""What the server prints: a live count on a terminal, and the closing summary of each job."""

import contextlib
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from tqdm import tqdm

from probe_proto.command_line import Exit
from probe_proto.indices import Indices
from probe_server.report import spans, wording
from probe_server.report.answer import Answer
from probe_server.report.chips import described, remarks
from probe_server.report.ledger import Finding, Ledger
from probe_server.report.tables import printable
from probe_server.report.wording import named, several
from probe_server.verdict.outcome import Status

_MOST_LINES = 10


class Terminal:
    def __init__(self) -> None:
        self._verdicts: Counter[str] = Counter()
        self._bar: Any = None

    def count(self, status: Status) -> None:
        if self._bar is None:  # `disable=None` shows it only on a terminal.
            self._bar = tqdm(desc="checked", unit=" calls", disable=None, leave=False)
        self._verdicts[status.value] += 1
        self._bar.set_postfix(self._verdicts, refresh=False)
        self._bar.update()

    def say(self, text: str) -> None:
        # A reader that has gone away is no reason to stop checking.
        with contextlib.suppress(OSError), tqdm.external_write_mode():
            encoding = sys.stdout.encoding or "utf-8"
            print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def first_error(finding: Finding, rank: int) -> str:
    return f"first error in {finding.operator}: rank {rank}, {_where(finding)}"


def closing_summary(job: str, ledger: Ledger, folder: Path) -> str:
    """The answer first, then the suspects, then an account of every call."""
    answer, findings, reasons = ledger.answer, ledger.findings, ledger.reasons
    counts = answer.counts
    lines = ["", f"Job {printable(job)}: {answer.headline[0].lower()}{answer.headline[1:]}"]
    lines += _answer_lines(answer)
    for finding in findings[:_MOST_LINES]:
        status = "accepted error" if ledger.is_accepted(finding) else finding.status.value
        lines += [
            "",
            f"{status}: {finding.operator}, in {several(finding.count, 'call')} "
            f"on {named('rank', spans.of(finding.ranks))}",
            f"  first at {_where(finding)}",
            f"  {printable(finding.message)}",
            *_advice(ledger, finding, folder),
        ]
    lines += _more(len(findings), "")
    runs = sorted({(a, b) for start in ledger.starts.values() for a, b in start.steps})
    steps = str(Indices(tuple(runs[:_MOST_LINES]))) + " and more" * (len(runs) > _MOST_LINES)
    lines += [
        "",
        *(f"On {described(chip)}" for chip in ledger.chips.entries[:_MOST_LINES]),
        *filter(None, (answer.coverage.sampling(), answer.coverage.cost())),
        f"{several(sum(counts.values()), 'call')} seen; steps sampled: {steps or 'none'}",
    ]
    for name, count in counts.items():
        lines.append(f"{count:>10,} {name.replace('_', ' ')}")
        causes = list(reasons.get(name, {}).items())
        lines += [f"{'':>10}   {number:,}: {cause}" for cause, number in causes[:_MOST_LINES]]
        lines += _more(len(causes), " " * 13)
    if partly := sum(ledger.partly_checked.values()):
        lines.append(f"{partly:>10,} of those checked only in part; see --call-seconds")
    return "\n".join([*lines, f"Results are in {folder}"])


def _answer_lines(answer: Answer) -> list[str]:
    lines = [f"  {answer.how_much}"] if answer.checked else []
    for title, items in (
        ("The check is incomplete" if answer.status is Exit.FAULT else "Gaps", answer.gap_lines()),
        ("Accepted", answer.accepted_lines()),
        ("Left out", answer.left_out.reasons),
    ):
        if items:
            lines += [f"  {title}:", *(f"    {printable(item)}" for item in items[:_MOST_LINES])]
            lines += _more(len(items), "    ")
    return [*lines, f"  {answer.left_out.advice}"] if answer.left_out.advice else lines


def _advice(ledger: Ledger, finding: Finding, folder: Path) -> list[str]:
    entry = ledger.entry(finding)
    lines = [f"  diagnosis: {entry['diagnosis']}"] if entry["diagnosis"] else []
    lines += [f"  {remark}" for remark in remarks(entry)]
    if script := entry["reproducer"]:
        path = folder / script.removeprefix(ledger.prefix)
        lines.append(f"  reproduce it: {wording.reproduce_command(str(path), entry['repeat'])}")
    elif entry["no_reproducer"]:
        lines.append(f"  no reproducer: {printable(entry['no_reproducer'])}")
    if finding.status is Status.ERROR and (flag := wording.fallback_flag(finding.operator)):
        lines.append(f"  go round it: run the job under probe-agent {flag}")
    return lines + [f"  {n:,} not saved: {printable(why)}" for why, n in entry["unsaved"].items()]


def _where(finding: Finding) -> str:
    site = finding.site
    parts = (f"step {site.step}", f"{site.api}.{site.direction}", site.module, site.source)
    return printable(", ".join(filter(None, parts)))


def _more(total: int, indent: str) -> list[str]:
    return [f"{indent}and {total - _MOST_LINES} more in summary.json"] * (total > _MOST_LINES)
