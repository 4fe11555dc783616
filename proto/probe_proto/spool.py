"""A stream on disk. A spool and a shared folder both hold one such folder for each start of a rank.

Every file is renamed into place, and every segment has a checksum, so a reader can tell what is
half written, half copied or damaged. docs/formats.md describes the format.
"""

import contextlib
import json
import os
import re
import stat
import struct
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from probe_proto.call import Buffer
from probe_proto.errors import WireError
from probe_proto.files import write_atomically
from probe_proto.messages import message

FORMAT = 1
MANIFEST = "stream.json"
MAX_SEGMENT_BYTES = 16 << 20
# The file `pulse` is the sidecar's heartbeat. It holds this once the launcher's command has ended.
LAST_PULSE = b"ended"
# The sidecar renews it this often, so that a quiet rank is not taken for a vanished one.
PULSE_SECONDS = 2.0

_PULSE, _CHECKED, _SUSPECTS = "pulse", "checked", "suspects"
_MAX_NOTE_BYTES = 64 << 10
_MAGIC = b"NPS1"
_HEAD = struct.Struct("<4sQII")  # magic, offset, length, CRC-32
_SEGMENT = re.compile(r"(\d{20})\.bytes", re.ASCII)


@dataclass(frozen=True)
class Manifest:
    """stream.json: whose stream a folder holds, and where that ends."""

    hello: Mapping[str, Any]  # The fields of a Hello. Its offset is that of the first record.
    end: int | None = None  # Set in a spool. In a shared folder the stream may still grow.
    tally: Mapping[str, int] = field(default_factory=dict)  # For a spool that lost its End.
    unfinished: bool = False  # A spool whose sidecar still runs, or was killed.


