"""`probe precision-compare`: msprobe's three-way verdict, from the details files of two devices."""

import argparse
from pathlib import Path

from probe_proto.errors import UsageError
from probe_server.commands.preflight import REPLAY, require, writable_folder
from probe_server.report.tables import printable
from probe_server.verdict.outcome import Status

NAMES = ("precision-compare", "api_precision_compare")
SUMMARY = "judge an NPU's run-ut results against a GPU's, by msprobe's three-way standards"
_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for side in ("npu", "gpu"):
        parser.add_argument(
            *(f"-{side}", f"--{side}-csv-path", f"--{side}_csv_path"),
            dest=side,
            metavar="FILE",
            required=True,
            help=f"the {side.upper()}'s accuracy_checking_details file, ours or msprobe's",
        )
    parser.add_argument(
        "-o", "--out-path", "--out_path", metavar="DIR", default=".", help="default: %(default)s"
    )


def run(flags: argparse.Namespace) -> int:
    require(*REPLAY)
    folder = writable_folder(flags.out_path, "-o")
    from probe_server.precision_compare import compare_details
    from probe_server.report.terminal import Terminal

    try:
        outcome = compare_details(
            Path(flags.npu).expanduser(), Path(flags.gpu).expanduser(), folder
        )
    except OSError as error:
        raise UsageError(
            f"-o: cannot write in {folder}: {error.strerror}; choose another folder"
        ) from None
    lines = [f"error: {name}: {message}" for name, message in outcome.errors[:_SHOWN]]
    counts = ", ".join(f"{outcome.counts[status]:,} {status.value}" for status in Status)
    lines.append(f"{outcome.counts.total():,} outputs: {counts}")
    lines += [f"  {n:,} SKIP: {reason}" for reason, n in outcome.reasons.most_common(_SHOWN)]
    lines += [f"wrote {path}" for path in outcome.files]
    Terminal().say("\n".join(map(printable, lines)))
    return outcome.exit_status
