"""Files that the real msprobe wrote for the jobs in this folder. `record.py` makes them anew."""

import shutil
from pathlib import Path

JOBS = Path(__file__).parent
ARCHIVE = JOBS / "recorded.tar.xz"


def unpack(folder):
    shutil.unpack_archive(ARCHIVE, folder)
    return folder
