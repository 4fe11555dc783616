"""One job on the server: its ranks' streams, and the report that their verdicts go into."""

import time
from collections.abc import Mapping
from pathlib import Path

from probe_proto.call import Site
from probe_server.report import terminal
from probe_server.report.folder import ResultsFolder
from probe_server.report.ledger import Ledger, Start
from probe_server.report.terminal import Terminal
from probe_server.verdict.outcome import Row, worst

_SUMMARY_SECONDS = 1.0


class Job:
    def __init__(
        self, name: str, shared: bool, folder: Path, three_way: bool, screen: Terminal
    ) -> None:
        self.name = name
        self.shared = shared
        self.ledger = Ledger()
        self.finished_ranks: set[int] = set()
        self.open_starts: dict[str, Start] = {}
        self.idle_since = time.monotonic()
        self.concluded = False
        self._folder = ResultsFolder(folder, name, three_way)
        self._screen = screen

    def begin(self, start: str, rank: int, framework: str) -> None:
        self.ledger.starts[start] = Start(rank, framework[:100])
        self._folder.rank(rank)
        self.reopen(start)

    def reopen(self, start: str) -> None:
        account = self.open_starts[start] = self.ledger.starts[start]
        account.finished, account.problem = False, ""
        self.concluded = False

    def add_call(self, start: str, operator: str, site: Site, rows: list[Row] | None) -> None:
        """`rows` is None for a call that the server's lists leave out."""
        account = self.open_starts[start]
        if rows is None:
            self.ledger.add_filtered(account)
            return
        self._folder.rank(account.rank).add(start, operator, site, rows)
        if finding := self.ledger.add(account, operator, site, rows):
            self._screen.say(terminal.first_error(finding, account.rank))
        self._screen.count(worst(row.status for row in rows))

    def end_step(self, start: str, step: int, tally: Mapping[str, int]) -> None:
        account = self.open_starts[start]
        if any(tally.get(key, 0) != account.tally.get(key, 0) for key in tally):
            account.note_step(step)  # Otherwise it is the empty step after the last `step()`.
        account.note_tally(tally)
        self._folder.rank(account.rank).end_step(start)

    def end(
        self, start: str, tally: Mapping[str, int] | None, problem: str, withdrawn: bool = False
    ) -> None:
        account = self.open_starts.pop(start)
        account.finished, account.problem = True, problem[:500]
        if tally is not None:
            account.note_tally(tally)
        if not withdrawn:
            self.finished_ranks.add(account.rank)
        self._folder.rank(account.rank).end_step(start)
        self.idle_since = time.monotonic()

    def refresh(self) -> None:
        if not self.concluded:
            self._folder.write_summary(self.ledger, unless_within=_SUMMARY_SECONDS)

    def conclude(self) -> None:
        if not self.concluded:
            self.concluded = True
            self._folder.write_summary(self.ledger)
            self._folder.close()
            self._screen.say(terminal.closing_summary(self.name, self.ledger, self._folder.path))
