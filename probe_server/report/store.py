"""Everything under `-o` is written through here, in batches that survive a kill at any moment.

A batch first goes into a SQLite file, in one transaction: the jobs' state, and each CSV's new rows
with their place in it. Only then do the rows go into the CSVs. So a CSV never holds a row that the
state does not know of, and a server that starts again completes the last batch from the state.
"""

import dataclasses
import json
import os
import sqlite3
import threading
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from probe_proto.errors import UsageError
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


class _Tail(NamedTuple):
    """The last write to a file. The next one goes `kept` bytes after its start."""

    start: int
    kept: int
    seal: int  # A checksum of what comes before it, to notice a file that someone has edited.
    data: bytes


@dataclass
class Batch:
    forgotten: set[str] = field(default_factory=set)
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
        path = root / STATE
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
        self._database = sqlite3.connect(path, timeout=1, check_same_thread=False)
        try:
            # Exclusive: no second server can use the folder, and the log needs no shared memory.
            for setting in ("locking_mode = EXCLUSIVE", "journal_mode = WAL", "synchronous = FULL"):
                self._database.execute(f"PRAGMA {setting}")
            (version,) = self._database.execute("PRAGMA user_version").fetchone()
            if version == 0:
                self._database.executescript(_SCHEMA)
        except sqlite3.Error as error:
            self.close()
            if "locked" in str(error):
                raise UsageError(
                    f"another server is writing in {root}; choose another -o"
                ) from None
            raise UsageError(
                f"cannot use {path}: {error}; make room, or choose another -o"
            ) from None
        if version not in (0, STATE_FORMAT):
            self.close()
            raise UsageError(f"{path} is from another release of npu-probe; choose another -o")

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
        try:
            with self._lock, self._database as database:
                tails = {file: self._next_tail(file, batch) for file in batch.rows}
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
                    # In a forgotten scope, only files that begin now are the new job's.
                    [
                        (*f, *t)
                        for f, t in tails.items()
                        if not (t.start and f[0] in batch.forgotten)
                    ],
                )
        except sqlite3.Error as error:
            raise OSError(0, f"{STATE}: {error}") from None
        for file, tail in tails.items():
            _apply(self.root.joinpath(*file), tail)
        for file, content in batch.files.items():
            _replace(self.root.joinpath(*file), content)

    def repair(self, scope: str) -> bool:
        """Complete the scope's last batch. If a file is gone or was edited, just return False."""
        query = "SELECT name, start, kept, seal, data FROM tails WHERE scope = ?"
        tails = {self.root / scope / name: _Tail(*tail) for name, *tail in self.query(query, scope)}
        if any(_seal(path, tail.start) != tail.seal for path, tail in tails.items()):
            return False
        for path, tail in tails.items():
            _apply(path, tail)
        return True

    def _next_tail(self, file: tuple[str, str], batch: Batch) -> _Tail:
        query = "SELECT start + kept FROM tails WHERE scope = ? AND name = ?"
        (start,) = self._database.execute(query, file).fetchone() or (0,)
        path, rows = self.root.joinpath(*file), bytes(batch.rows[file])
        if (seal := _seal(path, start)) is None:
            raise OSError(0, f"{path} was removed or cut short while its job ran")
        return _Tail(start, len(rows), seal, rows + batch.drafts.get(file, b""))


class Shelf:
    """One job's part of the store."""

    def __init__(self, store: Store, scope: str) -> None:
        self.scope = scope
        self.path = store.root / scope
        self._store = store

    def put(self, kind: str, key: str, value: object | Callable[[], object]) -> None:
        """`value` is read when the batch is taken, so it may go on changing. None deletes."""
        self._store.staged.values[self.scope, kind, key] = value

    def load(self, kind: str) -> dict[str, Any]:
        query = "SELECT key, value FROM state WHERE scope = ? AND kind = ? ORDER BY rowid"
        return {key: json.loads(text) for key, text in self._store.query(query, self.scope, kind)}

    def repair(self) -> bool:
        return self._store.repair(self.scope)

    def forget(self) -> None:
        """Drop the state of whichever job had this folder. Its files stay."""
        batch = self._store.staged
        batch.forgotten.add(self.scope)
        batch.values = {key: value for key, value in batch.values.items() if key[0] != self.scope}

    def append(self, name: str, rows: bytes, draft: bytes = b"") -> None:
        """Add `rows` to a file for good. `draft` follows them until the next append."""
        batch = self._store.staged
        batch.rows.setdefault((self.scope, name), bytearray()).extend(rows)
        batch.drafts[self.scope, name] = draft
        batch.size += len(rows)

    def replace(self, name: str, content: bytes) -> None:
        """Write a file whole. It must be one that can be made again from the state."""
        self._store.staged.files[self.scope, name] = content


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


def _apply(path: Path, tail: _Tail) -> None:
    if not tail.start:
        path.parent.mkdir(exist_ok=True)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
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
    finally:
        os.close(descriptor)
    if not tail.start:
        sync_folder(path.parent)
        sync_folder(path.parent.parent)


def _replace(path: Path, content: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    draft = path.with_name(f".{path.name}.new")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
