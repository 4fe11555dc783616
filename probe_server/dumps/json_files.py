"""The JSON files of a dump, which can be far larger than any file that a person edits."""

import json
from pathlib import Path
from typing import Any

from probe_proto import text_files
from probe_proto.errors import UsageError


def read_object(path: Path) -> dict[str, Any]:
    """Return the object that `path` holds. `NaN` and `Infinity` are numbers here."""
    text = read_large_text(path, starts="{")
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


def read_large_text(path: Path, starts: str = "") -> str:
    """A large file that does not begin with `starts` is refused before it is read."""
    try:
        if not path.is_file() or path.stat().st_size <= text_files.MAX_BYTES:
            return text_files.read_text(path)
        with path.open("rb") as file:
            start = file.read(4096)
        encoding = json.detect_encoding(start)
        if not start.decode(encoding, "ignore").lstrip().startswith(starts):
            raise UsageError(f"{path} is not JSON; check that it is the right file")
        try:
            return path.read_text(encoding)
        except UnicodeDecodeError:
            return path.read_text("gb18030", errors="replace")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; check the path") from None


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
