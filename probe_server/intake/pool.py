"""The worker processes. A replay that crashes or hangs costs its own call, and nothing else."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from probe_proto import stream
from probe_proto.errors import UsageError
from probe_proto.messages import CHUNK_BYTES
from probe_server.intake.limits import Limits, usable_cores
from probe_server.intake.turns import Turns
from probe_server.verdict import outcome
from probe_server.verdict.outcome import Method, Row

_TUNING = {
    "THP_MEM_ALLOC_ENABLE": "1",  # Or a replay spends half its time touching fresh memory.
    "OMP_WAIT_POLICY": "PASSIVE",  # Threads that spin are many times slower on a busy machine.
}
_LONGEST_ANSWER = 1 << 30
_PULSE_SECONDS = 2.0
_START_SECONDS = 300.0  # Importing torch from a cold network disk is slow.
# While no worker can be started, a call waits this long for one.
_RESPAWN_SECONDS = 60.0


class _Task(NamedTuple):
    record: stream.Record
    keeping: Mapping[str, Any]
    on_progress: Callable[[], None]
    rows: "asyncio.Future[list[Row]]"


class _Worker:
    def __init__(self, threads: int, memory: int, method: Method) -> None:
        self._channel, theirs = socket.socketpair()
        # Without the working folder on the path, where a user's file could shadow a module.
        start = "import runpy, sys; del sys.path[0]; runpy.run_module('{}', run_name='__main__')"
        arguments = [*map(str, (theirs.fileno(), threads, memory)), json.dumps(asdict(method))]
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", start.format(f"{__package__}.worker"), *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env={**_TUNING, **os.environ},
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C asks the server to finish, which needs them.
            )
        self.writer: asyncio.StreamWriter | None = None

    async def connect(self) -> None:
        self.reader, self.writer = await asyncio.open_unix_connection(
            sock=self._channel, limit=_LONGEST_ANSWER
        )
        if not await asyncio.wait_for(self.reader.readline(), _START_SECONDS):
            raise ConnectionError("it ended at once")

    async def send(self, record: stream.Record, keeping: Mapping[str, Any]) -> None:
        assert self.writer is not None and record.payload is not None
        self.writer.write(json.dumps(keeping).encode() + b"\n")
        for part in stream.frame(bytes(record.header), [record.payload]):
            view = memoryview(part)
            for start in range(0, len(view), CHUNK_BYTES):
                self.writer.write(view[start : start + CHUNK_BYTES])
                await self.writer.drain()

    async def report_work(self, on_progress: Callable[[], None]) -> None:
        """One large product is silent for minutes, and a job that is ending should wait for it."""
        spent = None
        with contextlib.suppress(OSError):
            while True:
                await asyncio.sleep(_PULSE_SECONDS)
                status = Path(f"/proc/{self.process.pid}/stat").read_text()
                earlier, spent = spent, status.rpartition(")")[2].split()[11:13]  # Its CPU time.
                if earlier not in (None, spent):
                    on_progress()

    def stop(self) -> int:
        self.process.kill()
        (self.writer or self._channel).close()
        return self.process.wait()


class Pool:
    def __init__(
        self, size: int, method: Method, limits: Limits, say: Callable[[str], None]
    ) -> None:
        self.waiting = 0  # Calls that have no verdict yet.
        self.failures = 0
        self._size = size
        self._threads = max(usable_cores() // size, 1)
        self._method = method
        self._limits = limits
        self._say = say
        self._workers: set[_Worker] = set()
        self._turns: Turns[_Task] = Turns()

    async def start(self) -> list["asyncio.Task[None]"]:
        """Return once every worker is ready, with the tasks that keep them at work."""
        try:
            workers = await asyncio.gather(*(self._spawn() for _ in range(self._size)))
        except (OSError, asyncio.TimeoutError) as error:
            raise UsageError(
                f"a replay worker could not start ({str(error) or 'timed out'}); see above, "
                f"and check that `{sys.executable} -c 'import torch, numpy'` works"
            ) from None
        return [asyncio.ensure_future(self._work(worker)) for worker in workers]

    def close(self) -> None:
        while self._workers:
            self._workers.pop().stop()

    def judge(
        self,
        job: Hashable,
        rank: int,
        record: stream.Record,
        keeping: Mapping[str, Any],
        on_progress: Callable[[], None],
    ) -> "asyncio.Future[list[Row]]":
        task = _Task(record, keeping, on_progress, asyncio.get_running_loop().create_future())
        self._turns.put(job, rank, task)
        self.waiting += 1
        return task.rows

    async def _work(self, worker: _Worker | None) -> None:
        while True:
            task = await self._turns.get()
            if worker is not None and worker.process.poll() is not None:
                await self._retire(worker)  # It died idle, so this call is not to blame.
                worker = None
            if (worker := worker or await self._respawn()) is None:
                rows = outcome.skipped("the server could not start a worker to replay it")
            else:
                try:
                    rows = await self._ask(worker, task)
                except asyncio.TimeoutError:
                    await self._retire(worker)
                    worker, seconds = None, self._limits.replay_seconds
                    rows = outcome.skipped(f"the replay made no progress for {seconds} s")
                except (OSError, ValueError):
                    cause, worker = _cause(await self._retire(worker)), None
                    rows = outcome.skipped(f"the replay crashed the server's worker ({cause})")
            self.waiting -= 1
            task.record.payload = None
            task.rows.set_result(rows)

    async def _ask(self, worker: _Worker, task: _Task) -> list[Row]:
        seconds = self._limits.replay_seconds
        await asyncio.wait_for(worker.send(task.record, task.keeping), seconds)
        task.record.payload = None  # The worker has it now.
        pulse = asyncio.ensure_future(worker.report_work(task.on_progress))
        try:
            while (line := await asyncio.wait_for(worker.reader.readline(), seconds)) == b"\n":
                task.on_progress()
        finally:
            pulse.cancel()
        if not line.endswith(b"\n"):
            raise ConnectionError
        return outcome.loads(line)

    async def _spawn(self) -> _Worker:
        worker = _Worker(self._threads, self._limits.replay_bytes, self._method)
        self._workers.add(worker)
        try:
            await worker.connect()
        except (OSError, asyncio.TimeoutError):
            await self._retire(worker)
            raise
        return worker

    async def _respawn(self) -> _Worker | None:
        deadline, pause = time.monotonic() + _RESPAWN_SECONDS, 0.5
        while time.monotonic() < deadline:
            try:
                return await self._spawn()
            except (OSError, asyncio.TimeoutError) as error:
                self._say(
                    f"a replay worker could not start ({str(error) or 'timed out'}); trying again"
                )
            await asyncio.sleep(pause)
            pause *= 2
        return None

    async def _retire(self, worker: _Worker) -> int:
        self.failures += 1
        for _ in range(20):  # For its own exit status, if it is going down by itself.
            if worker.process.poll() is None:
                await asyncio.sleep(0.01)
        self._workers.discard(worker)
        return worker.stop()


def _cause(code: int) -> str:
    if code == -signal.SIGKILL:
        return "killed, perhaps for lack of memory"
    return signal.strsignal(-code) or str(code) if code < 0 else f"exit status {code}"
