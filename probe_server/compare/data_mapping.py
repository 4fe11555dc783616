"""`-dm`: a YAML file that pairs rows, or whole entries, whose names differ."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from probe_proto.errors import UsageError
from probe_proto.text_files import read_text
from probe_server.dumps.dump import Dump

_FORM = "write one `<NPU row or entry>: <bench row or entry>` on each line"


@dataclass
class Applied:
    """What a mapping means for one pair of dumps."""

    entries: dict[str, str] = field(default_factory=dict)
    rows: dict[str, tuple[str, str]] = field(default_factory=dict)  # To a bench entry and suffix.
    claimed: set[str] = field(default_factory=set)  # The bench rows among those.


def read_mapping(path: Path) -> dict[str, str]:
    """Raises UsageError."""
    import yaml  # type: ignore[import-untyped]

    try:  # Only the nodes are read, so no tag builds an object and no alias is expanded.
        root = yaml.compose(read_text(path).replace("\t", " "), Loader=yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        raise UsageError(f"{path} is not valid YAML{where}; {_FORM}") from None
    if not isinstance(root, yaml.MappingNode):
        raise UsageError(f"{path} holds no mapping; {_FORM}")
    mapping: dict[str, str] = {}
    for key, value in root.value:
        where = f"{path}, line {key.start_mark.line + 1}"
        if not all(isinstance(node.value, str) and node.value.strip() for node in (key, value)):
            raise UsageError(f"{where}: this is not a pair of names; {_FORM}")
        if mapping.setdefault(key.value.strip(), value.value.strip()) != value.value.strip():
            raise UsageError(f"{where}: {key.value} is mapped twice; remove one")
    return mapping


def apply(mapping: Mapping[str, str], target: Dump, bench: Dump) -> Applied:
    applied = Applied()
    for left, right in mapping.items():
        if left in target.data and right in bench.data:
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
