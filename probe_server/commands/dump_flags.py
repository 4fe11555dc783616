"""The flags that the commands which run a dump's calls again have in common."""

import argparse
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from probe_proto import config
from probe_proto.errors import UsageError
from probe_server.commands.preflight import REPLAY, require
from probe_server.dumps.dump import Dump, read_dump
from probe_server.limits import Limits

_DEVICE = re.compile(r"cpu|(npu|cuda)(:\d{1,4})?|\d{1,4}", re.ASCII)


def add_arguments(parser: argparse.ArgumentParser, required: bool = True) -> None:
    parser.add_argument(
        *("-api_info", "--api_info_file", "--api-info"),
        metavar="FILE",
        required=required,
        help="a dump.json, or a folder that holds one",
    )
    parser.add_argument(
        *("-o", "--out_path", "--out-path"), metavar="DIR", help="default: the current folder"
    )
    parser.add_argument(
        *("-d", "--device"),
        metavar="DEVICE",
        nargs="+",
        default=["0"],
        help="numbers of NPUs, else of GPUs, or `npu:N`, `cuda:N` or `cpu`; default: 0, or the CPU "
        "on a machine with neither",
    )
    parser.add_argument(
        *("-j", "--jit_compile", "--jit-compile"),
        metavar="true|false",
        nargs="?",
        const="true",
        default="false",
        help="on an NPU, compile operators online and allow internal formats",
    )
    parser.add_argument(
        "--replay-seconds",
        metavar="N",
        default=Limits.replay_seconds,
        help="give up on a call that makes no progress for so long; default: %(default)s",
    )


def dump(flags: argparse.Namespace) -> Dump:
    require(*REPLAY)
    if not flags.api_info_file:
        raise UsageError("-api_info is empty; give the path of a dump.json")
    return read_dump(Path(flags.api_info_file).expanduser())


def worker_options(flags: argparse.Namespace) -> tuple[list[str], int, bool]:
    """Return the values of -d, --replay-seconds and -j."""
    names = [name for text in flags.device for name in text.lower().replace(",", " ").split()]
    for name in names or [""]:
        if not _DEVICE.fullmatch(name):
            raise UsageError(f"-d {name!r}: give a number, npu:N, cuda:N or cpu")
        if names.count(name) > 1:
            raise UsageError(f"-d names {name} twice; give each device once")
    seconds = config.parse_count(flags.replay_seconds, "--replay-seconds", 1, 10**7)
    jit_compile = config.parse_choice(flags.jit_compile, ("true", "false", "1", "0"), "-j")
    return names, seconds, jit_compile in ("true", "1")


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"cannot write in {folder}: {error.strerror}; make room, or choose another folder"
        ) from None
