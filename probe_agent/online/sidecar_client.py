"""The job's handle on its sidecar, the process that owns the disk, TLS and gRPC."""

import contextlib
import json
import os
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from probe_agent.online import ring
from probe_agent.online.findings_log import FindingsLog
from probe_agent.runtime import identity, lineage, log
from probe_agent.runtime.detached import Detached, JobProcess
from probe_agent.runtime.folders import IMPORT_ROOTS
from probe_agent.runtime.job_errors import pass_on_if_the_jobs, wait
from probe_agent.runtime.lineage import Role
from probe_agent.settings import Settings
from probe_proto import codec, host, spool, stream
from probe_proto.call import Buffer, Call
from probe_proto.errors import UsageError
from probe_proto.messages import VERSION, message

# How long the job's exit waits while delivery makes no progress, whatever state the sidecar is in.
DRAIN_SECONDS = 28.0
# How long the end of the stream waits for a device that delivers nothing, and in a job that failed.
DEVICE_SECONDS = 20.0
HURRIED_DEVICE_SECONDS = 3.0
_POLL_SECONDS = 0.0002
_VISIBLE_DEVICES = ("ASCEND_RT_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
# What may wait for a device or behind such a call, before the job has to wait too.
_MOST_WAITING_BYTES = 1 << 30
_MOST_PENDING_CALLS = 400  # Each holds events, of which a device may have few.
# Its own session comes first: Ctrl-C is for the job, and the sidecar then drains.
_START = (
    "import os, sys; os.setsid(); sys.path += sys.argv[1:3]; "
    "from probe_agent.sidecar.main import main; main(sys.argv[3], *map(int, sys.argv[4:]))"
)


class PendingCall(Protocol):
    """A call whose values are on their way from a device."""

    def has_arrived(self) -> bool:
        """Never waits. What it raises is the job's."""

    def call(self) -> Call | None:
        """Return it, once it has arrived, if it is to be sent. Its bytes last until `release`."""

    def release(self) -> None: ...


class _Waiting(NamedTuple):
    content: list[Buffer] | PendingCall
    flags: ring.Flag
    size: int


class SidecarClient(ring.Writer):
    """The job's end of the ring, with the sidecar process of one start of one rank.

    Any thread may write, which raises `ring.SidecarGone`. Making one raises UsageError if a limit
    of the host's is in the way. Records keep their order, so those behind a pending call wait here.
    """

    def __init__(
        self, settings: Settings, rank: int, framework: str, world_size: int = 0, since: float = 0.0
    ) -> None:
        """`since` is when the process began to check, on the wall clock."""
        self._rank, self._since = rank, since
        self._lock = threading.RLock()  # Backward may run on several threads.
        self._queue: deque[_Waiting] = deque()
        self._waiting_bytes = self._pending_calls = 0
        self._room_to_wait = _MOST_WAITING_BYTES
        self._stuck_on: _Waiting | None = None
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
        record = self._framed(call)
        self._enqueue(record, ring.Flag.CALL)
        return sum(map(len, record))

    def send_stored(self, header: bytes, parts: Sequence[int]) -> None:
        """Send a call whose buffers are in the store, at offsets and sizes that alternate."""
        start = stream.PREFIX.pack(len(header), sum(parts[1::2])) + header
        self._enqueue([start], ring.Flag.CALL, parts)

    def send_later(self, pending: PendingCall, size: int, room: int) -> None:
        """Give a call its place in the stream, which a later `poll` fills.

        It holds `size` bytes. While over `room` bytes are waiting, `has_room` says no.
        """
        with self._lock:
            self._room_to_wait = room
            self._pending_calls += 1
            self._hold(_Waiting(pending, ring.Flag.CALL, size))

    def poll(self, waits_for_ring: bool = False) -> bool:
        """Send the pending calls that have arrived, and return whether anything is left.

        This asks the device, so only a thread of the job's may call it.
        """
        if self._queue and self._lock.acquire(blocking=waits_for_ring):
            try:
                self._flush(polls=True, waits_for_ring=waits_for_ring)
            finally:
                self._lock.release()
        return bool(self._queue)

    def settle(self, seconds: float | None = None) -> None:
        """Wait for the pending calls. They are lost if none has come for `seconds`."""
        with self._lock:
            self._settle(lambda: bool(self._queue), seconds or DEVICE_SECONDS)

    def has_room(self, patience: float = 0.0) -> bool:
        """Whether the ring has room, and little enough is pending.

        Wait up to `patience` seconds for each, though not twice for a device that is stuck.
        """
        if self._queue and self._is_crowded() and self.poll():
            if patience and self._lock.acquire(timeout=patience):
                try:
                    if self._queue and self._queue[0] is not self._stuck_on:
                        self._wait_while(self._is_crowded, patience)
                finally:
                    self._lock.release()
            if self._is_crowded():
                return False
        return super().has_room(patience)

    @property
    def in_flight(self) -> int:
        return super().in_flight + self._waiting_bytes

    @property
    def lag(self) -> float:
        """For how many seconds the server has owed an answer to what came before a `mark`."""
        acknowledged = self.written - super().in_flight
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

    def send_watch(self, **fields: Any) -> None:
        """Send a `Watch` with these fields."""
        header = message("Record")(watch=fields).SerializeToString()
        self._enqueue(stream.frame(header, []), ring.Flag(0))

    def finish(
        self, problem: str = "", withdrawn: bool = False, may_return: bool = False, command: int = 0
    ) -> None:
        """End the stream. The sidecar goes on delivering while the job does.

        `command` is the id of a process whose end the server is to wait for. Pending calls are
        waited for, and those that do not arrive in time are lost.
        """
        ending = {"problem": problem[:2000], "withdrawn": withdrawn, "may_return": may_return}
        ending["command"] = command
        with self._lock:
            try:
                try:
                    self.settle(HURRIED_DEVICE_SECONDS if problem else None)
                except RuntimeError:  # A kernel's failure. A job that has failed has heard of it.
                    if not problem:
                        raise
                finally:
                    self.control(json.dumps(ending))
            except ring.SidecarGone:
                self._end_sidecar()  # It has had its time, so `drain` must not wait again.
                raise

    def close(self) -> None:
        """Let go without a word to the sidecar or the device, as a forked child must."""
        self._queue, self._waiting_bytes, self._pending_calls = deque(), 0, 0
        super().close()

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

    def _framed(self, call: Call) -> list[Buffer]:
        if call.part is not None:
            call = replace(call, since=self._since, sent_at=time.time())
        return stream.frame(*codec.encode(call))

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

    def _enqueue(self, record: list[Buffer], flags: ring.Flag, rest: Sequence[int] = ()) -> None:
        """Write a record. One from a signal handler or a finalizer that interrupts this waits."""
        with self._lock:
            if self._queue or self._writing:
                copy = b"".join([*record, *self._store.copies(rest)])  # They may be only borrowed.
                self._hold(_Waiting([copy], flags, len(copy)))
            else:
                try:
                    self._writing = True
                    self.put(record, flags, rest)
                finally:
                    self._writing = False
            if self._queue:
                self._flush()

    def _hold(self, waiting: _Waiting) -> None:
        self._waiting_bytes += waiting.size
        self._queue.append(waiting)
        if waiting.flags is ring.Flag.CALL and self._is_full():
            self._settle(self._is_full, DEVICE_SECONDS)

    def _is_crowded(self) -> bool:
        too_many = self._pending_calls > _MOST_PENDING_CALLS // 2
        return too_many or self._waiting_bytes > self._room_to_wait

    def _is_full(self) -> bool:
        return (
            self._pending_calls > _MOST_PENDING_CALLS or self._waiting_bytes > _MOST_WAITING_BYTES
        )

    def _flush(self, polls: bool = False, waits_for_ring: bool = False) -> None:
        """Write records from the front, up to a pending call that is not known to have arrived."""
        while self._queue and not self._writing:
            try:
                self._writing = True
                if not self._queue:  # A finalizer has just written them.
                    return
                content, flags, _ = self._queue[0]
                if not isinstance(content, list) and not (
                    polls and (waits_for_ring or super().has_room()) and self._arrived(content)
                ):
                    return
                self._remove(self._queue[0])
                if isinstance(content, list):
                    self.put(content, flags)
                else:
                    if (call := content.call()) is not None:
                        self.put(self._framed(call), flags)
                    content.release()
            finally:
                self._writing = False

    def _arrived(self, pending: PendingCall) -> bool:
        try:
            return pending.has_arrived()
        except RuntimeError:  # The device has failed, so the copies may not have run.
            self.drop_pending()
            raise

    def _wait_while(self, must_wait: Callable[[], bool], seconds: float) -> None:
        """Give up once nothing has come for `seconds`."""
        deadline = 0.0
        while not self._writing and self.poll(waits_for_ring=True) and must_wait():
            if self._queue[0] is not self._stuck_on or not deadline:
                self._stuck_on, deadline = self._queue[0], time.monotonic() + seconds
            if time.monotonic() > deadline:
                return
            wait(partial(time.sleep, _POLL_SECONDS))
        self._stuck_on = None

    def _settle(self, must_wait: Callable[[], bool], seconds: float) -> None:
        try:
            self._wait_while(must_wait, seconds)
        finally:
            if must_wait() and not self._writing:
                self.drop_pending()
            self._flush()

    def drop_pending(self) -> None:
        """They were counted as taken, so the server will count them as lost."""
        for waiting in list(self._queue):
            if not isinstance(waiting.content, list):
                self._remove(waiting)
        self._stuck_on = None

    def _remove(self, waiting: _Waiting) -> None:
        self._queue.remove(waiting)
        self._waiting_bytes -= waiting.size
        self._pending_calls -= not isinstance(waiting.content, list)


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
        "invocation": list(settings.invocation),
        "host": socket.gethostname(),
        "visible_devices": next(
            (f"{name}={os.environ[name]}" for name in _VISIBLE_DEVICES if name in os.environ), ""
        ),
    }
