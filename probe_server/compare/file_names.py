"""Names for result files, which end in the time as msprobe's do."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from pathlib import Path


def new_files(folder: Path, stems: Sequence[str], suffix: str) -> list[Path]:
    """Make empty files. A later second stands in for one whose names are taken."""
    moment = datetime.now()
    while True:
        paths = [folder / f"{stem}_{moment:%Y%m%d%H%M%S}{suffix}" for stem in stems]
        try:
            if not any(path.exists() for path in paths):
                for path in paths:
                    path.touch(exist_ok=False)
                return paths
        except FileExistsError:
            pass
        moment += timedelta(seconds=1)
