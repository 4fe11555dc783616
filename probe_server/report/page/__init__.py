"""report.html: a job's results for people, in one file that works offline."""

import base64
import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from datetime import datetime
from functools import cache
from importlib import resources
from pathlib import Path
from string import Template

from probe_proto.errors import UsageError
from probe_proto.files import write_atomically
from probe_server.report.answer import Answer
from probe_server.report.folder import DETAILS_PREFIX, PAGE_FILE, details_files
from probe_server.report.page import (
    answer,
    charts,
    coverage,
    curves,
    details,
    devices,
    events,
    findings,
    verdicts,
)
from probe_server.report.page.details import DetailRow, DetailsFile
from probe_server.report.page.digest import Digest
from probe_server.report.page.markup import join, tag
from probe_server.report.summary import SUMMARY_FILE, Summary
from probe_server.report.wording import cut, several

_SCRIPTS = ("elements.js", "commands.js", "charts.js", "search.js", "table.js")


def holds_results(folder: Path) -> bool:
    return os.path.exists(folder / SUMMARY_FILE) or any(folder.glob(f"{DETAILS_PREFIX}_*.csv"))


class Page:
    """The writer of a folder's report.html.

    It begins with the rows that the details files of `stamp` hold when it is made, unless `stamp`
    is None, and `add` gives it the later ones. One thread calls it: the server's page thread, or a
    command's main thread.
    """

    def __init__(
        self, folder: Path, stamp: str | None = None, sizes: Mapping[str, int] | None = None
    ) -> None:
        """`sizes` says where a file's rows end and its draft begins."""
        self.folder = folder
        self.path = folder / PAGE_FILE
        self._unread = [] if stamp is None else _details(folder, stamp, sizes)[1]
        self._digest = Digest()
        self._caveats: list[str] = []  # What those files have lost.

    def add(self, rows: Iterable[DetailRow]) -> None:
        self._digest.add(rows)

    def refresh(self, summary: Summary, drafts: Sequence[DetailRow] = ()) -> None:
        """Replace the page. It names an earlier CSV that is unreadable. `drafts` are not kept."""
        while self._unread:
            try:
                self._caveats += self._read(self._unread.pop(0), summary)
            except UsageError as error:
                self._caveats.append(str(error))
        page = deepcopy(self) if drafts else self
        page.add(drafts)
        page.write(summary, self._caveats or _shortage(page._rows, summary))

    def read(self, folder: Path, summary: Summary) -> list[str]:
        """Add the rows of a results folder, and return what is wrong with its files.

        Raises UsageError for a file that is missing or foreign.
        """
        stamp, files = _details(folder, summary.stamp)
        if missing := _missing(summary, stamp, {file.rank for file in files}):
            others = f", like {several(len(missing) - 1, 'other')}" if missing[1:] else ""
            raise UsageError(f"{folder / missing[0]} is missing{others}; restore it")
        before = self._rows
        damage = [line for file in files for line in self._read(file, summary)]
        return damage or _shortage(self._rows - before, summary)

    def rebuild(self, summary: Summary) -> tuple[str, list[str]]:
        """Write the page from its folder, and return its headline and what `read` returns."""
        self._unread = []
        damage = self.read(self.folder, summary)
        gaps = [*summary.answer.known_gaps, *damage]
        summary = replace(summary, answer=replace(summary.answer, known_gaps=gaps))
        return self.write(summary).headline, damage

    @property
    def _rows(self) -> int:
        return sum(map(self._digest.outputs, range(len(details.STATUSES))))

    def _read(self, file: DetailsFile, summary: Summary) -> list[str]:
        self.add(file.rows())
        return list(file.damage(growing=bool(summary.answer.unfinished)))

    def write(self, summary: Summary, caveats: Sequence[str] = ()) -> Answer:
        """Write the page with the rows so far. Return its answer, in which their errors count."""
        digest, folder = self._digest, self.folder.absolute()
        decided = answer.with_errors_in_files(summary.answer, digest)
        sections = {
            "devices": ("Devices", devices.render(summary)),
            "findings": ("Findings", findings.render(summary, digest, folder)),
            "history": ("Steps", charts.steps_section(summary, digest)),
            "watch": ("Numbers", curves.section(summary)),
            "coverage": ("Coverage", coverage.render(decided, summary, digest)),
            "verdicts": ("Verdicts", verdicts.render(summary, digest)),
        }
        links = [tag("a", title, href=f"#{key}") for key, (title, body) in sections.items() if body]
        style, script = _asset("page.css"), "\n".join(map(_asset, _SCRIPTS))
        job = cut(summary.job or folder.name)
        story = [decided.event] if decided.event else []
        text = Template(_asset("page.html")).substitute(
            policy=f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; "
            "base-uri 'none'; form-action 'none'",
            title=join(" · ".join([*story, decided.of_kernels, job, "npu-probe"])),
            job=join(job),
            links=join(*links),
            event=join(events.render(summary, decided)),
            answer=answer.render(decided, summary, list(caveats)),
            sections=join(*(body for _, body in sections.values())),
            written=f"{datetime.now().astimezone():%Y-%m-%d %H:%M:%S %z}",
            style=style,
            script=script,
        )
        # `probe report` may run beside a server.
        write_atomically(self.path, text.encode(errors="backslashreplace"), concurrent=True)
        return decided


def _details(
    folder: Path, stamp: str, sizes: Mapping[str, int] | None = None
) -> tuple[str, list[DetailsFile]]:
    sizes = sizes or {}
    with suppress(OSError):  # A new job has no folder yet. `_shortage` tells of missing rows.
        stamp, ranks = details_files(folder, stamp)
        return stamp, [DetailsFile(folder / n, rank, sizes.get(n)) for n, rank in ranks.items()]
    return stamp, []


def _shortage(rows: int, summary: Summary) -> list[str]:
    short = rows < summary.outputs
    return [f"the details files have {rows:,} of {summary.outputs:,} rows"] if short else []


def _missing(summary: Summary, stamp: str, ranks: set[int | None]) -> list[str]:
    if None in ranks:  # An offline check has one file for all.
        return []
    prefix = f"{DETAILS_PREFIX}_{stamp or '<time>'}"
    expected = {start.rank for start in summary.ranks if start.steps_sampled}
    if not (ranks or expected) and (summary.answer.checked or summary.answer.counts["skip"]):
        return [f"{prefix}.csv"]
    return [f"{prefix}_rank{rank}.csv" for rank in sorted(expected) if rank not in ranks]


@cache
def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
