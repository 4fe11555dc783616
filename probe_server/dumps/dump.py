"""dump.json, as msprobe writes it from 1.0.4 to 26.2.0, and as we do."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from probe_proto.errors import UsageError
from probe_server.dumps.elements import BadEntry, Element, parse_element
from probe_server.dumps.json_files import read_object

DUMP_FILE = "dump.json"
TENSOR_FOLDER = "dump_tensor_data"


@dataclass(frozen=True)
class Entry:
    """One call in one direction. A part that the dump leaves out (`data_mode`) is None."""

    args: list[Element] | None
    """Forward, the positional arguments. Backward, the gradients that arrive at the outputs."""
    kwargs: dict[str, Element]
    output: list[Element] | None
    parameters: dict[str, Element]
    """A module's parameters, or in a `parameters_grad` entry their gradients."""
    fields: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """The JSON object itself."""


@dataclass(frozen=True)
class Dump:
    path: Path
    task: str
    level: str
    framework: str
    data: Mapping[str, Any] = field(repr=False)
    """Each entry's JSON by its name, in the order of the file. `entry` parses one."""
    header: Mapping[str, Any] = field(default_factory=dict)
    """The other keys of the top level."""

    @property
    def tensor_folder(self) -> Path:
        """Beside dump.json: `dump_data_dir` is a path on the machine that wrote it."""
        return self.path.parent / TENSOR_FOLDER

    @property
    def step(self) -> int | None:
        return _number("step", self.path.absolute().parent.parent.name)

    @property
    def rank(self) -> int | None:
        return _number("rank", self.path.absolute().parent.name)

    @property
    def gaps(self) -> list[str]:
        """What the dump says that it lacks, though it was asked for."""
        gaps = []
        if self.header.get("complete") is False:
            gaps.append(str(self.header.get("problem") or "its job ended while dumping"))
        if isinstance(skipped := self.header.get("skipped"), dict) and skipped.get("compiled"):
            gaps.append("its job ran compiled code, which a dump does not see")
        return gaps

    def entry(self, name: str) -> Entry:
        """Raises BadEntry."""
        return parse_entry(name, self.data[name])


def read_dump(path: Path) -> Dump:
    """Read a dump.json, or the only one in or under a folder. Raises UsageError."""
    path = _locate(path)
    header = read_object(path)
    data = header.pop("data", None)
    if not isinstance(data, dict) or not (header.keys() & {"task", "level", "dump_data_dir"}):
        raise UsageError(
            f"{path} is not a dump: it lacks `task` or the object `data`; give the {DUMP_FILE} in "
            "<dump_path>/step<k>/rank<r>"
        )
    task, level = (str(header.get(key) or "") for key in ("task", "level"))
    return Dump(path, task, level, str(header.get("framework") or _framework(data)), data, header)


def parse_entry(name: str, content: Any) -> Entry:
    """Raises BadEntry."""
    if not isinstance(content, dict):
        raise BadEntry("the entry is not a JSON object")
    if ".parameters_grad" in name:
        gradients = {key: value for key, value in content.items() if isinstance(value, list)}
        return Entry(None, {}, None, _named({"": gradients}, ""), content)
    return Entry(
        _listed(content, "input_args", "input"),
        _named(content, "input_kwargs"),
        _listed(content, "output"),
        _named(content, "parameters"),
        content,
    )


def _listed(content: dict[str, Any], *keys: str) -> list[Element] | None:
    for key in keys:
        if (items := content.get(key)) is not None:
            if not isinstance(items, list):
                raise BadEntry(f"`{key}` is not a list")
            return [parse_element(item) for item in items]
    return None


def _named(content: dict[str, Any], key: str) -> dict[str, Element]:
    items = content.get(key) or {}
    if not isinstance(items, dict):
        raise BadEntry(f"`{key}` is not an object")
    return {name: parse_element(item) for name, item in items.items()}


def _locate(path: Path) -> Path:
    if not path.is_dir():
        return path
    for pattern in (DUMP_FILE, f"*/{DUMP_FILE}", f"*/*/{DUMP_FILE}"):
        if len(found := sorted(path.glob(pattern))) == 1:
            return found[0]
        if found:
            raise UsageError(f"{path} holds {len(found)} dumps; give one, such as {found[0]}")
    raise UsageError(f"{path} holds no {DUMP_FILE}; give the one in <dump_path>/step<k>/rank<r>")


def _framework(data: Mapping[str, Any]) -> str:
    """Releases before 1.2.1 do not say."""
    kinds = ("Cell.", "Mint.", "MintFunctional.", "Primitive.", "Jit.")
    return "mindspore" if any(name.startswith(kinds) for name in data) else "pytorch"


def _number(prefix: str, folder: str) -> int | None:
    match = re.fullmatch(rf"{prefix}(\d{{1,9}})", folder)
    return int(match[1]) if match else None
