"""Decides which job a stream belongs to, and when a job, or the server's work, is over."""

import asyncio
import math
import re
import time
from collections.abc import Iterable
from functools import partial
from itertools import count
from typing import Any

from probe_proto.capabilities import Capabilities
from probe_proto.command_line import Exit
from probe_proto.errors import UsageError
from probe_proto.files import as_path
from probe_proto.indices import Indices
from probe_proto.messages import VERSION
from probe_server.jobs import capabilities
from probe_server.jobs.job import BY_LAUNCH, BY_NAME, BY_START, UNFINISHED, Job, ServerContext
from probe_server.jobs.page_refresher import PageRefresher
from probe_server.jobs.rank_stream import BROKEN, Connection, RankStream, StreamState, VerdictTable
from probe_server.report import folder
from probe_server.report.ledger import Ledger
from probe_server.report.store import JobStore
from probe_server.report.tables import printable

# The scope of the one job of a server with a rank list: `-o` itself.
_ONLY = "."
# How long a rank that may have missed its last acknowledgement has to ask for it again.
_CONFIRM_SECONDS = 10.0
_QUIET_SECONDS = 3.0  # Most commands end a moment after their last rank.
_OVERTAKEN_SECONDS = 10.0  # By how much a process's first stream may come after its second.
_WAKE_SECONDS = 1.0
_IDLE_STREAMS_PER_WAKE = 100
_NO_JOB = "(none)"  # In place of the id, where no rank has connected.


class Refusal(Exception):
    """A stream is not taken. The text is the reason, which the agent prints in the job's log."""


class Busy(Refusal):
    """A refusal that may be lifted later."""


