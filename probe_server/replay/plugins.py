"""References for users' own kernels, from packages installed beside the server.

A plugin is an entry point that names a mapping from operators' names to plain functions.
docs/devices.md says how to write one. A call only ever selects among the functions installed.
"""

import inspect
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from importlib import metadata
from typing import Any

import torch

from probe_proto.call import Call, leaves
from probe_proto.capabilities import NO_REFERENCE
from probe_server.replay.rule import REQUIRED, OperatorSpec, Rule
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import GapError, NotJudged, failed, first_line

GROUP = "npu_probe.references"


@dataclass
class Installed:
    """The plugins' references, and why any plugin could not be loaded."""

    # By operator, and then by the plugin that gave it.
    specs: dict[str, dict[str, OperatorSpec]] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)


def find(call: Call) -> OperatorSpec:
    """Return the spec for `call`, or raise NotJudged."""
    plugins = installed()
    name = ".".join(call.operator.split(".")[:2])
    found = plugins.specs.get(call.operator) or plugins.specs.get(name)
    if not found:
        reason = "; ".join([NO_REFERENCE, *plugins.failures])
        raise NotJudged(failed(reason) if plugins.failures else reason)
    if len(found) > 1:
        raise GapError(f"the plugins {' and '.join(sorted(found))} each give a reference for it")
    return next(iter(found.values()))


@cache
def installed() -> Installed:
    """Import the plugins. No call that has a built-in reference depends on this."""
    plugins = Installed()
    for entry in metadata.entry_points(group=GROUP):
        label = f"`{entry.name}` ({entry.value})"
        try:
            specs = _specs(label, entry.load())
        except (Exception, SystemExit) as error:
            plugins.failures.append(f"the plugin {label} cannot be loaded: {first_line(error)}")
            logging.getLogger(__name__).warning(plugins.failures[-1])
            continue
        for name, spec in specs.items():
            plugins.specs.setdefault(name, {})[label] = spec
    return plugins


def _specs(label: str, functions: Any) -> dict[str, OperatorSpec]:
    if not isinstance(functions, Mapping):
        raise TypeError("it must be a mapping from operators' names to functions")
    specs = {}
    for name, function in functions.items():
        if not isinstance(name, str) or name.count(".") not in (1, 2):
            raise ValueError(f"{name!r} is not a name such as 'custom.name' or 'mylib.my_op'")
        if not callable(function):
            raise TypeError(f"the reference for {name} is not a function")
        specs[name] = _spec(label, function)
    return specs


def _spec(label: str, function: Callable[..., Any]) -> OperatorSpec:
    declared = inspect.signature(function).parameters.values()
    parameters = {
        p.name: REQUIRED if p.default is p.empty else p.default
        for p in declared
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    }
    variadic = any(p.kind is p.VAR_KEYWORD for p in declared)
    rule = Rule(reference=partial(_run, label, function))
    return OperatorSpec(parameters, None, rule, variadic=variadic)


def _run(label: str, function: Callable[..., Any], arguments: Arguments) -> Any:
    try:
        returned = function(**arguments)
    except NotImplementedError as error:
        raise NotJudged(f"the plugin {label} declines it: {first_line(error)}") from None
    except (Exception, SystemExit) as error:
        raise GapError(f"the plugin {label} failed: {first_line(error)}") from None
    for leaf in leaves(returned):
        if not (leaf is None or isinstance(leaf, torch.Tensor | bool | int | float)):
            raise GapError(f"the plugin {label} returned a {type(leaf).__name__}, not a tensor")
    return returned
