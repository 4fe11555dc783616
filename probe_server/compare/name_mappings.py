"""`-lm`, `-cm` and `-am`: what the layers and APIs of one model are called in the other."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from probe_proto import config
from probe_server.compare.yaml_files import YamlFile, is_empty, listed

# A file, or True for the built-in rules alone.
Option: TypeAlias = str | os.PathLike[str] | bool | None
ROOTS = ("TopLayer", "Cell")
_LAYER_FORM = "under each `<class>:`, indent one `<its child>: <the bench's child>` on each line"
_CELL_FORM = "write one `<path>.<Class>: <the bench's path>.<Class>` on each line"
_API_FORM = "write a list of records like `- {ms_api: Functional.abs, pt_api: Torch.abs}`"
_API_KEYS = ("ms_api", "pt_api", "ms_args", "pt_args", "ms_outputs", "pt_outputs")
# People paste whole names from a dump.
_ENTRY = re.compile(r"^(?:Cell|Module)\.(?=.+\.)|\.(?:for|back)ward(?:\.\d+)?$")


class ApiRule(NamedTuple):
    """Each field has MindSpore's side first."""

    apis: tuple[str, str]
    args: tuple[tuple[str, str], ...] = ()  # Positions, or keywords.
    outputs: tuple[tuple[str, str], ...] = ()

    def reversed(self) -> "ApiRule":
        args, outputs = (tuple((b, a) for a, b in pairs) for pairs in (self.args, self.outputs))
        return ApiRule(self.apis[::-1], args, outputs)


@dataclass
class NameMappings:
    asked: bool = False
    # By class and child. Of several names, the first that the bench has is taken.
    children: dict[tuple[str, str], list[str]] = field(default_factory=dict)
    cells: dict[str, str] = field(default_factory=dict)
    apis: list[ApiRule] = field(default_factory=list)
    used: set[object] = field(default_factory=set)  # The keys and rules that paired something.

    @classmethod
    def read(cls, layers: Option, cells: Option, apis: Option) -> "NameMappings":
        """Raises UsageError."""
        found = cls(asked=any(option not in (None, False) for option in (layers, cells, apis)))
        if file := _opened(layers, _LAYER_FORM):
            found.children = dict(_children(file))
        if file := _opened(cells, _CELL_FORM):
            found.cells = {_ENTRY.sub("", a): _ENTRY.sub("", b) for a, b in file.names().items()}
        if file := _opened(apis, _API_FORM):
            found.apis = [_rule(file, node) for node in listed(file.root)]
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


def _opened(option: Option, form: str) -> YamlFile | None:
    if option is None or isinstance(option, bool):
        return None
    return YamlFile(Path(option).expanduser(), form)


def _children(file: YamlFile) -> Iterator[tuple[tuple[str, str], list[str]]]:
    for owner, children in file.pairs(file.root).items():
        for child, names in ({} if is_empty(children) else file.pairs(children)).items():
            yield (owner, child), [file.name(name) for name in listed(names) or [names]]


def _rule(file: YamlFile, node: Any) -> ApiRule:
    record = file.pairs(node)
    record = {key + "s" * key.endswith("_output"): value for key, value in record.items()}
    for key in record.keys() - set(_API_KEYS):
        raise file.refusal(node, f"{key} is not a key{config.suggestion(key, _API_KEYS)}")
    if not record.keys() >= {"ms_api", "pt_api"}:
        raise file.refusal(node, "a record needs both ms_api and pt_api")

    def positions(part: str) -> tuple[tuple[str, str], ...]:
        ours, theirs = (listed(record.get(f"{side}_{part}")) for side in ("ms", "pt"))
        if len(ours) != len(theirs):
            problem = f"ms_{part} has {len(ours)} items and pt_{part} {len(theirs)}"
            raise file.refusal(node, problem, "make them equally long")
        return tuple(zip(map(file.name, ours), map(file.name, theirs), strict=True))

    apis = file.name(record["ms_api"]), file.name(record["pt_api"])
    return ApiRule(apis, positions("args"), positions("outputs"))
