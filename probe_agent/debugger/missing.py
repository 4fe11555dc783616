"""The error for a part of msprobe's debugger that has no counterpart here."""

from typing import NoReturn


def lacks(owner: object, name: str) -> NoReturn:
    raise AttributeError(
        f"npu-probe's PrecisionDebugger has no {name}, nor any other part of msprobe's that "
        "docs/msprobe.md does not list; do without it, or use mindstudio-probe"
    )
