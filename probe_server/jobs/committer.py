"""Commits what was staged, and only then runs the acknowledgements that wait for it."""

import asyncio
import time
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from probe_server.report.store import Store

T = TypeVar("T")

# Each batch costs a few syncs, whatever its size.
_GATHER_SECONDS = 0.05
# And a little for each rank in it, so those of many ranks are gathered for longer.
_MOST_SHARE_OF_TIME = 0.1
_LONGEST_GATHER_SECONDS = 2.0
_MOST_STAGED_BYTES = 64 << 20


class Committer:
    """Writes the store's batches on a thread. Its methods are called on the event loop."""

    def __init__(self, store: Store) -> None:
        self.failure: BaseException | None = None
        self._store = store
        self._after: dict[Hashable, Callable[[], None]] = {}
        self._spent = 0.0  # CPU seconds, since the last pause.
        self._writing = asyncio.Lock()
        # Its own thread, which a shared folder that hangs cannot occupy.
        self._thread = ThreadPoolExecutor(1)

    def after(self, key: Hashable, action: Callable[[], None]) -> None:
        """Run `action` once all that is staged now is on disk. It replaces one of the same key."""
        self._after[key] = action

    async def between_batches(self, read: Callable[[], T]) -> T:
        """Run `read`, which reads the store, on the writing thread."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, read)

    def fail(self, error: BaseException) -> None:
        """Stop the server. What is staged may be half done, so it is never written."""
        self.failure = self.failure or error

    async def run(self) -> None:
        while not self.failure:
            await asyncio.shield(self.commit())
            pause, self._spent = self._spent / _MOST_SHARE_OF_TIME, 0.0
            await asyncio.sleep(min(max(pause, _GATHER_SECONDS), _LONGEST_GATHER_SECONDS))

    async def wait_for_disk(self) -> None:
        """Wait if the disk has fallen behind."""
        if self._store.staged.size > _MOST_STAGED_BYTES:
            await asyncio.shield(self.commit())

    async def commit(self) -> None:
        async with self._writing:
            if self.failure:
                return
            try:
                actions, self._after = self._after, {}
                if batch := self._timed(self._store.take):
                    loop = asyncio.get_running_loop()
                    await loop.run_in_executor(self._thread, self._timed, self._store.write, batch)
                for action in actions.values():
                    action()
            except Exception as error:
                self.fail(error)

    def _timed(self, work: Callable[..., Any], *arguments: object) -> Any:
        began = time.thread_time()
        try:
            return work(*arguments)
        finally:
            self._spent += time.thread_time() - began
