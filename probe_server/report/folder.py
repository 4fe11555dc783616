"""A job's results folder."""

import json
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from probe_server.report.ledger import Ledger
from probe_server.report.rank_files import RankFiles
from probe_server.report.store import Shelf

_SUMMARY = "summary.json"
_PAGE = "report.html"
_STAMP = "%Y%m%d%H%M%S"


def claim(path: Path) -> str:
    """Return a stamp for a new job's files. Nothing that an earlier run left is overwritten."""
    moment = datetime.now()
    while any(path.glob(f"*_{moment:{_STAMP}}*")):
        moment += timedelta(seconds=1)
    stamp = f"{moment:{_STAMP}}"
    for earlier in (path / _SUMMARY, path / _PAGE):
        if earlier.exists():
            earlier.rename(earlier.with_stem(f"{earlier.stem}_before_{stamp}"))
    return stamp


class ResultsFolder:
    def __init__(self, shelf: Shelf, job: str, stamp: str, three_way: bool) -> None:
        self._shelf = shelf
        self._job = job
        self._stamp = stamp
        self._three_way = three_way
        self._ranks: dict[int, RankFiles] = {}

    def rank(self, rank: int, resumed: bool = False) -> RankFiles:
        if rank not in self._ranks:
            self._ranks[rank] = RankFiles(self._shelf, self._stamp, rank, self._three_way, resumed)
        return self._ranks[rank]

    def summary(self, ledger: Ledger) -> dict[str, Any]:
        return {**ledger.summary(self._job), "stamp": self._stamp}

    def write_summary(self, ledger: Ledger) -> None:
        text = json.dumps(self.summary(ledger), indent=2, ensure_ascii=False)
        self._shelf.replace(_SUMMARY, f"{text}\n".encode(errors="backslashreplace"))

    def draft_open_steps(self) -> None:
        for files in self._ranks.values():
            files.draft_open_steps()
