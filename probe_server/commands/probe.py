"""`probe`: the commands around the online check, and those for dumps."""

import argparse
import sys
from collections.abc import Sequence

from probe_proto import command_line
from probe_server.commands import (
    certs,
    compare,
    demo,
    overflow_check,
    precision_compare,
    report,
    run_ut,
)

# Each has NAMES, SUMMARY, `add_arguments` and `run`.
_COMMANDS = (run_ut, overflow_check, precision_compare, compare, report)


def main() -> int:
    parser = command_line.Parser(
        "probe", "Find the kernel that is silently wrong in a training job."
    )
    parser.add_argument(
        "-f",
        "--framework",
        type=str.lower,
        choices=("pytorch", "mindspore"),
        help="accepted for msprobe's scripts; a dump says which it is",
    )
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")

    def add(name: str, summary: str, aliases: Sequence[str] = ()) -> argparse.ArgumentParser:
        return commands.add_parser(name, aliases=aliases, help=summary, description=summary)

    command = add("demo", "train a small model with a planted fault, and find it")
    command.add_argument(
        "-o", "--out-path", metavar="DIR", default="probe-demo", help="default: %(default)s"
    )
    command.set_defaults(run=lambda flags: demo.run(flags.out_path))

    command = add("certs", "make the certificates with which agents and a server verify each other")
    command.add_argument("folder", metavar="DIR")
    command.add_argument(
        "--host",
        metavar="NAME",
        action="append",
        default=[],
        help="a name or address by which agents reach the server; may be repeated",
    )
    command.set_defaults(run=lambda flags: certs.run(flags.folder, flags.host))

    for module in _COMMANDS:
        command = add(module.NAMES[0], module.SUMMARY, module.NAMES[1:])
        module.add_arguments(command)
        command.set_defaults(run=module.run)

    command = add(
        "multi-run-ut", "run-ut in several processes", ("multi_run_ut", "multi_acc_check")
    )
    run_ut.add_arguments(command, splits=8)  # msprobe's default.
    command.set_defaults(run=run_ut.run)

    flags = parser.parse_args()
    return int(flags.run(flags))


if __name__ == "__main__":
    sys.exit(command_line.run("probe", main))
