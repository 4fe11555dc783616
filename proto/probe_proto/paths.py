"""Paths that arrive as text, in a file or over the wire."""

import os


def as_path(text: str) -> str:
    """Return a name that the file system takes: in UTF-8, if the locale cannot spell it."""
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        return os.fsdecode(text.encode(errors="backslashreplace"))
    return text
