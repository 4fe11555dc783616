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
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from probe_proto.errors import UsageError
from probe_proto.files import as_path, write_atomically
from probe_server.report.growing_file import Damage, GrowingFile, Tail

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
_DAMAGE = "damage"
# What someone can do to one job's folder. Any other error, such as a full disk, concerns all jobs.
_BLOCKS = (PermissionError, FileExistsError, NotADirectoryError, IsADirectoryError)


@dataclass
class Batch:
    """What one commit writes. A file's key is its scope and its name."""

    # Of each file in `rows` and `files`. A scope can pass to another job within a batch.
    owners: dict[tuple[str, str], JobStore] = field(default_factory=dict)
    forgotten: set[str] = field(default_factory=set)
    retired: set[tuple[str, str]] = field(default_factory=set)  # The forgotten jobs' files.
    values: dict[tuple[str, str, str], Any] = field(default_factory=dict)  # None deletes.
    rows: dict[tuple[str, str], bytearray] = field(default_factory=dict)
    drafts: dict[tuple[str, str], bytes] = field(default_factory=dict)
    files: dict[tuple[str, str], bytes] = field(default_factory=dict)
    damage: list[tuple[str, Damage, str]] = field(default_factory=list)  # With scope and file.
    size: int = 0

    def __bool__(self) -> bool:
        return bool(self.forgotten or self.values or self.rows or self.files or self.damage)


class Store:
    """The state file and the CSVs of all jobs. Each job has a scope, which is its subfolder.

    The event loop stages and takes batches, and the committer's thread writes them.
    """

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
            if value is not None and not isinstance(value, bytes):
                batch.values[key] = json.dumps(value, default=_plain)
        return batch

    def write(self, batch: Batch) -> None:
        """Return once `batch` is on disk. After an OSError, nothing more may be written."""
        with self._files_lock:
            self._restore_state()
            _add_idle_files(batch)
            rest = batch
            while rest:
                rest = self._write_rows(rest)
            for key, content in batch.files.items():
                with _noting_blocks(batch.owners[key], key, rest):
                    _replace(batch.owners[key].path / key[1], content)
            if rest:
                self._commit(rest, {})

    def inspect(self, job: JobStore) -> None:
        """Bring the job's `gaps` up to date now, where otherwise the next batch would."""
        with self._files_lock:
            for name, file in job.files.items():
                if damage := file.damage():
                    _note(damage, job, (job.scope, name), self.staged)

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

    def _write_rows(self, batch: Batch) -> Batch:
        """Return what is left to write, because a file was damaged just then."""
        tails, rest = {}, Batch(retired=batch.retired)
        for key, job in batch.owners.items():
            if key in batch.files:
                continue
            if (file := job.files.get(key[1])) is None:
                file = job.files[key[1]] = GrowingFile(job.path / key[1])
            with _noting_blocks(job, key, batch):
                if damage := file.damage():
                    _note(damage, job, key, batch)
                    if damage is Damage.BLOCKED:
                        continue
                    file.begin_again()
                if damage or key in batch.rows:
                    rows = bytes(batch.rows.get(key, b""))
                    tails[key] = file.next_tail(rows, batch.drafts.get(key, file.draft))
        self._commit(batch, tails)
        for key, tail in tails.items():
            job = batch.owners[key]
            with _noting_blocks(job, key, rest):
                if not job.files[key[1]].append(tail):
                    rest.owners[key], rest.rows[key] = job, bytearray(tail.data[: tail.kept])
                    rest.drafts[key] = tail.data[tail.kept :]
        return rest

    def _commit(self, batch: Batch, tails: dict[tuple[str, str], Tail]) -> None:
        try:
            with self._lock, self._database as database:
                for scope in batch.forgotten:
                    database.execute("DELETE FROM state WHERE scope = ?", [scope])
                    database.execute("DELETE FROM tails WHERE scope = ?", [scope])
                for scope, damage, name in batch.damage:
                    value = json.dumps([damage.name, name])
                    database.execute(_PUT, [scope, _DAMAGE, value, value])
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


