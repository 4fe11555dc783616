"""The names that `--accept` takes: operators whose faults the user knows of."""

import argparse
import re
from collections.abc import Iterable

from probe_proto.errors import UsageError


def add_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--accept",
        metavar="OPERATOR",
        action="append",
        default=[],
        help="a known fault: its errors are listed, and do not fail the check; may be repeated",
    )


def parse(given: Iterable[str]) -> tuple[str, ...]:
    """Take `mm`, `aten::mm`, `aten.mm.default`, `Functional.linear` and lists of those."""
    names = []
    for text in given:
        for word in re.split(r"[,;\s]+", text.strip().strip(",;")):
            name = word.removeprefix("torch.ops.").replace("::", ".")
            if not re.fullmatch(r"\w+(\.\w+)*", name):
                raise UsageError(
                    f"--accept is {word!r}; name an operator as a finding does, like "
                    "aten.mm.default, or aten.mm for all its overloads"
                )
            names.append(name)
    return tuple(dict.fromkeys(names))


def matches(name: str, operator: str) -> bool:
    """A name may lack the overload, or that and the library. It is never only the library."""
    parts = operator.split(".")
    return name in (operator, ".".join(parts[:2]), *parts[1:2])


def is_accepted(operator: str, names: Iterable[str]) -> bool:
    return any(matches(name, operator) for name in names)
