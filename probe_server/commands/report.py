"""`probe report`: rebuild report.html from a results folder."""

import argparse
import sys
from pathlib import Path

from probe_proto.command_line import Exit
from probe_proto.errors import UsageError
from probe_server.report.folder import PAGE_FILE
from probe_server.report.page import Page, holds_results
from probe_server.report.summary import Summary
from probe_server.report.tables import printable
from probe_server.report.terminal import Terminal

NAMES = ("report",)
SUMMARY = "rebuild report.html from a results folder"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", metavar="DIR", help="one job's results, or a server's folder of many jobs"
    )


def run(flags: argparse.Namespace) -> int:
    """The status is of the files, whatever the pages say. One bad job stops no other."""
    refused = damaged = False
    for folder in _jobs(flags.folder):
        path = folder / PAGE_FILE
        try:
            summary = Summary.load(folder)
            answer, damage = Page(folder, summary.stamp).rebuild(summary)
            lines = [f"{path}: {answer}", *(f"  {line}" for line in damage)]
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
        folders = [root, *sorted(path for path in root.iterdir() if path.is_dir())]
    except OSError as error:
        raise UsageError(
            f"cannot read {root}: {error.strerror}; give the path of a results folder"
        ) from None
    # With no results anywhere, the page says which file it misses.
    return [folder for folder in folders if holds_results(folder)] or [root]
