"""What config.json asks of a dump."""

from __future__ import annotations

import os
from dataclasses import dataclass

from probe_agent.runtime.call_filter import read_scope
from probe_agent.runtime.folders import writable_folder
from probe_proto import config
from probe_proto.errors import UsageError
from probe_proto.indices import Indices

TASKS = ("statistics", "tensor", "overflow_check")
LEVELS = ("L0", "L1", "L2", "mix", "debug")
DEFAULT_PATH = "./dump_path"
_PAIRS = (("input", "output"), ("forward", "backward"))


@dataclass(frozen=True)
class DumpSettings:
    """The settings of the tasks `statistics`, `tensor` and `overflow_check`."""

    task: str
    path: str
    level: str
    ranks: Indices
    steps: Indices
    scope: tuple[str, ...]
    names: tuple[str, ...]  # `list`.
    parts: frozenset[str]  # Of input, output, forward and backward.
    checksums: bool
    risk_level: str
    stacks: bool
    most_overflows: int | None

    @property
    def checks_overflow(self) -> bool:
        return self.task == "overflow_check"

    @property
    def tracks_modules(self) -> bool:
        return self.level != "L1"

    @property
    def dumps_modules(self) -> bool:
        """Whether modules get entries. They make no overflow, and only pass an API's on."""
        return self.tracks_modules and not self.checks_overflow

    @property
    def dumps_apis(self) -> bool:
        return self.level != "L0" or self.checks_overflow

    @property
    def dumps_parameter_gradients(self) -> bool:
        return {"backward", "output"} <= self.parts


def read(root: config.Section, kernels: bool = False) -> DumpSettings:
    """Check the file's settings, and that the dump's folder can be written. `kernels` allows L2."""
    task = root.choice("task", TASKS, "statistics")
    section = root.section(task)
    level = root.choice("level", LEVELS, "L1")
    if level == "debug" or (level == "L2" and not kernels):
        why = "has no dump" if level == "debug" else "only MindSpore has"
        raise UsageError(f"{root.where('level')} is {level}, which {why}; use L0, L1 or mix")
    scope = read_scope(section, "dump")
    summary = section.choice("summary_mode", ("statistics", "md5", "xor"), "statistics")
    overflow = task == "overflow_check"
    settings = DumpSettings(
        task=task,
        level=level,
        ranks=root.indices("rank"),
        steps=root.indices("step"),
        scope=scope,
        names=section.names("list"),
        parts=_parts(section),
        checksums=summary != "statistics",
        risk_level=root.choice(
            "risk_level", ("ALL", "FOCUS", "CORE"), "ALL" if overflow else "FOCUS"
        ),
        stacks=root.choice("extra_info", ("true", "false"), "true") == "true",
        most_overflows=_most_overflows(section) if overflow else None,
        path=folder(root),
    )
    if settings.tracks_modules and not settings.dumps_apis:
        _require_module_names(section, scope)
    writable_folder(settings.path, root.where("dump_path"))
    return settings


def folder(root: config.Section) -> str:
    """Return `dump_path` as an absolute path, since the job may change its working folder."""
    path = root.text("dump_path", DEFAULT_PATH)
    if not path.strip() or "\0" in path:
        raise UsageError(f"{root.where('dump_path')} is {path!r}; give the path of a folder")
    return os.path.abspath(os.path.expanduser(path))


def _parts(section: config.Section) -> frozenset[str]:
    choices = ("all", *_PAIRS[0], *_PAIRS[1])
    where = section.where("data_mode")
    named = {config.parse_choice(word, choices, where) for word in section.names("data_mode")}
    if "all" in named and len(named) > 1:
        raise UsageError(f'{where} has "all" and more; give "all" alone, or only the others')
    return frozenset(
        part for pair in _PAIRS for part in pair if part in named or named.isdisjoint(pair)
    )


def _most_overflows(section: config.Section) -> int | None:
    text = str(value := section.get("overflow_nums", 1)).strip()
    if text == "-1":
        return None
    if not text.isdecimal() or len(text) > 12 or int(text) == 0:
        raise UsageError(
            f"{section.where('overflow_nums')} is {value!r}; give how many overflows to dump, "
            "or -1 for all"
        )
    return int(text)


def _require_module_names(section: config.Section, scope: tuple[str, ...]) -> None:
    for name in scope:
        if not name.startswith(("Module.", "Cell.")):
            raise UsageError(
                f"{section.where('scope')} has {name!r}, but level L0 sees only modules; "
                "name a module, like Module.fc.Linear.forward.0, or choose level mix"
            )
