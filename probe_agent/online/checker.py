"""One process's part in a check: its rank, its step, and what becomes of each call.

Nothing here knows a framework. An adapter reports events, and installs its hooks while `wanted`.
"""

import contextlib
import hashlib
import time
from collections.abc import Callable, Hashable, Sequence

from probe_agent.online.findings_log import FindingsLog
from probe_agent.online.ring import SidecarGone
from probe_agent.online.selection import Selection
from probe_agent.online.sidecar_client import SidecarClient
from probe_agent.runtime import identity, lineage, log, stray_gaps
from probe_agent.runtime.identity import Rank
from probe_agent.runtime.lineage import Role
from probe_agent.runtime.rank_state import RankState
from probe_agent.runtime.stray_gaps import StrayGap
from probe_agent.settings import Coverage, Settings
from probe_proto.call import Call, Fate, Gauge, Site
from probe_proto.errors import UsageError

_TICK_SECONDS = 0.02


class Checker(RankState):
    wanted = False

    def __init__(self, settings: Settings, framework: str, find_rank: Callable[[], Rank]) -> None:
        super().__init__(settings.ranks, settings.steps, find_rank)
        self.board: FindingsLog | None = None  # Of the rank that the process last was.
        self.settings = settings
        self.framework = framework
        self._job = ""  # The id under which the stream was opened.
        self._selection = Selection(settings, self.rank.number)
        self._outbox: SidecarClient | None = None
        self._draining: list[SidecarClient] = []
        self._trains = self._visited = False
        self._not_computing_before_joining = 0
        self._gaps: list[str] = []
        self._foreseen = (-1, False)
        self._began = self._ticked = time.monotonic()
        self._look_in()

    def wants(self, step: int) -> bool:
        """Whether a step that has not begun will be captured. The answer stands."""
        if not super().wants(step):
            return False
        if self._foreseen[0] != step:
            self._foreseen = step, self._selection.allows(step, self._in_flight, self._lag)
        return self._foreseen[1]

    @property
    def _rank_is_final(self) -> bool:
        # A variable may be left over from elsewhere, until the job has had time to set it.
        return self.rank.in_group or (self.rank.certain and self._trains)

    @property
    def streams(self) -> bool:
        """Whether the process is a chosen rank that has not finished."""
        return self._outbox is not None

    @property
    def has_gaps(self) -> bool:
        return bool(self._gaps)

    @property
    def resting(self) -> bool:
        """Whether calls may be wanted again before this step ends, so that `tick` is needed."""
        return not self.wanted and self.in_chosen_step and (self._visited or not self.step)

    @property
    def _job_id(self) -> str:
        return identity.find_job(self.settings.job_id, self.settings.launch_id).name

    @property
    def _in_flight(self) -> int:
        return self._outbox.ring.in_flight if self._outbox else 0

    @property
    def _lag(self) -> float:
        return self._outbox.lag if self._outbox else 0.0

    def _on_join(self, before: Rank) -> None:
        rank = self.rank
        # A script may set the rendezvous's variables only just before it makes its group.
        moved = self.streams and rank.in_group and not before.in_group and self._job != self._job_id
        if self.rank.number != before.number or moved:
            coverage = self._selection.coverage
            self._close(withdrawn=True)
            self._selection = Selection(self.settings, self.rank.number)
            self._selection.change(coverage)
            self._foreseen = (-1, False)
            self._look_in()
        if self._outbox is None and self.chosen:
            self._outbox = self._open()
            self._outbox.ring.order = self._selection.coverage.packed()
            self.board = self._outbox.board
            for _ in range(self._not_computing_before_joining):
                self._outbox.ring.count(Fate.NOT_COMPUTING)
            self._not_computing_before_joining = 0
            for reason in self._gaps:
                self._outbox.note_gap(reason)
            log.say_once("attached", _attached(self.settings, self._job), self.rank.number)
        if self._outbox is not None:
            self._outbox.ring.measure(Gauge.WORLD_SIZE, self.rank.world_size)

    def note_training(self) -> None:
        """Note that this step has begun its forward pass, or has updated the weights."""
        if self._outbox is not None:
            self._outbox.ring.measure(Gauge.STEPS, self.step + 1)
        if not self._trains:
            self._trains = True
            self._selection.budget.renew_head_start()
            self._ticked = 0.0

    def note_gap(self, reason: str, in_any_step: bool = False) -> None:
        """Tell the server and the job's log, once, of computing that cannot be seen."""
        chosen = self.chosen if in_any_step else self.in_chosen_step
        if reason in self._gaps or not chosen:
            return
        self._gaps.append(reason)
        topic = f"gap-{hashlib.sha256(reason.encode()).hexdigest()}"
        log.say_once(topic, f"the check is incomplete: {reason}", self.rank.number)
        if self._outbox is not None:
            self._outbox.note_gap(reason)

    def collect_stray_gaps(self) -> None:
        """Take over the gaps of processes that have no stream. That makes this one a rank."""
        if not self.chosen:
            return
        for reason in stray_gaps.collect(self.settings):
            self.join()
            if self._outbox is not None:
                self._outbox.note_gap(reason)

    def decide(
        self,
        site: Site,
        modules: Sequence[str],
        signature: Callable[[], Hashable],
        operator: str = "",
    ) -> bool:
        """Return whether to capture a call. One that is left is counted.

        `operator` is what the call will be sent as, if not its API's name without the counter.
        """
        if (outbox := self._outbox) is None:
            return False
        operator = operator or site.api.rpartition(".")[0]
        fate = self._selection.decide(site, modules, signature, operator, outbox.ring)
        if fate is not Fate.TAKEN:
            outbox.ring.count(fate)
        return fate is Fate.TAKEN

    def count(self, fate: Fate) -> None:
        if self._outbox is not None:
            self._outbox.ring.count(fate)
        elif fate is Fate.NOT_COMPUTING:
            self._not_computing_before_joining += 1

    def send(self, call: Call) -> None:
        if (outbox := self._outbox) is not None:
            outbox.ring.count(Fate.TAKEN)  # First, so that a call that never arrives is missed.
            self._selection.note_sent(outbox.send(call))

    def spend(self, seconds: float) -> None:
        """Charge the budget for a hook's own time: not the call's, nor a wait for the device.

        An adapter's lifecycle derives from `online.Online`, which reports the other events.
        """
        self._selection.spend(seconds)

    def tick(self) -> bool:
        """Return whether `wanted` has changed within a step, as it may in a very long one.

        An adapter calls this often, between the job's calls, while `wanted` or `resting`.
        """
        if (now := time.monotonic()) - self._ticked < _TICK_SECONDS:
            return False
        self._ticked, before = now, self.wanted
        self._take_orders(within_step=True)
        if self.wanted and self._selection.overrun:
            self._look_away(whole_step=self.step > 0)
            self._note_partial_step()
        elif self.resting and self._selection.allows_part(self._in_flight, self._lag):
            self._begin_visit(whole_step=False)
            self._note_partial_step()
        self._publish()
        return self.wanted != before

    def adjust(self, changes: dict[str, object]) -> None:
        """Change the fields of the `Coverage`, from now on."""
        self._take_orders(within_step=True)
        coverage = self._selection.coverage._replace(**changes)  # type: ignore[arg-type]
        if self._outbox is not None:
            self._outbox.ring.order = coverage.packed()
        self._change(coverage, within_step=True)

    def begin_step(self, step: int) -> None:
        began = time.perf_counter()
        self._end_step(steps_ended=step)
        self._selection.budget.end_step()
        self._selection.begin_step()
        super().begin_step(step)
        if not self.settings.steps.ends_before(step):
            self._take_orders(within_step=False)
            self._look_in()
        self._selection.budget.spent += time.perf_counter() - began

    def finish(self, withdrawn: bool = False, cut_short: str = "", exits: bool = False) -> None:
        """Tell the server that this rank is done, without waiting for it.

        `cut_short` says how the job failed or was stopped. With `exits`, a launched process ends.
        """
        self._end_step()
        self._stop()
        command = identity.command_that_goes_on() if exits and self.streams else 0
        self._close(
            f"{cut_short} in step {self.step}" if cut_short else "",
            withdrawn,
            may_return=bool(cut_short) and identity.will_be_restarted(),
            command=command if command and log.mark(log.PULSE) else 0,  # One is enough.
        )

    def fail(self, error: BaseException) -> None:
        """Switch checking off, with one message. This never raises."""
        if self.finished:
            return
        was_chosen = self.chosen
        self._stop()
        log.mark(log.JOINED)  # The launcher would guess at another cause.
        outbox = self._outbox
        if isinstance(error, SidecarGone) and outbox is not None:
            if not outbox.ring.gave_up:
                log.say(f"checking is off, and the job goes on: {error}", self.rank.number)
            outbox.kill()
        else:
            log.say_failure("checking is off, and the job goes on", error, self.rank.number)
        if outbox is None and was_chosen:
            with contextlib.suppress(Exception):
                if lineage.role() in (Role.MAIN, Role.NUMBERED) and not self._job:
                    self._outbox = self._open()  # Only to say so.
            if self._outbox is None:
                stray_gaps.leave(self.settings, StrayGap.FAILURE)
        with contextlib.suppress(Exception):
            cause = error if isinstance(error, UsageError) else repr(error)
            self._close(problem=f"the agent failed: {cause}")

    def drain(self) -> None:
        """Wait until everything that was sent has its verdict, or is in the spool."""
        for outbox in self._draining:
            outbox.hang_up()
        while self._draining:
            self._draining.pop().drain()

    def disown(self) -> None:
        """In a forked child: let go of the parent's sidecar without a word to it."""
        self._stop()
        for outbox in (self._outbox, *self._draining):
            if outbox is not None:
                outbox.ring.close()
        self._outbox, self._draining = None, []

    def _stop(self) -> None:
        super()._stop()
        self.wanted = False

    def _after_last_step(self) -> None:
        if self._outbox is not None:
            self._outbox.ring.measure(Gauge.ENDED_EARLY, 1)
            self.collect_stray_gaps()
        self.finish()

    def _open(self) -> SidecarClient:
        self._job = self._job_id
        return SidecarClient(self.settings, self.rank.number, self.framework, self.rank.world_size)

    def _look_in(self) -> None:
        self.wanted = False
        if self.wants(self.step):
            self._begin_visit(whole_step=True)

    def _begin_visit(self, whole_step: bool) -> None:
        self.wanted = self._visited = True
        suspects = self.board.read().findings if self.board else {}
        self._selection.begin_visit(whole_step, self._in_flight, suspects)

    def _look_away(self, whole_step: bool) -> None:
        if self.wanted:
            self.wanted = False
            self._selection.sampler.end_visit(whole_step)
            if self._outbox is not None:
                self._outbox.mark()

    def _take_orders(self, within_step: bool) -> None:
        """`probe-agent adjust` leaves them in the ring."""
        if self._outbox is not None:
            self._change(Coverage.unpacked(self._outbox.ring.order), within_step)

    def _change(self, coverage: Coverage, within_step: bool) -> None:
        before = self._selection.coverage
        if coverage.packed() == before.packed():
            return
        self._selection.change(coverage)
        if coverage.calls != before.calls:
            self._foreseen = (-1, False)
            self._look_away(whole_step=False)
            if within_step and "off" in (coverage.calls, before.calls):
                self._note_partial_step()
            if within_step and self.in_chosen_step and coverage.calls != "off":
                self._begin_visit(whole_step=False)

    def _note_partial_step(self) -> None:
        if self._outbox is not None:
            self._outbox.ring.measure(Gauge.PARTIAL_STEPS, 1)

    def _publish(self) -> None:
        if self._outbox is not None:
            seconds = time.monotonic() - self._began
            for gauge, value in self._selection.gauges(seconds).items():
                self._outbox.ring.measure(gauge, value)

    def _end_step(self, steps_ended: int = 0) -> None:
        self._look_away(whole_step=True)
        self._publish()
        visited, self._visited = self._visited, False
        if self._outbox is not None and not self.finished:
            if steps_ended:
                self._outbox.ring.measure(Gauge.STEPS, steps_ended)
            if visited:
                self._outbox.end_step(self.step)

    def _close(
        self, problem: str = "", withdrawn: bool = False, may_return: bool = False, command: int = 0
    ) -> None:
        outbox, self._outbox = self._outbox, None
        if outbox is not None:
            self._draining.append(outbox)
            with contextlib.suppress(SidecarGone):  # The server will see the stream break off.
                outbox.finish(problem, withdrawn, may_return, command)


def _attached(settings: Settings, job: str) -> str:
    place = settings.nfs_path or settings.server
    coverage = settings.coverage
    if coverage == "sample":
        coverage += f" within {settings.budget:g}% of the job's time"
    return f"attached to job {job}; calls go to {place}, with coverage {coverage}"
