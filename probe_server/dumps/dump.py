"""dump.json, as msprobe writes it from 1.0.4 to 26.2.0, and as we do."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from probe_proto import files
from probe_proto.errors import UsageError
from probe_server.dumps.elements import BadEntry, Element, parse_element

DUMP_FILE = "dump.json"
TENSOR_FOLDER = "dump_tensor_data"
_OPENING = re.compile(rb"[^!-~]*\{")  # After any byte-order mark and white space.


@dataclass(frozen=True)
class Entry:
    """One call in one direction. A part that the dump leaves out (`data_mode`) is None."""

    args: list[Element] | None  # Positional, or in backward the gradients that reach the outputs.
    kwargs: dict[str, Element]
    output: list[Element] | None
    parameters: dict[str, Element]  # A module's, or in a `parameters_grad` entry their gradients.
    fields: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)  # Its JSON.


@dataclass(frozen=True)
class Dump:
    """The dump.json of one rank and step."""

    path: Path
    task: str
    level: str
    framework: str
    data: Mapping[str, Any] = field(repr=False)  # Each entry's JSON by name, in the file's order.
    header: Mapping[str, Any] = field(default_factory=dict)  # The other keys of the top level.

    @property
    def is_ours(self) -> bool:
        return "format" in self.header

    @property
    def tensor_folder(self) -> Path:
        """Beside dump.json: `dump_data_dir` is a path on the machine that wrote it."""
        return self.path.parent / TENSOR_FOLDER

    @property
    def step(self) -> int | None:
        return folder_number(self.path.absolute().parent.parent, "step")

    @property
    def rank(self) -> int | None:
        return folder_number(self.path.absolute().parent, "rank")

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
    """Return the entry that a JSON object describes. Raises BadEntry."""
    if not isinstance(content, dict):
        raise BadEntry("the entry is not a JSON object")
    if ".parameters_grad" in name:
        gradients = {key: parse_element(v) for key, v in content.items() if isinstance(v, list)}
        return Entry(None, {}, None, gradients, content)
    return Entry(
        _listed(content, "input_args", "input"),
        _named(content, "input_kwargs"),
        _listed(content, "output"),
        _named(content, "parameters"),
        content,
    )


def read_object(path: Path) -> dict[str, Any]:
    """Return the object in a file of a dump, however large. `NaN` and `Infinity` are numbers."""
    text = _read(path)
    try:
        content = json.loads(text)
    except RecursionError:
        raise UsageError(
            f"{path} is nested too deeply to be part of a dump; check that it is the right file"
        ) from None
    except json.JSONDecodeError as error:
        raise UsageError(_why_not_json(path, text, error)) from None
    except ValueError:  # An integer of thousands of digits.
        raise UsageError(
            f"{path} holds a number that is too long; check that it is the right file"
        ) from None
    if not isinstance(content, dict):
        raise UsageError(f"{path} holds no JSON object; check that it is the right file")
    return content


def _read(path: Path) -> str:
    """A large file that does not begin as an object is refused before it is read."""
    try:
        if large := path.is_file() and path.stat().st_size > files.MAX_BYTES:
            with path.open("rb") as file:
                if not _OPENING.match(file.read(4096)):
                    raise UsageError(f"{path} is not JSON; check that it is the right file")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; check the path") from None
    return files.read_decoded(path, any_size=large).text


def _why_not_json(path: Path, text: str, error: json.JSONDecodeError) -> str:
    content = text.strip(" \t\r\n\0")
    if not content:
        return f"{path} is empty; the job may have ended before it wrote it, so dump again"
    if not content.startswith(("{", "[")):
        return f"{path} is not JSON; check that it is the right file"
    # A cut can fall inside a string or a word, whose start is then where the parser points.
    rest = text[error.pos :].strip(" \t\r\n\0")
    if error.msg.startswith("Unterminated") or (len(rest) < 10 and not {"}", "]"} & set(rest)):
        return f"{path} is cut short at line {error.lineno}; copy it again, or dump again"
    return (
        f"{path} is not valid JSON at line {error.lineno}, column {error.colno} ({error.msg}); "
        "correct it, or dump again"
    )


def folder_number(folder: Path, prefix: str = "step|rank") -> int | None:
    """Return 3 for the folder `step3` or `rank3`."""
    match = re.fullmatch(rf"(?:{prefix})(\d{{1,9}})", folder.name)
    return int(match[1]) if match else None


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
