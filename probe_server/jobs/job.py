"""One job on the server: its ranks' streams, and the report that their verdicts go into."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from probe_proto.call import Fate, Gauge
from probe_proto.codec import Label, Membership
from probe_proto.errors import UsageError
from probe_server.diagnosis import Destination
from probe_server.jobs.committer import Committer
from probe_server.jobs.joiner import Joiner, Services
from probe_server.jobs.page_refresher import PageRefresher
from probe_server.limits import ByteSemaphore, Limits
from probe_server.report import folder, terminal
from probe_server.report.api_filter import ApiFilter
from probe_server.report.devices import Devices
from probe_server.report.events import Events
from probe_server.report.folder import ResultsFolder, Writing
from probe_server.report.history import History
from probe_server.report.ledger import Ledger
from probe_server.report.page.details import DetailRow, rows_of_call
from probe_server.report.processes import Processes
from probe_server.report.rank_starts import Start
from probe_server.report.store import JobStore, Store
from probe_server.report.summary import Failures, Summary
from probe_server.report.tables import printable
from probe_server.report.terminal import Terminal
from probe_server.report.wording import several
from probe_server.verdict.outcome import Method, Row, worst
from probe_server.workers.pool import ReplayPool

# The kinds of state by which a job can be found in the store.
BY_NAME, BY_START, BY_LAUNCH, UNFINISHED = "job", "start", "launch", "unfinished"
_HISTORY, _HISTORY_OF_A_RANK = "history", "history of a rank"
_ORIGIN, _AWAITED, _FAILURE = "origin", "awaited", "failure"
# With no heartbeat for this long, a command has ended, as when its container was taken down.
_COMMAND_SECONDS = 20.0
_TRACING, _BLAMING = "trace NaNs and spikes", "compare devices"
_SUMMARY_SECONDS = 1.0
# A summary lists every rank, so a large job's is made less often.
_SUMMARYS_SHARE_OF_TIME = 0.02
_FEW_STARTS = 64
_BRIEF_SECONDS_A_START = 0.001


@dataclass
class ServerContext:
    """What the jobs and streams of one server share. Only this package reads it."""

    limits: Limits
    method: Method
    api_filter: ApiFilter
    store: Store
    committer: Committer
    pool: ReplayPool
    memory: ByteSemaphore
    terminal: Terminal
    error_data: bool = False
    accepted: tuple[str, ...] = ()  # Operators whose errors the user knows of.
    page_thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))
    pages: set[asyncio.Future[str]] = field(default_factory=set)  # Final ones being written.
    # Since the server started, for its metrics: each verdict, and `bytes`.
    totals: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class _Identity:
    name: str
    shared: bool
    stamp: str
    standard: str
    three_way: bool
    # An earlier release's files have no such columns.
    by_process: bool = False
    magnitudes: bool = False


@dataclass(frozen=True)
class _Origin:
    """What a start's `Hello` said of where it comes from."""

    job: str
    shared: bool
    launch: str


class _Ledger(Ledger):
    """A ledger that caches each finding's brief in a large job, where one costs O(ranks)."""

    def __init__(self, prefix: str, accepted: tuple[str, ...]) -> None:
        super().__init__(prefix, accepted)
        self._briefs: dict[tuple[str, bool], tuple[float, dict[str, Any] | None]] = {}

    def brief(self, operator: str) -> dict[str, Any] | None:
        if len(self.starts) <= _FEW_STARTS:
            return super().brief(operator)
        key = operator, operator in self.histories and self.histories[operator].erred
        stale_at, brief = self._briefs.get(key, (0.0, None))
        if brief is None or time.monotonic() > stale_at:
            brief = super().brief(operator)
            self._briefs[key] = time.monotonic() + len(self.starts) * _BRIEF_SECONDS_A_START, brief
        return brief


