"""report.html: a job's results for people, in one file that works offline."""

import base64
import hashlib
import os
from dataclasses import replace
from datetime import datetime
from functools import cache
from importlib import resources
from pathlib import Path
from string import Template

from probe_proto.errors import UsageError
from probe_proto.files import write_atomically
from probe_server.report.folder import DETAILS_PREFIX, PAGE_FILE, details_files
from probe_server.report.page import answer, charts, coverage, details, findings, verdicts
from probe_server.report.page.details import DetailsFile
from probe_server.report.page.digest import Digest
from probe_server.report.page.markup import join, tag
from probe_server.report.summary import SUMMARY_FILE, Summary
from probe_server.report.wording import cut, several

_SCRIPTS = ("elements.js", "commands.js", "charts.js", "search.js", "table.js")


def holds_results(folder: Path) -> bool:
    return os.path.exists(folder / SUMMARY_FILE) or any(folder.glob(f"{DETAILS_PREFIX}_*.csv"))


class Page:
    """The writer of a folder's report.html. It reads each details file once, as that grows.

    One thread calls it: the server's page thread, or a command's main thread.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder / PAGE_FILE
        self.damage: list[str] = []  # What `rebuild` found wrong with the CSVs.
        self._files: dict[str, DetailsFile] = {}
        self._digest = Digest()

    def refresh(self, summary: Summary) -> None:
        """Take in what the CSVs gained, and replace the page. It names a CSV that is unreadable."""
        self._read(summary.stamp)
        self._write(summary, self._caveats(summary))

    def rebuild(self) -> str:
        """Write the page and return its answer, or refuse a file that is missing or foreign."""
        summary = Summary.load(self.folder)
        stamp = self._read(summary.stamp)
        for file in self._files.values():
            if file.problem or not file.has_header:
                raise UsageError(f"{file.path} {file.problem or 'has no header; restore it'}")
        if missing := self._missing(summary, stamp):
            others = f", like {several(len(missing) - 1, 'other')}" if missing[1:] else ""
            raise UsageError(f"{self.folder / missing[0]} is missing{others}; restore it")
        self.damage = self._caveats(summary)
        rows = sum(map(self._digest.outputs, range(len(details.STATUSES))))
        if rows < summary.outputs and not self.damage:
            self.damage = [f"the details files have {rows:,} of {summary.outputs:,} rows"]
        gaps = [*summary.answer.known_gaps, *self.damage]
        summary = replace(summary, answer=replace(summary.answer, known_gaps=gaps))
        return self._write(summary, [])

    def _read(self, stamp: str) -> str:
        """Return the stamp of the files read."""
        stamp, ranks = details_files(self.folder, stamp)
        # The digest cannot give back one file's rows, so it starts again with all of them.
        if any(name not in ranks or file.was_rewritten() for name, file in self._files.items()):
            self._files, self._digest = {}, Digest()
        for name, rank in ranks.items():
            if name not in self._files:
                self._files[name] = DetailsFile(self.folder / name, rank)
            file = self._files[name]
            self._digest.add(file.rank, file.appended())
        return stamp

    def _missing(self, summary: Summary, stamp: str) -> list[str]:
        ranks = {file.rank for file in self._files.values()}
        if None in ranks:  # An offline check has one file for all.
            return []
        prefix = f"{DETAILS_PREFIX}_{stamp or '<time>'}"
        expected = {start.rank for start in summary.ranks if start.steps_sampled}
        if not (ranks or expected) and (summary.answer.checked or summary.answer.counts["skip"]):
            return [f"{prefix}.csv"]
        return [f"{prefix}_rank{rank}.csv" for rank in sorted(expected) if rank not in ranks]

    def _caveats(self, summary: Summary) -> list[str]:
        caveats = []
        for name, file in self._files.items():
            if file.problem:
                caveats.append(f"{name} {file.problem}")
            if file.bad_rows:
                caveats.append(f"{name}: {several(file.bad_rows, 'row')} could not be read")
            if file.ends_mid_row and not summary.answer.unfinished:
                caveats.append(f"{name}: its last row is cut short")
        return caveats

    def _write(self, summary: Summary, caveats: list[str]) -> str:
        digest, folder = self._digest, self.folder.absolute()
        decided = answer.with_errors_in_files(summary.answer, digest)
        sections = {
            "findings": ("Findings", findings.render(summary, digest, folder)),
            "history": ("Steps", charts.steps_section(digest)),
            "coverage": ("Coverage", coverage.render(decided, summary, digest)),
            "verdicts": ("Verdicts", verdicts.render(summary, digest)),
        }
        links = [tag("a", title, href=f"#{key}") for key, (title, body) in sections.items() if body]
        style, script = _asset("page.css"), "\n".join(map(_asset, _SCRIPTS))
        job = cut(summary.job or folder.name)
        text = Template(_asset("page.html")).substitute(
            policy=f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; "
            "base-uri 'none'; form-action 'none'",
            title=join(f"{decided.headline} · {job} · npu-probe"),
            job=join(job),
            links=join(*links),
            answer=answer.render(decided, summary, caveats),
            sections=join(*(body for _, body in sections.values())),
            written=f"{datetime.now().astimezone():%Y-%m-%d %H:%M:%S %z}",
            style=style,
            script=script,
        )
        # `probe report` may run beside a server.
        write_atomically(self.path, text.encode(errors="backslashreplace"), concurrent=True)
        return decided.headline


@cache
def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
