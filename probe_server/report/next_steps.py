"""The commands that a finding suggests, for the terminal and the page."""

import re
import shlex

_KERNEL = re.compile(r"(aten|npu)\.\w+\.\w+", re.ASCII)


def reproduce(script: str, repeat: int) -> str:
    """Return the command that runs a reproducer often enough to show its fault."""
    words = ["python", f"./{script}" if script.startswith("-") else script]
    return shlex.join([*words, "--repeat", str(repeat)] if repeat > 1 else words)


def fallback(operator: str) -> str:
    """Return probe-agent's flag for going round an operator, or nothing if it is no kernel."""
    return f"--fallback {operator}" if _KERNEL.fullmatch(operator) else ""
