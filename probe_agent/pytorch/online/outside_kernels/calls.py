"""Describes a call of a function as that of an operator `custom.<name>`."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache
from itertools import chain, count
from typing import Any, Protocol

from probe_agent.pytorch.operators import Operator

UNNAMED = "it bypasses the dispatcher, and no --kernel names it"
# It returns a call's arguments by name, or None if the function is going to refuse them.
Binder = Callable[[Sequence[Any], Mapping[str, Any]], dict[str, Any] | None]


class Observer(Protocol):
    """What sees the kernels of the calling code: the capture, or the recording of a graph."""

    def run_kernel(
        self, operator: Operator, arguments: Mapping[str, Any], run: Callable[[], object]
    ) -> object: ...


@lru_cache(maxsize=4096)
def custom_operator(
    name: str, overload: str, parameters: tuple[str, ...], written: frozenset[str], gap: str = ""
) -> Operator:
    declared = (
        f"Tensor(w{at}!) {key}" if key in written else f"Any {key}"
        for at, key in enumerate(parameters)
    )
    return Operator(
        name=f"custom.{name}.{overload}",
        api=f"Custom.{name}",
        schema=f"custom::{name}({', '.join(declared)}) -> Any",
        computes=True,
        collective=False,
        composite=False,
        written=frozenset(written),
        gap=gap,
    )


def parameters_of(function: Callable[..., Any]) -> tuple[Collection[str], Binder]:
    """Return the names of its parameters, as far as it tells them, and its binder."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        # pybind11 puts the signature into the first line of the documentation.
        names = re.findall(r"(?:\(|, )(\w+): ", (function.__doc__ or "").partition("\n")[0])
        return names, lambda args, kwargs: {**_by_position(names, args), **kwargs}
    return signature.parameters.keys(), binder_of(signature)


def binder_of(signature: inspect.Signature) -> Binder:
    rest = [p.name for p in signature.parameters.values() if p.kind is p.VAR_KEYWORD]

    def bind(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any] | None:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError:
            return None
        bound.apply_defaults()
        keywords = bound.arguments.pop(rest[0]) if rest else {}
        return {**bound.arguments, **keywords}

    return bind


def _by_position(names: Sequence[str], args: Sequence[Any]) -> dict[str, Any]:
    further = (f"arg{at}" for at in count(len(names)))
    return dict(zip(chain(names, further), args, strict=False))
