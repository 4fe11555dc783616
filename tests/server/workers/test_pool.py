"""Calls on their way to the workers and back."""

import asyncio
import mmap
import os
import signal
import subprocess
import sys
from collections import deque
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from probe_proto.stream import Record
from probe_server.limits import Limits
from probe_server.verdict.outcome import Method
from probe_server.workers import worker_handle as handles
from probe_server.workers.pool import FairQueue, ReplayPool
from probe_server.workers.process import CpuMeter
from probe_server.workers.protocol import HEAD, Reply
from probe_server.workers.worker_handle import Request, WorkerHandle
from tests.server.workers import crashing_plugin
from tests.server.workers.pools import judge, run_with_pool, statuses
from tests.support.processes import children, wait_for
from tests.support.wire import negation


def test_a_call_that_hangs_or_crashes_holds_up_no_other(monkeypatch, tmp_path, call):
    monkeypatch.setenv("PYTHONPATH", crashing_plugin.install(tmp_path))
    pool, wrong = ReplayPool(2, Method(), Limits(), print), negation(result=2.0)

    async def scenario():
        data = crashing_plugin.record("wait", tmp_path) + wrong * 6
        waiting, *others = judge(pool, data, tmp_path, error_data=True)
        assert await statuses(others) == ["error"] * 6 and not waiting.done()
        (tmp_path / "go").touch()
        assert await statuses([waiting]) == ["pass"]
        data = call * 3 + crashing_plugin.record("crash", tmp_path) + (wrong + call) * 3
        return await statuses(judge(pool, data))

    assert run_with_pool(pool, scenario) == ["pass"] * 3 + ["SKIP"] + ["error", "pass"] * 3
    assert len(list(tmp_path.glob("ut_error_data/**/*.json"))) == 6  # None was replayed twice.
    assert pool.failures == 1


def test_a_worker_that_cannot_be_started_is_tried_again(monkeypatch, call):
    python, said = sys.executable, []

    def mend(line):
        said.append(line)
        monkeypatch.setattr(sys, "executable", python)

    async def judge_after_a_kill():
        (worker,) = set(children(os.getpid())) - before
        os.kill(worker, signal.SIGKILL)
        os.waitid(os.P_PID, worker, os.WEXITED | os.WNOWAIT)
        monkeypatch.setattr(sys, "executable", "/bin/false")
        # The second is too large for the shared buffer.
        return await statuses(judge(pool, call + negation(size=5 << 20)))

    pool, before = ReplayPool(1, Method(), Limits(), mend), set(children(os.getpid()))
    assert run_with_pool(pool, judge_after_a_kill) == ["pass"] * 2
    assert len(said) == 1 and "could not start" in said[0]


@given(st.lists(st.none() | st.integers(0, 700), max_size=60))
def test_a_payload_stays_whole_until_its_call_is_answered(steps):
    """A number gives a call of that size, and None answers the oldest."""

    async def write(parts):
        written.extend(b"".join(parts))

    async def scenario():
        for number, size in enumerate(steps):
            if size is None and sent:
                assert handle.receive(Reply.DONE, []) is sent.popleft()[0]
            elif size is not None:
                payload = bytearray([number + 1]) * size
                handle.send(request := Request(Record(b"", payload, size, 0)))
                await asyncio.sleep(0)
                place = HEAD.unpack_from(written)[-1]
                assert written[HEAD.size :] == (b"" if place else payload) and place % 64 == 0
                sent.append((request, place))
                written.clear()
            for request, place in sent:
                payload = request.record.payload
                assert not place or shared_buffer[place : place + len(payload)] == payload

    shared_buffer, written, sent = mmap.mmap(-1, 1000), bytearray(), deque()
    handle = WorkerHandle(SimpleNamespace(shared_buffer=shared_buffer, write=write))
    asyncio.run(scenario())


def test_cpu_time_counts_as_progress_only_for_a_long_call(monkeypatch):
    async def scenario():
        handle.send(Request(Record(b"", b"", 0, 0), on_progress=lambda: heard.append(now)))

    now, heard = 0, []
    monkeypatch.setattr(handles, "time", SimpleNamespace(monotonic=lambda: now))
    handle = WorkerHandle(SimpleNamespace(shared_buffer=None, write=lambda parts: asyncio.sleep(0)))
    asyncio.run(scenario())
    for now in 1, 9:  # noqa: B007
        handle.receive(Reply.COMPUTING, [])
    assert (heard, handle.progressed) == ([9], 0)  # A loop that never ends uses CPU time too.


def test_jobs_take_turns_and_so_do_their_ranks():
    queue = FairQueue()
    for name in ["a0"] * 3 + ["a1"] * 2 + ["b0"] * 3:
        queue.put(*name, name)
    queue.put_back(*queue.take(), "again")
    assert queue.peek() == "again"
    assert [queue.take() for _ in range(8)] == ["again", "b0", "a1", "b0", "a0", "b0", "a1", "a0"]
    assert queue.peek() is None


def test_a_worker_makes_progress_only_while_it_computes():
    with subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) as child:
        try:
            wait_for((meter := CpuMeter(child.pid)).has_moved)
            child.send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, child.pid, os.WSTOPPED)
            wait_for(lambda: not meter.has_moved())
        finally:
            child.kill()
