"""`-dm`: a YAML file that pairs rows, or whole entries, whose names differ."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from probe_server.compare.yaml_files import YamlFile
from probe_server.dumps.dump import Dump

_FORM = "write one `<NPU row or entry>: <bench row or entry>` on each line"
_NONE = "N/A"
_PLAIN = re.compile(r"[A-Za-z]\w*[./][\w.]+", re.ASCII)


@dataclass
class Applied:
    """What a mapping means for one pair of dumps."""

    entries: dict[str, str] = field(default_factory=dict)
    rows: dict[str, tuple[str, str]] = field(default_factory=dict)  # To a bench entry and suffix.
    claimed: set[str] = field(default_factory=set)  # The bench rows among those.
    alone: set[str] = field(default_factory=set)  # Rows and entries that are to have no partner.


def read_mapping(path: Path) -> dict[str, str]:
    """Raises UsageError."""
    return YamlFile(path, _FORM).names()


def write_mapping(path: Path, pairs: Iterable[tuple[str, str | None]]) -> None:
    """`read_mapping` takes the file, and so does msprobe."""

    def quoted(name: str) -> str:
        return name if _PLAIN.fullmatch(name) else json.dumps(name)

    with path.open("w", encoding="utf-8") as file:
        file.writelines(f"{quoted(left)}: {quoted(right or _NONE)}\n" for left, right in pairs)


def apply(mapping: Mapping[str, str], target: Dump, bench: Dump) -> Applied:
    applied = Applied()
    for left, right in mapping.items():
        if right == _NONE and (left in target.data or _entry_of(left, target)):
            applied.alone.add(left)
        elif left in target.data and right in bench.data:
            applied.entries[left] = right
        elif _entry_of(left, target) and (entry := _entry_of(right, bench)):
            applied.rows[left] = entry, right.removeprefix(entry)
            applied.claimed.add(right)
    return applied


def _entry_of(row: str, dump: Dump) -> str:
    while row := row.rpartition(".")[0]:
        if row in dump.data:
            break
    return row