class JobManager:
    """Holds the jobs that are under way, on the event loop. The others are in the store."""

    def __init__(self, rank_list: Indices, context: ServerContext) -> None:
        self.refusals = 0  # Streams refused since this server started.
        self._rank_list = rank_list
        self._listed = frozenset(rank_list.listed())
        self._single = bool(rank_list.ranges)
        self._context = context
        self._terminal = context.terminal
        self._jobs: dict[str, Job] = {}  # By scope.
        self._streams: dict[str, RankStream] = {}  # By start, for each start of those jobs.
        # The status and losses of each job that this server has concluded, by scope.
        self._outcomes: dict[str, tuple[Exit, int]] = {}
        self._any_connected = False  # Since this server started.
        self._announced_wait = ""

    @property
    def idle(self) -> bool:
        """Whether every call that was accepted has its verdict on disk."""
        joined = all(job.joiner.is_idle for job in self._jobs.values())
        return joined and all(stream.idle for stream in self._streams.values())

    @property
    def open_streams(self) -> int:
        return sum(len(job.open_starts) for job in self._jobs.values())

    @property
    def lost(self) -> int:
        losses = {scope: lost for scope, (_, lost) in self._outcomes.items()}
        for scope, job in self._jobs.items():
            if not job.concluded:
                losses[scope] = job.ledger.counts["lost"]
        return sum(losses.values())

    def resume(self) -> None:
        """Take up the jobs that an earlier server on this folder did not see to their end."""
        for scope in self._scopes(UNFINISHED, ""):
            if job := self._load(scope):
                name = printable(job.name)
                self._terminal.say(f"carrying on with job {name} in {job.store.path}")
        root = self._context.store.root
        if not self._single:
            folder.claim(root)  # What a server with a rank list left would pass for this one's.
        elif not self._jobs:  # Set an earlier run's page aside, for one that says nothing has come.
            ledger = Ledger()
            ledger.expected_ranks = self._listed
            summary = ledger.summary(_NO_JOB, folder.claim(root))
            PageRefresher(root, summary.stamp, self._context.page_thread).write(summary).result()

    async def capabilities(self) -> Capabilities | None:
        return await capabilities.find(self._context)

    def admit(self, hello: Any) -> Connection:
        try:
            stream = self._stream_for(hello)
        except (Refusal, UsageError) as reason:
            self.refusals += 1
            raise reason if isinstance(reason, Refusal) else Refusal(str(reason)) from None
        self._any_connected = True
        if stream.account.finished and not stream.account.ended:  # It has come back after all.
            stream.job.reopen(stream.start)
        stream.cause, stream.last_tally = BROKEN, {}
        if hello.wants_verdicts and stream.verdicts is None:
            stream.verdicts = VerdictTable()
        stream.skip_to(hello.offset)
        return Connection(stream, self._context)

    def note_heartbeat(self, start: str, runs: bool) -> bool:
        """Note whether the command behind a start still runs. Return whether it is awaited."""
        return start in self._streams and self._streams[start].job.note_heartbeat(start, runs)

    def suspects_for(self, stream: RankStream) -> list[str]:
        """Return what a rank is to check harder, and wake the ranks for which that has changed."""
        devices = stream.job.devices
        if devices.changed_ranks:
            ranks, devices.changed_ranks = devices.changed_ranks, set()
            for start, account in stream.job.open_starts.items():
                if account.rank in ranks and start in self._streams:
                    self._streams[start].wake()
        return devices.suspects_for(stream.account.rank)

    def tick(self) -> bool:
        """Do what depends on time. Return whether the one job that was to be served is over."""
        now, rank_seconds = time.monotonic(), self._context.limits.rank_seconds
        busy = set()
        for stream in self._streams.values():
            if stream.is_judging:  # Parts that other ranks wait for may lie behind a slow call.
                stream.job.joiner.note_advance()
            if stream.connection and not stream.job.awaits(stream.start):
                busy.add(stream.job)
                continue
            away = now - stream.disconnected_at
            if not stream.account.finished and away > rank_seconds and stream.idle:
                wait = f", and nothing more came for {rank_seconds} s" if away < math.inf else ""
                stream.job.abandon(stream.start, stream.cause + wait, stream.last_tally)
            unsure = stream.state is StreamState.ENDING and away < _CONFIRM_SECONDS
            if unsure or not (stream.account.finished and stream.idle):
                busy.add(stream.job)
        for job in self._jobs.values():
            job.check_heartbeat()
            if not job.concluded:
                job.joiner.tick(has_open_streams=bool(job.open_starts))
            if not (job.under_way or job.is_settled):
                busy.add(job)
            if self._single or not job.is_settled:
                job.refresh()
            elif not job.concluded:
                self._conclude(job, for_good=True)
            elif job not in busy:
                self._context.committer.after((job, "done"), partial(self._unload, job))
        return self._single and bool(self._jobs) and not busy and self._is_over(self._jobs[_ONLY])

    async def wake_periodically(self) -> None:
        """Wake streams that progressed, to report it, and idle ones in rotation, for timeouts."""
        seen: dict[RankStream, int] = {}
        for beat in count():
            await asyncio.sleep(_WAKE_SECONDS)
            period = 1 + len(self._streams) // _IDLE_STREAMS_PER_WAKE
            for index, stream in enumerate(self._streams.values()):
                if stream.progress != seen.get(stream) or (index + beat) % period == 0:
                    stream.wake()
            seen = {stream: stream.progress for stream in self._streams.values()}

    def wake_all(self) -> None:
        for stream in self._streams.values():
            stream.wake()

    def stop_waiting(self) -> None:
        """Note that no more calls are accepted, so that no stream waits for another rank's."""
        for job in self._jobs.values():
            job.joiner.stop_waiting()

    def close(self, over: bool) -> Exit:
        """Stage every report, and return the exit status. `over` is what `tick` last returned."""
        if self._single and not self._jobs:
            self._create(_NO_JOB, False, _ONLY)
        for job in self._jobs.values():
            if not job.concluded:
                self._conclude(job, for_good=over if self._single else not job.under_way)
        statuses = {status for status, _ in self._outcomes.values()}
        if not statuses:
            self._terminal.say("no job connected, so nothing was checked")
        return Exit.FAULT if Exit.FAULT in statuses else max(statuses, default=Exit.INCOMPLETE)

    def _conclude(self, job: Job, for_good: bool) -> None:
        job.conclude(for_good)
        self._outcomes[job.store.scope] = (job.ledger.answer.status, job.ledger.counts["lost"])

    def _is_over(self, job: Job) -> bool:
        """Whether nothing more can come of the one job. Otherwise say, once, what is awaited."""
        limits, absent = self._context.limits, self._listed - job.finished_ranks
        if job.under_way:
            if job.idle_seconds <= _QUIET_SECONDS:
                return False
            wait = "waiting for the job's command, which may start more ranks, to end"
        elif absent and job.idle_seconds <= limits.absent_seconds:
            wait = f"waiting up to {limits.absent_seconds} s for rank {_first_few(absent)}"
        elif ranks := _first_few(job.returning_ranks):
            wait = f"waiting up to {limits.rank_seconds} s for rank {ranks} to be started again"
        else:
            return True
        if wait != self._announced_wait:
            self._announced_wait = wait
            self._terminal.say(wait)
        return False

    def _stream_for(self, hello: Any) -> RankStream:
        if hello.version != VERSION:
            raise Refusal(
                f"it speaks protocol {VERSION} and the agent {hello.version}; install the same "
                "release of npu-probe on both sides"
            )
        if not 0 < len(hello.start) <= 200 or len(hello.job) > 200:
            raise Refusal("the job's id is over 200 characters; give a shorter --job-id")
        if hello.rank not in self._rank_list:
            raise Refusal(
                f"it was started for ranks {self._rank_list} only; give the agent the same ranks"
            )
        if hello.start not in self._streams:
            for scope in set(self._scopes(BY_START, hello.start)) - self._jobs.keys():
                self._load(scope)
        if stream := self._streams.get(hello.start):
            return stream
        if self.open_streams >= (most := self._context.limits.streams):
            raise Busy(f"it serves {most:,} ranks already; raise --max-streams, or add a server")
        job = self._only_job(hello) if self._single else self._one_of_many(hello)
        job.begin(hello)
        stream = self._streams[hello.start] = RankStream(hello.start, job, self._context)
        self._terminal.say(f"rank {hello.rank} of job {printable(hello.job)} connected")
        return stream

    def _one_of_many(self, hello: Any) -> Job:
        jobs = [job for job in reversed(self._jobs.values()) if not self._is_taken(job, hello)]
        own = [job for job in jobs if job.under_way and job.has_launch(hello.launch)]
        namesakes = [job for job in (*own, *jobs) if hello.job in job.names]
        job = max(namesakes, key=lambda job: job.under_way, default=None)
        if job is not None and job.under_way:
            return job
        for earlier in own:
            if not (earlier.shared and hello.job_is_shared):  # One had no rendezvous to go by.
                return earlier
            earlier.stop_awaiting()  # The command has gone on to another run.
        if job is None and (scopes := self._scopes(BY_NAME, hello.job)):
            job = self._recent(scopes[-1])
        if job is None and (scopes := self._scopes(BY_LAUNCH, hello.launch)):
            job = self._jobs.get(scopes[-1]) or self._recent(scopes[-1])
            job = None if job and job.shared and hello.job_is_shared else job
        # An id such as the rendezvous address comes round again with the next run.
        if job is not None:
            late = job.idle_seconds < self._context.limits.absent_seconds
            late &= hello.rank not in job.finished_ranks
            # A stream from before the rendezvous, whose rank was a guess, has been overtaken.
            early = job.has_launch(hello.launch) and not hello.job_is_shared
            overtaken = early and job.names != {hello.job}
            overtaken &= job.idle_seconds < _OVERTAKEN_SECONDS
            if late or overtaken or job.returning_ranks:
                return job
        name = re.sub(r"[^\w.-]", "_", hello.job).strip(".-")[:60] or "job"
        root = self._context.store.root
        scopes_to_try = (f"{name}.{n}" if n > 1 else name for n in count(1))
        free = (s for s in scopes_to_try if not (s in self._jobs or (root / as_path(s)).exists()))
        return self._create(hello.job, hello.job_is_shared, next(free))

    def _is_taken(self, job: Job, hello: Any) -> bool:
        """Whether another launch is, or has been to its end, the rank that `hello` claims."""
        rivals = (self._streams[start] for start in job.rival_starts(hello))
        return any(_is_live(i) or (i.account.ended and not i.account.may_return) for i in rivals)

    def _only_job(self, hello: Any) -> Job:
        if (job := self._jobs.get(_ONLY)) is None:
            return self._create(hello.job, hello.job_is_shared, _ONLY)
        contested = any(_is_live(self._streams[start]) for start in job.rival_starts(hello))
        if job.has_launch(hello.launch) or (hello.job in job.names and not contested):
            return job
        # Ranks that were launched apart make up different ids, and are still one job.
        another = job.shared and hello.job_is_shared
        same_rank = [i for i in self._streams.values() if i.account.rank == hello.rank]
        if not self._any_connected and (another or same_rank):  # The last run was cut short.
            job.retire()
            self._streams.clear()
            return self._create(hello.job, hello.job_is_shared, _ONLY)
        if another or any(map(_is_live, same_rank)):
            raise Refusal(
                f"it serves only job {printable(job.name)}; start another server, or one without "
                "--rank-list"
            )
        return job

    def _scopes(self, kind: str, key: str) -> list[str]:
        found = self._context.store.find(kind, key)
        return [scope for scope in found if (scope == _ONLY) == self._single]

    def _recent(self, scope: str) -> Job | None:
        """Load a job that is over, if it is fresh enough for another start to belong to it."""
        starts = JobStore(self._context.store, scope).load(BY_START).values()
        idle = time.time() - max((start["finished_at"] for start in starts), default=0)
        if scope in self._jobs or idle > self._context.limits.absent_seconds:
            return None
        try:
            return self._load(scope)
        except UsageError:  # It was judged in another way, so this is a run of its own.
            return None

    def _load(self, scope: str) -> Job | None:
        store = JobStore(self._context.store, scope)
        if (job := Job.resume(store, self._context)) is None:
            self._terminal.say(f"the CSVs in {store.path} are gone or edited, so their job is over")
            store.forget()
            return None
        job.concluded = not (self._single or store.load(UNFINISHED) or job.open_starts)
        job.ledger.expected_ranks = self._listed
        job.joiner.resume()
        self._jobs[scope] = job
        for start in job.ledger.starts:
            self._streams[start] = RankStream(start, job, self._context)
        return job

    def _create(self, name: str, shared: bool, scope: str) -> Job:
        store = JobStore(self._context.store, scope)
        if self._single and not self._jobs:  # The waiting page would be kept as an earlier run's.
            (store.path / folder.PAGE_FILE).unlink(missing_ok=True)
        job = self._jobs[scope] = Job.create(name, shared, store, self._context)
        job.ledger.expected_ranks = self._listed
        return job

    def _unload(self, job: Job) -> None:
        """Free the memory of a job that is over, and all on disk."""
        streams = [self._streams.get(start) for start in job.ledger.starts]
        if self._jobs.get(job.store.scope) is not job or not job.concluded:
            return
        if any(stream and (stream.connection or not stream.idle) for stream in streams):
            return
        del self._jobs[job.store.scope]
        for start in job.ledger.starts:
            self._streams.pop(start, None)


def _first_few(ranks: Iterable[int]) -> str:
    return ",".join(map(str, sorted(ranks)[:20]))


def _is_live(stream: RankStream) -> bool:
    return stream.connection is not None and not stream.account.finished
