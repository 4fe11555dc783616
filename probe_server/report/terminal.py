"""What the server prints: a live count on a terminal, and the closing summary of each job."""

import contextlib
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from tqdm import tqdm

from probe_proto import indices
from probe_proto.command_line import Exit
from probe_proto.indices import Indices
from probe_server.report import wording
from probe_server.report.answer import Answer
from probe_server.report.summary import Event, Failures, Finding, Summary
from probe_server.report.tables import printable
from probe_server.report.wording import named, several
from probe_server.verdict.outcome import Status

_MOST_LINES, _MOST_EVENTS = 10, 5


class Terminal:
    """Standard output, with a live count below the messages. The main thread writes to it."""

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


def first_error(errors: Failures, rank: int) -> str:
    return f"first error in {errors.operator}: rank {rank}, {_where(errors)}"


def event_text(event: Event, title: str = "event") -> str:
    text = f"{title}: {printable(event.message)}"
    return f"{text}\n  capture that step: {printable(event.command)}" if event.command else text


def closing_summary(summary: Summary, folder: Path, prefix: str = "") -> str:
    """Return the answer, the suspects and an account of every call. `prefix` is the ledger's."""
    answer, findings, counts = summary.answer, summary.findings, summary.answer.counts
    headline = answer.headline[0].lower() + answer.headline[1:]
    shown = summary.events[:_MOST_EVENTS]
    if (leading := summary.leading_event) and leading not in shown:
        shown[-1] = leading
    lines = [line for event in shown for line in ("", event_text(event))]
    if (rest := len(summary.events) - _MOST_EVENTS) > 0:
        lines.append(f"and {several(rest, 'other event')} in summary.json")
    lines += ["", f"Job {printable(summary.job)}: {headline}", *_answer_lines(answer)]
    lines += [f"  {'  ' if at else ''}{line}" for at, line in enumerate(summary.watch.lines())]
    for suspect in summary.suspect_devices[:_MOST_LINES]:
        lines += ["", f"suspect device: {printable(suspect.message)}"]
    lines += _more(len(summary.suspect_devices), "")
    for finding in findings[:_MOST_LINES]:
        lines += [
            "",
            f"{'accepted error' if finding.accepted else finding.status}: {finding.operator}, in "
            f"{several(finding.count, 'call')} on {named('rank', indices.spans_of(finding.ranks))}",
            f"  first at {_where(finding)}",
            f"  {printable(finding.message)}",
            *_advice(finding, folder, prefix),
        ]
    lines += _more(len(findings), "")
    runs = indices.joined(span for start in summary.ranks for span in start.steps_sampled)
    steps = f"{Indices(tuple(runs[:_MOST_LINES]))}{' and more' if runs[_MOST_LINES:] else ''}"
    lines += [
        "",
        *(f"On {chip}" for chip in summary.chips[:_MOST_LINES]),
        *filter(None, (answer.coverage.sampling(), answer.coverage.cost())),
        f"{several(sum(counts.values()), 'call')} seen; steps sampled: {steps or 'none'}",
    ]
    for name, count in counts.items():
        lines.append(f"{count:>10,} {name.replace('_', ' ')}")
        causes = list(summary.reasons.get(name, {}).items())
        lines += [f"{'':>10}   {number:,}: {cause}" for cause, number in causes[:_MOST_LINES]]
        lines += _more(len(causes), " " * 13)
    if partly := sum(summary.partly_checked.values()):
        lines.append(f"{partly:>10,} of those checked only in part, for their size")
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


def _advice(finding: Finding, folder: Path, prefix: str) -> list[str]:
    lines = [f"  diagnosis: {finding.diagnosis}"] if finding.diagnosis else []
    lines += [f"  {remark}" for remark in finding.remarks()]
    if finding.reproducer:
        path = folder / finding.reproducer.removeprefix(prefix)
        lines.append(f"  reproduce it: {wording.reproduce_command(str(path), finding.repeat)}")
    elif finding.no_reproducer:
        lines.append(f"  no reproducer: {printable(finding.no_reproducer)}")
    if finding.status == "error" and (flag := wording.fallback_flag(finding.operator)):
        lines.append(f"  go round it: run the job under probe-agent {flag}")
    return lines + [f"  {n:,} not saved: {printable(why)}" for why, n in finding.unsaved.items()]


def _where(failures: Failures) -> str:
    parts = (f"step {failures.example_step}", failures.api, failures.module, failures.source)
    return printable(", ".join(filter(None, parts)))


def _more(total: int, indent: str) -> list[str]:
    rest = total - _MOST_LINES
    return [f"{indent}and {rest} more in summary.json"] if rest > 0 else []
