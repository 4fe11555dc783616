"""A CSV that the server adds rows to, while people are free to edit, move or delete it."""

import contextlib
import os
import stat
import zlib
from enum import Enum
from itertools import count
from pathlib import Path
from typing import NamedTuple

from probe_proto.files import sync_folder

_SEALED_BYTES = 256


class Damage(Enum):
    """What happened to a file. Each value also says what its reader has lost by it."""

    REMOVED = "removed while the job ran: the earlier rows are lost, as are reproducers beside them"
    EDITED = "edited while the job ran: the earlier rows are only in the copy named edited<N>_..."
    BLOCKED = "not writable for a time while the job ran: what came in that time is missing"


class Tail(NamedTuple):
    """The last write to a file. The next one goes `kept` bytes after its start."""

    start: int
    kept: int
    seal: int  # A checksum of what comes before it, to notice a file that someone has edited.
    data: bytes

    def fits(self, path: Path) -> bool:
        """Tell whether the file still has the bytes that this was written after."""
        if not (size := min(self.start, _SEALED_BYTES)):
            return True
        try:
            with path.open("rb") as file:
                data = os.pread(file.fileno(), size, self.start - size)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return False
        return len(data) == size and zlib.crc32(data) == self.seal


class GrowingFile:
    """A CSV as we left it, into which rows go only while it is so. `Store` calls it, locked."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.header = b""
        self.draft = b""  # What follows the rows that are there for good.
        # Of those rows.
        self._end, self._checksum, self._last_bytes = 0, 0, b""
        self._signature: tuple[int, ...] | None = None

    @property
    def size_without_draft(self) -> int:
        return self._end

    def resume(self, tail: Tail) -> None:
        """Take the file as it is up to `tail`, and write that again."""
        if tail.start:
            self._read(tail.start)
        self._write(tail)

    def damage(self) -> Damage | None:
        """Return what was done to the file. Being touched, or saved unchanged, is no damage."""
        if not self._end:
            return None
        try:
            if (signature := _signature(self.path.lstat())) == self._signature:
                return None
            if signature[:2] != (stat.S_IFREG, self._end + len(self.draft)):
                return Damage.EDITED
            found = GrowingFile(self.path)
            found._read(signature[1])
        except (FileNotFoundError, NotADirectoryError):
            return Damage.REMOVED
        except PermissionError:
            return Damage.BLOCKED
        if found._checksum != zlib.crc32(self.draft, self._checksum):
            return Damage.EDITED
        self._signature = signature
        return None

    def begin_again(self) -> None:
        """Keep what someone has edited, under a name that no reader of results takes for one."""
        names = (self.path.with_name(f"edited{number}_{self.path.name}") for number in count(1))
        with contextlib.suppress(FileNotFoundError):
            self.path.rename(next(name for name in names if not os.path.lexists(name)))
        self._end, self._checksum, self._last_bytes = 0, 0, b""

    def next_tail(self, rows: bytes, draft: bytes) -> Tail:
        """Plan the next write. The first row that a file ever gets is its header."""
        self.header = self.header or _first_line(rows)
        if not self._end and not rows.startswith(self.header):
            rows = self.header + rows
        return Tail(self._end, len(rows), zlib.crc32(self._last_bytes), rows + draft)

    def append(self, tail: Tail) -> bool:
        """Return False, with nothing added, if the file was damaged since `tail` was made."""
        with contextlib.suppress(FileNotFoundError):
            if not self.damage():
                self._write(tail)
                return True
        return False

    def _write(self, tail: Tail) -> None:
        if not tail.start:
            self.path.parent.mkdir(parents=True, exist_ok=True)
        flags = os.O_WRONLY | os.O_NOFOLLOW | (0 if tail.start else os.O_CREAT)
        descriptor = os.open(self.path, flags, 0o666)
        try:
            written = 0
            try:
                while written < len(tail.data):
                    written += os.pwrite(descriptor, tail.data[written:], tail.start + written)
            except OSError:  # A full disk must not leave half a row.
                os.ftruncate(descriptor, tail.start)
                raise
            os.ftruncate(descriptor, tail.start + written)
            os.fsync(descriptor)
            found = os.fstat(descriptor)
        finally:
            os.close(descriptor)
        # An edit that came during the write must not pass for the file as we left it.
        ours = found.st_size == tail.start + written and tail.fits(self.path)
        self._signature = _signature(found) if ours else None
        if not tail.start:
            sync_folder(self.path.parent)
            sync_folder(self.path.parent.parent)
        self._extend(tail.data[: tail.kept])
        self.draft = tail.data[tail.kept :]

    def _read(self, end: int) -> None:
        with self.path.open("rb") as file:
            while data := file.read(min(1 << 20, end - self._end)):
                self._extend(data)

    def _extend(self, rows: bytes) -> None:
        self.header = self.header or _first_line(rows)
        self._end += len(rows)
        self._checksum = zlib.crc32(rows, self._checksum)
        self._last_bytes = (self._last_bytes + rows[-_SEALED_BYTES:])[-_SEALED_BYTES:]


def _first_line(data: bytes) -> bytes:
    return data[: data.find(b"\n") + 1]


def _signature(found: os.stat_result) -> tuple[int, ...]:
    """Return the kind of file, its size, and what else an edit changes."""
    return stat.S_IFMT(found.st_mode), found.st_size, found.st_ino, found.st_ctime_ns
