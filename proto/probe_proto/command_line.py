"""What every command shares: its exit statuses, and refusals without a traceback."""

import argparse
import os
import sys
import traceback
from collections.abc import Callable
from enum import IntEnum
from importlib import metadata
from typing import NoReturn

from probe_proto import host
from probe_proto.errors import UsageError


class Exit(IntEnum):
    """The exit status of whatever checks."""

    NO_FAULT = 0
    FAULT = 1
    COULD_NOT_RUN = 2
    INCOMPLETE = 3


class Parser(argparse.ArgumentParser):
    """A parser with one-line refusals and no abbreviations, which a new flag would break."""

    def __init__(self, prog: str, description: str, usage: str | None = None) -> None:
        super().__init__(prog=prog, description=description, usage=usage, allow_abbrev=False)
        self.add_argument("--version", action="version", version=metadata.version("npu-probe"))

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def run(program: str, command: Callable[[], int]) -> int:
    """Return the exit status of `command`."""
    try:
        status = command()
        print(end="", flush=True)
        return status
    except UsageError as error:
        print(f"{program}: {error}", file=sys.stderr)
        return Exit.COULD_NOT_RUN
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As under `| head`. Python would flush again at its exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:  # Python would exit with 1, which means a fault.
        if not (cause := host.limit_behind(error)):
            traceback.print_exc()
            advice = host.suspected_limits() or "; please report this"
            cause = f"it failed with the error above{advice}"
        print(f"{program}: {cause}", file=sys.stderr)
        return Exit.COULD_NOT_RUN
