"""The worker processes. A replay that crashes or hangs costs its own call, and nothing else."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from dataclasses import asdict

from probe_proto import stream
from probe_proto.errors import UsageError
from probe_proto.messages import CHUNK_BYTES
from probe_server.verdict import outcome
from probe_server.verdict.outcome import Method, Row

# How long a replay may go without a sign of progress.
REPLAY_SECONDS = 600.0
_LONGEST_ANSWER = 1 << 30


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Worker:
    def __init__(self, threads: int, method: Method) -> None:
        self._channel, theirs = socket.socketpair()
        # Without the working folder on the path, where a user's file could shadow a module.
        start = "import runpy, sys; del sys.path[0]; runpy.run_module('{}', run_name='__main__')"
        arguments = [str(theirs.fileno()), str(threads), json.dumps(asdict(method))]
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", start.format(f"{__package__}.worker"), *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                # Without huge pages, a replay spends half its time touching fresh memory.
                env={"THP_MEM_ALLOC_ENABLE": "1", **os.environ},
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C asks the server to finish, which needs them.
            )
        self.writer: asyncio.StreamWriter | None = None

    async def connect(self) -> None:
        self.reader, self.writer = await asyncio.open_unix_connection(
            sock=self._channel, limit=_LONGEST_ANSWER
        )
        if not await self.reader.readline():
            raise UsageError(
                "a replay worker could not start; see the error above, and check that "
                f"`{sys.executable} -c 'import torch, numpy'` works"
            )

    async def send(self, record: stream.Record) -> None:
        assert self.writer is not None and record.payload is not None
        for part in stream.frame(bytes(record.header), [record.payload]):
            view = memoryview(part)
            for start in range(0, len(view), CHUNK_BYTES):
                self.writer.write(view[start : start + CHUNK_BYTES])
                await self.writer.drain()

    def stop(self) -> int:
        self.process.kill()
        (self.writer or self._channel).close()
        return self.process.wait()


class Pool:
    def __init__(self, size: int, method: Method) -> None:
        self.progress = 0
        self._size = size
        self._threads = max(usable_cores() // size, 1)
        self._method = method
        self._workers: set[_Worker] = set()
        self._idle: asyncio.Queue[_Worker | None] = asyncio.Queue()  # None: one is to be started.

    async def start(self) -> None:
        """Return once every worker is ready."""
        for worker in await asyncio.gather(*(self._spawn() for _ in range(self._size))):
            self._idle.put_nowait(worker)

    def close(self) -> None:
        while self._workers:
            self._workers.pop().stop()

    async def judge(self, record: stream.Record) -> list[Row]:
        worker = await self._idle.get()
        try:
            if worker is not None and worker.process.poll() is not None:
                self._retire(worker)  # It died idle, so this call is not to blame.
                worker = None
            worker = worker or await self._spawn()
            return await self._ask(worker, record)
        except (ConnectionError, asyncio.TimeoutError) as error:
            code = self._retire(worker) if worker else 0
            worker = None
            if isinstance(error, asyncio.TimeoutError):
                return outcome.skipped(f"the replay made no progress for {REPLAY_SECONDS:.0f} s")
            return outcome.skipped(f"the replay crashed the server's worker ({_cause(code)})")
        finally:
            self.progress += 1
            self._idle.put_nowait(worker)

    async def _ask(self, worker: _Worker, record: stream.Record) -> list[Row]:
        await asyncio.wait_for(worker.send(record), REPLAY_SECONDS)
        record.payload = None  # The worker has it now.
        while (line := await asyncio.wait_for(worker.reader.readline(), REPLAY_SECONDS)) == b"\n":
            self.progress += 1
        if not line.endswith(b"\n"):
            raise ConnectionError
        return outcome.loads(line)

    async def _spawn(self) -> _Worker:
        worker = _Worker(self._threads, self._method)
        self._workers.add(worker)
        await worker.connect()
        return worker

    def _retire(self, worker: _Worker) -> int:
        self._workers.discard(worker)
        with contextlib.suppress(subprocess.TimeoutExpired):
            worker.process.wait(0.2)  # For its own exit status, if it is going down by itself.
        return worker.stop()


def _cause(code: int) -> str:
    if code == -signal.SIGKILL:
        return "killed, perhaps for lack of memory"
    return signal.strsignal(-code) or str(code) if code < 0 else f"exit status {code}"
