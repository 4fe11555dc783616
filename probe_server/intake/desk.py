"""Decides which job a stream belongs to, and when a job, or the server's work, is over."""

import re
import time
from itertools import count
from pathlib import Path
from typing import Any

from probe_proto.command_line import Exit
from probe_proto.indices import Indices
from probe_proto.messages import VERSION
from probe_server.intake.api_filter import ApiFilter
from probe_server.intake.inflow import Inflow
from probe_server.intake.job import Job
from probe_server.intake.pool import Pool
from probe_server.report.tables import printable
from probe_server.report.terminal import Terminal

# How long a rank whose connection broke has to come back.
VANISHED_SECONDS = 60.0
# How long a listed rank has to connect, once every other has finished.
ABSENT_SECONDS = 300.0


class Refusal(Exception):
    """Why a stream is not taken. The agent prints it in the job's log."""


class Desk:
    def __init__(
        self,
        output: Path,
        rank_list: Indices,
        three_way: bool,
        api_filter: ApiFilter,
        pool: Pool,
        screen: Terminal,
    ) -> None:
        self.failure: BaseException | None = None
        self._output = output
        self._rank_list = rank_list
        self._three_way = three_way
        self._filter = api_filter
        self._pool = pool
        self._screen = screen
        self._jobs: list[Job] = []
        self._inflows: dict[str, Inflow] = {}  # Ended ones too: their last Ack may have been lost.
        self._open: set[Inflow] = set()
        self._awaited: list[int] = []

    @property
    def idle(self) -> bool:
        """Whether every call that was accepted has its verdict."""
        return all(inflow.idle for inflow in self._open)

    def admit(self, hello: Any) -> Inflow:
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
        if (inflow := self._inflows.get(hello.start)) is None:
            job = self._job_for(hello)
            job.begin(hello.start, hello.rank, hello.framework)
            inflow = Inflow(hello.start, hello.offset, job, self._pool, self._filter, self.fail)
            self._inflows[hello.start] = inflow
            self._screen.say(f"rank {hello.rank} of job {printable(hello.job)} connected")
        elif inflow.abandoned:
            inflow.revive()
        self._open.add(inflow)
        return inflow

    def fail(self, error: BaseException) -> None:
        self.failure = self.failure or error

    def tick(self) -> bool:
        """Do what depends on time. Return whether the one job that was to be served is over."""
        now = time.monotonic()
        for inflow in list(self._open):
            away = inflow.connection is None and now - inflow.disconnected_at > VANISHED_SECONDS
            if away and inflow.idle and not inflow.ended:
                inflow.abandon(f"its connection broke, and stayed so for {VANISHED_SECONDS:.0f} s")
            if inflow.ended:
                self._open.remove(inflow)
        for job in self._jobs:
            if job.open_starts or self._rank_list.ranges:
                job.refresh()
            else:
                job.conclude()
        if not (self._rank_list.ranges and self._jobs) or self._jobs[0].open_starts:
            return False
        awaited = self._unfinished_ranks()
        if awaited and awaited != self._awaited:
            self._awaited = awaited
            ranks = ",".join(map(str, awaited[:20]))
            self._screen.say(f"waiting up to {ABSENT_SECONDS:.0f} s for rank {ranks}")
        return not awaited or now - self._jobs[0].idle_since > ABSENT_SECONDS

    def close(self) -> Exit:
        """Write every report, and return the exit status."""
        for inflow in self._open:
            if not inflow.ended:
                inflow.abandon("the server was stopped before it finished")
        if self._rank_list.ranges:
            if not self._jobs:
                self._new_job("(none)", False, self._output)
            self._jobs[0].ledger.absent_ranks = self._unfinished_ranks()
        for job in self._jobs:
            job.conclude()
        if not self._jobs:
            self._screen.say("no job connected, so nothing was checked")
        statuses = {job.ledger.exit_status for job in self._jobs} or {Exit.INCOMPLETE}
        return Exit.FAULT if Exit.FAULT in statuses else max(statuses)

    def _unfinished_ranks(self) -> list[int]:
        return sorted(set(self._rank_list.listed()) - self._jobs[0].finished_ranks)

    def _job_for(self, hello: Any) -> Job:
        if self._rank_list.ranges:
            return self._only_job(hello)
        job = next((job for job in reversed(self._jobs) if job.name == hello.job), None)
        # An id such as the rendezvous address comes round again with the next run.
        if job is not None and (job.open_starts or hello.rank not in job.finished_ranks):
            return job
        name = re.sub(r"[^\w.-]", "_", hello.job).strip(".-")[:60] or "job"
        folders = (self._output / (f"{name}.{n}" if n > 1 else name) for n in count(1))
        return self._new_job(
            hello.job, hello.job_is_shared, next(f for f in folders if not f.exists())
        )

    def _only_job(self, hello: Any) -> Job:
        if not self._jobs:
            return self._new_job(hello.job, hello.job_is_shared, self._output)
        job = self._jobs[0]
        # Ranks that were launched apart make up different ids, and are still one job.
        taken = any(
            inflow.connection is not None and job.open_starts[inflow.start].rank == hello.rank
            for inflow in self._open
            if not inflow.ended
        )
        if hello.job != job.name and (taken or (job.shared and hello.job_is_shared)):
            raise Refusal(
                f"it serves only job {printable(job.name)}; start another server, or one without "
                "--rank-list"
            )
        return job

    def _new_job(self, name: str, shared: bool, folder: Path) -> Job:
        self._jobs.append(Job(name, shared, folder, self._three_way, self._screen))
        return self._jobs[-1]
