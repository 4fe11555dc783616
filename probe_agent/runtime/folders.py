"""The agent's own folder, and those that it writes the job's data into."""

import os
import tempfile

import probe_proto
from probe_proto.errors import UsageError

AGENT_FOLDER = os.path.dirname(os.path.dirname(__file__))
# Where the agent's own processes find this copy of the two packages.
IMPORT_ROOTS = (os.path.dirname(AGENT_FOLDER), os.path.dirname(probe_proto.__path__[0]))


def writable_folder(path: str, name: str) -> str:
    try:
        os.makedirs(path, mode=0o700, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise UsageError(
            f"{name}: cannot write in {path}: {error.strerror}; choose another folder"
        ) from None
    return path
