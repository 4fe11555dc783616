"""A process's part in the check of its job's workers, as their head or as one below it.

A worker never waits for its own verdicts, since its parent may be waiting for it. The head does.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from functools import cache
from multiprocessing.util import Finalize
from typing import Any, ClassVar

from probe_agent.online.findings_log import ServerFeedback
from probe_agent.online.sidecar_client import DRAIN_SECONDS
from probe_agent.online.worker_files import Entry, Mark, Outcome, Stream, WorkerFiles, runs
from probe_agent.runtime import lineage, spawning
from probe_agent.runtime.job_errors import pass_on_if_the_jobs
from probe_agent.runtime.lineage import Role
from probe_agent.runtime.patches import Function, Patch
from probe_agent.settings import Settings

_POLL_SECONDS = 0.05
_IDLE_SECONDS = 1e-4  # Less than any task takes.
_CONNECTIONS = ("multiprocessing.connection", "multiprocess.connection")


class Workers:
    """The workers of one head. A forked child inherits this, and a spawned one is handed it."""

    current: ClassVar[Workers | None] = None
    _outlived: ClassVar[list[int]] = []  # Workers of earlier blocks, as in a pool that is kept.

    def __init__(self, settings: Settings, head: int, in_block: bool, framework: str = "") -> None:
        """`framework` is that of a block."""
        self.head, self.in_block = head, in_block
        self.before_child: Callable[[], None] = lambda: None  # It contains its own errors.
        self.started_in = 0  # A child that has itself started the head's debugger.
        self._arguments = settings.to_json(), head, in_block, framework
        self._files = WorkerFiles(settings)
        self._entered = 0  # The process that has made its entry.
        self._flush: Callable[[], None] = lambda: None
        self._outer: Workers | None = None
        self._outcomes: list[Outcome] | None = None  # Once the block has ended.
        self._earlier = {worker: _cpu_seconds(worker) for worker in Workers._outlived}

    def install(self) -> None:
        """Make these the workers that this process's children join."""
        if Workers.current is not self:
            self._outer = Workers.current
            _set_current(self)

    def remove(self) -> None:
        if Workers.current is self:
            _set_current(self._outer)

    @property
    def is_head(self) -> bool:
        return self.head == os.getpid()

    @property
    def any_came(self) -> bool:
        return self._files.exists

    # In a worker.

    @property
    def has_ended(self) -> bool:
        """Whether the head has left its block."""
        return self.in_block and not self._files.has(self.head, Mark.OPEN)

    @property
    def is_paused(self) -> bool:
        return self.in_block and not self.started_in and self._files.has(self.head, Mark.PAUSED)

    @property
    def was_dismissed(self) -> bool:
        return lineage.role() is not Role.NUMBERED and self._files.was_dismissed(os.getpid())

    @property
    def is_orphaned(self) -> bool:
        """Whether its parent has died. One that exits in good order first joins its children."""
        return (parent := lineage.parent()) is not None and not runs(parent)

    def enter(self, flush: Callable[[], None]) -> None:
        """Call this before a worker opens a stream. Raises OSError.

        `flush` is called whenever the worker may have done its last task.
        """
        self._flush = flush
        if self._entered != os.getpid():
            role, ray = lineage.role(), lineage.ray_worker()
            serves = role is Role.POOL_WORKER or lineage.is_daemon()
            self._files.enter(Entry(self.head, self.in_block, role is not Role.NUMBERED, serves))
            self._entered = os.getpid()
            if ray is not None:
                _follow_tasks(ray, self._files, self._flush_here)
            for name in _CONNECTIONS:
                for method in ("_send_bytes", "_recv_bytes") if name in sys.modules else ():
                    Patch(sys.modules[name].Connection, method, self._flushing).apply()

    def _flushing(self, original: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            self._flush_here()
            return original(*args, **kwargs)

        return call

    def _flush_here(self) -> None:
        # Any other thread may be a queue's own, which knows nothing of the device.
        if self._entered == os.getpid() and threading.current_thread() is threading.main_thread():
            self._flush()

    def note_stream(self, sidecar: int) -> None:
        """Raises OSError."""
        if self._entered == os.getpid():
            self._files.stream(self.head, os.getpid(), sidecar).path.touch(0o600)

    def wait_for_room(self) -> None:
        """Hold up a worker's end while workers come faster than their sidecars can finish."""
        _wait(lambda: self._files.left_behind() if self._files.is_crowded else [])

    # In the head.

    def wait_at_exit(self) -> None:
        """Wait for the sidecars of workers, after `multiprocessing` has ended its daemons."""
        Finalize(None, _wait, (self._files.left_behind,), exitpriority=-1)

    def open_block(self, paused: bool, sidecar: int | None) -> None:
        """Let children join. `sidecar` is the head's own, if it has one yet. Raises OSError."""
        if self._entered != os.getpid():
            self._files.enter(Entry(self.head, in_block=True))
            self._entered = os.getpid()
            self.set_paused(paused)
            self._files.set(self.head, Mark.OPEN)
            if sidecar is not None:
                self.note_stream(sidecar)

    def set_paused(self, paused: bool) -> None:
        if self._entered == os.getpid():
            self._files.set(self.head, Mark.PAUSED, paused)

    @property
    def earlier_ones_worked(self) -> bool:
        """Whether a worker whose check ended with an earlier block has been busy in this one."""
        times = ((_cpu_seconds(worker), before) for worker, before in self._earlier.items())
        return any(now - before > _IDLE_SECONDS for now, before in times if before)

    def end_block(self) -> None:
        """End the workers' streams, and wait for their verdicts."""
        self._files.set(self.head, Mark.OPEN, False)
        _wait(lambda: [s for s in self._streams() if s.process != self.head and s.is_under_way])

    def collect(self) -> None:
        """Keep what the block's sidecars have left, and remove its files."""
        if self._outcomes is None:
            streams = self._streams()
            self._outcomes = self._read_outcomes()
            self._files.forget([self.head, *(stream.process for stream in streams)])
            self._files.remove_if_empty()
            workers = {*Workers._outlived, *(stream.process for stream in streams)} - {self.head}
            Workers._outlived = list(filter(runs, workers))

    def feedback(self, own: ServerFeedback) -> ServerFeedback:
        """Return the feedback of the whole block, given that of the head."""
        outcomes = self._read_outcomes() if self._outcomes is None else self._outcomes
        if not outcomes:
            return own
        heard = [
            f for each in (own.findings, *(o.findings for o in outcomes)) for f in each.values()
        ]
        heard.sort(key=lambda finding: (finding["status"] == "error", finding["count"]))
        complete = any(o.checked for o in outcomes) and not any(o.has_gap for o in outcomes)
        return ServerFeedback({finding["operator"]: finding for finding in heard}, complete)

    def _streams(self) -> list[Stream]:
        return [stream for stream in self._files.streams() if stream.head == self.head]

    def _read_outcomes(self) -> list[Outcome]:
        """Return none if the head is the only rank."""
        streams = self._streams()
        alone = all(stream.process == self.head for stream in streams)
        return [] if alone else [stream.outcome for stream in streams]

    def _announce_child(self) -> tuple[object, ...]:
        self.before_child()
        return self._arguments


def _set_current(workers: Workers | None) -> None:
    Workers.current = workers
    _watch_forks()
    spawning.call_in_children("join_workers", workers._announce_child if workers else None)
    _KILL.apply() if workers else _KILL.undo()


@cache
def _watch_forks() -> None:
    def before() -> None:
        if Workers.current is not None:
            Workers.current._announce_child()

    os.register_at_fork(before=before)


def _marking_termination(original: Function) -> Function:
    def kill(process: int, number: int, /) -> None:
        workers = Workers.current
        ends_another = number == signal.SIGTERM and process != os.getpid()
        if workers is None or not (ends_another and runs(process)):  # It may have crashed.
            original(process, number)
            return
        workers._files.set(process, Mark.TERMINATED)
        original(process, number)
        workers._files.set(process, Mark.TERMINATED)  # It may have made its entry in between.

    return kill


_KILL = Patch(os, "kill", _marking_termination)


def _follow_tasks(worker: Any, files: WorkerFiles, flush: Callable[[], None]) -> None:
    """Mark a worker of Ray's between its tasks, since Ray ends it by SIGKILL or from C++."""
    process, lock, running = os.getpid(), threading.Lock(), 1  # This is called from a task.

    def counting(change: int) -> Callable[[Function], Function]:
        def wrap(original: Function) -> Function:
            def call(*args: Any, **kwargs: Any) -> Any:
                nonlocal running
                flush()
                with lock:
                    running = max(running + change, 0)
                    files.set(process, Mark.IDLE, not running)
                return original(*args, **kwargs)

            return call

        return wrap

    Patch(worker, "record_task_log_start", counting(1)).apply()
    Patch(worker, "record_task_log_end", counting(-1)).apply()


def _cpu_seconds(process: int) -> float:
    """Return 0 for a process that has gone."""
    try:
        return time.clock_gettime(~process << 3 | 2)  # Linux's id of a process's CPU clock.
    except OSError:
        return 0.0


def _wait(find: Callable[[], list[Stream]]) -> None:
    """Wait until `find` finds no stream whose sidecar is well. Ctrl-C stops waiting."""
    with contextlib.suppress(KeyboardInterrupt):
        while any(map(_is_well, find())):
            time.sleep(_POLL_SECONDS)


def _is_well(stream: Stream) -> bool:
    try:
        return time.time() - stream.path.stat().st_mtime < DRAIN_SECONDS
    except OSError as error:
        pass_on_if_the_jobs(error)
        return False
