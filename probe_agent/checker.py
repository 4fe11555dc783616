"""One process's part in a check: its rank, its step, and what becomes of each call.

Nothing here knows a framework. An adapter reports events, and installs its hooks while `wanted`.
"""

import contextlib
from collections.abc import Callable, Hashable, Sequence

from probe_agent import notices
from probe_agent.board import Board
from probe_agent.identity import Rank
from probe_agent.outbox import Outbox
from probe_agent.ring import SidecarGone
from probe_agent.selection import Selection
from probe_agent.settings import Settings
from probe_proto.call import Call, Fate, Site


class Checker:
    def __init__(self, settings: Settings, framework: str, find_rank: Callable[[], Rank]) -> None:
        self.step = 0
        self.board: Board | None = None  # Of the rank that the process last was.
        self._settings = settings
        self._framework = framework
        self._find_rank = find_rank
        self._rank = find_rank()
        self._selection = Selection(settings)
        self._outbox: Outbox | None = None
        self._draining: list[Outbox] = []
        self._joined = self._finished = False
        self._not_computing_before_joining = 0
        if self.over:  # Left out on purpose, so the launcher need not remark on it.
            notices.mark(notices.JOINED)

    @property
    def wanted(self) -> bool:
        """Whether calls should be captured now."""
        return self.wants(self.step)

    def wants(self, step: int) -> bool:
        return not self._finished and self._chosen and step in self._settings.steps

    @property
    def over(self) -> bool:
        """Whether no later call can be wanted."""
        return self._finished or (self._rank.certain and not self._chosen)

    @property
    def _chosen(self) -> bool:
        return self._rank.number in self._settings.ranks

    def join(self) -> None:
        """Note that the process computes, which makes it a rank."""
        if self._finished:
            return
        rank = self._find_rank()
        if rank.number != self._rank.number:
            self._close(withdrawn=True)
            self._selection = Selection(self._settings)
        self._rank = rank
        if self._outbox is None and self._chosen:
            self._outbox = Outbox(self._settings, rank.number, self._framework)
            self.board = self._outbox.board
            for _ in range(self._not_computing_before_joining):
                self._outbox.ring.count(Fate.NOT_COMPUTING)
            self._not_computing_before_joining = 0
        if not self._joined:
            self._joined = True
            notices.mark(notices.JOINED)

    def decide(self, site: Site, modules: Sequence[str], signature: Callable[[], Hashable]) -> bool:
        """Return whether to capture a call. One that is left is counted."""
        if self._outbox is None:
            return False
        fate = self._selection.decide(site, modules, signature, self._outbox.ring.has_room)
        if fate is not Fate.TAKEN:
            self.count(fate)
        return fate is Fate.TAKEN

    def count(self, fate: Fate) -> None:
        if self._outbox is not None:
            self._outbox.ring.count(fate)
        elif fate is Fate.NOT_COMPUTING:
            self._not_computing_before_joining += 1

    def send(self, call: Call) -> None:
        if (outbox := self._outbox) is not None:
            outbox.ring.count(Fate.TAKEN)  # First, so that a call that never arrives is missed.
            outbox.send(call)

    def begin_step(self, step: int) -> None:
        self._end_step()
        self.step = step
        self._selection.begin_step()
        if self._settings.steps.ends_before(step):
            self.finish()

    def finish(self, withdrawn: bool = False) -> None:
        """Tell the server that this rank is done, without waiting for it."""
        self._end_step()
        self._finished = True
        self._close(withdrawn=withdrawn)

    def fail(self, error: BaseException) -> None:
        """Switch checking off, with one message. This never raises."""
        if self._finished:
            return
        self._finished = True
        outbox = self._outbox
        if isinstance(error, SidecarGone) and outbox is not None:
            if not outbox.ring.gave_up:
                notices.say(f"checking is off, and the job goes on: {error}", self._rank.number)
            outbox.kill()
        else:
            notices.say(
                f"checking is off, and the job goes on: the agent failed with {error!r}; "
                "please report this to npu-probe",
                self._rank.number,
            )
        with contextlib.suppress(Exception):
            self._close(problem=f"the agent failed: {error!r}")

    def drain(self) -> None:
        """Wait until everything that was sent has its verdict, or is in the spool."""
        for outbox in self._draining:
            outbox.hang_up()
        while self._draining:
            self._draining.pop().drain()

    def disown(self) -> None:
        """In a forked child: let go of the parent's sidecar without a word to it."""
        self._finished = True
        for outbox in (self._outbox, *self._draining):
            if outbox is not None:
                outbox.ring.close()
        self._outbox, self._draining = None, []

    def _end_step(self) -> None:
        if self._outbox is not None and self.wanted:
            self._outbox.end_step(self.step)

    def _close(self, problem: str = "", withdrawn: bool = False) -> None:
        outbox, self._outbox = self._outbox, None
        if outbox is not None:
            self._draining.append(outbox)
            with contextlib.suppress(SidecarGone):  # The server will see the stream break off.
                outbox.finish(problem, withdrawn)
