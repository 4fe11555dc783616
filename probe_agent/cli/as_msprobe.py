"""The package `msprobe`, as a job sees it under `probe-agent --as-msprobe`."""

import importlib
from functools import partial
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NoReturn

from probe_agent.runtime import log

IMPORTED = "imported-msprobe"  # A mark in the launcher's folder.
_DEBUGGER = ("PrecisionDebugger", "module_dump", "module_dump_end")
# Each module below `msprobe.<adapter>` in which some release has names that the adapter has too.
_NAMES: dict[str, tuple[str, ...]] = {
    "": (*_DEBUGGER, "seed_all"),
    "common": ("seed_all",),
    "common.utils": ("seed_all",),
    "debugger": (),
    "debugger.precision_debugger": _DEBUGGER,
    "dump": (),
    "dump.debugger": (),
    "dump.debugger.precision_debugger": _DEBUGGER,
}
# For each module: the framework that it needs, our module that has its names, and those names.
_MODULES = {
    "msprobe": ("", "", ()),
    "msprobe.core": ("torch", "pytorch.dump.single_save", ("SingleSave",)),
    **{
        f"msprobe.{adapter}.{path}".rstrip("."): (framework, adapter, names)
        for adapter, framework in (("pytorch", "torch"), ("mindspore", "mindspore"))
        for path, names in _NAMES.items()
    },
}
_REMEDIES = {
    "AclGraphDumper": "a replayed graph cannot be dumped, so run the model eagerly "
    "(vLLM's --enforce-eager)",
}


def find_spec(name: str, importing: bool) -> ModuleSpec | None:
    """Return the spec of `msprobe` or a module in it. To import one that is missing is an error."""
    if name in _MODULES:
        return ModuleSpec(name, _Loader(), origin="npu-probe", is_package=True)
    if not importing:
        return None
    log.say_once(f"lacks-{name}", _lacks(name))  # Frameworks catch the error, and blame pip.
    # Under its own name, `from ... import` would replace the error by one with no remedy.
    raise ModuleNotFoundError(_lacks(name), name="msprobe")


class _Loader(Loader):
    """Fills a module with the names that we have for it."""

    def exec_module(self, module: ModuleType) -> None:
        log.mark(IMPORTED)
        members: dict[str, object] = {}
        framework, source, names = _MODULES[module.__name__]
        if names:
            importlib.import_module(framework)  # First, since that may start the agent.
            ours = importlib.import_module(f"probe_agent.{source}")
            members = {name: getattr(ours, name) for name in names if hasattr(ours, name)}
        missing = partial(_missing_attribute, module.__name__)
        vars(module).update(members, __all__=list(members), __getattr__=missing)


def _missing_attribute(module: str, name: str) -> NoReturn:
    if (path := f"{module}.{name}") in _MODULES:
        raise AttributeError(f"{path} is not imported yet; import it first")
    raise AttributeError(_lacks(path))


def _lacks(name: str) -> str:
    remedy = _REMEDIES.get(name.rpartition(".")[2], "turn off what needs it")
    return (
        f"npu-probe stands in for msprobe here, and has no {name}; {remedy}, or install "
        "mindstudio-probe and run without --as-msprobe"
    )