class Job:
    """One job's ledger and files. Its streams and the manager call it, on the event loop."""

    def __init__(self, identity: _Identity, store: JobStore, context: ServerContext) -> None:
        self.name, self.shared = identity.name, identity.shared
        self.store = store
        self.ledger = _Ledger("" if store.scope == "." else f"{store.scope}/", context.accepted)
        self.devices = Devices(store, self.ledger)
        self.open_starts: dict[str, Start] = {}
        self.concluded = False
        self.names = {self.name}  # A script's processes may arrive at several.
        self._launches: set[str] = set()
        self._awaited = ""  # The start whose command goes on.
        self._awaited_until = 0.0
        self._folder = ResultsFolder(
            store, identity.stamp, identity.three_way, identity.by_process, identity.magnitudes
        )
        self._processes = Processes(store) if identity.by_process else None
        self._context = context
        self._stamp = identity.stamp
        self.events = self._new_events()
        self._failures: dict[str, str] = {}  # A gap for each kind of work that has failed.
        self._refresh_at = 0.0
        sizes = {name: file.size_without_draft for name, file in store.files.items()}
        self._page_refresher = PageRefresher(store.path, identity.stamp, context.page_thread, sizes)
        services = Services(context.limits, context.committer, context.pool, context.memory)
        self.joiner = Joiner(store, self.ledger, services, self._add_joined)

    @classmethod
    def create(cls, name: str, shared: bool, store: JobStore, context: ServerContext) -> Job:
        method, stamp = context.method, folder.claim(store.path)
        identity = _Identity(
            name, shared, stamp, method.standard, method.three_way, by_process=True, magnitudes=True
        )
        job = cls(identity, store, context)
        store.forget()
        store.put(BY_NAME, name, asdict(identity))
        store.put("totals", "", job.ledger.totals)
        return job

    @classmethod
    def resume(cls, store: JobStore, context: ServerContext) -> Job | None:
        """Return the job as it was last written, or None if its CSVs are gone or were edited."""
        if not store.repair():
            return None
        (identity,) = (_Identity(**saved) for saved in store.load(BY_NAME).values())
        method = context.method
        if (identity.standard, identity.three_way) != (method.standard, method.three_way):
            flag = " --three-way" if identity.three_way else ""
            raise UsageError(
                f"the job in {store.path} was begun with --standard {identity.standard}"
                f"{flag}; give the same to carry on, or another -o"
            )
        job = cls(identity, store, context)
        if identity.by_process:
            job._processes = Processes(store, resumed=True)
        job.devices = Devices(store, job.ledger, resumed=True)
        job.ledger.resume(store.load("totals")[""], store.load(BY_START))
        job.events = job._new_events(resumed=True)
        job._failures = store.load(_FAILURE)
        job.ledger.histories = {k: History(**v) for k, v in store.load(_HISTORY).items()}
        for key, tally in store.load(_HISTORY_OF_A_RANK).items():
            rank, _, operator = key.partition(" ")
            job.ledger.histories[operator].ranks[rank] = tally
        for start, account in job.ledger.starts.items():
            job._folder.open(account.rank, resumed=True)
            if not account.finished:
                job.reopen(start)
        for saved in store.load(_ORIGIN).values():
            job._note_origin(_Origin(**saved))
        if awaited := store.load(_AWAITED).get(""):
            job._await_command(awaited)
        return job

    def _new_events(self, resumed: bool = False) -> Events:
        say = self._context.terminal.say
        return Events(self.store, self.ledger.starts, self.devices.host_of, say, resumed)

    @property
    def under_way(self) -> bool:
        """Whether a rank has not finished, or the launcher's command may start another."""
        return bool(self.open_starts or self._awaited)

    @property
    def is_settled(self) -> bool:
        """Whether nothing more can come of it, unless another start connects."""
        return not self.under_way and (self.concluded or self.joiner.is_settled)

    def has_launch(self, launch: str) -> bool:
        return bool(launch) and launch in self._launches

    def rival_starts(self, hello: Any) -> list[str]:
        """Return the starts by which another launch has been the rank that `hello` claims."""
        if not hello.rank_is_exclusive or self.has_launch(hello.launch):
            return []
        return [
            start
            for start, account in self.ledger.starts.items()
            if (account.rank, account.world_size) == (hello.rank, hello.world_size)
            and not account.withdrawn
        ]

    def awaits(self, start: str) -> bool:
        return bool(start) and start == self._awaited

    def note_heartbeat(self, start: str, runs: bool) -> bool:
        """Note whether the command behind `start` still runs. Return whether it is awaited."""
        if self.awaits(start) and runs:
            self._awaited_until = time.monotonic() + _COMMAND_SECONDS
        elif self.awaits(start):
            self.stop_awaiting()
        return self.awaits(start)

    def check_heartbeat(self) -> None:
        if self._awaited and time.monotonic() > self._awaited_until:
            self.stop_awaiting()

    def stop_awaiting(self) -> None:
        self._awaited, self.ledger.awaited_ranks = "", []
        self.store.put(_AWAITED, "", None)

    def _await_command(self, start: str) -> None:
        self._awaited, self.ledger.awaited_ranks = start, [self.ledger.starts[start].rank]
        self._awaited_until = time.monotonic() + _COMMAND_SECONDS
        self.store.put(_AWAITED, "", start)

    def _note_origin(self, origin: _Origin) -> None:
        self.names.add(origin.job)
        self.shared |= origin.shared
        self._launches.add(origin.launch)

    @property
    def finished_ranks(self) -> set[int]:
        return {s.rank for s in self.ledger.starts.values() if s.finished and not s.withdrawn}

    @property
    def returning_ranks(self) -> set[int]:
        """The ranks whose last start failed so lately that another may yet come."""
        since = time.time() - self._context.limits.rank_seconds
        latest = {s.rank: s for s in self.ledger.starts.values() if not s.withdrawn}
        return {rank for rank, s in latest.items() if s.may_return and s.finished_at > since}

    @property
    def idle_seconds(self) -> float:
        return time.time() - max((s.finished_at for s in self.ledger.starts.values()), default=0)

    def destination(self, rank: int) -> Destination:
        path = str(self.store.path.absolute())
        return Destination(path, self._stamp, rank, self._context.error_data)

    def begin(self, hello: Any) -> None:
        self.ledger.starts[hello.start] = Start(
            hello.rank,
            hello.framework[:100],
            world_size=hello.world_size,
            chosen_ranks=hello.ranks[:1000],
            chosen_steps=hello.steps[:1000],
            coverage=hello.coverage[:100],
            budget=hello.budget,
        )
        origin = _Origin(hello.job, hello.job_is_shared, hello.launch[:200])
        self._note_origin(origin)
        self.store.put(_ORIGIN, hello.start, origin)
        if origin.launch:
            self.store.put(BY_LAUNCH, origin.launch, True)
        self.devices.begin(hello)
        self.events.begin(hello)
        self._folder.open(hello.rank)
        self.reopen(hello.start)

    def reopen(self, start: str) -> None:
        account = self.open_starts[start] = self.ledger.starts[start]
        account.finished, account.problem = False, ""
        self.concluded = False
        self.ledger.provisional.clear()
        self.store.put(UNFINISHED, "", True)
        self.store.put(BY_START, start, account)

    def advance(self, start: str, offset: int, size: int) -> None:
        """Note that the stream is accounted for up to `offset`, with `size` more bytes taken in."""
        account = self.ledger.starts[start]
        account.offset = offset
        self.joiner.note_advance()
        self.ledger.bytes_received += size
        self._context.totals["bytes"] += size
        self.store.put(BY_START, start, account)
        self.store.put("totals", "", self.ledger.totals)

    def add_call(
        self, start: str, label: Label, rows: list[Row] | None, is_of_device: bool = True
    ) -> None:
        """Record a call's verdict. `rows` is None if the server's lists leave the call out."""
        account = self.open_starts[start]
        if rows is None:
            self.ledger.add_filtered(account, label.operator)
            return
        label, shown = self._write_rows(start, label, rows, Writing.IN_ITS_STEP)
        self._page_refresher.add(shown)
        self._note_verdict(account, label, rows, self.ledger.add(account, *label, rows))
        if is_of_device:
            self._weigh(start, label, rows)
        with self._contained(_TRACING):
            self.events.add_call(start, label, rows)

    def add_part(self, start: str, offset: int, membership: Membership, header: bytes) -> None:
        """Take in a call that is judged together with other ranks'."""
        self.open_starts[start].received += 1
        self.joiner.add(start, offset, membership, header)
        with self._contained(_TRACING):
            self.events.add_part(start, membership.label)

    def _add_joined(self, start: str, label: Label, rows: list[Row]) -> None:
        """A rank that receives a wrong value may be healthy, so this is no evidence on devices."""
        account = self.ledger.starts[start]
        label, shown = self._write_rows(start, label, rows, Writing.ALONE)
        self._page_refresher.add(shown)
        first_errors = self.ledger.add_verdict(account, *label, rows)
        if history := self.ledger.histories.get(printable(label.operator)):
            history.across_ranks = True
        self._note_verdict(account, label, rows, first_errors)
        self.store.put(BY_START, start, account)
        self.store.put("totals", "", self.ledger.totals)

    def _write_rows(
        self, start: str, label: Label, rows: list[Row], writing: Writing
    ) -> tuple[Label, Iterator[DetailRow]]:
        """Return the label under a name that is unique in the rank, and the rows for the page."""
        rank, process = self.ledger.starts[start].rank, None
        if self._processes is not None:
            process, site = self._processes.place(rank, start, label.site)
            label = label._replace(site=site)
        named = self._folder.add(rank, start, *label, rows, process, writing)
        return label, rows_of_call(rank, *label, named)

    def _note_verdict(
        self, account: Start, label: Label, rows: list[Row], first_errors: Failures | None
    ) -> None:
        if first_errors:
            self._context.terminal.say(terminal.first_error(first_errors, account.rank))
        if history := self.ledger.histories.get(operator := printable(label.operator)):
            # Apart, or each commit would write every rank's tally of every operator.
            self.store.put(_HISTORY, operator, partial(replace, history, ranks={}))
            tally = history.ranks.get(str(account.rank))
            self.store.put(_HISTORY_OF_A_RANK, f"{account.rank} {operator}", tally)
        status = worst(row.status for row in rows)
        self._context.totals[status.value.lower()] += 1
        self._context.terminal.count(status)

    def add_rerun(self, start: str, label: Label, rows: list[Row] | None) -> None:
        account = self.open_starts[start]
        if not self.ledger.passes_over(account, label.operator, rows):
            self.add_call(start, label, rows)
        elif rows:
            self._weigh(start, label, rows)

    def add_gradient_check(self, start: str, label: Label, rows: list[Row] | None) -> None:
        account = self.open_starts[start]
        kernels = self._folder.status_of(account.rank, start, label.site)
        if rows and (rows := self.ledger.gradients.add(account, label.operator, rows, kernels)):
            self.add_call(start, label, rows, is_of_device=False)
        else:
            account.received += 1

    def _weigh(self, start: str, label: Label, rows: list[Row]) -> None:
        with self._contained(_BLAMING):
            if news := self.devices.add_call(self.open_starts[start].rank, start, label, rows):
                self._context.terminal.say(printable(news))

    def add_watch(self, start: str, watch: Any) -> None:
        with self._contained(_TRACING):
            self.events.add_watch(start, watch)

    @contextmanager
    def _contained(self, work: str) -> Iterator[None]:
        """No verdict depends on events or blame, so their failure is a gap, and stops nothing."""
        try:
            yield
        except Exception as error:
            if work not in self._failures:
                self._failures[work] = printable(f"the server failed to {work}: {error!r:.200}")
                self.store.put(_FAILURE, work, self._failures[work])
                self._note_own_gaps()

    def end_step(self, start: str, step: int, tally: Mapping[str, int]) -> None:
        account = self.open_starts[start]
        if any(tally.get(key, 0) != account.tally.get(key, 0) for key in Fate):
            account.note_step(step)  # Otherwise it is the empty step after the last `step()`.
        with self._contained(_TRACING):
            self.events.end_step(start, step, tally)
        account.note_tally(tally)
        self._folder.end_step(account.rank, start)

    def end(self, start: str, end: Any) -> None:
        account = self.abandon(start, end.problem, end.tally)
        account.ended, account.withdrawn, account.may_return = True, end.withdrawn, end.may_return
        if end.tally.get(Gauge.ENDED_EARLY):  # The chosen steps are over, whatever follows.
            self.stop_awaiting()
        elif end.command_goes_on:
            self._await_command(start)
        self._folder.end_step(account.rank, start)

    def abandon(self, start: str, problem: str, tally: Mapping[str, int]) -> Start:
        """Stop waiting for a stream. It can be reopened."""
        with self._contained(_TRACING):
            self.events.end(start)
        self.joiner.note_end()
        account = self.open_starts.pop(start)
        account.finished, account.finished_at, account.problem = True, time.time(), problem[:500]
        if tally:
            account.note_tally(tally)
        self.store.put(BY_START, start, account)
        return account

    def refresh(self) -> None:
        if not self.concluded and time.monotonic() >= self._refresh_at:
            began = time.thread_time()
            self._note_own_gaps()
            self._folder.write_summary(summary := self._summary())
            self._page_refresher.refresh(summary)
            pause = (time.thread_time() - began) / _SUMMARYS_SHARE_OF_TIME
            self._refresh_at = time.monotonic() + max(pause, _SUMMARY_SECONDS)

    def gaps_for(self, start: str) -> list[str]:
        self._note_own_gaps()
        gaps = self.ledger.gaps_for(self.ledger.starts[start])
        if parts := self.joiner.unjudged[start]:
            gaps.append(f"{several(parts, 'call')} had no verdict yet, for want of other ranks")
        return gaps

    def _note_own_gaps(self) -> None:
        told = self.ledger.server_gaps
        self.ledger.server_gaps = [*self.store.gaps, *self._failures.values()]
        for gap in self.ledger.server_gaps:
            if gap not in told:
                self._context.terminal.say(printable(f"in {self.store.path}, {gap}"))

    def _summary(self) -> Summary:
        summary = self.ledger.summary(self.name, self._stamp)
        with self._contained(_BLAMING):
            summary = self.devices.explained(summary)
        with self._contained(_TRACING):
            summary = self.events.explained(summary)
        return replace(summary, answer=self.ledger.answer) if self._failures else summary

    def retire(self) -> None:
        """Close the CSVs of a job whose folder another is about to take."""
        self.joiner.retire()
        self._draft()

    def _draft(self) -> list[DetailRow]:
        """Show what is still open, as it stands. Return the rows of the parts that wait."""
        drafts: list[DetailRow] = []
        self.ledger.provisional.clear()
        for start, label, rows in self.joiner.provisional():
            self.ledger.add_provisional(label.operator, rows[0].message)
            drafts += self._write_rows(start, label, rows, Writing.DRAFT)[1]
        self._folder.draft_open_steps()
        return drafts

    def conclude(self, for_good: bool = True) -> None:
        """Write the report. Unless `for_good`, a server that starts on this folder carries on."""
        self.concluded, self.ledger.awaited_ranks = True, []
        for account in self.open_starts.values():
            account.problem = "the server was stopped before it finished"
        self._context.store.inspect(self.store)
        self._note_own_gaps()
        drafts = self._draft()
        self._folder.write_summary(summary := self._summary())
        text = terminal.closing_summary(summary, self.store.path, self.ledger.prefix)

        def announce() -> None:
            say = self._context.terminal.say
            page = asyncio.wrap_future(self._page_refresher.write(self._summary(), drafts))
            self._context.pages.add(page)
            page.add_done_callback(lambda _: say(page.result() + text))
            page.add_done_callback(self._context.pages.discard)
            if for_good and self.concluded:  # Only now, so that a kill before this repeats it.
                self.store.put(UNFINISHED, "", None)

        self._context.committer.after(self, announce)
