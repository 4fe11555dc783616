"""The files of one rank and step."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import re
import zlib
from collections.abc import Mapping

FORMAT = 1
TENSORS = "dump_tensor_data"
# The outcome has a line of its own, so that it can be filled in on a full disk.
_OUTCOME_BYTES = 1024
_MOST_WAITING_STACKS = 256
# The job needs the disk too, for its checkpoints: we leave it this much, or a twentieth.
_MOST_RESERVE = 1 << 30
_BYTES_BETWEEN_DISK_CHECKS = 4 << 20
_UNSAFE = re.compile(r"[^A-Za-z0-9_.-]")
_LONGEST_NAME = 200
_encode = json.JSONEncoder(check_circular=False).encode

Stack = tuple[str, ...]


class Folder:
    """The open files of `step<N>/rank<N>`. `Dumper` calls it under its lock.

    Its methods raise OSError, and leave the files readable when they do.
    """

    def __init__(
        self, root: str, step: int, rank: int, header: Mapping[str, object], tensors: bool
    ) -> None:
        self.entries = 0
        self._descriptors: list[int] = []
        self._waiting: dict[Stack, list[str]] = {}
        self._waiting_names = self._groups = self._allowance = 0
        self._complete = False
        try:
            self._open(root, step, rank, header, tensors)
        except BaseException:
            self.close()
            raise

    def add(self, name: str, entry: Mapping[str, object], stack: Stack) -> None:
        if self._complete:
            self._set_outcome(False, "", {})
        member = _encode({name: entry})[1:-1]
        self._reserve(len(member))
        self._dump.add(member)
        self.entries += 1
        if stack:
            self._waiting.setdefault(stack, []).append(name)
            self._waiting_names += 1
            if self._waiting_names >= _MOST_WAITING_STACKS:
                self._write_stacks()

    def add_parent(self, name: str, parent: str | None) -> None:
        self._construct.add(_encode({name: parent})[1:-1])

    def save(self, stem: str, suffix: str, *parts: bytes | memoryview) -> str:
        """Write a tensor's file, and return its `data_name`."""
        name = file_name(stem) + suffix
        self._reserve(sum(map(len, parts)))
        descriptor = _create(self._tensors, name)
        try:
            offset = 0
            for part in parts:
                _write_at(descriptor, part, offset)
                offset += len(part)
        except BaseException:
            os.unlink(name, dir_fd=self._tensors)
            raise
        finally:
            os.close(descriptor)
        return name

    def flush(self, skipped: Mapping[str, int], problem: str = "") -> None:
        """Say in dump.json that all is there, or why not. More entries may follow."""
        try:
            self._write_stacks()
        except OSError as error:
            self._set_outcome(False, problem or f"stack.json is cut short: {error}", skipped)
            raise
        self._set_outcome(not problem, problem, skipped)

    def close(self) -> None:
        while self._descriptors:
            with contextlib.suppress(OSError):
                os.close(self._descriptors.pop())

    def _open(
        self, root: str, step: int, rank: int, header: Mapping[str, object], tensors: bool
    ) -> None:
        os.makedirs(root, mode=0o700, exist_ok=True)
        self._root = self._keep(os.open(root, os.O_RDONLY | os.O_DIRECTORY))
        self._reserve(_OUTCOME_BYTES)
        steps, name = self._enter(self._root, f"step{step}"), f"rank{rank}"
        own = self._enter(steps, name)
        if not _claim(own):
            name = f"proc{os.getpid()}"
            own = self._enter(steps, name)
        self.path = os.path.join(root, f"step{step}", name)
        self._tensors = self._enter(own, TENSORS) if tensors else -1
        data_dir = os.path.join(self.path, TENSORS) if tensors else None
        top = {**header, "dump_data_dir": data_dir, "format": FORMAT, "rank": rank, "step": step}
        first_line = json.dumps(top)[:-1].encode() + b",\n"
        self._outcome_at = len(first_line)
        opening = first_line + _outcome(False, "", {}) + b'\n"data": {'
        self._stacks = self._begin(own, "stack.json", b"{", b"\n}\n")
        self._construct = self._begin(own, "construct.json", b"{", b"\n}\n")
        self._dump = self._begin(own, "dump.json", opening, b"\n}}\n")

    def _enter(self, parent: int, name: str) -> int:
        """Make and open a subfolder. No link is followed, so all stays inside the dump."""
        with contextlib.suppress(FileExistsError):
            os.mkdir(name, 0o700, dir_fd=parent)
        flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
        return self._keep(os.open(name, flags, dir_fd=parent))

    def _begin(self, parent: int, name: str, opening: bytes, closing: bytes) -> _GrowingJson:
        descriptor = self._keep(_create(parent, name))
        try:
            return _GrowingJson(descriptor, opening, closing)
        except BaseException:
            os.unlink(name, dir_fd=parent)
            raise

    def _keep(self, descriptor: int) -> int:
        self._descriptors.append(descriptor)
        return descriptor

    def _reserve(self, size: int) -> None:
        self._allowance -= size
        if self._allowance < 0:
            disk = os.fstatvfs(self._root)
            reserve = min(_MOST_RESERVE, disk.f_blocks * disk.f_frsize // 20)
            if disk.f_blocks and disk.f_bavail * disk.f_frsize - size < reserve:
                text = f"the disk's last {reserve >> 20} MiB are left to the job"
                raise OSError(errno.ENOSPC, text)
            self._allowance = _BYTES_BETWEEN_DISK_CHECKS

    def _write_stacks(self) -> None:
        waiting, self._waiting, self._waiting_names = self._waiting, {}, 0
        groups = [
            f'"{number}": {json.dumps([names, stack])}'
            for number, (stack, names) in enumerate(waiting.items(), self._groups)
        ]
        if groups:
            self._groups += len(groups)
            self._allowance -= self._stacks.add(",\n".join(groups))

    def _set_outcome(self, complete: bool, problem: str, skipped: Mapping[str, int]) -> None:
        self._complete = complete
        self._dump.overwrite(_outcome(complete, problem, skipped), self._outcome_at)


class _GrowingJson:
    """A JSON file that stays valid: each member replaces the closing brackets, and adds them."""

    def __init__(self, descriptor: int, opening: bytes, closing: bytes) -> None:
        self._descriptor = descriptor
        self._closing = closing
        self._end = len(opening)
        self._separator = b"\n"
        _write_at(descriptor, opening + closing, 0)

    def add(self, member: str) -> int:
        """Return the bytes added. If this raises, the file is as it was."""
        data, end = self._separator + member.encode(), self._end
        try:
            _write_at(self._descriptor, data + self._closing, end)
            self._end, self._separator = end + len(data), b",\n"
        except BaseException:
            self._end = end
            with contextlib.suppress(OSError):  # Neither needs room that the file had not.
                os.ftruncate(self._descriptor, end + len(self._closing))
                _write_at(self._descriptor, self._closing, end)
            raise
        return len(data)

    def overwrite(self, data: bytes, offset: int) -> None:
        _write_at(self._descriptor, data, offset)


def _write_at(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    rest = memoryview(data)
    while rest:
        written = os.pwrite(descriptor, rest, offset)
        rest, offset = rest[written:], offset + written


def file_name(stem: str) -> str:
    """Return `stem` if it is a plain name, and otherwise one that is, and differs as it does."""
    plain = _UNSAFE.sub("_", stem)[:_LONGEST_NAME]
    if plain == stem:
        return stem
    return f"{plain}_{zlib.crc32(stem.encode(errors='backslashreplace')):08x}"


def _outcome(complete: bool, problem: str, skipped: Mapping[str, int]) -> bytes:
    while True:
        text = json.dumps({"complete": complete, "problem": problem, "skipped": skipped})[1:-1]
        if len(text) < _OUTCOME_BYTES or not problem:
            return f"{text},".ljust(_OUTCOME_BYTES).encode()
        problem = problem[: len(problem) // 2]


def _claim(folder: int) -> bool:
    """Lock a folder, or return False if another process has. Some file systems cannot tell."""
    try:
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass
    return True


def _create(folder: int, name: str) -> int:
    """Open a new file. What an earlier run left is replaced, never written through."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        return os.open(name, flags, 0o600, dir_fd=folder)
    except FileExistsError:
        os.unlink(name, dir_fd=folder)
        return os.open(name, flags, 0o600, dir_fd=folder)
