"""The actor on a Ray node. It runs the same worker as the server does, with the same limits."""

import asyncio
from importlib import metadata

from probe_server.workers.process import WorkerProcess
from probe_server.workers.protocol import Reply, WorkerLost, WorkerSetup, from_json


class WorkerActor:
    """Passes bytes between the proxy and a worker process. Ray calls it on an event loop."""

    _worker: WorkerProcess
    _writing: "asyncio.Task[None] | None" = None

    async def release(self) -> str:
        return metadata.version("npu-probe")

    async def start(self, setup: str) -> str:
        """Return the cause, if the worker cannot start."""
        try:
            self._worker = await WorkerProcess.worker(from_json(WorkerSetup, setup), shares=False)
        except WorkerLost as cause:
            return str(cause)
        return ""

    async def write(self, requests: bytes) -> None:
        """Pass on a piece. One is held in reserve, so that the worker need not wait."""
        if self._writing is not None:
            await self._writing
        self._writing = asyncio.ensure_future(self._worker.write([requests]))

    async def read(self) -> bytes:
        try:
            return b"".join(await self._worker.read())
        except WorkerLost as cause:
            return Reply.LOST.line(str(cause).encode())
