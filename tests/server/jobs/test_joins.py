"""Parts that wait for other ranks', which may be late, dead, restarted or elsewhere."""

import asyncio
import json
import os
import random
import signal
import sqlite3
import time
from contextlib import ExitStack, closing
from unittest import mock

import pytest

from probe_proto import codec, stream
from probe_proto.spool import Manifest, StreamFolder
from probe_server.jobs import joiner
from probe_server.jobs.committer import Committer
from probe_server.jobs.joiner import Joiner, Services
from probe_server.limits import ByteSemaphore, Limits
from probe_server.report.ledger import Ledger
from probe_server.report.rank_starts import Start
from probe_server.report.store import STATE, JobStore, Store
from probe_server.verdict.outcome import Row, Status
from probe_server.workers.join_handler import handle_join
from tests.support.parts import GATHER, gathered, replica_call
from tests.support.processes import Results, children, run, wait_for
from tests.support.wire import Connection, deliver, ending, framed, hello, negation, step_end


def statuses(results, rank):
    return [row["Status"] for row in results.details(rank)]


def test_verdicts_reach_each_ranks_files_and_its_agent(shared_server):
    def data(rank):
        drifted = framed(replica_call(rank, 3, [1, 2 + (rank == 2)], step=1))
        parts = gathered(rank, 0, 3) + step_end(0, 1) + gathered(rank, 1, 3, wrong=rank == 1)
        return parts + drifted + ending(3)

    with ExitStack() as stack:
        fields = {"job": "joined", "world_size": 3}
        links = [stack.enter_context(Connection(shared_server, rank=r, **fields)) for r in range(3)]
        for rank in 1, 0, 2:  # Each is acknowledged while the others have sent nothing.
            links[rank].send(data(rank)[: -len(ending(3))])
            links[rank].await_offset(len(data(rank)) - len(ending(3)))
        for rank, link in enumerate(links):
            link.send(ending(3), len(data(rank)) - len(ending(3)))
        acks = [link.await_offset(len(data(rank))) for rank, link in enumerate(links)]
    assert [list(ack.findings) for ack in acks] == [[], [GATHER], ["replica.parameters"]]
    assert json.loads(acks[1].findings[GATHER])["ranks"] == [1]
    assert not any(ack.gaps or ack.suspects for ack in acks)
    job = shared_server.job("joined")
    found = {f["operator"]: (f["ranks"], f["blame_message"]) for f in job.summary["findings"]}
    assert found == {GATHER: ([1], ""), "replica.parameters": ([2], "")}
    assert (job.summary["counts"]["pass"], job.summary["gaps"]) == (7, [])
    assert sorted(row["Forward Test Success"] for row in job.results(1)) == [
        "error",
        "pass",
        "pass",
    ]
    assert "layers.1.weight differs" in (job.folder / "report.html").read_text()


def test_a_rank_that_ends_without_its_part_gives_a_skip_and_no_gap(shared_server):
    fields = {"job": "unsampled", "world_size": 2}
    with Connection(shared_server, rank=0, **fields) as first:
        first.send(parts := gathered(0, 0) + gathered(0, 1))
        first.await_offset(len(parts))
        deliver(shared_server, gathered(1, 1) + ending(1), rank=1, **fields)
        first.send(ending(2), len(parts))
        assert not first.await_offset(len(parts + ending(2))).gaps
    job = shared_server.job("unsampled")
    (reason,) = job.summary["reasons"]["skip"]
    assert "rank 1 did not sample this call" in reason and job.summary["answer"]["status"] == 0


def test_an_end_is_held_while_another_ranks_part_lies_behind_a_slow_call(shared_server):
    fields = {"job": "held", "world_size": 2}
    with ExitStack() as stack:
        links = [stack.enter_context(Connection(shared_server, rank=r, **fields)) for r in (0, 1)]
        data = gathered(0) + ending(1), negation() + gathered(1) + ending(2)
        with ExitStack() as stopped:
            for worker in children(shared_server.process.pid):
                os.kill(worker, signal.SIGSTOP)
                stopped.callback(os.kill, worker, signal.SIGCONT)
            for rank in 1, 0:
                links[rank].send(data[rank])
                next(links[rank].acks)
            time.sleep(joiner._HOLD_SECONDS + 2)
        assert not any(links[rank].await_offset(len(data[rank])).gaps for rank in (0, 1))


