"""The JSON files of a dump, which can be far larger than any file that a person edits."""

import json
import re
from pathlib import Path
from typing import Any

from probe_proto import files
from probe_proto.errors import UsageError

_OPENING = re.compile(rb"[^!-~]*\{")  # After any byte-order mark and white space.


def read_object(path: Path) -> dict[str, Any]:
    """Return the object that `path` holds. `NaN` and `Infinity` are numbers here."""
    text = _read(path)
    try:
        content = json.loads(text)
    except RecursionError:
        raise UsageError(
            f"{path} is nested too deeply to be part of a dump; check that it is the right file"
        ) from None
    except json.JSONDecodeError as error:
        raise UsageError(_why_not_json(path, text, error)) from None
    except ValueError:  # An integer of thousands of digits.
        raise UsageError(
            f"{path} holds a number that is too long; check that it is the right file"
        ) from None
    if not isinstance(content, dict):
        raise UsageError(f"{path} holds no JSON object; check that it is the right file")
    return content


def _read(path: Path) -> str:
    """A large file that does not begin as an object is refused before it is read."""
    try:
        if large := path.is_file() and path.stat().st_size > files.MAX_BYTES:
            with path.open("rb") as file:
                if not _OPENING.match(file.read(4096)):
                    raise UsageError(f"{path} is not JSON; check that it is the right file")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; check the path") from None
    return files.read_decoded(path, any_size=large).text


def _why_not_json(path: Path, text: str, error: json.JSONDecodeError) -> str:
    content = text.strip(" \t\r\n\0")
    if not content:
        return f"{path} is empty; the job may have ended before it wrote it, so dump again"
    if not content.startswith(("{", "[")):
        return f"{path} is not JSON; check that it is the right file"
    # A cut can fall inside a string or a word, whose start is then where the parser points.
    rest = text[error.pos :].strip(" \t\r\n\0")
    if error.msg.startswith("Unterminated") or (len(rest) < 10 and not {"}", "]"} & set(rest)):
        return f"{path} is cut short at line {error.lineno}; copy it again, or dump again"
    return (
        f"{path} is not valid JSON at line {error.lineno}, column {error.colno} ({error.msg}); "
        "correct it, or dump again"
    )
