"""Small text files, in whichever encoding an editor saved them."""

import codecs
import json
from pathlib import Path

from probe_proto.errors import UsageError

MAX_BYTES = 16 << 20


def read_text(path: Path) -> str:
    """Read UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, or else GBK."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; check the path") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"{path} is over {MAX_BYTES >> 20} MiB; check that it is the right file")
    for encoding in (json.detect_encoding(data), "gb18030", "cp1252"):
        try:
            return codecs.decode(data, encoding).lstrip("\ufeff")
        except UnicodeDecodeError:
            continue
    raise UsageError(f"{path} is not text; save it as UTF-8")


def read_pem(path: Path) -> bytes:
    """Read PEM without the indents and empty lines that pasting adds."""
    lines = [line.strip() for line in read_text(path).splitlines()]
    # The headers of a key that is encrypted in the old way must be followed by an empty line.
    ends = ["\n\n" if line.startswith("DEK-Info:") else "\n" for line in lines]
    return "".join(line + end for line, end in zip(lines, ends, strict=True) if line).encode()