def test_a_spool_that_comes_after_the_report_is_joined_in_place_of_the_skips(serve, tmp_path):
    def spool(rank):
        data = gathered(rank, 0) + gathered(rank, 1, wrong=not rank) + negation() + ending(3)
        (folder := StreamFolder(tmp_path / f"rank{rank}-late")).path.mkdir()
        folder.write_segment(0, data)
        folder.write_manifest(Manifest(hello(rank=rank, world_size=2), len(data), {}))
        folder.path.rename(shared / folder.path.name)

    (shared := tmp_path / "shared").mkdir()
    spool(0)
    server = serve("--nfs-path", shared, own_flags=True)
    job = server.job("job")
    assert statuses(job, 0) == ["pass", "SKIP", "SKIP"] and len(job.results()) == 3
    assert job.summary["reasons"]["skip"] == {
        f"{GATHER}: rank 1 has not connected to this server": 2
    }
    assert "has not connected" in (job.folder / "report.html").read_text()
    spool(1)
    wait_for(lambda: server.output.count("Results are in") == 2)
    assert sorted(statuses(job, 0)) == ["error", "pass", "pass"] and len(job.results()) == 3
    assert (job.summary["counts"]["skip"], job.summary["gaps"], job.blamed) == (0, [], [GATHER])
    assert "has not connected" not in (job.folder / "report.html").read_text()


def test_waiting_parts_outlast_a_kill_and_two_servers_merge(serve, tmp_path):
    def data(rank):
        compared = framed(replica_call(rank, 4, [1, 2 + (rank == 1)]))
        return gathered(rank, 0, 4) + gathered(rank, 0, group="1") + compared

    first = serve("--rank-list", "0,1")
    with Connection(first, start="s", world_size=4) as link:
        link.send(data(0))
        link.await_offset(len(data(0)))
    first.kill()
    second = serve(after=first)
    deliver(second, data(1) + ending(3), rank=1, world_size=4)
    deliver(second, data(0) + ending(3), start="s", world_size=4)
    assert second.wait() == 1
    assert [sorted(statuses(second, rank)) for rank in (0, 1)] == [["SKIP", "error", "pass"]] * 2
    (reason,) = second.summary["reasons"]["skip"]
    assert "--rank-list leaves out ranks 2-3" in reason
    with closing(sqlite3.connect(second.folder / STATE)) as state:
        assert not state.execute("SELECT * FROM state WHERE kind LIKE '%part'").fetchall()

    assert run("probe", "report", second.folder, "-o", tmp_path / "merged").returncode == 1
    (finding,) = Results(tmp_path / "merged").summary["findings"]
    assert (finding["ranks"], finding["blame"]) == ([0, 1], "undecided")


class Stage:
    """A joiner with a real store. Its rows go there too, so that a kill treats both alike."""

    size = 1

    def __init__(self, folder, ledger, **limits):
        self.store, self.ledger = Store(folder), ledger
        self.job, self.committer = JobStore(self.store, "."), Committer(self.store)
        services = Services(Limits(**limits), self.committer, self, ByteSemaphore(1 << 30))
        self.joiner = Joiner(self.job, ledger, services, self._write)
        self.joiner.resume()

    def submit(self, request):
        replies = handle_join(request.record.header.decode(), request.record.payload)
        request.future.set_result([row for _, rows in replies for row in rows])
        return request.future

    def _write(self, start, label, rows):
        key = f"{start} {label.site.step} {random.getrandbits(64)}"
        self.job.put("row", key, [start, label.site.step, rows[0].status, rows[0].message])

    def add(self, start, record):
        """A start is named by its rank, and then a letter."""
        account = self.ledger.starts.setdefault(start, Start(int(start[:-1]), "", world_size=2))
        account.offset += len(record)
        header = record[stream.PREFIX.size :]
        self.joiner.add(start, account.offset, codec.outline(header)[1], header)

    async def rows(self, has_open_streams=True):
        self.joiner.note_end()
        with mock.patch.object(joiner, "_SWEEP_SLICE_SECONDS", -1):  # As on a busy machine.
            self.joiner.tick(has_open_streams)
            while self.joiner._sweep:
                self.joiner.tick(has_open_streams)
        while not self.joiner.is_idle:
            await self.committer.commit()
            await asyncio.sleep(0)
            assert not self.committer.failure
        await self.committer.commit()
        saved = self.job.load("row").values()
        return sorted((start, step, Row(Status(s), text)) for start, step, s, text in saved)


