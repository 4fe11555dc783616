"""A rank's stream to the server: its beginning, its counts and gaps, and its end."""

import contextlib
import hashlib
import threading
import time
from abc import abstractmethod
from collections.abc import Callable

from probe_agent.online import gaps, ring
from probe_agent.online.findings_log import FindingsLog, ServerFeedback
from probe_agent.online.sidecar_client import SidecarClient
from probe_agent.runtime import identity, lineage, log
from probe_agent.runtime.identity import Rank
from probe_agent.runtime.lineage import Role
from probe_agent.runtime.rank_state import RankState
from probe_agent.settings import Coverage, Settings
from probe_proto.call import Fate, Gauge
from probe_proto.capabilities import Capabilities
from probe_proto.errors import UsageError


class StreamingRank(RankState):
    """A rank that has a sidecar from when it first computes. `Checker` decides what it sends."""

    def __init__(self, settings: Settings, framework: str, find_rank: Callable[[], Rank]) -> None:
        super().__init__(settings.ranks, settings.steps, find_rank)
        self.settings = settings
        self._framework, self._since = framework, time.time()
        self._job = ""  # The id under which the stream was opened.
        self._coverage = Coverage(settings.coverage, settings.budget)
        self._sidecar: SidecarClient | None = None
        self._findings: FindingsLog | None = None  # Of the rank that the process last was.
        self._draining: list[SidecarClient] = []
        self._trains = False
        self._not_computing_before_joining = 0
        self._gaps: list[str] = []
        # Held to end a step or the stream, and so by a thread that sends a call beside another.
        self.ordering = threading.RLock()

    @property
    def streams(self) -> bool:
        """Whether the process is a chosen rank that has not finished."""
        return self._sidecar is not None

    @property
    def sidecar(self) -> SidecarClient | None:
        return self._sidecar

    @property
    def capabilities(self) -> Capabilities | None:
        """What the server has said that it can judge, if it has."""
        sidecar = self._sidecar
        return None if sidecar is None else sidecar.findings.capabilities

    @property
    def feedback(self) -> ServerFeedback:
        return self._findings.read() if self._findings else ServerFeedback()

    def count(self, fate: Fate, calls: int = 1) -> None:
        if self._sidecar is not None:
            self._sidecar.count(fate, calls)
        elif fate is Fate.NOT_COMPUTING:
            self._not_computing_before_joining += calls

    def note_gap(self, reason: str, in_any_step: bool = False) -> None:
        """Tell the server and the job's log, once, of computing that cannot be seen."""
        if reason in self._gaps or not (self.chosen if in_any_step else self.in_chosen_step):
            return
        self._gaps.append(reason)
        topic = f"gap-{hashlib.sha256(reason.encode()).hexdigest()}"
        log.say_once(topic, f"the check is incomplete: {reason}", self.rank.number)
        if self._sidecar is not None:
            self._sidecar.note_gap(reason)

    def _measure(self, gauge: Gauge, value: int) -> None:
        if self._sidecar is not None:
            self._sidecar.measure(gauge, value)

    @abstractmethod
    def _note_new_rank(self) -> None:
        """Begin afresh, since the process has turned out to be another rank, or in another job."""

    @abstractmethod
    def _end_last_step(self) -> None:
        """Send what the stream still needs before its end."""

    # The stream's beginning and end.

    @property
    def _rank_is_final(self) -> bool:
        # A variable may be left over from elsewhere, until the job has had time to set it.
        return self.rank.in_group or (self.rank.certain and self._trains)

    @property
    def _job_id(self) -> str:
        return identity.find_job(self.settings.job_id, self.settings.launch_id).name

    def _on_join(self, before: Rank) -> None:
        rank = self.rank
        # A script may set the rendezvous's variables only just before it makes its group.
        moved = self.streams and rank.in_group and not before.in_group and self._job != self._job_id
        if rank.number != before.number or moved:
            self._close_stream(withdrawn=True)
            self._note_new_rank()
        if self._sidecar is None and self.chosen:
            sidecar = self._sidecar = self._open_stream()
            sidecar.coverage, self._findings = self._coverage, sidecar.findings
            if self._not_computing_before_joining:
                self.count(Fate.NOT_COMPUTING, self._not_computing_before_joining)
            self._not_computing_before_joining = 0
            for reason in self._gaps:
                sidecar.note_gap(reason)
            log.say_once("attached", _attached(self.settings, self._job), rank.number)
        self._measure(Gauge.WORLD_SIZE, rank.world_size)

    def fail(self, error: BaseException) -> None:
        if self.finished:
            return
        sidecar, chosen = self._sidecar, self.chosen
        self._stop()
        log.mark(log.JOINED)  # The launcher would guess at another cause.
        if isinstance(error, ring.SidecarGone) and sidecar is not None:
            if not sidecar.gave_up:
                log.say(f"checking is off, and the job goes on: {error}", self.rank.number)
            sidecar.kill()
        else:
            log.say_failure("checking is off, and the job goes on", error, self.rank.number)
        if sidecar is None and chosen:
            with contextlib.suppress(Exception):
                if lineage.role() in (Role.MAIN, Role.NUMBERED) and not self._job:
                    self._sidecar = self._open_stream()  # Only to say so.
            if self._sidecar is None:
                gaps.leave_stray(self.settings, gaps.StrayGap.FAILURE)
        with contextlib.suppress(Exception):
            cause = error if isinstance(error, UsageError) else repr(error)
            self._close_stream(problem=f"the agent failed: {cause}")

    def finish(self, withdrawn: bool = False) -> None:
        self._finish(withdrawn)

    def drain(self) -> None:
        """Wait until everything that was sent has its verdict, or is in the spool."""
        for sidecar in self._draining:
            sidecar.hang_up()
        while self._draining:
            self._draining.pop().drain()

    def disown(self) -> None:
        self.ordering = threading.RLock()  # In a forked child, no thread is left to release it.
        self._stop()
        for sidecar in (self._sidecar, *self._draining):
            if sidecar is not None:
                sidecar.close()
        self._sidecar, self._draining = None, []

    def _after_last_step(self) -> None:
        if self._sidecar is not None:
            self._sidecar.measure(Gauge.ENDED_EARLY, 1)
            self._collect_stray_gaps()
        self._finish()

    def _collect_stray_gaps(self) -> None:
        """Take over the gaps of processes that have no stream. That makes this one a rank."""
        for reason in gaps.collect_stray(self.settings) if self.chosen else ():
            self.join()
            if self._sidecar is not None:
                self._sidecar.note_gap(reason)

    def _finish(self, withdrawn: bool = False, cut_short: str = "", exits: bool = False) -> None:
        """Tell the server that this rank is done, without waiting for it.

        `cut_short` says how the job failed or was stopped. With `exits`, a launched process ends.
        """
        # Another thread may hang in a call, which is then counted as lost.
        in_order = self.ordering.acquire(timeout=ring.STALL_SECONDS)
        try:
            self._end_last_step()
            self._stop()
        finally:
            if in_order:
                self.ordering.release()
        command = identity.command_that_goes_on() if exits and self.streams else 0
        self._close_stream(
            f"{cut_short} in step {self.step}" if cut_short else "",
            withdrawn,
            may_return=bool(cut_short) and identity.will_be_restarted(),
            command=command if command and log.mark(log.HEARTBEAT) else 0,  # One is enough.
        )

    def _open_stream(self) -> SidecarClient:
        self._job = self._job_id
        number, size = self.rank.number, self.rank.world_size
        return SidecarClient(self.settings, number, self._framework, size, self._since)

    def _close_stream(
        self, problem: str = "", withdrawn: bool = False, may_return: bool = False, command: int = 0
    ) -> None:
        sidecar, self._sidecar = self._sidecar, None
        if sidecar is not None:
            self._draining.append(sidecar)
            with contextlib.suppress(ring.SidecarGone):  # The server will see the stream break off.
                sidecar.finish(problem, withdrawn, may_return, command)


def _attached(settings: Settings, job: str) -> str:
    place = settings.nfs_path or settings.server
    coverage = settings.coverage
    if coverage == "sample":
        coverage += f" within {settings.budget:g}% of the job's time"
    return f"attached to job {job}; calls go to {place}, with coverage {coverage}"
