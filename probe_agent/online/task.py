"""The online check as a task, under any framework, with its account of unseen computing."""

import threading
from abc import abstractmethod
from typing import Any

from probe_agent.online.checker import Checker
from probe_agent.online.findings_log import ServerFeedback
from probe_agent.runtime import endings, identity, lineage, log, stray_gaps
from probe_agent.runtime.lifecycle import Lifecycle
from probe_agent.runtime.lineage import Role
from probe_agent.runtime.model_work import is_model_work
from probe_agent.runtime.stray_gaps import StrayGap


class Online(Lifecycle[Checker]):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """The arguments are those of the adapter's lifecycle."""
        self._signals = endings.Signals()
        self._exit_status = endings.ExitStatus()
        self._immediate_exit = endings.before_immediate_exit(self._before_immediate_exit)
        self._cut_short = ""
        self._exits = self._left_to_parent = False
        self.only_a_gap = False  # Whether a model here is a gap in the parent's check.
        self._is_rank: bool | None = None  # For a child, where the adapter decides that.
        super().__init__(*args, **kwargs)
        with self._guard():
            self._exit_status.watch()
            if lineage.role() is not Role.MAIN:
                self._immediate_exit.apply()

    @property
    def heard(self) -> ServerFeedback:
        return self._task.board.read() if self._task.board else ServerFeedback()

    def adjust(self, changes: dict[str, object]) -> None:
        with self._guard():
            self._task.adjust(changes)

    def resume(self) -> None:
        super().resume()
        if self._left_to_parent:  # A forked child has started its parent's debugger.
            stray_gaps.leave(self._task.settings, StrayGap.CHILD_OF_A_BLOCK)

    def decide_child(self, is_rank: bool) -> None:
        """Say whether this child process counts as a rank when it computes, group or no group."""
        self._is_rank = is_rank

    def note_ending(self, error: BaseException | None) -> None:
        """Before `close`, note the exception that ends the checked code, if one does."""
        self._cut_short = endings.describe(error)

    def close_at_exit(self) -> None:
        self._exit(self._exit_status.describe())

    def close(self, withdrawn: bool = False) -> None:
        try:
            super().close(withdrawn)
        finally:
            self._stop_watching_the_end()

    def _note_api_of_a_child(self, name: str) -> None:
        """A model may have no modules. A daemon is spared, since it is killed at the job's end."""
        self._is_rank = is_model_work(name) and not lineage.is_daemon()

    def _exit(self, cut_short: str) -> None:
        self._cut_short, self._exits = cut_short, self._launched
        self.close()

    def _before_immediate_exit(self, cut_short: str) -> None:
        # Another thread may be a watchdog, which must not wait for one that hangs.
        if Lifecycle.current is self and threading.current_thread() is threading.main_thread():
            self._exit(cut_short)

    def _stop_watching_the_end(self) -> None:
        self._signals.remove()
        self._exit_status.remove()
        self._immediate_exit.undo()

    def _finish(self, withdrawn: bool) -> None:
        if withdrawn:
            self._task.finish(withdrawn=True)
            return
        cut_short = self._signals.describe() or self._cut_short
        if not (self._launched and self._is_undecided()):
            self._task.collect_stray_gaps()
            # Even if it never computed, or the script's earlier process would pass for the job.
            if cut_short and log.is_marked(log.PULSE):
                self._task.join()
        self._task.finish(cut_short=cut_short, exits=self._exits)

    def _is_undecided(self) -> bool:
        if self._task.streams:
            return False
        if self.only_a_gap:
            return True
        if lineage.role() is Role.POOL_WORKER:
            return not self._find_rank().in_group
        trains = self._trains if self._is_rank is None else self._is_rank or self._task.has_gaps
        return identity.is_undecided(trains, self._find_rank)

    def _join(self) -> bool:
        wanted = super()._join()
        if self._task.streams:
            self._signals.watch()
        return wanted

    def _leave_to_parent(self) -> None:
        self._left_to_parent = not self._task.finished
        super()._leave_to_parent()
        try:
            self._stop_watching_the_end()
            if self._left_to_parent and not self._paused:
                self._follow_fork()
        except Exception as error:
            log.say_failure("this process runs unchecked", error)
            stray_gaps.leave(self._task.settings, StrayGap.FAILURE)

    @abstractmethod
    def _follow_fork(self) -> None:
        """In a forked child: begin again if it trains or serves, or else make that a gap."""

    def _tick(self) -> None:
        """Call this between the job's calls, for `Checker.tick`."""
        try:
            if not self._task.tick():
                return
        except Exception as error:
            self.fail(error)
        with self._guard():
            self._on_change_within_step()

    def _on_change_within_step(self) -> None:
        """Calls have begun or ceased to be wanted."""

    def _on_training(self, step_begins: bool) -> None:
        super()._on_training(step_begins)
        with self._guard():
            self._task.note_training()
            in_pool = self._launched and lineage.role() is Role.POOL_WORKER
            if (in_pool or self.only_a_gap) and self._is_undecided():
                gap = StrayGap.CHILD_OF_A_BLOCK if self.only_a_gap else StrayGap.POOL
                if self._find_rank().number in self._task.settings.ranks:
                    stray_gaps.leave(self._task.settings, gap)
                self._task.disown()


class UnseenComputing(Online):
    """An adapter calls `_prepare_for_unseen` before it makes its lifecycle."""

    def _prepare_for_unseen(self) -> None:
        self._unseen: set[str] = set()  # The reasons that were noted in this step.
        self._hides_steps = ""  # The one from another thread, where no steps are counted.
        self._joining = threading.RLock()

    def note_unseen(self, reason: str) -> None:
        """Note a gap. Any thread may call this, and the process may have computed nothing else."""
        if reason in self._unseen or self._paused or self._task.over:
            return
        self._unseen.add(reason)
        if threading.get_ident() != self._thread:
            self._hides_steps = reason
        try:
            with self._joining:
                self._trains = True
                self._join()
                self._task.note_gap(reason)
        except Exception as error:
            self.fail(error)

    def _join(self) -> bool:
        with self._joining:
            return super()._join()

    def _begin_step(self, step: int) -> None:
        super()._begin_step(step)
        self._unseen.clear()
        self._hides_steps = ""

    def _finish(self, withdrawn: bool) -> None:
        if self._hides_steps and not withdrawn:  # The chosen steps may have passed there.
            self._task.note_gap(self._hides_steps, in_any_step=True)
        super()._finish(withdrawn)
