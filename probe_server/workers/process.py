"""The parent's end of a worker process, or of the proxy for one on Ray."""

from __future__ import annotations

import asyncio
import contextlib
import mmap
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from probe_proto import host
from probe_proto.call import Buffer
from probe_proto.errors import UsageError
from probe_server.report.tables import printable
from probe_server.workers.protocol import Reply, WorkerLost, WorkerSetup, to_json

POLL_SECONDS = 1.0
_DYING_SECONDS = 5.0  # A process with torch loaded outlasts its socket.
_WORKER_ENVIRONMENT = {
    "THP_MEM_ALLOC_ENABLE": "1",  # Or a replay spends half its time touching fresh memory.
    "OMP_WAIT_POLICY": "PASSIVE",  # Threads that spin are many times slower on a busy machine.
}
# Without the working folder on the path, where a user's file could shadow a module.
_BOOTSTRAP = "import runpy, sys; del sys.path[0]; runpy.run_module('{}', run_name='__main__')"
_START_SECONDS = 300.0  # Importing torch from a cold network disk is slow.
_SHARED_BUFFER_BYTES = 32 << 20
_SOCKET_BYTES = 4 << 20  # The system may grant less.


class WorkerProcess:
    """A child that reads requests from a socket and writes lines. It is used on the event loop."""

    def __init__(self, module: str, argument: str, env: Mapping[str, str], shares: bool) -> None:
        self.greeting = b""  # The content of its `Reply.READY`.
        self._loop = asyncio.get_running_loop()
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
        self.shared_buffer: mmap.mmap | None = None
        with theirs, contextlib.ExitStack() as stack:
            descriptors = [theirs.fileno()]
            with contextlib.suppress(OSError):  # Such as `ulimit -f`. The socket will do.
                if shares:
                    stack.callback(os.close, memory := host.nameless_file())
                    os.ftruncate(memory, _SHARED_BUFFER_BYTES)
                    self.shared_buffer = mmap.mmap(memory, _SHARED_BUFFER_BYTES)
                    descriptors.append(memory)
            program = [sys.executable, "-c", _BOOTSTRAP.format(f"{__package__}.{module}")]
            self._child = subprocess.Popen(
                [*program, argument, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=env,
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C is for the parent, which may still need them.
            )
        self._lines: list[bytes] = []
        self._unfinished = bytearray()
        self._ended = False
        self._reported: Exception | None = None  # The cause, if it gave one itself.
        self._changed = asyncio.Event()
        self._meter = CpuMeter(self._child.pid) if module == "main" else None
        self._timer = self._loop.call_later(POLL_SECONDS, self._poll)
        self._loop.add_reader(self._socket, self._receive)

    @classmethod
    async def worker(cls, setup: WorkerSetup, shares: bool = True, **env: str) -> WorkerProcess:
        """Start `main`, with a shared buffer if it `shares`, and with `env` in its environment."""
        env = {**_WORKER_ENVIRONMENT, **os.environ, **env}
        return await cls.start("main", to_json(setup).decode(), env, shares)

    @classmethod
    async def start(
        cls, module: str, argument: str, env: Mapping[str, str], shares: bool = False
    ) -> WorkerProcess:
        """Run a module of this package until it is ready. Raises WorkerLost, or its UsageError."""
        try:
            process = cls(module, argument, env, shares)
        except OSError as error:
            raise WorkerLost(host.limit_behind(error) or str(error)) from None
        try:
            await process._wait_until_ready()
        except BaseException as error:
            process.close()
            if isinstance(error, WorkerLost):
                raise WorkerLost(f"{error}{host.suspected_limits()}") from None
            raise
        return process

    @property
    def alive(self) -> bool:
        return not self._ended and self._child.poll() is None

    async def write(self, parts: Sequence[Buffer]) -> None:
        with contextlib.suppress(OSError):  # `read` will say what became of it.
            for part in parts:
                await self._loop.sock_sendall(self._socket, part)

    async def read(self) -> list[bytes]:
        """Return its next lines, or none after `POLL_SECONDS`. Raises WorkerLost after its last."""
        if not (self._ended or self._lines):
            self._changed.clear()
            await self._changed.wait()
        lines, self._lines = self._lines, []
        if self._ended and not lines:
            deadline = self._loop.time() + _DYING_SECONDS  # For its own exit status.
            while (code := self._child.poll()) is None and not self._reported:
                if self._loop.time() >= deadline:
                    break
                await asyncio.sleep(0.01)
            self.close()
            raise self._reported or WorkerLost(_cause(code))
        return lines

    def close(self) -> None:
        self._timer.cancel()
        self._child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # It may be stuck in a GPU's driver.
            self._child.wait(_DYING_SECONDS)
        if self._socket.fileno() >= 0:
            self._loop.remove_reader(self._socket)
            self._loop.remove_writer(self._socket)
            self._socket.close()
        self.shared_buffer = None

    async def _wait_until_ready(self) -> None:
        deadline = self._loop.time() + _START_SECONDS
        while self._loop.time() < deadline:
            for at, line in enumerate(lines := await self.read()):
                if line[0] == Reply.READY:
                    self.greeting, self._lines[:0] = line[1:-1], lines[at + 1 :]
                    return
        raise WorkerLost("timed out")

    def _receive(self) -> None:
        try:
            data = self._socket.recv(1 << 16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._unfinished += data
        if b"\n" in data:
            end = self._unfinished.rindex(b"\n") + 1
            for line in bytes(self._unfinished[:end]).splitlines(keepends=True):
                if line[0] in (Reply.LOST, Reply.REFUSED):
                    kind = WorkerLost if line[0] == Reply.LOST else UsageError
                    text = printable(line[1:-1].decode(errors="replace"))
                    self._reported = self._reported or kind(text)
                else:
                    self._lines.append(line)
            del self._unfinished[:end]
        if self._reported or not data:
            self._ended = True
            self._loop.remove_reader(self._socket)
        self._changed.set()

    def _poll(self) -> None:
        if self._meter and self._meter.has_moved():
            self._lines.append(Reply.COMPUTING.line())
        self._changed.set()
        self._timer = self._loop.call_later(POLL_SECONDS, self._poll)


class CpuMeter:
    """Tells whether a process computes. One large product is silent for minutes."""

    def __init__(self, pid: int) -> None:
        self._status = Path(f"/proc/{pid}/stat")
        self._spent: list[str] = []

    def has_moved(self) -> bool:
        """Whether the process has used CPU time since this was last asked."""
        earlier = self._spent
        with contextlib.suppress(OSError):
            self._spent = self._status.read_text().rpartition(")")[2].split()[11:13]
        return earlier not in ([], self._spent)


def _cause(code: int | None) -> str:
    if code is None:  # It was still there, so the signal that ended it was ours.
        return "it stopped answering"
    if code == -signal.SIGKILL:
        return "killed, perhaps for lack of memory"
    return f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit status {code}"
