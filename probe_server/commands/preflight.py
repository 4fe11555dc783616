"""Checks that a command makes before it starts any work."""

import re
import tempfile
from contextlib import suppress
from importlib import metadata, util
from pathlib import Path

from probe_proto.errors import UsageError

# The modules that each kind of work needs beyond the base install.
REPLAY = ("torch", "numpy")
SERVER = (*REPLAY, "prometheus_client")
COMPARISON = (*REPLAY, "openpyxl", "yaml")
_OLDEST_TORCH = (2, 1)


def require(*modules: str) -> None:
    """Refuse to start without one of `modules`, or under too old a torch."""
    if missing := [name for name in modules if not util.find_spec(name)]:
        raise UsageError(
            f"this needs {' and '.join(missing)}; install npu-probe with its server extra, which "
            'keeps any torch from 2.1 on: pip install ".[server]"'
        )
    with suppress(metadata.PackageNotFoundError):  # It is on the path, but was not installed.
        release = metadata.version("torch") if "torch" in modules else ""
        if () < tuple(map(int, re.findall(r"\d+", release)[:2])) < _OLDEST_TORCH:
            raise UsageError(
                f"this needs torch 2.1 or later, and finds {release}; run it in another environment"
            )


def writable_folder(name: str, flag: str) -> Path:
    """Make the folder if need be, and try writing in it."""
    if not name:
        raise UsageError(f"{flag} is empty; give the path of a folder")
    folder = Path(name).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except FileExistsError:
        raise UsageError(f"{flag}: {folder} is a file; give the path of a folder") from None
    except OSError as error:
        raise UsageError(
            f"{flag}: cannot write in {folder}: {error.strerror}; choose another folder"
        ) from None
    return folder
