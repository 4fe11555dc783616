"""A child process that takes orders and gives answers: a worker, or the bridge to one."""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import mmap
import os
import resource
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from probe_proto import host
from probe_proto.call import Buffer
from probe_server.report.tables import printable
from probe_server.workers.protocol import Mark, Setup

PULSE_SECONDS = 1.0
_DYING_SECONDS = 5.0
_PR_SET_PDEATHSIG = 1
_TUNING = {
    "THP_MEM_ALLOC_ENABLE": "1",  # Or a replay spends half its time touching fresh memory.
    "OMP_WAIT_POLICY": "PASSIVE",  # Threads that spin are many times slower on a busy machine.
}
# Without the working folder on the path, where a user's file could shadow a module.
_START = "import runpy, sys; del sys.path[0]; runpy.run_module('{}', run_name='__main__')"
_START_SECONDS = 300.0  # Importing torch from a cold network disk is slow.
_TRAY_BYTES = 32 << 20
_SOCKET_BYTES = 4 << 20  # The system may grant less.


class Lost(Exception):
    """The worker has ended, or never began. The text is the cause."""


def bind_to_parent() -> None:
    """For the child: see that it never outlives the server, and leaves nothing behind."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    # A service manager signals every process at once, and the server needs its workers to finish.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core would hold a job's tensors.


class Process:
    def __init__(self, module: str, request: str, defaults: Mapping[str, str], tray: bool) -> None:
        self._loop = asyncio.get_running_loop()
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
        self.tray: mmap.mmap | None = None
        with theirs, contextlib.ExitStack() as stack:
            descriptors = [theirs.fileno()]
            with contextlib.suppress(OSError):  # Such as `ulimit -f`. The socket will do.
                if tray:
                    stack.callback(os.close, memory := host.nameless_file())
                    os.ftruncate(memory, _TRAY_BYTES)
                    self.tray = mmap.mmap(memory, _TRAY_BYTES)
                    descriptors.append(memory)
            program = [sys.executable, "-c", _START.format(f"{__package__}.{module}")]
            self._child = subprocess.Popen(
                [*program, request, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env={**defaults, **os.environ},
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C asks the server to finish, which needs them.
            )
        self._lines: list[bytes] = []
        self._unfinished = bytearray()
        self._ended = False
        self._cause = ""
        self._stirred = asyncio.Event()
        self._meter = CpuMeter(self._child.pid) if module == "main" else None
        self._timer = self._loop.call_later(PULSE_SECONDS, self._pulse)
        self._loop.add_reader(self._socket, self._receive)

    @classmethod
    async def worker(cls, setup: Setup, tray: bool = True) -> Process:
        return await cls.start("main", setup.dumps(), _TUNING, tray)

    @classmethod
    async def start(
        cls, module: str, request: str, defaults: Mapping[str, str], tray: bool = False
    ) -> Process:
        """Return once it is ready. `defaults` are for its environment. Raises Lost."""
        try:
            process = cls(module, request, defaults, tray)
        except OSError as error:
            raise Lost(host.limit_behind(error) or str(error)) from None
        deadline = process._loop.time() + _START_SECONDS
        try:
            while (ready := Mark.PROGRESS.line()) not in (lines := await process.read()):
                if process._loop.time() > deadline:
                    raise Lost("timed out")
        except Lost as cause:
            process.close()
            raise Lost(f"{cause}{host.suspected_limits()}") from None
        except BaseException:
            process.close()
            raise
        process._lines[:0] = lines[lines.index(ready) + 1 :]
        return process

    @property
    def alive(self) -> bool:
        return not self._ended and self._child.poll() is None

    async def write(self, parts: Sequence[Buffer]) -> None:
        with contextlib.suppress(OSError):  # `read` will say what became of it.
            for part in parts:
                await self._loop.sock_sendall(self._socket, part)

    async def read(self) -> list[bytes]:
        """Return its next lines, or none after a pulse. Raises Lost after its last."""
        if not (self._ended or self._lines):
            self._stirred.clear()
            await self._stirred.wait()
        lines, self._lines = self._lines, []
        if self._ended and not lines:
            for _ in range(100):  # For its own exit status.
                if not self._cause and self._child.poll() is None:
                    await asyncio.sleep(0.01)
            code = self._child.poll()
            self.close()
            raise Lost(self._cause or _cause(code))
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
        self.tray = None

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
                if line[0] == Mark.LOST:
                    self._cause = self._cause or printable(line[1:-1].decode(errors="replace"))
                else:
                    self._lines.append(line)
            del self._unfinished[:end]
        if self._cause or not data:
            self._ended = True
            self._loop.remove_reader(self._socket)
        self._stirred.set()

    def _pulse(self) -> None:
        if self._meter and self._meter.has_moved():
            self._lines.append(Mark.COMPUTING.line())
        self._stirred.set()
        self._timer = self._loop.call_later(PULSE_SECONDS, self._pulse)


class CpuMeter:
    """One large product is silent for minutes, and a job that is ending should wait for it."""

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
    return signal.strsignal(-code) or str(code) if code < 0 else f"exit status {code}"
