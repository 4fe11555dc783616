"""stack.json and construct.json: where in the job each entry was made."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from probe_proto.errors import UsageError
from probe_server.dumps.dump import read_object

STACK_FILE = "stack.json"
CONSTRUCT_FILE = "construct.json"
_FRAME = re.compile(r'File "?(.+?)"?, line (\d+)')
_MACHINERY = re.compile(r"/(torch|torch_npu|mindspore|msprobe|probe_agent)/")


def read_stacks(path: Path) -> dict[str, list[str]]:
    """Return each entry's frames, innermost first, in either layout. Raises UsageError."""
    stacks: dict[str, list[str]] = {}
    content = read_object(path)
    for key, value in content.items():
        if _is_texts(value):
            stacks[key] = value
        elif isinstance(value, list) and len(value) == 2 and all(map(_is_texts, value)):
            stacks.update(dict.fromkeys(value[0], value[1]))
    if not stacks and any(content.values()):
        raise UsageError(f"{path} holds no stacks; give the {STACK_FILE} beside dump.json")
    return stacks


def read_parents(path: Path) -> dict[str, str]:
    """Return the name of the module entry around each entry that has one. Raises UsageError."""
    parents = {}
    for name, parent in read_object(path).items():
        if isinstance(parent, list) and parent:  # With Megatron's micro step.
            parent = parent[0]
        if isinstance(parent, str):
            parents[name] = parent
    return parents


def source_line(frames: Sequence[str]) -> str:
    """Return `file.py:line` of the innermost frame outside the framework."""
    for frame in frames:
        if match := _FRAME.match(frame):
            path = match[1].replace("\\", "/")
            if not _MACHINERY.search(path):
                return f"{path.rpartition('/')[2]}:{match[2]}"
    return ""


def _is_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)
