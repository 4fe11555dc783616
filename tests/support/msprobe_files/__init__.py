"""Files that the real msprobe wrote for the jobs in this folder. `record.py` makes them anew."""

import tarfile
from pathlib import Path

JOBS = Path(__file__).parent
ARCHIVE = JOBS / "recorded.tar.xz"


def unpack(folder):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder
