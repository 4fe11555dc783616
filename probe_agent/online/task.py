"""The online check in a real process, which may fork, be cut short, or compute unseen."""

import os
import threading
import traceback
from collections.abc import Callable, Iterable
from enum import Enum, auto
from functools import partial
from typing import Any

from probe_agent.online import gaps
from probe_agent.online.checker import Checker
from probe_agent.online.findings_log import ServerFeedback
from probe_agent.online.sidecar_client import SidecarClient
from probe_agent.online.workers import Workers
from probe_agent.runtime import endings, lineage, log
from probe_agent.runtime.identity import Rank
from probe_agent.runtime.lifecycle import Lifecycle
from probe_agent.runtime.lineage import Role
from probe_agent.settings import Settings
from probe_proto.call import MINDSPORE

_OF_AN_EARLIER_BLOCK = (
    "a child process that runs a model was started in an earlier block, and is no longer checked; "
    "to check it, start it inside this block"
)


class ChildState(Enum):
    """What makes a child process a rank, unless a process group or a variable does."""

    UNTIL_TRAINING = auto()  # The first forward pass or update.
    UNTIL_MODEL_WORK = auto()  # Any function that only a model would call.
    RANK = auto()  # Any computing.


class OnlineTask(Checker):
    """A `Checker` that also watches its process, so that the answer tells what it has missed.

    Its `Lifecycle` reports the events. `follow_fork` is called in a forked child, to begin again
    there if it trains or serves.
    """

    def __init__(
        self,
        settings: Settings,
        framework: str,
        find_rank: Callable[[], Rank],
        lifecycle: Lifecycle[Any],
        follow_fork: Callable[[], None],
    ) -> None:
        super().__init__(settings, framework, find_rank)
        self.child_state = ChildState.UNTIL_TRAINING
        self.unseen: set[str] = set()  # The reasons that were noted in this step.
        self.last_gaps: Callable[[], Iterable[str]] = tuple  # Those that only the end shows.
        self._lifecycle = lifecycle
        self._follow_fork = follow_fork
        self._thread = threading.get_ident()
        self._joining = threading.RLock()
        self._hides_steps = ""  # The reason from another thread, where no steps are counted.
        self._read_failures: set[tuple[type, str, int | None]] = set()
        self._signals = endings.Signals()
        self._exit_status = endings.ExitStatus()
        self._immediate_exit = endings.before_immediate_exit(self._before_immediate_exit)
        self._cut_short = ""
        self._exits = self._left_to_parent = False
        self._workers: Workers | None = None
        self._package = "mindspore" if framework.startswith(MINDSPORE) else "torch"
        if settings.kernels and self._package != "torch":
            self.last_gaps = lambda: ["--kernel is only for PyTorch jobs, and was not followed"]

    # For the adapters and `Agent`. These contain our own errors.

    def adjust(self, changes: dict[str, object]) -> None:
        self._lifecycle.run_contained(partial(super().adjust, changes))
        self._lifecycle.refresh_hooks()

    def tick(self) -> bool:
        try:
            return super().tick()
        except Exception as error:
            self._lifecycle.fail(error)
            return True

    def note_unseen(self, reason: str) -> None:
        """Note a gap. Any thread may call this, and the process may have computed nothing else."""
        if reason in self.unseen or self._lifecycle.paused or self.over:
            return
        self.unseen.add(reason)
        if threading.get_ident() != self._thread:
            self._hides_steps = reason
        try:
            with self._joining:
                self._lifecycle.note_model()
                self.note_gap(reason)
        except Exception as error:
            self._lifecycle.fail(error)

    # Gaps.

    def note_unreadable(self, reason: gaps.Unreadable) -> None:
        """Make a failed read a gap. The first of each type from each line logs its traceback."""
        if not isinstance(reason, gaps.ReadFailed):
            return
        error = reason.error
        self.note_gap(
            f"the agent failed to read some calls with {type(error).__name__}; "
            "the job's log has the traceback"
        )
        lines = [(f.f_code.co_filename, at) for f, at in traceback.walk_tb(error.__traceback__)]
        if (kind := (type(error), *lines[-1])) not in self._read_failures:
            self._read_failures.add(kind)
            log.write_traceback(error)

    def begin_step(self, step: int) -> None:
        super().begin_step(step)
        self.unseen.clear()
        self._hides_steps = ""
        if (successor := self._successor) is not None:
            successor.step()

    def _end_last_step(self) -> None:
        for reason in self.last_gaps() if self.streams else ():
            self.note_gap(reason, in_any_step=True)
        super()._end_last_step()

    # Child processes.

    def join(self) -> None:
        with self._joining:
            super().join()
        if self.streams:
            self._signals.watch()

    def disown(self) -> None:
        self._joining = threading.RLock()  # In a forked child, no thread is left to release it.
        super().disown()

    def is_undecided(self, trains: bool) -> bool:
        if self.streams:
            return False
        if self.child_state is not ChildState.UNTIL_TRAINING:
            trains = self.child_state is ChildState.RANK or bool(self._gaps)
        if super().is_undecided(trains):
            return True
        if (workers := self._as_worker) is not None and workers.has_ended:
            self.disown()
        return workers is not None and (self.finished or workers.is_paused)

    def note_api_of_a_child(self, name: str) -> None:
        """Notice a model that has no modules."""
        if gaps.is_model_work(name):
            self.child_state = ChildState.RANK

    def note_pause(self) -> None:
        if (workers := self._of_block) is not None:
            workers.set_paused(True)
        elif (successor := self._successor) is not None:
            successor.pause()

    def note_resume(self) -> None:
        if (workers := self._of_block) is not None:
            workers.install()
            workers.set_paused(False)
        elif self._left_to_parent and Workers.current is not None:
            Workers.current.started_in = os.getpid()
            if Lifecycle.current is None:
                self.note_fork(was_running=True)
            elif (successor := self._successor) is not None:
                successor.resume()

    def note_fork(self, was_running: bool) -> None:
        self._left_to_parent, self._workers = was_running, None
        try:
            self.detach()
            if was_running:
                self._follow_fork()
        except Exception as error:
            gaps.leave_failure(self.settings, error)

    @property
    def block_feedback(self) -> ServerFeedback:
        """The `feedback` of this process and its workers together."""
        workers = self._of_block
        return workers.feedback(self.feedback) if workers else self.feedback

    @property
    def _of_block(self) -> Workers | None:
        """The workers of this task's own block or debugger."""
        return None if self._lifecycle.launched else self._workers

    @property
    def _as_worker(self) -> Workers | None:
        return self._workers if self._workers and not self._workers.is_head else None

    @property
    def _successor(self) -> Lifecycle[Any] | None:
        """What has begun in this task's place in a child, where the script still calls this one."""
        current = Lifecycle.current
        return current if self._left_to_parent and current and current.launched else None

    def _before_child(self) -> None:
        self._lifecycle.run_contained(self._await_workers)

    def _await_workers(self) -> None:
        if self.finished or self._workers is None or not self._workers.is_head:
            return
        self._signals.watch()  # If the job is told to stop, it may end its workers in good order.
        if (workers := self._of_block) is not None:
            with self._joining:
                if not self._lifecycle.paused:  # The open stream keeps the job open on the server.
                    self.join()
                sidecar = self._sidecar.process.pid if self._sidecar else None
                workers.open_block(self._lifecycle.paused, sidecar)

    def _flush(self) -> None:
        """Send the calls whose copies have come from the device since the worker's last call."""
        try:
            if self._sidecar is not None:
                self._sidecar.poll(waits_for_ring=True)
                self.watch.poll()
        except Exception as error:
            self._lifecycle.fail(error)

    def _open_stream(self) -> SidecarClient:
        if self._as_worker is not None:
            self._as_worker.enter(self._flush)
        sidecar = super()._open_stream()
        if self._workers is not None:
            self._workers.note_stream(sidecar.process.pid)
        return sidecar

    # The end of the process.

    def attach(self) -> None:
        self._exit_status.watch()
        if lineage.role() is not Role.MAIN:
            self._immediate_exit.apply()
        if not self._lifecycle.launched:
            Workers(self.settings, os.getpid(), True, self._package).install()
        if (workers := Workers.current) is not None:
            self._workers, workers.before_child = workers, self._before_child

    def detach(self) -> None:
        self._signals.remove()
        self._exit_status.remove()
        self._immediate_exit.undo()
        if (workers := self._of_block) is not None:
            workers.remove()
            workers.collect()

    def note_ending(self, error: BaseException | None) -> None:
        """Note the exception that ends the checked code, if one does, before the task is closed."""
        self._cut_short = endings.describe(error)

    def note_exit(self) -> None:
        self._cut_short, self._exits = self._exit_status.describe(), self._lifecycle.launched

    def finish(self, withdrawn: bool = False) -> None:
        if (workers := self._of_block) is not None:
            workers.end_block()
            if workers.earlier_ones_worked:
                self.note_gap(_OF_AN_EARLIER_BLOCK, in_any_step=True)
        if withdrawn:
            self._finish(withdrawn=True)
            return
        if self._hides_steps:  # The chosen steps may have passed there.
            self.note_gap(self._hides_steps, in_any_step=True)
        cut_short = self._signals.describe() or self._cut_short
        if (worker := self._as_worker) is not None:
            if worker.is_orphaned:  # The parent may have no stream, whose end would tell.
                cut_short = cut_short or "the parent of a worker ended abruptly"
            elif cut_short and worker.was_dismissed:
                cut_short = ""
        if not (self._lifecycle.launched and self.is_undecided(self._lifecycle.trains)):
            self._collect_stray_gaps()
            # Even if it never computed, or its workers or the script's earlier process would pass
            # for the job.
            workers = self._workers
            if cut_short and (log.is_marked(log.HEARTBEAT) or (workers and workers.any_came)):
                self.join()
        self._finish(cut_short=cut_short, exits=self._exits)

    def drain(self) -> None:
        if (workers := self._as_worker) is None or not self._draining:
            super().drain()
            return
        while self._draining:
            self._draining.pop().hang_up()
        workers.wait_for_room()

    def _before_immediate_exit(self, cut_short: str) -> None:
        # Another thread may be a watchdog, which must not wait for one that hangs.
        on_main_thread = threading.current_thread() is threading.main_thread()
        if Lifecycle.current is self._lifecycle and on_main_thread:
            self._cut_short, self._exits = cut_short, self._lifecycle.launched
            self._lifecycle.close()


def current_task() -> OnlineTask | None:
    """Return the task of this process, if that is the online check."""
    task = Lifecycle.current and Lifecycle.current.task
    return task if isinstance(task, OnlineTask) else None
