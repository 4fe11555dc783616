"""Files and paths: text in any editor's encoding, and paths that arrive as text."""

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
    """Raises UsageError."""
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


def as_path(text: str) -> str:
    """Return a name that the file system takes: in UTF-8, if the locale cannot spell it."""
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        return os.fsdecode(text.encode(errors="backslashreplace"))
    return text
