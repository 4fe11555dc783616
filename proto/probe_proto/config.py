"""msprobe's config.json."""

from __future__ import annotations

import difflib
import json
import os
import re
import unicodedata
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from probe_proto import files
from probe_proto.errors import UsageError
from probe_proto.files import as_path
from probe_proto.indices import Indices

TASKS = (
    "statistics", "tensor", "overflow_check", "free_benchmark", "run_ut", "acc_check",
    "grad_probe", "structure", "diff_check", "nan_check",
)  # fmt: skip
_LINK = ("host", "port", "tls_path", "nfs_path", "insecure")
_CHECKER = (*_LINK, "is_online", "rank_list", "white_list", "black_list", "error_data_path")
_SELECTION = ("scope", "list", "data_mode", "summary_mode", "slice", "request_id")
# Every key of every msprobe release, so that only a real slip is remarked on.
_KNOWN_KEYS = {
    "": (
        *TASKS, "task", "dump_path", "rank", "step", "level", "enable_dataloader", "async_dump",
        "seed", "is_deterministic", "acl_config", "risk_level", "precision", "extra_info",
        "insecure", "dump_enable", "custom_op_namespaces", "load",
    ),
    "statistics": (*_SELECTION, "tensor_list"),
    "tensor": (
        *_LINK, *_SELECTION, "online_run_ut", "online_run_ut_recompute", "file_format",
        "backward_input",
    ),
    "overflow_check": (*_SELECTION, "overflow_nums", "check_mode"),
    "free_benchmark": (
        "scope", "list", "pert_mode", "handler_type", "fuzz_stage", "fuzz_level", "fuzz_device",
        "if_preheat", "preheat_step", "max_sample",
    ),
    "run_ut": _CHECKER,
    "acc_check": _CHECKER,
}  # fmt: skip
# Keys that act in msprobe and not here: the value that asks for nothing, and what to do instead.
_WITHOUT_EFFECT: dict[str, tuple[object, str]] = {
    "seed": (None, "call seed_all(seed) in the script"),
    "is_deterministic": (False, "call seed_all(seed, mode=True) in the script"),
    "async_dump": (False, "remove it"),
    "precision": ("low", "remove it"),
    "acl_config": ("", "remove it"),
    "backward_input": ([], "remove it"),
    "tensor_list": ([], 'dump those calls with the task "tensor" and its list'),
    "slice": ([], "whole tensors are dumped, so remove it"),
    "request_id": ("", "every request is dumped, so choose steps with step"),
    "custom_op_namespaces": ([], "remove it, since every library's operators are dumped"),
    "load": ({}, "no module's inputs are replaced, so remove it"),
    "check_mode": ("all", "remove it"),
    "if_preheat": (False, "remove it, with preheat_step and max_sample"),
    "online_run_ut_recompute": (False, "remove it, since recomputed calls are checked as any are"),
}


