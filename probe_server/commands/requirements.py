"""Checks that a command makes before it starts any work."""

import tempfile
from importlib import util
from pathlib import Path

from probe_proto.errors import UsageError


def require_server_extra() -> None:
    needed = ("torch", "numpy", "tqdm", "grpc_health", "prometheus_client", "pandas", "yaml")
    if missing := [name for name in needed if not util.find_spec(name)]:
        raise UsageError(
            f"this needs {' and '.join(missing)}; install npu-probe with its server extra: "
            'pip install ".[server]"'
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
