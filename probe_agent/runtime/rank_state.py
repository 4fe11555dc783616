"""The rank and the step of a process, which every task tracks in the same way."""

from abc import abstractmethod
from collections.abc import Callable

from probe_agent.runtime import lineage, log
from probe_agent.runtime.identity import Rank
from probe_agent.runtime.lineage import Role
from probe_proto.indices import Indices


class RankState:
    """The base of the part of a task that knows no framework, such as `Checker` or `Dumper`.

    A `Lifecycle` calls it, mostly on the training thread, and keeps its hooks in while `wanted`.
    """

    def __init__(self, ranks: Indices, steps: Indices, find_rank: Callable[[], Rank]) -> None:
        self.rank = find_rank()
        self.step = 0
        self.joined = False  # Whether the process has computed, which makes it a rank.
        self.finished = False
        self._ranks, self._steps, self._find_rank = ranks, steps, find_rank
        self._refresh()
        if self.rank.certain and not self.chosen:  # On purpose, so the launcher need not say so.
            log.mark(log.JOINED)

    @property
    def wanted(self) -> bool:
        """Whether calls should be captured now."""
        return self.in_chosen_step

    def wants(self, step: int) -> bool:
        """Return whether a step that has not begun will be captured."""
        return self.chosen and step in self._steps

    @property
    def over(self) -> bool:
        """Whether no later call can be wanted."""
        return self.finished or (not self.chosen and self._rank_is_final)

    def join(self) -> None:
        """Note that the process computes, and look again at which rank it is."""
        if self.finished:
            return
        before, found = self.rank, self._find_rank()
        if found != before and (found.in_group or not before.in_group):  # It outlasts its group.
            self.rank = found
            self._refresh()
        self._on_join(before)
        if not self.joined:
            self.joined = True
            log.mark(log.JOINED)

    def join_as(self, number: int) -> None:
        """Be this rank from now on, whatever the process's own is."""
        self._find_rank = lambda: Rank(number, certain=True, in_group=True)
        self.join()

    def is_undecided(self, trains: bool) -> bool:
        """Return whether this is a child process that may yet be a helper, or any rank."""
        if (role := lineage.role()) is Role.STARTING:
            return True
        return role is not Role.MAIN and not trains and not self._find_rank().certain

    def begin_step(self, step: int) -> None:
        """Move on to `step`. A subclass first ends the step before."""
        self.step = step
        self._refresh()
        if self._steps.ends_before(step):
            self._after_last_step()

    @abstractmethod
    def finish(self, withdrawn: bool = False) -> None:
        """End the task, and `_stop`. It is `withdrawn` if another takes its place."""

    @abstractmethod
    def fail(self, error: BaseException) -> None:
        """Switch the task off with one message, and `_stop`. This never raises."""

    def drain(self) -> None:
        """Wait for what has yet to be delivered, if the task delivers in the background."""

    def disown(self) -> None:
        """Stop without touching any file or stream, which in a forked child are the parent's."""
        self._stop()

    # Events of the process, which a task may ignore.

    def attach(self) -> None:
        """Begin to watch the process, once the hooks are in."""

    def detach(self) -> None:
        """Undo `attach`, however the task has ended."""

    def note_training(self) -> None:
        """Note that this step has begun its forward pass, or has updated the weights."""

    def note_pause(self) -> None:
        """Note that the script has called `stop`."""

    def note_resume(self) -> None:
        """Note that the script has called `start`."""

    def note_fork(self, was_running: bool) -> None:
        """Note that this is a forked child, which has just disowned the task."""

    def note_exit(self) -> None:
        """Note that the task is about to be closed because the interpreter exits."""

    @property
    def _rank_is_final(self) -> bool:
        return self.rank.certain

    @abstractmethod
    def _on_join(self, before: Rank) -> None:
        """Act on `self.rank`, which may differ from `before`. Each `join` calls this."""

    def _after_last_step(self) -> None:
        self.finish()

    def _stop(self) -> None:
        self.finished = True
        self._refresh()

    def _refresh(self) -> None:
        # Plain attributes, since the hooks read them at each call.
        self.chosen = not self.finished and self.rank.number in self._ranks
        self.in_chosen_step = self.chosen and self.step in self._steps