class Section:
    """One JSON object of the file. Each getter checks its value, and takes null as absent."""

    def __init__(self, path: Path, name: str, values: dict[str, Any], guess: str = "") -> None:
        """`guess` is the file's encoding, if that is not certain."""
        self.path = path
        self._name = name
        self._values = values
        self._guess = guess

    def items(self) -> Iterator[tuple[str, Any]]:
        return ((key, value) for key, value in self._values.items() if value is not None)

    def where(self, key: str) -> str:
        return f"{self.path}: {self._name}.{key}" if self._name else f"{self.path}: {key}"

    def get(self, key: str, default: Any = None) -> Any:
        value = self._values.get(key)
        return default if value is None else value

    def overridden(self, **values: Any) -> Section:
        given = {key: value for key, value in values.items() if value is not None}
        return Section(self.path, self._name, {**self._values, **given}, self._guess)

    def section(self, key: str) -> Section:
        values = self._typed(key, {}, dict, "an object, { ... }")
        return Section(self.path, key, values, self._guess)

    def text(self, key: str, default: str = "") -> str:
        value: str = self._typed(key, default, str, "text in double quotes")
        return as_path(value) if key.endswith("_path") else value

    def flag(self, key: str) -> bool:
        return self.choice(key, ("true", "false"), "false") == "true"

    def choice(self, key: str, choices: Collection[str], default: str) -> str:
        return parse_choice(self.get(key, default), choices, self.where(key))

    def indices(self, key: str) -> Indices:
        return Indices.parse(self.get(key), self.where(key))

    def names(self, key: str) -> tuple[str, ...]:
        value = self.get(key, [])
        if not isinstance(value, list) or not all(isinstance(v, str) and v.strip() for v in value):
            raise UsageError(f'{self.where(key)} is {value!r}; give a list of names, like ["relu"]')
        return tuple(name.strip() for name in value)

    def remarks(self) -> Iterator[str]:
        """Yield a line for each key that is unknown, has no effect, or may have been misread."""
        known = _KNOWN_KEYS[self._name]
        for key, value in self._values.items():
            if key not in known:
                yield f"{self.where(key)} is not a setting and is ignored{suggestion(key, known)}"
            elif key in _WITHOUT_EFFECT and value is not None:
                idle, remedy = _WITHOUT_EFFECT[key]
                if str(value).strip().lower() != str(idle).lower():
                    yield f"{self.where(key)} has no effect in npu-probe; {remedy}"
        yield from self.guesses()

    def guesses(self) -> Iterator[str]:
        """Yield a line for each value whose spelling depends on the encoding that was guessed."""
        for key, value in self.items() if self._guess else ():
            if not isinstance(value, dict) and not str(value).isascii():
                yield (
                    f"{self.where(key)} was read as {value!r}, in {self._guess}; if that is "
                    "wrong, save the file as UTF-8"
                )

    def _typed(self, key: str, default: Any, kind: type, wanted: str) -> Any:
        value = self.get(key, default)
        if not isinstance(value, kind):
            raise UsageError(f"{self.where(key)} is {value!r}; give {wanted}")
        return value


def load(path: str | os.PathLike[str]) -> Section:
    """Read the file. Keys match in any letter case."""
    path = Path(path)

    def build(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in pairs:
            if values.setdefault(key.strip().lower(), value) != value:
                raise UsageError(f"{path}: {key} is set twice, to different values; remove one")
        return values

    file = files.read_decoded(path)
    try:
        values = json.loads(file.text, object_pairs_hook=build)
    except UsageError:
        raise
    except json.JSONDecodeError as error:
        where = f"{path}, line {error.lineno}, column {error.colno}"
        if not (sign := file.text[error.pos : error.pos + 1]).isascii():
            name = unicodedata.name(sign, "unknown character").lower()
            raise UsageError(f"{where}: JSON has no {name}; type its signs in ASCII") from None
        raise UsageError(
            f"{where}: {error.msg}; correct the JSON (it has no comments, single quotes or "
            "trailing commas)"
        ) from None
    except (RecursionError, ValueError):
        raise UsageError(f"{path} is nested too deeply or has a huge number; check it") from None
    if not isinstance(values, dict):
        raise UsageError(f"{path} must hold one JSON object, {{ ... }}")
    return Section(path, "", values, "" if file.encoding in files.CERTAIN else file.encoding)


def parse_choice(value: object, choices: Collection[str], name: str) -> str:
    """Return the choice that `value` spells, in any letter case."""
    for choice in choices:
        if str(value).strip().lower() == choice.lower():
            return choice
    raise UsageError(f"{name} is {value!r}; choose from {', '.join(choices)}")


def parse_count(value: object, name: str, lowest: int, highest: int) -> int:
    text = str(value).strip()
    if not re.fullmatch(r"\d{1,12}", text) or not lowest <= int(text) <= highest:
        raise UsageError(f"{name} is {value!r}; give a number from {lowest} to {highest}")
    return int(text)


def suggestion(word: str, known: Collection[str]) -> str:
    """Return `; did you mean ...?` if one of `known` is close to `word`."""
    close = difflib.get_close_matches(word, known, n=1)
    return f"; did you mean {close[0]}?" if close else ""
