"""The job's handle on its sidecar, the process that owns the disk, TLS and gRPC."""

import contextlib
import json
import os
import socket
import sys
import threading
import time
from collections import deque
from pathlib import Path
from typing import Any

from probe_agent.online import ring
from probe_agent.online.findings_log import FindingsLog
from probe_agent.runtime import identity, lineage, log
from probe_agent.runtime.detached import Detached, JobProcess
from probe_agent.runtime.folders import IMPORT_ROOTS
from probe_agent.runtime.job_errors import pass_on_if_the_jobs
from probe_agent.runtime.lineage import Role
from probe_agent.settings import Settings
from probe_proto import codec, host, spool, stream
from probe_proto.call import Buffer, Call
from probe_proto.errors import UsageError
from probe_proto.messages import VERSION

# How long the job's exit waits while delivery makes no progress, whatever state the sidecar is in.
DRAIN_SECONDS = 28.0
# Its own session comes first: Ctrl-C is for the job, and the sidecar then drains.
_START = (
    "import os, sys; os.setsid(); sys.path += sys.argv[1:3]; "
    "from probe_agent.sidecar.main import main; main(sys.argv[3], *map(int, sys.argv[4:]))"
)


class SidecarClient(ring.Writer):
    """The job's end of the ring, with the sidecar process of one start of one rank.

    Any thread may write, which raises `ring.SidecarGone`. Making one raises UsageError if a limit
    of the host's is in the way.
    """

    def __init__(self, settings: Settings, rank: int, framework: str, world_size: int = 0) -> None:
        self._rank = rank
        self._lock = threading.RLock()  # Backward may run on several threads.
        self._queue: deque[tuple[list[Buffer], ring.Flag]] = deque()
        self._marks: deque[tuple[int, float]] = deque(maxlen=1000)
        self._writing = self._killed = False
        self._beat, self._beat_at = 0, 0.0
        start = identity.new_id()
        self._spool = Path(settings.spool, f"rank{rank}-{start}")
        arguments = {
            "settings": settings.to_json(),
            "hello": _hello(settings, rank, start, framework, world_size),
            "folder": self._spool.name,
            "process": os.getpid(),  # For the process list, where nothing else shows whose it is.
        }
        try:
            self._start(json.dumps(arguments))
        except (MemoryError, OSError) as error:
            pass_on_if_the_jobs(error)
            if remedy := host.limit_behind(error):
                raise UsageError(f"the sidecar process cannot start: {remedy}") from None
            raise

    def _start(self, arguments: str) -> None:
        self.findings = FindingsLog()
        with contextlib.ExitStack() as handed, contextlib.ExitStack() as on_failure:
            ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            on_failure.enter_context(ours)
            handed.enter_context(theirs)
            ours.settimeout(None)  # The job may have set a default, which would make sends wait.
            handed.callback(os.close, memory := ring.new_memory())
            handed.callback(os.close, job := JobProcess.describe())
            super().__init__(memory, ours)
            self.process = Detached(
                [sys.executable, "-c", _START, *IMPORT_ROOTS, arguments],
                (memory, theirs.fileno(), self.findings.descriptor, job),
            )
            on_failure.pop_all()

    def send(self, call: Call) -> int:
        """Send a call, and return the size of its record."""
        record = stream.frame(*codec.encode(call))
        self._enqueue(record, ring.Flag.CALL)
        return sum(map(len, record))

    @property
    def lag(self) -> float:
        """For how many seconds the server has owed an answer to what came before a `mark`."""
        acknowledged = self.written - self.in_flight
        while self._marks and self._marks[0][0] <= acknowledged:
            self._marks.popleft()
        return time.monotonic() - self._marks[0][1] if self._marks else 0.0

    def mark(self) -> None:
        if not self.lag or time.monotonic() - self._marks[-1][1] > 1:
            self._marks.append((self.written, time.monotonic()))

    def end_step(self, step: int) -> None:
        self._enqueue(stream.step_end(step, self.tally()), ring.Flag(0))

    def note_gap(self, reason: str) -> None:
        self._enqueue(stream.gap(reason), ring.Flag.GAP)

    def finish(
        self, problem: str = "", withdrawn: bool = False, may_return: bool = False, command: int = 0
    ) -> None:
        """End the stream. The sidecar goes on delivering while the job does.

        `command` is the id of a process whose end the server is to wait for.
        """
        ending = {"problem": problem[:2000], "withdrawn": withdrawn, "may_return": may_return}
        ending["command"] = command
        with self._lock:
            try:
                self.control(json.dumps(ending))
            except ring.SidecarGone:
                self._end_sidecar()  # It has had its time, so `drain` must not wait again.
                raise

    def kill(self) -> None:
        """End a sidecar that has failed. The caller says so."""
        self._killed = True
        self._end_sidecar()

    def hang_up(self) -> None:
        """Start the wait that `drain` completes, so that several can run side by side."""
        if not self._beat_at:
            self._beat, self._beat_at = self.beat, time.monotonic()
            super().hang_up()

    def drain(self) -> None:
        """Wait for the sidecar while delivery makes progress. Ctrl-C stops waiting."""
        self.hang_up()
        try:
            ended = self._wait()
        except KeyboardInterrupt:
            return
        if self.gave_up:
            return
        if not self._killed:
            fate = f"has not moved for {DRAIN_SECONDS:.0f} s"
            if ended:
                fate = f"has died{host.suspected_limits()}"
            log.say(f"the last calls are lost: the sidecar process {fate}", self._rank)
            self.kill()
        if os.path.exists(self._spool / spool.MANIFEST):
            log.say(
                f"the calls that had reached the spool are kept in {self._spool.parent}, which "
                "`probe-server --nfs-path` can check later",
                self._rank,
            )

    def _end_sidecar(self) -> None:
        if not self.gave_up:  # Or it may be writing the spool.
            self.process.kill()

    def _wait(self) -> bool:
        while time.monotonic() - self._beat_at < DRAIN_SECONDS:
            if self.process.wait(0.1):
                return True
            if self._beat != (beat := self.beat):
                self._beat, self._beat_at = beat, time.monotonic()
        return False

    def _enqueue(self, record: list[Buffer], flags: ring.Flag) -> None:
        """Write a record. One from a signal handler or a finalizer that interrupts this waits."""
        with self._lock:
            if self._writing:  # Its bytes may be only borrowed.
                record = [bytes(buffer) for buffer in record]
            self._queue.append((record, flags))
            while self._queue and not self._writing:
                try:
                    self._writing = True
                    if self._queue:
                        self.put(*self._queue.popleft())
                finally:
                    self._writing = False


def _hello(
    settings: Settings, rank: int, start: str, framework: str, world_size: int
) -> dict[str, Any]:
    """Return the fields of the `Hello` with which a start of a rank introduces itself."""
    job = identity.find_job(settings.job_id, settings.launch_id)
    is_guessed = lineage.role() is not Role.MAIN and not world_size
    return {
        "version": VERSION,
        "job": job.name,
        "job_is_shared": job.shared,
        "launch": settings.launch_id,
        "rank": rank,
        "rank_is_exclusive": not (settings.job_id or is_guessed),
        "world_size": world_size,
        "start": start,
        "framework": framework,
        "wants_verdicts": settings.wants_verdicts,
        "ranks": str(settings.ranks) if settings.ranks.ranges else "",
        "steps": str(settings.steps) if settings.steps.ranges else "",
        "coverage": settings.coverage,
        "budget": settings.budget,
    }
