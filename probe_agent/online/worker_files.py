"""The files by which a process, its workers and their sidecars know of each other.

A worker is a child process that has become a rank. Its head is the process that waits for its
calls to be judged: the one that has the `with` block or the debugger, or else the launched script.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

from probe_agent.runtime import detached
from probe_agent.settings import Settings
from probe_proto.files import write_atomically

# So many sidecars may outlast their workers. Each has a ring, and a backlog in memory.
_MOST_LEFT_BEHIND = 16


class Mark(Enum):
    """A fact about a process, as an empty file."""

    OPEN = "open"  # A head is inside its block.
    PAUSED = "paused"  # A head's debugger is stopped.
    TERMINATED = "terminated"  # Another process of the job has sent it SIGTERM.
    IDLE = "idle"  # A worker of Ray's is between tasks.


class Entry(NamedTuple):
    """What a process tells its sidecar."""

    head: int
    in_block: bool
    may_be_terminated: bool = False  # Not so a rank of `mp.spawn`, whose peer has then failed.
    serves: bool = False  # It waits for work until it is ended, as a daemon or in a pool.


class Outcome(NamedTuple):
    """What the sidecar of a stream in a block has heard."""

    findings: dict[str, dict[str, Any]]
    checked: bool = False
    has_gap: bool = True
    final: bool = False


class Stream(NamedTuple):
    """A stream of a process that has an `Entry`. Its file changes while its sidecar is well."""

    path: Path
    head: int
    process: int
    sidecar: int

    @property
    def outcome(self) -> Outcome:
        try:
            return Outcome(*json.loads(self.path.read_bytes()))
        except (OSError, ValueError):
            return Outcome({})

    def post(self, outcome: Outcome) -> None:
        write_atomically(self.path, json.dumps(outcome).encode(), mode=0o600)

    @property
    def is_under_way(self) -> bool:
        try:  # The id may be another program's by now. While one is loading, it has no name.
            program = Path(f"/proc/{self.sidecar}/cmdline").read_bytes()
        except OSError:
            return False
        is_sidecar = b"probe_agent.sidecar.main" in program if program else runs(self.sidecar)
        return is_sidecar and self.path.exists() and not self.outcome.final


class WorkerFiles:
    """The folder of one launch or block, which is made when it is first needed."""

    def __init__(self, settings: Settings) -> None:
        self._folder = Path(settings.common_folder, f"probe-workers-{settings.launch_id}")

    @property
    def exists(self) -> bool:
        return os.path.isdir(self._folder)

    def has(self, process: int, mark: Mark) -> bool:
        return os.path.exists(f"{self._folder}/{process}.{mark.value}")

    def set(self, process: int, mark: Mark, holds: bool = True) -> None:
        """Do nothing if there is no folder."""
        path = self._folder / f"{process}.{mark.value}"
        with contextlib.suppress(OSError):
            path.touch(0o600) if holds else path.unlink()

    def enter(self, entry: Entry) -> None:
        """Describe this process. Raises OSError."""
        self._folder.mkdir(0o700, exist_ok=True)
        for mark in Mark.TERMINATED, Mark.IDLE:  # Of an earlier process with this id.
            self.set(os.getpid(), mark, False)
        write_atomically(self._folder / f"{os.getpid()}.entry", json.dumps(entry).encode())

    def entry(self, process: int) -> Entry | None:
        try:
            return Entry(*json.loads((self._folder / f"{process}.entry").read_bytes()))
        except (OSError, ValueError):
            return None

    def was_dismissed(self, process: int) -> bool:
        """Whether the job has no more use for it, so that however it ends is a regular end."""
        return self.has(process, Mark.TERMINATED) or self.has(process, Mark.IDLE)

    def stream(self, head: int, process: int, sidecar: int) -> Stream:
        return Stream(self._folder / f"{head}.{process}.{sidecar}.stream", head, process, sidecar)

    def streams(self) -> Iterator[Stream]:
        for name in self._names():
            if name.endswith(".stream"):
                yield self.stream(*map(int, name.split(".")[:3]))

    def left_behind(self) -> list[Stream]:
        """Return the streams that are under way, though their processes have ended."""
        return [s for s in self.streams() if not runs(s.process) and s.is_under_way]

    @property
    def is_crowded(self) -> bool:
        return len(self.left_behind()) >= _MOST_LEFT_BEHIND

    def forget(self, processes: list[int]) -> None:
        """Remove the files of `processes`, and the marks of all that have ended without entry."""
        for name in self._names():
            number, _, kind = name.partition(".")
            if number.isdecimal() and (
                int(number) in processes
                or (kind == Mark.TERMINATED.value and not self.entry(int(number)))
            ):
                with contextlib.suppress(OSError):
                    (self._folder / name).unlink()

    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            self._folder.rmdir()

    def _names(self) -> list[str]:
        try:
            return os.listdir(self._folder)
        except OSError:
            return []


def runs(process: int) -> bool:
    try:
        folder = os.open(f"/proc/{process}", os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        return False
    try:
        return detached.JobProcess(folder).runs()
    finally:
        os.close(folder)
