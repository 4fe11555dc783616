"""Checks that several results folders are of one job, and writes a folder that holds them all."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from probe_proto import indices
from probe_proto.errors import UsageError
from probe_server.report import merge
from probe_server.report.folder import DirectWriter, ResultsFolder, claim, details_files
from probe_server.report.merge import peers
from probe_server.report.merge.extent import ServerRanks
from probe_server.report.page import Page
from probe_server.report.page.details import DetailRow, DetailsFile
from probe_server.report.summary import Finding, Summary
from probe_server.report.wording import named

_TABLE = re.compile(r"(?P<kind>\w+_(result|details))_(?P<stamp>\d{14})(?P<end>_rank\d+\.csv)")
_REPRODUCER = re.compile(r"reproducers_\d{14}/\w[\w.-]*/reproduce\.py", re.ASCII)
_ONE_JOB = "if they are one run all the same, add --one-job"


class Source(NamedTuple):
    """One server's results of the job."""

    folder: Path
    summary: Summary

    @property
    def ranks(self) -> list[indices.Span]:
        return ServerRanks(self.summary).came


def check(sources: Sequence[Source], one_job: bool) -> None:
    """Raise UsageError unless they can be merged. With `one_job`, their ids may differ."""
    for folder, summary in sources:
        if summary.offline is not None:
            raise UsageError(
                f"{folder} holds the check of a dump; only servers' results are merged"
            )
    for (one, ours), (other, theirs) in combinations(((s, s.ranks) for s in sources), 2):
        both = f"{one.folder} and {other.folder}"
        if one.folder.samefile(other.folder):
            raise UsageError(f"{both} are the same folder; give each server's folder once")
        if ours and theirs and not one_job:
            _check_job(one.summary, other.summary, both)
        if shared := indices.without(ours, indices.without(ours, theirs)):
            raise UsageError(
                f"{both} both hold {named('rank', shared)}, so they are copies or different runs; "
                "give one folder for each server of one run"
            )


def _check_job(one: Summary, other: Summary, both: str) -> None:
    if one.job != other.job:
        raise UsageError(f"{both} are of the jobs {one.job!r} and {other.job!r}; {_ONE_JOB}")
    sizes = one.answer.coverage.ranks, other.answer.coverage.ranks
    if min(sizes) > 1 and sizes[0] != sizes[1]:  # A rank that knows of no other takes it for 1.
        raise UsageError(f"{both} are of jobs with {sizes[0]} and {sizes[1]} ranks; {_ONE_JOB}")


def write(sources: Sequence[Source], out: Path) -> Summary:
    """Make `out` a results folder that needs none of the sources. Raises UsageError or OSError."""
    page, gaps = Page(out), []
    for folder, summary in sources:
        gaps += [f"in {folder}, {line}" for line in page.read(folder, summary)]
    out.mkdir(parents=True, exist_ok=True)
    stamp = claim(out)
    for source in sources:
        _copy_tables(source, out, stamp)
    whole = merge.merged([_with_reproducers_from_here(source) for source in sources])
    if len(sources) > 1:
        whole = peers.with_suspects(whole, _rows(out, stamp))
    answer = replace(whole.answer, known_gaps=[*whole.answer.known_gaps, *gaps])
    findings = [_copy_reproducer(finding, out, stamp) for finding in whole.findings]
    whole = replace(whole, answer=answer, findings=findings, stamp=stamp)
    whole = replace(whole, answer=page.write(whole))
    ResultsFolder(DirectWriter(out), stamp).write_summary(whole)
    return whole


def _rows(folder: Path, stamp: str) -> Iterator[DetailRow]:
    for name, rank in details_files(folder, stamp)[1].items():
        yield from DetailsFile(folder / name, rank).rows()


def _copy_tables(source: Source, out: Path, stamp: str) -> None:
    own, _ = details_files(source.folder, source.summary.stamp)
    for path in sorted(source.folder.iterdir()):
        if (name := _TABLE.fullmatch(path.name)) and name["stamp"] == own:
            copy = out / f"{name['kind']}_{stamp}{name['end']}"
            with path.open("rb") as rows, copy.open("ab") as file:
                if file.tell():  # A process that took itself for this rank went to another server.
                    rows.readline()
                shutil.copyfileobj(rows, file)


def _with_reproducers_from_here(source: Source) -> Summary:
    """A summary's paths start at the server's -o, which is its folder or the one above."""

    def found(finding: Finding) -> Finding:
        if not finding.reproducer:
            return finding
        script = "/".join(PurePosixPath(finding.reproducer).parts[-3:])
        path = source.folder.resolve() / script
        if _REPRODUCER.fullmatch(script) and os.path.isfile(path) and path.resolve() == path:
            return replace(finding, reproducer=str(path))
        why = f"it is missing from {source.folder}, or closed to this user"
        return replace(finding, reproducer=None, no_reproducer=why)

    return replace(source.summary, findings=list(map(found, source.summary.findings)))


def _copy_reproducer(finding: Finding, out: Path, stamp: str) -> Finding:
    """It holds the job's data, so only the owner can read the copy."""
    if not finding.reproducer:
        return finding
    script = Path(finding.reproducer)
    copy = Path(f"reproducers_{stamp}", *script.parts[-2:])
    try:
        (out / copy.parts[0]).mkdir(0o700, exist_ok=True)
        shutil.copytree(script.parent, out / copy.parent, symlinks=True)
    except OSError:
        return replace(finding, reproducer=None, no_reproducer=f"{script} could not be copied")
    return replace(finding, reproducer=str(copy))
