"""A mapping file as YAML nodes. No tag builds an object, and no alias is expanded."""

import re
from pathlib import Path
from typing import Any

from probe_proto.errors import UsageError
from probe_proto.text_files import read_text

_SPACES = str.maketrans("\t\N{NO-BREAK SPACE}", "  ")
_MERGE = "tag:yaml.org,2002:merge"
# What a Chinese keyboard types. YAML takes them for letters, and fails elsewhere or not at all.
_FULL_WIDTH = {"\N{FULLWIDTH COLON}": ("colon", ": "), "\N{FULLWIDTH COMMA}": ("comma", ", ")}
_QUOTED_OR_COMMENT = re.compile(r"""'[^']*'|"[^"]*"|#.*""")


class YamlFile:
    """Each method raises UsageError, with the line and with `form`, which says what to write."""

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
        if node.id != "scalar" or is_empty(node):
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
        sources = [one for key, value in node.value if key.tag == _MERGE for one in listed(value)]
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


def is_empty(node: Any) -> bool:
    return bool(node.id == "scalar" and not node.value.strip())


def listed(node: Any) -> list[Any]:
    """One item may stand without its list."""
    if node is None or is_empty(node):
        return []
    return list(node.value) if node.id == "sequence" else [node]
