"""What the server prints: a live count on a terminal, and the closing summary of each job."""

import contextlib
import shlex
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from tqdm import tqdm

from probe_proto.indices import Indices
from probe_server.report.chips import described, remarks
from probe_server.report.ledger import Finding, Ledger
from probe_server.report.tables import printable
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
    findings, counts, reasons = ledger.findings, ledger.counts, ledger.reasons
    faulty = sum(finding.status is Status.ERROR for finding in findings)
    answer = f"{_several(faulty, 'faulty operator')}" if faulty else "no fault found"
    if ledger.gaps:
        answer += ", but the check is incomplete"
    lines = ["", f"Job {printable(job)}: {answer}", *(f"  {printable(g)}" for g in ledger.gaps)]
    for finding in findings[:_MOST_LINES]:
        ranks = ",".join(map(str, sorted(finding.ranks)))
        lines += [
            "",
            f"{finding.status.value}: {finding.operator}, in {_several(finding.count, 'call')} "
            f"on rank {ranks}",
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
        *ledger.coverage.sentences(),
        f"{_several(sum(counts.values()), 'call')} seen; steps sampled: {steps or 'none'}",
    ]
    for name, count in counts.items():
        lines.append(f"{count:>10,} {name.replace('_', ' ')}")
        causes = list(reasons.get(name, {}).items())
        lines += [f"{'':>10}   {number:,}: {cause}" for cause, number in causes[:_MOST_LINES]]
        lines += _more(len(causes), " " * 13)
    if partly := sum(ledger.partly_checked.values()):
        lines.append(f"{partly:>10,} of those checked only in part; see --call-seconds")
    return "\n".join([*lines, f"Results are in {folder}"])


def _advice(ledger: Ledger, finding: Finding, folder: Path) -> list[str]:
    entry = ledger.entry(finding)
    lines = [f"  diagnosis: {entry['diagnosis']}"] if entry["diagnosis"] else []
    lines += [f"  {remark}" for remark in remarks(entry)]
    if script := entry["reproducer"]:
        path = folder / script.removeprefix(ledger.prefix)
        lines.append(f"  reproduce it: python {shlex.quote(str(path))}")
    elif entry["no_reproducer"]:
        lines.append(f"  no reproducer: {printable(entry['no_reproducer'])}")
    return lines + [f"  {n:,} not saved: {printable(why)}" for why, n in entry["unsaved"].items()]


def _where(finding: Finding) -> str:
    site = finding.site
    parts = (f"step {site.step}", f"{site.api}.{site.direction}", site.module, site.source)
    return printable(", ".join(filter(None, parts)))


def _several(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _more(total: int, indent: str) -> list[str]:
    return [f"{indent}and {total - _MOST_LINES} more in summary.json"] * (total > _MOST_LINES)
