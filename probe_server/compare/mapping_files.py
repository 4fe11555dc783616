"""The YAML files of `-lm`, `-cm`, `-am` and `-dm`, which pair what two runs name differently."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from probe_proto import config
from probe_proto.errors import UsageError
from probe_proto.files import read_text
from probe_server.dumps.dump import Dump

_SPACES = str.maketrans("\t\N{NO-BREAK SPACE}", "  ")
_MERGE = "tag:yaml.org,2002:merge"
# What a Chinese keyboard types. YAML takes them for letters, and fails elsewhere or not at all.
_FULL_WIDTH = {"\N{FULLWIDTH COLON}": ("colon", ": "), "\N{FULLWIDTH COMMA}": ("comma", ", ")}
_QUOTED_OR_COMMENT = re.compile(r"""'[^']*'|"[^"]*"|#.*""")
# A file, or True for the built-in rules alone.
Option: TypeAlias = str | os.PathLike[str] | bool | None
ROOTS = ("TopLayer", "Cell")
_LAYER_FORM = "under each `<class>:`, indent one `<its child>: <the bench's child>` on each line"
_CELL_FORM = "write one `<path>.<Class>: <the bench's path>.<Class>` on each line"
_API_FORM = "write a list of records like `- {ms_api: Functional.abs, pt_api: Torch.abs}`"
_API_KEYS = ("ms_api", "pt_api", "ms_args", "pt_args", "ms_outputs", "pt_outputs")
# People paste whole names from a dump.
_ENTRY = re.compile(r"^(?:Cell|Module)\.(?=.+\.)|\.(?:for|back)ward(?:\.\d+)?$")
_DATA_FORM = "write one `<NPU row or entry>: <bench row or entry>` on each line"
_NONE = "N/A"
_PLAIN = re.compile(r"[A-Za-z]\w*[./][\w.]+", re.ASCII)


class ApiRule(NamedTuple):
    """Two APIs that are the same, and their arguments and outputs, with MindSpore's side first."""

    apis: tuple[str, str]
    args: tuple[tuple[str, str], ...] = ()  # Positions, or keywords.
    outputs: tuple[tuple[str, str], ...] = ()

    def reversed(self) -> ApiRule:
        args, outputs = (tuple((b, a) for a, b in pairs) for pairs in (self.args, self.outputs))
        return ApiRule(self.apis[::-1], args, outputs)


@dataclass
class NameMappings:
    """What the files of `-lm`, `-cm` and `-am` say, and which of their lines were used."""

    asked: bool = False
    # By class and child. Of several names, the first that the bench has is taken.
    children: dict[tuple[str, str], list[str]] = field(default_factory=dict)
    cells: dict[str, str] = field(default_factory=dict)
    apis: list[ApiRule] = field(default_factory=list)
    used: set[object] = field(default_factory=set)  # The keys and rules that paired something.

    @classmethod
    def read(cls, layers: Option, cells: Option, apis: Option) -> NameMappings:
        """Raises UsageError."""
        found = cls(asked=any(option not in (None, False) for option in (layers, cells, apis)))
        if file := _opened(layers, _LAYER_FORM):
            found.children = dict(_children(file))
        if file := _opened(cells, _CELL_FORM):
            found.cells = {_ENTRY.sub("", a): _ENTRY.sub("", b) for a, b in file.names().items()}
        if file := _opened(apis, _API_FORM):
            found.apis = [_rule(file, node) for node in _listed(file.root)]
        return found

    def unused(self) -> Iterator[str]:
        for (owner, child), names in self.children.items():
            if (owner, child) not in self.used:
                yield f"the layer mapping's `{child}: {', '.join(names)}` under `{owner}`"
        for left, right in self.cells.items():
            if left not in self.used:
                yield f"the cell mapping's `{left}: {right}`"
        for rule in self.apis:
            if rule not in self.used:
                yield f"the API mapping's `{rule.apis[0]}: {rule.apis[1]}`"


@dataclass
class DataMapping:
    """What the file of `-dm` means for one pair of dumps."""

    entries: dict[str, str] = field(default_factory=dict)
    rows: dict[str, tuple[str, str]] = field(default_factory=dict)  # To a bench entry and suffix.
    claimed: set[str] = field(default_factory=set)  # The bench rows among those.
    alone: set[str] = field(default_factory=set)  # Rows and entries that are to have no partner.


def read_mapping(path: Path) -> dict[str, str]:
    """Raises UsageError."""
    return _YamlFile(path, _DATA_FORM).names()


def write_mapping(path: Path, pairs: Iterable[tuple[str, str | None]]) -> None:
    """Write a file that `read_mapping` takes, and so does msprobe."""

    def quoted(name: str) -> str:
        return name if _PLAIN.fullmatch(name) else json.dumps(name)

    with path.open("w", encoding="utf-8") as file:
        file.writelines(f"{quoted(left)}: {quoted(right or _NONE)}\n" for left, right in pairs)


def apply_data_mapping(mapping: Mapping[str, str], target: Dump, bench: Dump) -> DataMapping:
    applied = DataMapping()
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