class JobStore:
    """One job's part of the store, and its `ResultWriter`. The event loop calls it."""

    def __init__(self, store: Store, scope: str) -> None:
        self.scope = scope
        self.path = store.root / as_path(scope)
        # The writing thread keeps these. It replaces `damaged` whole, since others read it.
        self.files: dict[str, GrowingFile] = {}
        self.damaged: frozenset[tuple[Damage, str]] = frozenset()
        self._store = store

    @property
    def gaps(self) -> list[str]:
        """What the job's report lacks because someone removed or edited its files."""
        gaps, damaged = [], self.damaged
        for damage in Damage:
            if names := sorted(name for kind, name in damaged if kind is damage):
                more = f"and {len(names) - 1:,} more were" if names[1:] else "was"
                gaps.append(f"{names[0]} {more} {damage.value}")
        return gaps

    def put(self, kind: str, key: str, value: object | Callable[[], object]) -> None:
        """Stage `value`. It is read when the batch is taken, so it may go on changing.

        Bytes are kept as they are, for `read`.
        """
        self._store.staged.values[self.scope, kind, key] = value
        if isinstance(value, bytes):
            self._store.staged.size += len(value)

    def read(self, kind: str, key: str) -> bytes:
        """Return bytes that were put and written, or none."""
        query = "SELECT value FROM state WHERE scope = ? AND kind = ? AND key = ?"
        return b"".join(value for (value,) in self._store.query(query, self.scope, kind, key))

    def load(self, kind: str) -> dict[str, Any]:
        query = "SELECT key, value FROM state WHERE scope = ? AND kind = ? ORDER BY rowid"
        return {key: json.loads(text) for key, text in self._store.query(query, self.scope, kind)}

    def repair(self) -> bool:
        """Complete the job's last batch. If a file is gone or was edited, just return False."""
        query = "SELECT name, start, kept, seal, data FROM tails WHERE scope = ?"
        tails = {name: Tail(*tail) for name, *tail in self._store.query(query, self.scope)}
        try:
            if not all(tail.fits(self.path / name) for name, tail in tails.items()):
                return False
            for name, tail in tails.items():
                self.files[name] = GrowingFile(self.path / name)
                self.files[name].resume(tail)
        except _BLOCKS:
            return False
        self.damaged = frozenset((Damage[d], name) for d, name in self.load(_DAMAGE).values())
        return True

    def forget(self) -> None:
        """Drop the state of whichever job had this folder. Its files stay."""
        batch = self._store.staged
        batch.forgotten.add(self.scope)
        batch.retired.update(key for key in batch.rows if key[0] == self.scope)
        batch.values = {key: value for key, value in batch.values.items() if key[0] != self.scope}
        batch.damage = [noted for noted in batch.damage if noted[0] != self.scope]

    def append(self, name: str, rows: bytes, draft: bytes = b"") -> None:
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


def _add_idle_files(batch: Batch) -> None:
    """A summary speaks for all of a job's files, so with one the idle ones are looked at too."""
    for job in {batch.owners[key] for key in batch.files}:
        idle = {(job.scope, name): job for name in job.files}
        batch.owners.update(idle)
        if job.scope in batch.forgotten:  # The new job has written no file yet.
            batch.retired.update(idle)


def _note(damage: Damage, job: JobStore, key: tuple[str, str], batch: Batch) -> None:
    """Tell the job, and have `batch` keep it for a server that starts again."""
    if (damage, key[1]) not in job.damaged:
        job.damaged |= {(damage, key[1])}
        if key not in batch.retired:
            batch.damage.append((job.scope, damage, key[1]))


@contextlib.contextmanager
def _noting_blocks(job: JobStore, key: tuple[str, str], batch: Batch) -> Iterator[None]:
    try:
        yield
    except _BLOCKS:
        _note(Damage.BLOCKED, job, key, batch)


def _replace(path: Path, content: bytes) -> None:
    with contextlib.suppress(FileNotFoundError):  # Its folder is being deleted just now.
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)
