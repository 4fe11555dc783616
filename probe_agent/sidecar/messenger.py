"""Passes the server's findings on to the job: a line in its log, and a posting on its board."""

import contextlib
import hashlib
import json
from collections.abc import Mapping
from typing import Any

from probe_agent import board, notices


class Messenger:
    def __init__(self, descriptor: int, rank: int) -> None:
        self.errors: dict[str, str] = {}  # Each operator's first.
        self.warnings: dict[str, str] = {}  # Of the operators that have no error.
        self._descriptor = descriptor
        self._rank = rank
        self._passed_on: Mapping[str, str] = {}

    def pass_on(self, findings: Mapping[str, str], complete: bool = False) -> None:
        """`findings` are all that were heard, as JSON by operator."""
        fresh = {k: json.loads(v) for k, v in findings.items() if self._passed_on.get(k) != v}
        self._passed_on = findings
        for operator, finding in fresh.items():
            if finding["status"] == "warning":
                self.warnings[operator] = finding["message"]
            elif finding["status"] == "error" and operator not in self.errors:
                self.warnings.pop(operator, None)
                self.errors[operator] = finding["message"]
                topic = f"error-{hashlib.sha256(operator.encode()).hexdigest()}"
                notices.say_once(topic, _line(finding), self._rank)
        if fresh or complete:
            with contextlib.suppress(OSError):
                board.post(self._descriptor, fresh, complete)


def _line(finding: Mapping[str, Any]) -> str:
    place = (f"step {finding['first_step']}", finding["module"], finding["source"])
    what = finding["diagnosis"] or finding["message"]
    text = f"error in {finding['operator']} ({', '.join(filter(None, place))}): {what}"
    return "".join(character if character.isprintable() else "?" for character in text)
