"""Files and paths: text in any editor's encoding, atomic writes, and paths that arrive as text."""

import contextlib
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from probe_proto.errors import UsageError

MAX_BYTES = 16 << 20
# These prove themselves, by their form or by a byte-order mark. The others are a guess.
CERTAIN = ("utf_8", "utf_16", "utf_32")
ENCODINGS = (*CERTAIN, "utf_16_le", "utf_16_be", "gb18030", "cp1252")


class Decoded(NamedTuple):
    """Text, and the encoding that it was found to be in."""

    text: str
    encoding: str


def decode(data: bytes, encodings: Sequence[str] = ENCODINGS) -> Decoded | None:
    """Return `data` in the likeliest of `encodings`, or None if it is text in none of them."""
    from charset_normalizer import from_bytes  # A job that reads no file does without it.

    # These files are not prose, so neither punctuation nor letter frequencies count against one.
    match = from_bytes(
        data, cp_isolation=list(encodings), threshold=math.inf, language_threshold=math.inf
    ).best()
    return None if match is None else Decoded(str(match).lstrip("\ufeff"), match.encoding)


def read_decoded(
    path: Path, encodings: Sequence[str] = ENCODINGS, any_size: bool = False
) -> Decoded:
    """Read a text file in the likeliest of `encodings`. Raises UsageError."""
    try:
        with path.open("rb") as file:
            data = file.read(-1 if any_size else MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; check the path") from None
    if len(data) > MAX_BYTES and not any_size:
        raise UsageError(f"{path} is over {MAX_BYTES >> 20} MiB; check that it is the right file")
    if (decoded := decode(data, encodings)) is None:
        raise UsageError(f"{path} is not text; save it as UTF-8")
    return decoded


def read_text(path: Path, encodings: Sequence[str] = ENCODINGS) -> str:
    return read_decoded(path, encodings).text


def read_pem(path: Path) -> bytes:
    """Read PEM without the indents and empty lines that pasting adds."""
    lines = [line.strip() for line in read_text(path).splitlines()]
    # The headers of a key that is encrypted in the old way must be followed by an empty line.
    ends = ["\n\n" if line.startswith("DEK-Info:") else "\n" for line in lines]
    return "".join(line + end for line, end in zip(lines, ends, strict=True) if line).encode()


def write_atomically(
    path: Path,
    *parts: bytes | bytearray | memoryview,
    mode: int = 0o666,
    fsync: bool = False,
    concurrent: bool = False,
) -> None:
    """Replace `path` with `parts`, so that no reader sees half of them. Raises OSError.

    They go first into `.<name>.new`, which the next write clears away if this one is killed. Say
    `concurrent` if others may write the same path at once: each then has a draft of its own.
    """
    tag = f".{os.urandom(8).hex()}" if concurrent else ""
    draft = path.with_name(f".{path.name}{tag}.new")
    draft.unlink(missing_ok=True)  # With O_EXCL, so that a link in its place is not followed.
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.writelines(parts)
            if fsync:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
    if fsync:
        sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    """Make the names in a folder outlast a power cut, where its file system can."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    with contextlib.suppress(OSError):
        os.fsync(descriptor)
    os.close(descriptor)


def as_path(text: str) -> str:
    """Return a name that the file system takes: in UTF-8, if the locale cannot spell it."""
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        return os.fsdecode(text.encode(errors="backslashreplace"))
    return text
