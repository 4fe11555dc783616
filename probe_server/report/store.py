"""Everything under `-o` is written through here, in batches that survive a kill at any moment.

A batch first goes into a SQLite file, in one transaction: the jobs' state, and each CSV's new rows
with their place in it. Only then do the rows go into the CSVs. So a CSV never holds a row that the
state does not know of, and a server that starts again completes the last batch from the state.
Rows go only into a file that is as we left it. One that was removed or edited begins again, and
its job is told of the damage.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import sqlite3
import stat
import threading
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from probe_proto.errors import UsageError
from probe_proto.paths import as_path
from probe_proto.spool import sync_folder

STATE = ".probe-state.sqlite"
STATE_FORMAT = 1

_SCHEMA = f"""
    BEGIN;
    CREATE TABLE state (scope TEXT, kind TEXT, key TEXT, value TEXT, UNIQUE (scope, kind, key));
    CREATE INDEX state_by_key ON state (kind, key);
    CREATE TABLE tails (
        scope TEXT, name TEXT, start INTEGER, kept INTEGER, seal INTEGER, data BLOB,
        UNIQUE (scope, name)
    );
    PRAGMA user_version = {STATE_FORMAT};
    COMMIT;
"""
# An update keeps the row's place, so things load in the order in which they were first put.
_PUT = (
    "INSERT INTO state VALUES (?, ?, ?, ?) "
    "ON CONFLICT (scope, kind, key) DO UPDATE SET value = excluded.value"
)
_SEALED_BYTES = 256
_DAMAGE = "damage"
_REMOVED, _EDITED = "removed", "edited"


class _Tail(NamedTuple):
    """The last write to a file. The next one goes `kept` bytes after its start."""

    start: int
    kept: int
    seal: int  # A checksum of what comes before it, to notice a file that someone has edited.
    data: bytes


@dataclass
class _File:
    """A CSV as we left it."""

    path: Path
    header: bytes
    end: int = 0  # Of the rows that are there for good.
    checksum: int = 0  # Of those.
    last_bytes: bytes = b""  # Of those, for the next seal.
    draft: bytes = b""
    signature: tuple[int, ...] | None = None

    def extend(self, rows: bytes) -> None:
        self.end += len(rows)
        self.checksum = zlib.crc32(rows, self.checksum)
        self.last_bytes = (self.last_bytes + rows[-_SEALED_BYTES:])[-_SEALED_BYTES:]

    def damage(self) -> str:
        """Return what has happened to it, if anything. Being saved unchanged does no harm."""
        if not self.end:
            return ""
        if (signature := _signature(self.path)) is None:
            return _REMOVED
        if signature != self.signature:
            if signature[:2] != (stat.S_IFREG, self.end + len(self.draft)):
                return _EDITED
            found = _File(self.path, self.header)
            with contextlib.suppress(FileNotFoundError):
                found.read(signature[1])
            if found.checksum != zlib.crc32(self.draft, self.checksum):
                return _EDITED
            self.signature = signature
        return ""

    def read(self, end: int) -> None:
        with self.path.open("rb") as file:
            while data := file.read(min(1 << 20, end - self.end)):
                self.header = self.header or _first_line(data)
                self.extend(data)


@dataclass
class Batch:
    # Of each file in `rows` and `files`. A scope can pass to another job within a batch.
    owners: dict[tuple[str, str], Shelf] = field(default_factory=dict)
    forgotten: set[str] = field(default_factory=set)
    retired: set[tuple[str, str]] = field(default_factory=set)  # The forgotten jobs' files.
    values: dict[tuple[str, str, str], Any] = field(default_factory=dict)  # None deletes.
    rows: dict[tuple[str, str], bytearray] = field(default_factory=dict)
    drafts: dict[tuple[str, str], bytes] = field(default_factory=dict)
    files: dict[tuple[str, str], bytes] = field(default_factory=dict)
    size: int = 0

    def __bool__(self) -> bool:
        return bool(self.forgotten or self.values or self.rows or self.files)


class Store:
    """One thread stages and takes batches, and another may write them. A scope is a subfolder."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.staged = Batch()
        self._lock = threading.Lock()
        self._files_lock = threading.Lock()  # Apart, so that no query waits for a CSV's sync.
        self._database = _connect(root)

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def find(self, kind: str, key: str) -> dict[str, Any]:
        """Return the values that were written under this key, by scope."""
        query = "SELECT scope, value FROM state WHERE kind = ? AND key = ? ORDER BY rowid"
        return {scope: json.loads(value) for scope, value in self.query(query, kind, key)}

    def query(self, query: str, *parameters: object) -> list[Any]:
        with self._lock:
            return self._database.execute(query, parameters).fetchall()

    def take(self) -> Batch:
        """Return what was staged, with each value as it is at this moment."""
        batch, self.staged = self.staged, Batch()
        for key, value in batch.values.items():
            if value is not None:
                batch.values[key] = json.dumps(value, default=_plain)
        return batch

    def write(self, batch: Batch) -> None:
        """Return once `batch` is on disk. After an OSError, nothing more may be written."""
        with self._files_lock:
            self._restore_state()
            tails = self._next_tails(batch)
            self._commit(batch, tails)
            for key, tail in tails.items():
                _append(batch.owners[key].files[key[1]], tail)
            for key, content in batch.files.items():
                _replace(batch.owners[key].path / key[1], content)

    def repair(self, shelf: Shelf) -> bool:
        """Complete the shelf's last batch. If a file is gone or was edited, just return False."""
        query = "SELECT name, start, kept, seal, data FROM tails WHERE scope = ?"
        tails = {name: _Tail(*tail) for name, *tail in self.query(query, shelf.scope)}
        if any(_seal(shelf.path / name, tail.start) != tail.seal for name, tail in tails.items()):
            return False
        for name, tail in tails.items():
            file = shelf.files[name] = _File(shelf.path / name, b"")
            if tail.start:
                file.read(tail.start)
            file.signature = _signature(file.path)
            _append(file, tail)
        shelf.damaged = shelf.load(_DAMAGE)
        return True

    def inspect(self, shelf: Shelf) -> None:
        """Note the damage that the next batch would find."""
        with self._files_lock:
            for name, file in shelf.files.items():
                if damage := file.damage():
                    shelf.damaged = {**shelf.damaged, name: damage}

    def _restore_state(self) -> None:
        """If `-o` itself was deleted, the state lives on only in the connection. Save it again."""
        if (self.root / STATE).exists():
            return
        try:
            with self._lock, contextlib.closing(sqlite3.connect(":memory:")) as copy:
                self._database.backup(copy)
                self._database.close()
                self.root.mkdir(parents=True, exist_ok=True)
                self._database = _connect(self.root)
                copy.backup(self._database)
        except (sqlite3.Error, UsageError) as error:
            raise OSError(0, f"{STATE} was removed, and cannot be made again: {error}") from None

    def _next_tails(self, batch: Batch) -> dict[tuple[str, str], _Tail]:
        """A summary speaks for all of a job's files, so with one the idle ones are checked too."""
        for shelf in {batch.owners[key] for key in batch.files}:
            idle = {(shelf.scope, name): shelf for name in shelf.files}
            batch.owners.update(idle)
            if shelf.scope in batch.forgotten:  # The new job has written no file yet.
                batch.retired.update(idle)
        tails = {}
        for key, shelf in batch.owners.items():
            if key in batch.files:
                continue
            name, rows = key[1], bytes(batch.rows.get(key, b""))
            if (file := shelf.files.get(name)) is None:
                file = shelf.files[name] = _File(shelf.path / name, _first_line(rows))
            draft = batch.drafts.get(key, file.draft)
            if damage := file.damage():
                _set_aside(file.path)
                shelf.damaged = {**shelf.damaged, name: damage}
                if key not in batch.retired:
                    batch.values[shelf.scope, _DAMAGE, name] = json.dumps(damage)
                file = shelf.files[name] = _File(file.path, file.header)
                rows = file.header + rows
            if damage or key in batch.rows:
                tails[key] = _Tail(file.end, len(rows), zlib.crc32(file.last_bytes), rows + draft)
        return tails

    def _commit(self, batch: Batch, tails: dict[tuple[str, str], _Tail]) -> None:
        try:
            with self._lock, self._database as database:
                for scope in batch.forgotten:
                    database.execute("DELETE FROM state WHERE scope = ?", [scope])
                    database.execute("DELETE FROM tails WHERE scope = ?", [scope])
                values = batch.values.items()
                database.executemany(_PUT, [(*key, v) for key, v in values if v is not None])
                database.executemany(
                    "DELETE FROM state WHERE scope = ? AND kind = ? AND key = ?",
                    [key for key, value in values if value is None],
                )
                database.executemany(
                    "INSERT OR REPLACE INTO tails VALUES (?, ?, ?, ?, ?, ?)",
                    [(*f, *t) for f, t in tails.items() if f not in batch.retired],
                )
        except sqlite3.Error as error:
            raise OSError(0, f"{STATE}: {error}") from None