class _YamlFile:
    """A YAML file's nodes. Each refusal gives the line, and `form`, which says what to write."""

    def __init__(self, path: Path, form: str) -> None:
        import yaml  # type: ignore[import-untyped]

        self._path, self._form = path, form
        self._pairs: dict[Any, dict[str, Any]] = {}  # By node, which aliases share.
        text = read_text(path)
        _refuse_full_width(path, text)
        try:
            self.root = yaml.compose(text.translate(_SPACES), Loader=yaml.SafeLoader)
        except (yaml.YAMLError, RecursionError) as error:
            mark = getattr(error, "problem_mark", None)
            where = f" at line {mark.line + 1}" if mark else ""
            cause = f" ({problem})" if (problem := getattr(error, "problem", None)) else ""
            if re.search(r"^ *\t", text, re.MULTILINE) and re.search(r"^ ", text, re.MULTILINE):
                cause = " (it is indented with both tabs and spaces)"
            raise UsageError(f"{path} is not valid YAML{where}{cause}; {form}") from None
        if self.root is None or self.root.id == "scalar":
            raise UsageError(f"{path} holds no mapping; {form}")

    def refusal(self, node: Any, problem: str, remedy: str = "") -> UsageError:
        where = f"{self._path}, line {node.start_mark.line + 1}"
        return UsageError(f"{where}: {problem}; {remedy or self._form}")

    def name(self, node: Any) -> str:
        if node.id != "scalar" or _is_empty(node):
            raise self.refusal(node, "this is not a pair of names")
        return str(node.value).strip()

    def pairs(self, node: Any) -> dict[str, Any]:
        """Return the nodes of a mapping by their names. A line may be there twice."""
        if node.id != "mapping":
            if node is self.root:
                raise UsageError(f"{self._path} holds no mapping; {self._form}")
            raise self.refusal(node, "this is not a mapping")
        if node not in self._pairs:
            try:
                self._pairs[node] = self._merged(node) | self._own(node)
            except RecursionError:
                raise UsageError(f"{self._path} merges a mapping into itself; undo it") from None
        return self._pairs[node]

    def _merged(self, node: Any) -> dict[str, Any]:
        """Return what `<<` brings in. Of several mappings, the first has its way."""
        sources = [one for key, value in node.value if key.tag == _MERGE for one in _listed(value)]
        return {name: v for source in reversed(sources) for name, v in self.pairs(source).items()}

    def _own(self, node: Any) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in node.value:
            if key.tag == _MERGE:
                continue
            earlier = found.setdefault(name := self.name(key), value)
            if earlier is not value and not (value.id == "scalar" and earlier.value == value.value):
                raise self.refusal(key, f"{name} is mapped twice", "remove one")
        return found

    def names(self) -> dict[str, str]:
        """For a file that pairs one name with another on each line."""
        return {left: self.name(right) for left, right in self.pairs(self.root).items()}


def _refuse_full_width(path: Path, text: str) -> None:
    for number, line in enumerate(text.splitlines(), 1):
        for sign, (name, plain) in _FULL_WIDTH.items():
            if sign in line and sign in _QUOTED_OR_COMMENT.sub("", line):
                raise UsageError(
                    f"{path}, line {number}: {sign} is a full-width {name}; type {plain!r} instead"
                )


def _is_empty(node: Any) -> bool:
    return bool(node.id == "scalar" and not node.value.strip())


def _listed(node: Any) -> list[Any]:
    """One item may stand without its list."""
    if node is None or _is_empty(node):
        return []
    return list(node.value) if node.id == "sequence" else [node]


def _opened(option: Option, form: str) -> _YamlFile | None:
    if option is None or isinstance(option, bool):
        return None
    return _YamlFile(Path(option).expanduser(), form)


def _children(file: _YamlFile) -> Iterator[tuple[tuple[str, str], list[str]]]:
    for owner, children in file.pairs(file.root).items():
        for child, names in ({} if _is_empty(children) else file.pairs(children)).items():
            yield (owner, child), [file.name(name) for name in _listed(names) or [names]]


def _rule(file: _YamlFile, node: Any) -> ApiRule:
    record = file.pairs(node)
    record = {f"{key}s" if key.endswith("_output") else key: v for key, v in record.items()}
    for key in record.keys() - set(_API_KEYS):
        raise file.refusal(node, f"{key} is not a key{config.suggestion(key, _API_KEYS)}")
    if not record.keys() >= {"ms_api", "pt_api"}:
        raise file.refusal(node, "a record needs both ms_api and pt_api")

    def positions(part: str) -> tuple[tuple[str, str], ...]:
        ours, theirs = (_listed(record.get(f"{side}_{part}")) for side in ("ms", "pt"))
        if len(ours) != len(theirs):
            problem = f"ms_{part} has {len(ours)} items and pt_{part} {len(theirs)}"
            raise file.refusal(node, problem, "make them equally long")
        return tuple(zip(map(file.name, ours), map(file.name, theirs), strict=True))

    apis = file.name(record["ms_api"]), file.name(record["pt_api"])
    return ApiRule(apis, positions("args"), positions("outputs"))
