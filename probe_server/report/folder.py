"""A job's results folder."""

import json
import time
from datetime import datetime, timedelta
from pathlib import Path

from probe_server.report.ledger import Ledger
from probe_server.report.rank_files import RankFiles

_SUMMARY = "summary.json"
_STAMP = "%Y%m%d%H%M%S"


class ResultsFolder:
    """Nothing that an earlier run left in the folder is overwritten."""

    def __init__(self, path: Path, job: str, three_way: bool) -> None:
        self.path = path
        self._job = job
        self._three_way = three_way
        self._ranks: dict[int, RankFiles] = {}
        path.mkdir(parents=True, exist_ok=True)
        moment = datetime.now()
        while any(path.glob(f"*_{moment:{_STAMP}}*")):
            moment += timedelta(seconds=1)
        self._stamp = f"{moment:{_STAMP}}"
        if (earlier := path / _SUMMARY).exists():
            earlier.rename(path / f"summary_before_{self._stamp}.json")
        self._summarised = 0.0

    def rank(self, rank: int) -> RankFiles:
        if rank not in self._ranks:
            self._ranks[rank] = RankFiles(self.path, self._stamp, rank, self._three_way)
        return self._ranks[rank]

    def write_summary(self, ledger: Ledger, unless_within: float = 0.0) -> None:
        """Replace summary.json in one step, unless it is less than `unless_within` seconds old."""
        if time.monotonic() - self._summarised < unless_within:
            return
        self._summarised = time.monotonic()
        draft = self.path / f".{_SUMMARY}.new"
        text = json.dumps(ledger.summary(self._job), indent=2, ensure_ascii=False)
        draft.write_text(text + "\n", encoding="utf-8")
        draft.replace(self.path / _SUMMARY)

    def close(self) -> None:
        for files in self._ranks.values():
            files.close()
