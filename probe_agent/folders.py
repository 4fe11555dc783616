"""Folders that the agent writes the job's data into."""

import os
import tempfile

from probe_proto.errors import UsageError


def writable_folder(path: str, name: str) -> str:
    try:
        os.makedirs(path, mode=0o700, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise UsageError(
            f"{name}: cannot write in {path}: {error.strerror}; choose another folder"
        ) from None
    return path
