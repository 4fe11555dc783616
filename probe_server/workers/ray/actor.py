"""The actor on a Ray node. It runs the same worker as the server does, with the same limits."""

import asyncio
from importlib import metadata

from probe_server.workers.process import Lost, Process
from probe_server.workers.protocol import Mark, Setup


class Relay:
    _worker: Process
    _writing: "asyncio.Task[None] | None" = None

    async def release(self) -> str:
        return metadata.version("npu-probe")

    async def start(self, setup: str) -> str:
        """Return the cause, if the worker cannot start."""
        try:
            self._worker = await Process.worker(Setup.loads(setup), tray=False)
        except Lost as cause:
            return str(cause)
        return ""

    async def write(self, orders: bytes) -> None:
        """Hold one piece in reserve, so that the worker does not wait for the network."""
        if self._writing is not None:
            await self._writing
        self._writing = asyncio.ensure_future(self._worker.write([orders]))

    async def read(self) -> bytes:
        try:
            return b"".join(await self._worker.read())
        except Lost as cause:
            return Mark.LOST.line(str(cause).encode())