@pytest.fixture
def staged(tmp_path):
    """Return a function that adds parts, and returns the rows and the parts that still wait."""

    async def play(parts, has_open_streams, limits):
        stage = Stage(tmp_path, Ledger(), **limits)
        for start, record in parts:
            stage.add(start, record)
        rows = await stage.rows(has_open_streams)
        stage.store.close()
        return rows, [(start, label.site.step) for start, label, _ in stage.joiner.provisional()]

    return lambda *parts, is_open=True, **limits: asyncio.run(play(parts, is_open, limits))


def test_the_clock_keeps_a_restarted_rank_from_an_earlier_start(staged):
    later = {"run": 1, "since": 5.0, "sent_at": 6.0}
    parts = ("0a", gathered(0)), ("1b", gathered(1, **later)), ("0b", gathered(0, **later))
    rows, waiting = staged(*parts)
    assert [(start, row.status) for start, _, row in rows] == [("0b", "pass"), ("1b", "pass")]
    assert waiting == [("0a", 0)]


def test_so_does_an_earlier_join_where_the_clocks_are_wrong(staged):
    first = ("0a", gathered(0, 0)), ("1a", gathered(1, 0)), ("0a", gathered(0, 1))
    rows, waiting = staged(*first, ("1b", gathered(1, 1, run=1)), ("0b", gathered(0, 1, run=1)))
    assert [row.status for *_, row in rows] == ["pass"] * 4 and waiting == [("0a", 1)]


def test_a_rank_that_has_gone_past_a_call_is_not_waited_for(staged):
    ours = [("0a", gathered(0, count, sent_at=count)) for count in (0, 1, 99, 100)]
    rows, waiting = staged(*ours, *[("1a", gathered(1, n, sent_at=n)) for n in (0, 100)])
    assert [step for _, step, row in rows if row.status == "SKIP"] == [1]
    assert waiting == [("0a", 99)]  # It may have been read out of order.


def test_a_race_is_reported_though_its_peer_never_comes(staged):
    raced = gathered(0, 1, touched="aten.div_", raced=True)
    rows, waiting = staged(("0a", gathered(0, 0)), ("0a", raced), is_open=False)
    assert [(step, row.status) for _, step, row in rows] == [(1, "error")]
    assert waiting == [("0a", 0)]


def test_a_rank_that_has_long_been_alone_is_not_held_at_its_end(tmp_path):
    async def is_released_at_once(seconds):
        stage, released = Stage(tmp_path / str(seconds), Ledger()), []
        with mock.patch("time.monotonic", return_value=time.monotonic() - seconds):
            stage.add("0a", gathered(0))
        stage.joiner.note_advance()
        stage.joiner.after_verdicts("0a", lambda: released.append(True), lambda: None)
        with closing(stage.store):
            await stage.rows()
        return bool(released)

    for seconds in -1000, 11:
        (tmp_path / str(seconds)).mkdir()
        assert asyncio.run(is_released_at_once(seconds)) == (seconds > 0)


def test_a_rank_that_lags_beyond_the_limit_still_joins_the_oldest(staged):
    ahead = [("0a", gathered(0, count)) for count in range(200)]
    other = [(f"{rank}a", gathered(rank, 500, group="1")) for rank in (0, 1)]
    rows, waiting = staged(*ahead, *other, ("1a", gathered(1, 0)), waiting_parts=100)
    assert [step for _, step, row in rows if row.status == "pass"] == [0, 500] * 2
    skips = [row for *_, row in rows if row.status == "SKIP"]
    assert len(waiting) <= 100 and len(skips) + len(waiting) == 199
    assert all(row.failed and "no more room" in row.message for row in skips)


@pytest.mark.parametrize("turns", range(1, 8))
def test_a_kill_in_the_middle_of_a_large_join_leaves_each_rank_one_row(tmp_path, turns):
    size, ledger = 150, Ledger()

    async def killed():
        stage = Stage(tmp_path, ledger)
        for rank in range(size):
            stage.add(f"{rank}a", gathered(rank, 0, size, wrong=rank == 140))
        await stage.committer.commit()
        while not (stage.store.staged or stage.committer.failure):
            await asyncio.sleep(0)
        for _ in range(turns - 1):
            await asyncio.sleep(0)
        stage.store.write(stage.store.take())
        stage.store.close()

    async def resumed():
        stage = Stage(tmp_path, ledger)
        with closing(stage.store):
            return await stage.rows(), stage.job.load("part")

    asyncio.run(killed())
    rows, left = asyncio.run(resumed())
    assert [start for start, *_ in rows] == sorted(ledger.starts) and not left
    assert [start for start, _, row in rows if row.status != "pass"] == ["140a"]
