"""A worker's process on this machine, as a channel of bytes."""

from __future__ import annotations

import asyncio
import contextlib
import mmap
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from probe_proto.call import Buffer
from probe_server.intake.channel import PULSE_SECONDS, Lost
from probe_server.intake.orders import Mark, Setup

_TUNING = {
    "THP_MEM_ALLOC_ENABLE": "1",  # Or a replay spends half its time touching fresh memory.
    "OMP_WAIT_POLICY": "PASSIVE",  # Threads that spin are many times slower on a busy machine.
}
# Without the working folder on the path, where a user's file could shadow a module.
_START = "import runpy, sys; del sys.path[0]; runpy.run_module('{}', run_name='__main__')"
_START_SECONDS = 300.0  # Importing torch from a cold network disk is slow.
_TRAY_BYTES = 32 << 20
_SOCKET_BYTES = 4 << 20  # The system may grant less.


class Process:
    def __init__(self, setup: Setup, tray: bool) -> None:
        self._loop = asyncio.get_running_loop()
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
        self.tray: mmap.mmap | None = None
        with theirs, contextlib.ExitStack() as stack:
            descriptors = [theirs.fileno()]
            with contextlib.suppress(OSError):  # Such as `ulimit -f`. The socket will do.
                if tray:
                    stack.callback(os.close, memory := os.memfd_create("probe-tray"))
                    os.ftruncate(memory, _TRAY_BYTES)
                    self.tray = mmap.mmap(memory, _TRAY_BYTES)
                    descriptors.append(memory)
            program = [sys.executable, "-c", _START.format(f"{__package__}.worker")]
            self._child = subprocess.Popen(
                [*program, setup.dumps(), *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env={**_TUNING, **os.environ},
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C asks the server to finish, which needs them.
            )
        self._lines: list[bytes] = []
        self._unfinished = bytearray()
        self._ended = False
        self._stirred = asyncio.Event()
        self._meter = CpuMeter(self._child.pid)
        self._timer = self._loop.call_later(PULSE_SECONDS, self._pulse)
        self._loop.add_reader(self._socket, self._receive)

    @classmethod
    async def start(cls, setup: Setup, tray: bool = True) -> Process:
        """Return once it is ready. Raises Lost."""
        try:
            process = cls(setup, tray)
        except OSError as error:
            raise Lost(str(error)) from None
        deadline = process._loop.time() + _START_SECONDS
        try:
            while Mark.PROGRESS.line not in await process.read():
                if process._loop.time() > deadline:
                    raise Lost("timed out")
        except BaseException:
            process.close()
            raise
        return process

    @property
    def alive(self) -> bool:
        return self._child.poll() is None

    async def write(self, parts: Sequence[Buffer]) -> None:
        with contextlib.suppress(OSError):  # `read` will say what became of it.
            for part in parts:
                await self._loop.sock_sendall(self._socket, part)

    async def read(self) -> list[bytes]:
        if not self._ended:
            await self._stirred.wait()
            self._stirred.clear()
        lines, self._lines = self._lines, []
        if self._ended and not lines:
            for _ in range(100):  # For its own exit status.
                if self.alive:
                    await asyncio.sleep(0.01)
            self.close()
            raise Lost(_cause(self._child.returncode))
        return lines

    def close(self) -> None:
        self._timer.cancel()
        self._child.kill()
        self._child.wait()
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
        if not data:
            self._ended = True
            self._loop.remove_reader(self._socket)
        self._unfinished += data
        if b"\n" in data:
            end = self._unfinished.rindex(b"\n") + 1
            self._lines += bytes(self._unfinished[:end]).splitlines(keepends=True)
            del self._unfinished[:end]
        self._stirred.set()

    def _pulse(self) -> None:
        if self._meter.has_moved():
            self._lines.append(Mark.COMPUTING.line)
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


def _cause(code: int) -> str:
    if code == -signal.SIGKILL:
        return "killed, perhaps for lack of memory"
    return signal.strsignal(-code) or str(code) if code < 0 else f"exit status {code}"
