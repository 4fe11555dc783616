"""Keeps a folder's report.html up to date with its CSVs and its summary."""

import base64
import hashlib
import os
import threading
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from functools import cache
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

from probe_proto.errors import UsageError
from probe_proto.files import write_atomically
from probe_server.report.answer import Answer
from probe_server.report.page import answer, charts, coverage, details, findings, verdicts
from probe_server.report.page import summary as summaries
from probe_server.report.page.details import DetailsFile
from probe_server.report.page.digest import Digest
from probe_server.report.page.markup import join, tag
from probe_server.report.page.summary import Summary
from probe_server.report.wording import cut, several

_SCRIPTS = ("elements.js", "commands.js", "charts.js", "search.js", "table.js")


def _document(
    decided: Answer, summary: Summary, digest: Digest, folder: Path, caveats: list[str]
) -> str:
    sections = {
        "findings": ("Findings", findings.render(summary, digest, folder)),
        "history": ("Steps", charts.steps_section(digest)),
        "coverage": ("Coverage", coverage.render(decided, summary, digest)),
        "verdicts": ("Verdicts", verdicts.render(summary, digest)),
    }
    links = [tag("a", title, href=f"#{key}") for key, (title, body) in sections.items() if body]
    style, script = _asset("page.css"), "\n".join(map(_asset, _SCRIPTS))
    job = cut(summary.job or folder.name)
    return Template(_asset("page.html")).substitute(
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


@cache
def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


_DETAILS = "accuracy_checking_details"


def holds_results(folder: Path) -> bool:
    return os.path.exists(folder / summaries.FILE) or any(folder.glob(f"{_DETAILS}_*.csv"))


class Page:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder / "report.html"
        self.damage: list[str] = []  # What `rebuild` found wrong with the CSVs.
        self._lock = threading.Lock()
        self._files: dict[str, DetailsFile] = {}
        self._digest = Digest()

    def refresh(self, summary: Mapping[str, Any] | None = None) -> None:
        """Take in what the CSVs gained, and replace the page. By default, read summary.json.

        A CSV that cannot be read is named on the page, and raises nothing.
        """
        with self._lock:
            known = summaries.load(self.folder) if summary is None else summaries.parse(summary)
            self._read(known.stamp)
            self._write(known, self._caveats(known))

    def rebuild(self) -> str:
        """Write the page and return its answer, or refuse a file that is missing or foreign."""
        with self._lock:
            summary = summaries.load(self.folder)
            stamp = self._read(summary.stamp)
            for file in self._files.values():
                if file.problem or not file.has_header:
                    raise UsageError(f"{file.path} {file.problem or 'has no header; restore it'}")
            if missing := self._missing(summary, stamp):
                others = f", like {several(len(missing) - 1, 'other')}" * (len(missing) > 1)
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
        found = [
            m for name in sorted(os.listdir(self.folder)) if (m := details.NAME.fullmatch(name))
        ]
        stamp = stamp or max((match["stamp"] for match in found), default="")
        ranks = {match[0]: match["rank"] for match in found if match["stamp"] == stamp}
        # The digest cannot give back one file's rows, so it starts again with all of them.
        if any(name not in ranks or file.was_rewritten() for name, file in self._files.items()):
            self._files, self._digest = {}, Digest()
        for name, rank in ranks.items():
            if name not in self._files:
                self._files[name] = DetailsFile(self.folder / name, int(rank) if rank else None)
            file = self._files[name]
            self._digest.add(file.rank, file.appended())
        return stamp

    def _missing(self, summary: Summary, stamp: str) -> list[str]:
        ranks = {file.rank for file in self._files.values()}
        if None in ranks:  # An offline check has one file for all.
            return []
        prefix = f"{_DETAILS}_{stamp or '<time>'}"
        expected = {start.rank for start in summary.starts if start.steps}
        if not (ranks or expected) and (summary.answer.checked or summary.counts["skip"]):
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
        decided = answer.with_errors_in_files(summary.answer, self._digest)
        text = _document(decided, summary, self._digest, self.folder.absolute(), caveats)
        # `probe report` may run beside a server.
        write_atomically(self.path, text.encode(errors="backslashreplace"), concurrent=True)
        return decided.headline
