"""Keeps each job's report.html fresh, on a thread, so that no verdict waits for a page."""

import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from probe_server.report.page import Page
from probe_server.report.page.details import DetailRow
from probe_server.report.summary import Summary

_REFRESH_SECONDS = 5.0
# A page that takes long to make is made less often.
_MOST_SHARE_OF_TIME = 0.1


class PageRefresher:
    """Schedules one job's page on `thread`. It is called on the event loop."""

    def __init__(
        self,
        folder: Path,
        stamp: str,
        thread: ThreadPoolExecutor,
        sizes: Mapping[str, int] | None = None,
    ) -> None:
        self._page = Page(folder, stamp, sizes)
        self._new_rows: list[DetailRow] = []  # Not yet handed to the thread.
        self._thread = thread
        self._work: Future[str] | None = None
        self._due = time.monotonic() + _REFRESH_SECONDS / 5

    def add(self, rows: Iterable[DetailRow]) -> None:
        self._new_rows += rows

    def refresh(self, summary: Summary) -> None:
        """Make the page anew, unless it is fresh or being made."""
        if time.monotonic() >= self._due and (self._work is None or self._work.done()):
            self._work = self.write(summary)

    def write(self, summary: Summary, drafts: Sequence[DetailRow] = ()) -> "Future[str]":
        """Make the page anew. The result is a line for the user, if that fails."""
        rows, self._new_rows = self._new_rows, []
        return self._thread.submit(self._write, summary, rows, drafts)

    def _write(self, summary: Summary, rows: list[DetailRow], drafts: Sequence[DetailRow]) -> str:
        began = time.monotonic()
        try:
            self._page.add(rows)
            self._page.refresh(summary, drafts)
        except Exception as error:  # The CSVs are the record, and the page can be made again.
            return f"report.html could not be written ({error}); try `probe report` later\n"
        finally:
            spent = time.monotonic() - began
            # A job that has no fault may gain a rank, and its page must then not stay green.
            pause = _REFRESH_SECONDS if summary.answer.status else 0.0
            self._due = began + max(pause, spent / _MOST_SHARE_OF_TIME)
        return ""
