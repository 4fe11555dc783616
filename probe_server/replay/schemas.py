"""Binds an ATen operator's arguments by its schema, and runs it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import torch

from probe_proto.call import leaves, map_leaves
from probe_proto.torch_operators import base_name, written_arguments
from probe_server.replay import formats

_LISTS = (list, tuple)


class Arguments(dict[str, Any]):
    """A call's arguments by name, with the defaults filled in. They read as attributes too."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"the operator has no argument {name!r}") from None

    def mapped(self, function: Callable[[Any], Any]) -> "Arguments":
        found = Arguments()
        for name, value in self.items():  # Few are lists, and every call comes here many times.
            is_list = isinstance(value, _LISTS)
            found[name] = map_leaves(function, value) if is_list else function(value)
        return found

    def mapped_floats(self, function: Callable[[torch.Tensor], Any]) -> "Arguments":
        """Return the arguments with `function` applied to each floating or complex tensor."""
        return self.mapped(lambda leaf: function(leaf) if formats.holds_fractions(leaf) else leaf)

    def only(self, names: Iterable[str]) -> "Arguments":
        return Arguments({name: self[name] for name in names})

    def cloned(self, names: Iterable[str] | None = None) -> "Arguments":
        """Return the arguments with copies of the tensors in `names`, or of all."""
        chosen = self if names is None else self.only(names)
        return self.replaced(**chosen.mapped(lambda v: v.clone() if torch.is_tensor(v) else v))

    def replaced(self, /, **values: Any) -> "Arguments":
        return Arguments({**self, **values})

    def tensors(self) -> list[torch.Tensor]:
        found = []
        for value in self.values():
            if isinstance(value, torch.Tensor):
                found.append(value)
            elif isinstance(value, _LISTS):
                found += [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]
        return found


@cache
def _signature(operator: Any) -> tuple[list[str], list[str], dict[str, Any]]:
    """Return the positional names, the others, and the defaults. Asking the schema is slow."""
    parameters = operator._schema.arguments
    positional = [p.name for p in parameters if not p.kwarg_only]
    keywords = [p.name for p in parameters if p.kwarg_only]
    return positional, keywords, {p.name: p.default_value for p in parameters}


def bind(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
    defaults = _signature(operator)[2]
    arguments = Arguments(defaults)
    if kwargs:
        arguments.update({name: kwargs[name] for name in kwargs if name in defaults})
    arguments.update(zip(defaults, args, strict=False))
    return arguments


def spread(operator: Any, arguments: Arguments) -> tuple[list[Any], dict[str, Any]]:
    """Undo `bind`. Arguments that `operator` does not take are left out."""
    positional, keywords, _ = _signature(operator)
    return [arguments[name] for name in positional], {name: arguments[name] for name in keywords}


def invoke(operator: Any, arguments: Arguments) -> Any:
    args, kwargs = spread(operator, arguments)
    return operator(*args, **kwargs)


@cache
def written(operator: Any) -> tuple[str, ...]:
    return written_arguments(operator._schema)


@cache
def aliased_results(operator: Any) -> tuple[bool, ...]:
    """Tell for each result whether it is an argument, or a view of one."""
    return tuple(result.alias_info is not None for result in operator._schema.returns)


@cache
def destinations(operator: Any) -> tuple[str, ...]:
    """Return the names of the `out=` arguments."""
    return tuple(p.name for p in operator._schema.arguments if p.is_out)


@cache
def functional_form(operator: Any) -> Any:
    """Return the overload that returns what `operator` writes, or None if there is none."""
    if not written(operator) or operator.namespace != "aten":
        return None
    wanted = {(p.name, str(p.type)) for p in operator._schema.arguments if not p.is_out}
    packet = getattr(torch.ops.aten, base_name(operator), None)
    for overload in packet.overloads() if packet else ():
        other = getattr(packet, overload)
        if (
            {(p.name, str(p.type)) for p in other._schema.arguments} == wanted
            and not written(other)
            and len(other._schema.returns) == len(written(operator))
            and torch._C._dispatch_has_kernel(other.name())
        ):
            return other
    return None


@cache
def key_of_parts(operator: Any) -> Any:
    """Return the dispatch key at which a primitive or a `foreach` calls other operators.

    torch 2.1 has a `foreach`'s loop at the CPU's key, and crashes at a key with no kernel.
    """
    for key in (torch._C.DispatchKey.CompositeExplicitAutograd, torch._C.DispatchKey.CPU):
        if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key):
            return key
    raise NotImplementedError(f"{operator} has no kernel for the CPU")
