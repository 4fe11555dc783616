"""`probe report`: rebuild a folder's report.html, or merge the folders of several servers."""

import argparse
import os
import re
import sys
from pathlib import Path

from probe_proto.command_line import Exit
from probe_proto.errors import UsageError
from probe_server.report.folder import PAGE_FILE
from probe_server.report.merge import folders
from probe_server.report.merge.folders import Source
from probe_server.report.page import Page, holds_results
from probe_server.report.store import STATE
from probe_server.report.summary import Summary
from probe_server.report.tables import printable
from probe_server.report.terminal import Terminal, closing_summary
from probe_server.report.wording import named

NAMES = ("report",)
SUMMARY = "rebuild report.html, or merge several servers' results into one answer"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders",
        metavar="DIR",
        nargs="+",
        help="one job's results, or a server's folder of many jobs; with -o, one for each server",
    )
    parser.add_argument(
        "-o",
        "--output-path",
        metavar="OUT",
        help="merge the folders into this one, and exit with the status of the whole job",
    )
    parser.add_argument(
        "--one-job",
        action="store_true",
        help="merge folders whose job ids differ, as they do for ranks launched apart",
    )


def run(flags: argparse.Namespace) -> int:
    if flags.output_path is not None:
        return _merge(flags.folders, flags.output_path, flags.one_job)
    if len(flags.folders) > 1 or flags.one_job:
        raise UsageError("a merge needs a folder of its own; add -o OUT")
    return _rebuild(flags.folders[0])


def _merge(names: list[str], out_name: str, one_job: bool) -> int:
    sources = list(map(_source, names))
    out = _output(out_name, [*names, *(source.folder for source in sources)])
    try:
        folders.check(sources, one_job)
        summary = folders.write(sources, out)
    except OSError as error:
        raise UsageError(
            f"cannot merge into {out}: {error.filename or out}: {error.strerror}; check that "
            "path, or choose another -o"
        ) from None
    lines = [printable(f"merged {source.folder}: {_contents(source)}") for source in sources]
    Terminal().say("\n".join([*lines, closing_summary(summary, out)]))
    return summary.answer.status


def _output(name: str, inputs: list[str | Path]) -> Path:
    if not name:
        raise UsageError("-o is empty; give the path of a folder")
    out = Path(name).expanduser()
    for given in inputs:
        if Path(os.path.realpath(out)).is_relative_to(Path(given).expanduser().resolve()):
            raise UsageError(f"-o would write in {given}, which is to be merged; give a new folder")
    if os.path.exists(out / STATE):
        raise UsageError(f"-o: {out} holds a server's own results; give a new folder")
    if os.path.isfile(out):
        raise UsageError(f"-o: {out} is a file; give the path of a folder")
    return out


def _source(name: str) -> Source:
    folder, *others = _jobs(name)
    if others and folder != Path(name).expanduser():
        raise UsageError(f"{name} holds {len(others) + 1} jobs; give one's folder, like {folder}")
    return Source(folder, Summary.load(folder))


def _contents(source: Source) -> str:
    """A job's id may come round again, so the time is what shows a folder of another run."""
    begun = re.sub(r"(....)(..)(..)(..)(..)..", r", begun \1-\2-\3 \4:\5", source.summary.stamp)
    return f"{named('rank', source.ranks)}{begun}" if source.ranks else "no rank"


def _rebuild(name: str) -> int:
    """The status is of the files, whatever the pages say. One bad job stops no other."""
    refused = damaged = False
    for folder in _jobs(name):
        path = folder / PAGE_FILE
        try:
            summary = Summary.load(folder)
            answer, damage = Page(folder).rebuild(summary)
            lines = [f"event: {event.message}"] if (event := summary.leading_event) else []
            lines += [f"{path}: {answer}", *(f"  {line}" for line in damage)]
            Terminal().say("\n".join(map(printable, lines)))
            damaged |= bool(damage)
            continue
        except UsageError as error:
            problem = str(error)
        except OSError as error:
            problem = f"cannot write {path}: {error.strerror}; copy the folder elsewhere"
        print(printable(f"probe: {problem}"), file=sys.stderr)
        refused = True
    return Exit.COULD_NOT_RUN if refused else Exit.INCOMPLETE if damaged else Exit.NO_FAULT


def _jobs(name: str) -> list[Path]:
    if not name:
        raise UsageError("DIR is empty; give the path of a results folder")
    root = Path(name).expanduser()
    try:
        found = [root, *sorted(path for path in root.iterdir() if path.is_dir())]
    except OSError as error:
        raise UsageError(
            f"cannot read {root}: {error.strerror}; give the path of a results folder"
        ) from None
    # With no results anywhere, the page says which file it misses.
    return [folder for folder in found if holds_results(folder)] or [root]
