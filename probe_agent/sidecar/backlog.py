"""The bytes of a rank's stream that have no acknowledgement yet: in memory, then in the spool."""

import contextlib
import json
import os
import shutil
import threading
from collections.abc import Mapping
from pathlib import Path

from probe_proto.call import Buffer
from probe_proto.messages import CHUNK_BYTES

SPOOL_FORMAT = 1
MEMORY_BYTES = 192 << 20  # With the ring, 256 MiB a rank.
SPOOL_BYTES = 32 << 30
# The job's checkpoints come first: the spool leaves this much of the disk free.
DISK_RESERVE_BYTES = 4 << 30


class Backlog:
    """A window on the stream, kept as blocks of one chunk each. One thread writes, one reads."""

    def __init__(self, folder: Path, memory: int = MEMORY_BYTES, spool: int = SPOOL_BYTES) -> None:
        self.folder = folder
        self.acknowledged = 0
        self.committed = 0  # The end of the last whole record.
        self.closed = False
        self._memory_blocks = memory // CHUNK_BYTES
        self._spool_bytes = spool
        self._end = 0
        self._blocks: dict[int, bytearray] = {}
        self._on_disk: set[int] = set()
        self._made: list[Path] = []
        self._changed = threading.Condition()

    @property
    def pending(self) -> int:
        return self.committed - self.acknowledged

    def has_room(self, size: int) -> bool:
        """Tell whether a record of `size` bytes fits. One always does when nothing waits."""
        memory_left = (self._memory_blocks - len(self._blocks)) * CHUNK_BYTES
        if size <= memory_left or not self.pending:
            return True
        if memory_left < -2 * CHUNK_BYTES:  # The disk has been refusing blocks.
            return False
        return size <= min(self._spool_bytes - len(self._on_disk) * CHUNK_BYTES, self._disk_left())

    def append(self, data: Buffer) -> None:
        rest = memoryview(data)
        while rest:
            with self._changed:
                index, used = divmod(self._end, CHUNK_BYTES)
                piece, rest = rest[: CHUNK_BYTES - used], rest[CHUNK_BYTES - used :]
                self._blocks.setdefault(index, bytearray()).extend(piece)
                self._end += len(piece)
                if self._end % CHUNK_BYTES == 0 and len(self._blocks) > self._memory_blocks:
                    with contextlib.suppress(OSError):  # It stays in memory, and `has_room` knows.
                        self._spill(index)

    def commit(self, close: bool = False) -> None:
        """Make what was appended readable. `close` says that nothing will follow."""
        with self._changed:
            self.committed, self.closed = self._end, close
            self._changed.notify_all()

    def roll_back(self) -> None:
        """Forget what was appended since the last commit."""
        with self._changed:
            if self._end == self.committed:
                return
            last, used = divmod(self.committed, CHUNK_BYTES)
            kept = bytearray(self._load(last)[:used])
            for index in range(last, self._end // CHUNK_BYTES + 1):
                self._drop(index)
            self._blocks[last] = kept
            self._end = self.committed

    def read(self, offset: int, timeout: float) -> bytes:
        """Return up to a chunk from `offset` on, or nothing if none comes within `timeout`."""
        with self._changed:
            self._changed.wait_for(lambda: offset < self.committed, timeout)
            if not self.acknowledged <= offset < self.committed:
                return b""
            index, start = divmod(offset, CHUNK_BYTES)
            return bytes(self._load(index)[start : self.committed - index * CHUNK_BYTES])

    def release(self, offset: int) -> None:
        with self._changed:
            offset = max(self.acknowledged, min(offset, self.committed))
            for index in range(self.acknowledged // CHUNK_BYTES, offset // CHUNK_BYTES):
                self._drop(index)
            self.acknowledged = offset

    def leave(self, hello: Mapping[str, object]) -> None:
        """Put everything that is pending into the spool, for good."""
        with self._changed:
            for index in sorted(self._blocks):
                self._spill(index)
            manifest = {"format": SPOOL_FORMAT, "first": self.acknowledged, "end": self.committed}
            self._write("stream.json", json.dumps({**manifest, "hello": hello}).encode())

    def discard(self) -> None:
        with self._changed:
            for index in list(self._on_disk):
                self._drop(index)
            for folder in reversed(self._made):
                with contextlib.suppress(OSError):  # Other ranks may still use the outer one.
                    folder.rmdir()

    def _name(self, index: int) -> str:
        return f"{index * CHUNK_BYTES:020d}.bytes"

    def _load(self, index: int) -> Buffer:
        if index in self._on_disk:
            return (self.folder / self._name(index)).read_bytes()
        return self._blocks[index]

    def _drop(self, index: int) -> None:
        self._blocks.pop(index, None)
        if index in self._on_disk:
            self._on_disk.remove(index)
            (self.folder / self._name(index)).unlink(missing_ok=True)

    def _spill(self, index: int) -> None:
        self._write(self._name(index), self._blocks[index])
        self._on_disk.add(index)
        del self._blocks[index]

    def _write(self, name: str, data: Buffer) -> None:
        for folder in (self.folder.parent, self.folder):
            with contextlib.suppress(FileExistsError):
                folder.mkdir(mode=0o700)
                self._made.append(folder)
        descriptor = os.open(self.folder / name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        with open(descriptor, "wb") as file:
            file.write(data)

    def _disk_left(self) -> int:
        existing = next(folder for folder in self.folder.parents if folder.exists())
        return shutil.disk_usage(existing).free - DISK_RESERVE_BYTES
