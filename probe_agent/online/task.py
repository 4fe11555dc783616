"""The online check in a real process, which may fork, be cut short, or compute unseen."""

import threading
import traceback
from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from typing import Any

from probe_agent.online import gaps
from probe_agent.online.checker import Checker
from probe_agent.online.gaps import StrayGap
from probe_agent.runtime import endings, lineage, log
from probe_agent.runtime.identity import Rank
from probe_agent.runtime.lifecycle import Lifecycle
from probe_agent.runtime.lineage import Role
from probe_agent.settings import Settings


class ChildState(Enum):
    """What makes a child process a rank, unless a process group or a variable does."""

    UNTIL_TRAINING = auto()  # The first forward pass or update.
    UNTIL_MODEL_WORK = auto()  # Any function that only a model would call.
    RANK = auto()  # Any computing.
    GAP = auto()  # Nothing. A model here is a gap in its parent's check.


class OnlineTask(Checker):
    """A `Checker` that also watches its process, so that the answer tells what it has missed.

    Its `Lifecycle` reports the events. `follow_fork` is called in a forked child, to begin again
    there if it trains or serves, or else to make that a gap.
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
        if self.child_state is ChildState.GAP:
            return True
        if lineage.role() is Role.POOL_WORKER:
            return not self._find_rank().in_group
        if self.child_state is not ChildState.UNTIL_TRAINING:
            trains = self.child_state is ChildState.RANK or bool(self._gaps)
        return super().is_undecided(trains)

    def note_api_of_a_child(self, name: str) -> None:
        """Notice a model that has no modules. A daemon is spared, since the job's end kills it."""
        if gaps.is_model_work(name) and not lineage.is_daemon():
            self.child_state = ChildState.RANK

    def note_training(self) -> None:
        super().note_training()
        in_pool = self._lifecycle.launched and lineage.role() is Role.POOL_WORKER
        in_block = self.child_state is ChildState.GAP
        if (in_pool or in_block) and self.is_undecided(trains=True):
            if self._find_rank().number in self.settings.ranks:
                gap = StrayGap.CHILD_OF_A_BLOCK if in_block else StrayGap.POOL
                gaps.leave_stray(self.settings, gap)
            self.disown()

    def note_resume(self) -> None:
        if self._left_to_parent:  # A forked child has started its parent's debugger.
            gaps.leave_stray(self.settings, StrayGap.CHILD_OF_A_BLOCK)

    def note_fork(self, was_running: bool) -> None:
        self._left_to_parent = was_running
        try:
            self.detach()
            if was_running and not self._lifecycle.paused:
                self._follow_fork()
        except Exception as error:
            gaps.leave_failure(self.settings, error)

    # The end of the process.

    def attach(self) -> None:
        self._exit_status.watch()
        if lineage.role() is not Role.MAIN:
            self._immediate_exit.apply()

    def detach(self) -> None:
        self._signals.remove()
        self._exit_status.remove()
        self._immediate_exit.undo()

    def note_ending(self, error: BaseException | None) -> None:
        """Note the exception that ends the checked code, if one does, before the task is closed."""
        self._cut_short = endings.describe(error)

    def note_exit(self) -> None:
        self._cut_short, self._exits = self._exit_status.describe(), self._lifecycle.launched

    def finish(self, withdrawn: bool = False) -> None:
        if withdrawn:
            self._finish(withdrawn=True)
            return
        if self._hides_steps:  # The chosen steps may have passed there.
            self.note_gap(self._hides_steps, in_any_step=True)
        cut_short = self._signals.describe() or self._cut_short
        if not (self._lifecycle.launched and self.is_undecided(self._lifecycle.trains)):
            self._collect_stray_gaps()
            # Even if it never computed, or the script's earlier process would pass for the job.
            if cut_short and log.is_marked(log.HEARTBEAT):
                self.join()
        self._finish(cut_short=cut_short, exits=self._exits)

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
