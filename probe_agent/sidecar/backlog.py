"""The bytes of a rank's stream that have no acknowledgement yet: in memory, then in the spool."""

import contextlib
import errno
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from probe_proto.call import Buffer
from probe_proto.errors import UsageError, WireError
from probe_proto.host import disk_room
from probe_proto.messages import CHUNK_BYTES
from probe_proto.spool import Manifest, StreamFolder

_SAVED_AT_ONCE = 16  # Blocks. The job's next call may be waiting meanwhile.


class Overtaken(Exception):
    """The bytes that were asked for are acknowledged, and gone."""


class Backlog:
    """A window on the stream, kept as blocks of one chunk each. One thread writes, one reads.

    The oldest blocks go to the spool, and its manifest follows them. So the spool can be
    checked from its first record on, even if this process is killed.
    """

    def __init__(
        self,
        folder: Path,
        memory: int,
        spool: int,
        hello: Mapping[str, Any] | None = None,
        tally: Callable[[], Mapping[str, int]] = dict,
    ) -> None:
        self._hello, self._tally = hello or {}, tally
        self._described: Manifest | None = None
        self._spooled = 0  # Where the blocks on the disk end.
        self.acknowledged = 0
        self.committed = 0  # The end of the last whole record.
        self.closed = False
        self._folder = StreamFolder(folder)
        self._memory_blocks = memory // CHUNK_BYTES
        self._spool_blocks = spool // CHUNK_BYTES
        self._end = 0
        self._left = False
        self._blocks: dict[int, memoryview] = {}
        self._on_disk: set[int] = set()
        self._loaded: tuple[int, Buffer] = -1, b""
        self._made: list[Path] = []
        self._changed = threading.Condition()

    @property
    def pending(self) -> int:
        return self.committed - self.acknowledged

    @property
    def delivered(self) -> bool:
        return self.closed and not self.pending

    def has_room(self, size: int) -> bool:
        """Tell whether a record of `size` bytes fits, in memory or else in the spool."""
        memory_left = (self._memory_blocks - len(self._blocks)) * CHUNK_BYTES
        if size <= memory_left:
            return True
        if memory_left < -2 * CHUNK_BYTES:  # The disk has been refusing blocks.
            return False
        # What is in memory counts too, since it goes there if the job ends first.
        spool_left = (self._spool_blocks - len(self._on_disk) - 1) * CHUNK_BYTES
        in_memory = len(self._blocks) * CHUNK_BYTES
        return size + in_memory <= min(spool_left, disk_room(self._folder.path))

    def append(self, data: Buffer) -> None:
        rest = memoryview(data)
        while rest:
            with self._changed:
                index, used = divmod(self._end, CHUNK_BYTES)
                piece, rest = rest[: CHUNK_BYTES - used], rest[CHUNK_BYTES - used :]
                if len(piece) == CHUNK_BYTES:
                    self._blocks[index] = memoryview(bytes(piece))
                else:
                    if index not in self._blocks:  # At its full size, since readers hold views.
                        self._blocks[index] = memoryview(bytearray(CHUNK_BYTES))
                    self._blocks[index][used : used + len(piece)] = piece
                self._end += len(piece)
                if self._end % CHUNK_BYTES == 0 and len(self._blocks) > self._memory_blocks:
                    with contextlib.suppress(OSError):  # It stays in memory, and `has_room` knows.
                        self._spill(min(self._blocks))
                        if not self._described:
                            self._describe()

    def commit(self, close: bool = False) -> None:
        """Make what was appended readable. `close` says that nothing will follow."""
        with self._changed:
            self.committed = self._end
            self.closed = close
            self._changed.notify_all()

    def update_manifest(self) -> None:
        """Have it name the blocks spooled since. One for each block would hold the job up."""
        with self._changed:
            if self._described and self._described.end != self._readable_end:
                self._keep_described()

    def roll_back(self) -> None:
        """Forget what was appended since the last commit."""
        with self._changed:
            if self._end == self.committed:
                return
            last, used = divmod(self.committed, CHUNK_BYTES)
            kept = memoryview(bytearray(self._load(last)[:used]).ljust(CHUNK_BYTES))
            for index in range(last, self._end // CHUNK_BYTES + 1):
                self._drop(index)
            self._blocks[last] = kept
            self._end = self.committed
            self._spooled = min(self._spooled, last * CHUNK_BYTES)
            self._keep_described()

    def read(self, offset: int, timeout: float) -> tuple[int, bytes]:
        """Return up to a chunk, and where it begins: at `offset`, or past what is acknowledged.

        The chunk is empty if nothing comes within `timeout`.
        """
        with self._changed:
            self.wait(offset, timeout)
            offset = max(offset, self.acknowledged)
            if self._left or offset >= self.committed:
                return offset, b""
            index, start = divmod(offset, CHUNK_BYTES)
            return offset, bytes(self._load(index)[start : self.committed - index * CHUNK_BYTES])

    def wait(self, offset: int, timeout: float) -> None:
        """Return when there is something to read at `offset`, or nothing ever will be."""
        with self._changed:
            self._changed.wait_for(lambda: offset < self.committed or self.delivered, timeout)

    def views(self, start: int, end: int) -> Iterator[memoryview]:
        """Yield committed bytes, without copying those in memory. Raises Overtaken."""
        while start < end:
            index, at = divmod(start, CHUNK_BYTES)
            with self._changed:
                if self._left or start < self.acknowledged:
                    raise Overtaken
                view = memoryview(self._load(index))[at : at + end - start]
            start += len(view)
            yield view

    def release(self, offset: int) -> None:
        with self._changed:
            if self._left:
                return
            offset = max(self.acknowledged, min(offset, self.committed))
            spent = range(self.acknowledged // CHUNK_BYTES, offset // CHUNK_BYTES)
            self.acknowledged = offset
            if spent:
                self._keep_described()  # First, so that it never names what is gone.
            for index in spent:
                self._drop(index)
            if self._described and not self._on_disk:  # The spool is needed no longer.
                self._folder.remove()
                self._described = None
            self._changed.notify_all()

    def save(self) -> None:
        """Move some whole blocks to the spool though memory has room, in case of a kill."""
        with self._changed, contextlib.suppress(OSError):
            if self._left:
                return
            for index in sorted(self._blocks)[:_SAVED_AT_ONCE]:
                if (index + 1) * CHUNK_BYTES <= self.committed:
                    self._spill(index)
            self._describe()

    def leave(self) -> int:
        """Put what is pending into the spool for good. Return how many bytes did not fit."""
        with self._changed:
            self._left = True
            with contextlib.suppress(OSError):
                self._describe()  # While the disk has room for it.
                for index in sorted(self._blocks):
                    if index * CHUNK_BYTES < self.committed:
                        self._spill(index)
            with contextlib.suppress(OSError):
                self._describe(final=True)
            end = max((self._described and self._described.end) or 0, self.acknowledged)
            if end == self.acknowledged:
                self.discard()
            return self.committed - end

    def discard(self) -> None:
        with self._changed:
            self._left = True
            self._folder.remove()
            for folder in reversed(self._made):
                with contextlib.suppress(OSError):  # Other ranks may still use the outer one.
                    folder.rmdir()

    @property
    def _readable_end(self) -> int:
        return max(min(self._spooled, self.committed), self.acknowledged)

    def _describe(self, final: bool = False) -> None:
        hello = {**self._hello, "offset": self.acknowledged}
        manifest = Manifest(hello, self._readable_end, self._tally(), unfinished=not final)
        if manifest != self._described:
            self._make_folder()
            self._folder.write_manifest(manifest)
            self._described = manifest

    def _keep_described(self) -> None:
        if self._described and not self._left:
            with contextlib.suppress(OSError):
                self._describe()

    def _load(self, index: int) -> Buffer:
        if index in self._on_disk:
            if self._loaded[0] != index:  # One block may hold a thousand calls.
                try:
                    self._loaded = index, self._folder.segment(index * CHUNK_BYTES)
                except (FileNotFoundError, WireError) as error:
                    raise UsageError(
                        f"the spool {self._folder.path} was deleted or damaged ({error}); give "
                        "--spool a folder that nothing cleans while the job runs"
                    ) from None
            return self._loaded[1]
        return self._blocks[index]

    def _drop(self, index: int) -> None:
        self._blocks.pop(index, None)
        if index in self._on_disk:
            self._on_disk.remove(index)
            self._loaded = -1, b""
            self._folder.remove_segment(index * CHUNK_BYTES)

    def _spill(self, index: int) -> None:
        block = self._blocks[index][: self._end - index * CHUNK_BYTES]
        if len(self._on_disk) >= self._spool_blocks or disk_room(self._folder.path) < len(block):
            raise OSError(errno.ENOSPC, "the spool is full")
        self._make_folder()
        self._folder.write_segment(index * CHUNK_BYTES, block)
        self._on_disk.add(index)
        self._spooled = index * CHUNK_BYTES + len(block)
        del self._blocks[index]

    def _make_folder(self) -> None:
        for folder in (self._folder.path.parent, self._folder.path):
            with contextlib.suppress(FileExistsError):
                folder.mkdir(mode=0o700)
                self._made.append(folder)