class Shelf:
    """One job's part of the store."""

    def __init__(self, store: Store, scope: str) -> None:
        self.scope = scope
        self.path = store.root / as_path(scope)
        # The writing thread keeps these, by name. It replaces `damaged` whole, for others read it.
        self.files: dict[str, _File] = {}
        self.damaged: dict[str, str] = {}
        self._store = store

    @property
    def gaps(self) -> list[str]:
        """What the job's report lacks because someone removed or edited its files."""
        gaps, damaged = [], self.damaged
        for damage, loss in (
            (_REMOVED, "the earlier rows are lost, as is any reproducer that went with them"),
            (_EDITED, "the earlier rows are only in the edited copy, named edited<N>_..."),
        ):
            if names := sorted(name for name in damaged if damaged[name] == damage):
                more = f" and {len(names) - 1:,} more were" if names[1:] else " was"
                gaps.append(f"{names[0]}{more} {damage} while the job ran, and begun again: {loss}")
        return gaps

    def inspect(self) -> None:
        """Bring `gaps` up to date now, where otherwise the next batch would."""
        self._store.inspect(self)

    def put(self, kind: str, key: str, value: object | Callable[[], object]) -> None:
        """`value` is read when the batch is taken, so it may go on changing. None deletes."""
        self._store.staged.values[self.scope, kind, key] = value

    def load(self, kind: str) -> dict[str, Any]:
        query = "SELECT key, value FROM state WHERE scope = ? AND kind = ? ORDER BY rowid"
        return {key: json.loads(text) for key, text in self._store.query(query, self.scope, kind)}

    def repair(self) -> bool:
        return self._store.repair(self)

    def forget(self) -> None:
        """Drop the state of whichever job had this folder. Its files stay."""
        batch = self._store.staged
        batch.forgotten.add(self.scope)
        batch.retired.update(key for key in batch.rows if key[0] == self.scope)
        batch.values = {key: value for key, value in batch.values.items() if key[0] != self.scope}

    def append(self, name: str, rows: bytes, draft: bytes = b"") -> None:
        """Add `rows` to a file for good. `draft` follows them until the next append."""
        batch = self._store.staged
        batch.rows.setdefault((self.scope, name), bytearray()).extend(rows)
        batch.drafts[self.scope, name] = draft
        batch.owners[self.scope, name] = self
        batch.size += len(rows)

    def replace(self, name: str, content: bytes) -> None:
        """Write a file whole. It must be one that can be made again from the state."""
        self._store.staged.files[self.scope, name] = content
        self._store.staged.owners[self.scope, name] = self