class StreamFolder:
    """One stream's folder, which the sidecar writes and the server reads.

    Its readers raise WireError for content that is wrong, and OSError for what cannot be read.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._listed: set[int] = set()
        self._spent = (0, 0)  # The bounds of the segment that was read last.

    def write_manifest(self, manifest: Manifest, sync: bool = False) -> None:
        self._write(MANIFEST, [json.dumps({"format": FORMAT, **asdict(manifest)}).encode()], sync)

    def manifest(self) -> Manifest:
        data = self._read(MANIFEST, _MAX_NOTE_BYTES)
        try:
            values = json.loads(data)
            version = values["format"]
            if version == FORMAT:
                known = message("Hello").DESCRIPTOR.fields_by_name
                hello = {key: value for key, value in values["hello"].items() if key in known}
                end, tally = values["end"], dict(message("End")(tally=values["tally"]).tally)
                first = message("Hello")(**hello).offset
                if end is None or (type(end) is int and end >= first):
                    return Manifest(hello, end, tally, values.get("unfinished") is True)
        except (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError):
            version = FORMAT
        if version != FORMAT:
            raise WireError(
                f"{MANIFEST} has format {version!r:.20}, not {FORMAT}; check it with the release "
                "of npu-probe that wrote it"
            )
        raise WireError(f"{MANIFEST} is incomplete or damaged; copy it again")

    def write_segment(self, offset: int, data: Buffer, sync: bool = False) -> None:
        head = _HEAD.pack(_MAGIC, offset, len(data), zlib.crc32(data))
        self._write(segment_name(offset), [head, data], sync)

    def segments(self) -> list[int]:
        """Return the offsets at which the segments begin, in order."""
        matches = map(_SEGMENT.fullmatch, os.listdir(self.path))
        return sorted(int(match[1]) for match in matches if match)

    def segments_end(self) -> int:
        """Return the offset at which the last segment ends, or 0 if there is none."""
        if (last := max(self.segments(), default=None)) is None:
            return 0
        return last + (self.path / segment_name(last)).stat().st_size - _HEAD.size

    def lacks_manifest(self) -> bool:
        """Whether this is a spool's folder with segments, and nothing to say whose they are."""
        described = any(os.path.lexists(self.path / name) for name in (MANIFEST, _PULSE))
        return not described and bool(self.segments())

    def segment(self, offset: int) -> memoryview:
        name = segment_name(offset)
        content = self._read(name, _HEAD.size + MAX_SEGMENT_BYTES)
        data = memoryview(content)[_HEAD.size :]
        if data and _HEAD.unpack_from(content) == (_MAGIC, offset, len(data), zlib.crc32(data)):
            return data
        raise WireError(f"{name} is incomplete or damaged; copy it again")

    def read(self, offset: int) -> Buffer:
        """Return the stream from `offset` to the end of its segment, or nothing if none has it."""
        if offset in self._listed:
            start: int | None = offset
        else:
            self._listed = set(self.segments())
            start = max((known for known in self._listed if known <= offset), default=None)
        if start is None or (start == self._spent[0] and start < self._spent[1] <= offset):
            return b""
        data = self.segment(start)
        self._spent = (start, start + len(data))
        return data[offset - start :]

    def remove_segment(self, offset: int) -> None:
        (self.path / segment_name(offset)).unlink(missing_ok=True)

    def renew_pulse(self, last: bool = False) -> None:
        self._write(_PULSE, [LAST_PULSE if last else os.urandom(8).hex().encode()])

    def pulse(self) -> bytes:
        """Return something that changes while the sidecar lives. No clock is trusted."""
        return self._note(_PULSE)

    def fingerprint(self, whole: bool) -> int:
        """Return a number that changes when a sidecar writes here. If `whole`, when anyone does."""
        files = []
        for name in (MANIFEST, _PULSE, *map(segment_name, self.segments()[0 if whole else -1 :])):
            with contextlib.suppress(FileNotFoundError):
                status = os.lstat(self.path / name)
                files.append((name, status.st_size, status.st_ctime_ns))
        return hash(tuple(files))

    def release(self, offset: int) -> None:
        """Note that the records before `offset` have their verdicts, and free their segments."""
        self._write(_CHECKED, [str(offset).encode()], sync=True)
        for start in [start for start in self.segments() if start <= offset][:-1]:
            self.remove_segment(start)

    def checked(self) -> int:
        """Return the offset that was last released."""
        note = self._note(_CHECKED)
        return int(note) if re.fullmatch(rb"\d{1,19}", note) else 0

    def write_suspects(self, operators: Sequence[str]) -> None:
        """Tell the sidecar what `Ack.suspects` would."""
        self._write(_SUSPECTS, ["\n".join(operators).encode()])

    def suspects(self) -> tuple[str, ...]:
        """Return none if they cannot be read, which is no reason to stop delivering."""
        try:
            return tuple(self._note(_SUSPECTS).decode(errors="replace").splitlines())
        except (OSError, WireError):
            return ()

    def remove(self) -> None:
        """Remove the files of the format, and the folder if that empties it."""
        with contextlib.suppress(OSError):
            for name in (
                MANIFEST,
                *map(segment_name, self.segments()),
                _PULSE,
                _CHECKED,
                _SUSPECTS,
            ):
                (self.path / name).unlink(missing_ok=True)
            for draft in self.path.glob(".*.new"):
                draft.unlink()
            self.path.rmdir()

    def _note(self, name: str) -> bytes:
        try:
            return self._read(name, _MAX_NOTE_BYTES)
        except FileNotFoundError:
            return b""

    def _read(self, name: str, limit: int) -> bytes:
        # A link could lead out of the folder, and a pipe would never end.
        descriptor = os.open(self.path / name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode) or status.st_size > limit:
                raise WireError(f"{name} is not a plain file of at most {limit:,} bytes")
            with open(descriptor, "rb", closefd=False) as file:
                return file.read(status.st_size)
        finally:
            os.close(descriptor)

    def _write(self, name: str, parts: list[Buffer], sync: bool = False) -> None:
        write_atomically(self.path / name, *parts, mode=0o600, fsync=sync)


def segment_name(offset: int) -> str:
    return f"{offset:020d}.bytes"
