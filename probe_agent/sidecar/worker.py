"""What a sidecar does differently for a worker, and for a head that has workers."""

import contextlib
import json
import os
from collections.abc import Mapping

from probe_agent.online import worker_files
from probe_agent.online.worker_files import Entry, Mark, Outcome, Stream, WorkerFiles
from probe_agent.runtime import identity, log
from probe_agent.settings import Settings

_OUTLIVED = (
    "a child process that runs a model went on after the agent's block; "
    "to check all of it, join it inside the block"
)
_PULSING = "pulsing"  # The server has been told to wait for the launcher's command.


class Worker:
    """The sidecar's view of its process as one of several. For any other it changes nothing."""

    def __init__(self, settings: Settings, process: int) -> None:
        self._files = WorkerFiles(settings)
        self._process = process
        self._found: Entry | None = None
        self._posted: Mapping[str, str] = {}
        self._cut_off = False

    @property
    def _entry(self) -> Entry | None:
        """A head makes its entry only with its first child."""
        self._found = self._found or self._files.entry(self._process)
        return self._found

    @property
    def _stream(self) -> Stream | None:
        entry = self._entry
        return entry and self._files.stream(entry.head, self._process, os.getpid())

    def is_cut_off(self) -> bool:
        """Whether the process is a worker whose head has left its block."""
        if (entry := self._entry) and entry.in_block and entry.head != self._process:
            self._cut_off |= not self._files.has(entry.head, Mark.OPEN)
        return self._cut_off

    def is_awaited(self, in_trouble: bool) -> bool:
        """Whether delivery may take its time, though the process has ended."""
        if (entry := self._entry) is None or not worker_files.runs(entry.head):
            return False
        return not (in_trouble and self._files.is_crowded)

    @property
    def was_stopped(self) -> bool:
        """Whether the job itself has ended the process, or its check."""
        return self._cut_off or self._was_dismissed

    @property
    def _was_dismissed(self) -> bool:
        entry = self._entry
        return bool(entry and entry.may_be_terminated and self._files.was_dismissed(self._process))

    def problem(self, runs: bool) -> str:
        """Return why a stream that the process did not end is incomplete, if it is."""
        if self._was_dismissed:
            return ""
        if runs and self._cut_off and self._entry is not None:
            return "" if self._entry.serves else _OUTLIVED
        return "the process ended abruptly"

    def command(self) -> int:
        """Return the launcher's process if the server is to wait for it, or else 0.

        Streams arrive in any order, so each asks until one has been heard.
        """
        in_block = self._entry is not None and self._entry.in_block
        if in_block or not self._files.exists or log.is_marked(_PULSING):
            return 0
        return identity.launchers_command()

    def report(self, findings: Mapping[str, str]) -> None:
        """Show the head that delivery goes on, and any news."""
        if (stream := self._stream) is not None:
            with contextlib.suppress(OSError):
                os.utime(stream.path)
                if findings and findings is not self._posted:
                    self._posted = findings
                    stream.post(Outcome(_parsed(findings)))

    def leave(
        self, findings: Mapping[str, str], checked: bool, has_gap: bool, pulses: bool
    ) -> None:
        """Tell the head how the stream has ended, or tidy up if none is going to ask."""
        if pulses:
            log.mark(_PULSING)
            log.mark(log.HEARTBEAT)
        if (entry := self._entry) is None or (stream := self._stream) is None:
            return
        with contextlib.suppress(OSError):
            if entry.in_block and worker_files.runs(entry.head):
                stream.post(Outcome(_parsed(findings), checked, has_gap, final=True))
                return
            stream.path.unlink()
        if not worker_files.runs(self._process):
            self._files.forget([self._process])
        if entry.in_block:
            self._files.remove_if_empty()


def _parsed(findings: Mapping[str, str]) -> dict[str, dict[str, object]]:
    return {key: json.loads(text) for key, text in findings.items()}