def _connect(root: Path) -> sqlite3.Connection:
    """Raises UsageError."""
    path = root / STATE
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
    database = sqlite3.connect(path, timeout=1, check_same_thread=False)
    try:
        # Exclusive: no second server can use the folder, and the log needs no shared memory.
        for setting in ("locking_mode = EXCLUSIVE", "journal_mode = WAL", "synchronous = FULL"):
            database.execute(f"PRAGMA {setting}")
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version == 0:
            database.executescript(_SCHEMA)
    except sqlite3.Error as error:
        database.close()
        if "locked" in str(error):
            raise UsageError(f"another server is writing in {root}; choose another -o") from None
        raise UsageError(f"cannot use {path}: {error}; make room, or choose another -o") from None
    if version not in (0, STATE_FORMAT):
        database.close()
        raise UsageError(f"{path} is from another release of npu-probe; choose another -o")
    return database


def _plain(value: Any) -> Any:
    if isinstance(value, set):
        return sorted(value)
    return vars(value) if dataclasses.is_dataclass(value) else value()


def _seal(path: Path, end: int) -> int | None:
    """Return the checksum of the bytes just before `end`, or None if the file lacks them."""
    if not (size := min(end, _SEALED_BYTES)):
        return 0
    try:
        with path.open("rb") as file:
            data = os.pread(file.fileno(), size, end - size)
    except FileNotFoundError:
        return None
    return zlib.crc32(data) if len(data) == size else None


def _first_line(data: bytes) -> bytes:
    return data[: data.find(b"\n") + 1]


def _signature(path: Path) -> tuple[int, ...] | None:
    try:
        return _signature_of(path.lstat())
    except FileNotFoundError:
        return None


def _signature_of(found: os.stat_result) -> tuple[int, ...]:
    """Return the kind of file, its size, and what else an edit changes."""
    return stat.S_IFMT(found.st_mode), found.st_size, found.st_ino, found.st_mtime_ns


def _set_aside(path: Path) -> None:
    """Keep what someone has edited, under a name that no reader of results takes for one."""
    names = (path.with_name(f"edited{number}_{path.name}") for number in count(1))
    with contextlib.suppress(FileNotFoundError):
        path.rename(next(name for name in names if not os.path.lexists(name)))


def _append(file: _File, tail: _Tail) -> None:
    """If the file has changed since it was looked at, leave it. The next look finds the damage."""
    signature = None
    if not tail.start or _signature(file.path) == file.signature:
        with contextlib.suppress(FileNotFoundError):
            signature = _apply(file.path, tail)
    file.header = file.header or _first_line(tail.data)
    file.extend(tail.data[: tail.kept])
    file.draft = tail.data[tail.kept :]
    file.signature = signature


def _apply(path: Path, tail: _Tail) -> tuple[int, ...]:
    """Return the file's signature from before the sync, during which someone may edit it."""
    if not tail.start:
        path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(
        path, os.O_WRONLY | os.O_NOFOLLOW | (0 if tail.start else os.O_CREAT), 0o666
    )
    try:
        written = 0
        try:
            while written < len(tail.data):
                written += os.pwrite(descriptor, tail.data[written:], tail.start + written)
        except OSError:  # A full disk must not leave half a row.
            os.ftruncate(descriptor, tail.start)
            raise
        os.ftruncate(descriptor, tail.start + written)
        signature = _signature_of(os.fstat(descriptor))
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
    if not tail.start:
        sync_folder(path.parent)
        sync_folder(path.parent.parent)
    return signature


def _replace(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.new")
    for _ in ("a try", "another, if the folder was being deleted just then"):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(content)
            draft.replace(path)
            return
        except FileNotFoundError:
            continue
        finally:
            draft.unlink(missing_ok=True)
