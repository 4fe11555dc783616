"""The file of `--report`: what the doctor saw, with nothing that tells of the site."""

import getpass
import json
import os
import platform
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from probe_agent.doctor.record import Record
from probe_proto.errors import UsageError

FORMAT = 1
# Free text comes from the device and the server, whose failures may name these.
_PRIVATE = {
    "<path>": r"(?<![\w)\]])(?:~|\.\.?)?/[^\s'\"]+|\b[\w.-]+(?:/[\w.-]+){2,}",
    "<address>": r"\b\d{1,3}(?:\.\d{1,3}){3}\b(?::\d+)?|\b0x[0-9a-fA-F]{6,}\b"
    r"|(?<![\w:])(?=[0-9a-fA-F:]*::|(?:[0-9a-fA-F]+:){5})[0-9a-fA-F:]{3,}(?![\w:])",
}


@dataclass
class Report:
    """The doctor fills it as it goes, so a run that stops early has one too."""

    versions: dict[str, str] = field(default_factory=dict)
    stage: str = "versions"  # The last that was begun.
    server: str = ""  # Its name, to be kept out of the file. Empty for the doctor's own.
    unit: str = "kernel"
    record: Record = field(default_factory=Record)
    heard: Mapping[str, Any] = field(default_factory=dict)

    def write(self, path: Path, status: int) -> None:
        _write(path, json.dumps(self._contents(status), indent=1) + "\n")

    def _contents(self, status: int) -> dict[str, Any]:
        record, device, heard = self.record, self.record.device, self.heard
        exercises = [
            {
                "exercise": run.exercise,
                "dtype": run.dtype,
                "outcome": run.outcome.value,
                "cause": self._public(run.cause),
                "verdicts": self._verdicts(step),
            }
            for step, run in enumerate(record.runs)
        ]
        return {
            "format": FORMAT,
            "exit_status": status,
            "stage": self.stage,
            "problem": self._public(record.problem),
            "versions": {**self.versions, **(device.versions if device else {})},
            "machine": platform.machine(),
            "own_server": not self.server,
            "unit": self.unit,
            "device": device and device.type,
            "chip": device and device.chip,
            "switches": device.switches if device else {},
            "counts": heard.get("counts"),
            "complete": heard.get("complete", False),
            **{
                key: {name: self._public(text) for name, text in heard.get(key, {}).items()}
                for key in ("errors", "warnings")
            },
            "exercises": exercises,
            "schemas": dict(sorted(record.schemas.items())),
        }

    def _verdicts(self, step: int) -> list[dict[str, Any]]:
        keys = ("operator", "output", "dtype", "status", "error_to_allowed", "calls")
        entries = [entry for entry in self.heard.get("verdicts", ()) if entry["step"] == step]
        return [
            {**{key: entry[key] for key in keys}, "message": self._public(entry["message"])}
            for entry in sorted(entries, key=lambda entry: (entry["operator"], entry["output"]))
        ]

    def _public(self, text: str) -> str:
        for replacement, pattern in _PRIVATE.items():
            text = re.sub(pattern, replacement, text)
        names = {self.server, platform.node(), platform.node().partition(".")[0]}
        with suppress(KeyError, OSError):  # A container's user may have no name.
            names.add(getpass.getuser())
        for name in sorted(filter(None, names), key=len, reverse=True):
            text = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", "<name>", text)
        return text


def require_writable(name: str) -> Path:
    """Find out before the run, and leave an earlier report as it is."""
    path = Path(name).expanduser()
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UsageError(
            f"--report: cannot write {path}; name a file in a folder that you can write"
        )
    return path


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text)
    except OSError as error:
        raise UsageError(
            f"--report: cannot write {path}: {error.strerror}; choose another place"
        ) from None
