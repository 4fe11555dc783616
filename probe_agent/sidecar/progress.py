"""What the sidecar learns from the server: how delivery is getting on, and the findings."""

import contextlib
import hashlib
import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from probe_agent.online import findings_log
from probe_agent.runtime import log
from probe_proto.capabilities import Capabilities

# Work on one call counts as progress for this long, so a server that dies at the same call again
# and again cannot hold the job.
_LONGEST_CALL_SECONDS = 600.0


class Diagnosis(NamedTuple):
    """The cause of a failure to deliver, in words for the user."""

    text: str
    certain: bool  # True if waiting cannot help.


@dataclass
class Progress:
    """The state of delivery. A transport writes it, and the sidecar's main thread reads it."""

    advanced: float = field(default_factory=time.monotonic)
    acknowledged: float = field(default_factory=time.monotonic)
    trouble: Diagnosis | None = None
    counts: dict[str, int] = field(default_factory=dict)
    findings: dict[str, str] = field(default_factory=dict)  # As JSON. Replaced, never changed.
    capabilities: Capabilities | None = None  # Of the server that is connected.
    suspects: Sequence[str] = ()
    gaps: list[str] = field(default_factory=list)
    verdicts: list[str] = field(default_factory=list)  # As JSON, if they were asked for.

    def advance(self) -> None:
        """Note that more was acknowledged, or that nothing waits."""
        self.advanced = self.acknowledged = time.monotonic()

    def work(self) -> None:
        """Note that the server is busy with a call of ours."""
        self.advanced = min(time.monotonic(), self.acknowledged + _LONGEST_CALL_SECONDS)


class FeedbackRelay:
    """The way of what the server says into the job's log and its `FindingsLog`."""

    def __init__(self, descriptor: int, rank: int) -> None:
        self.errors: dict[str, str] = {}  # Each operator's first.
        self.warnings: dict[str, str] = {}  # Of the operators that have no error.
        self._descriptor = descriptor
        self._rank = rank
        self._passed_on: Mapping[str, str] = {}
        self._capabilities: Capabilities | None = None
        self._suspects: Sequence[str] = ()

    def pass_on(self, progress: Progress, complete: bool = False) -> None:
        """Report what is new."""
        findings, capabilities, suspects = (
            progress.findings,
            progress.capabilities,
            progress.suspects,
        )
        with contextlib.suppress(OSError):
            if capabilities != self._capabilities:
                findings_log.post_capabilities(self._descriptor, capabilities)
            if suspects != self._suspects:
                findings_log.post_suspects(self._descriptor, suspects)
        texts = {key: text for key, text in findings.items() if self._passed_on.get(key) != text}
        self._passed_on, self._capabilities, self._suspects = findings, capabilities, suspects
        fresh = {operator: json.loads(text) for operator, text in texts.items()}
        for operator, finding in fresh.items():
            if finding["status"] == "warning":
                self.warnings[operator] = finding["message"]
            elif finding["status"] == "error" and operator not in self.errors:
                self.warnings.pop(operator, None)
                self.errors[operator] = finding["message"]
                topic = f"error-{hashlib.sha256(operator.encode()).hexdigest()}"
                log.say_once(topic, _line(finding), self._rank)
        if fresh or complete:
            with contextlib.suppress(OSError):
                findings_log.post(self._descriptor, fresh, complete)


def _line(finding: Mapping[str, Any]) -> str:
    place = (f"step {finding['first_step']}", finding["module"], finding["source"])
    what = finding["diagnosis"] or finding["message"]
    text = f"error in {finding['operator']} ({', '.join(filter(None, place))}): {what}"
    return "".join(character if character.isprintable() else "?" for character in text)
