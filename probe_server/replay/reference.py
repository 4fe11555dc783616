"""How to judge an operator that the server's torch cannot run: one entry of a registry."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from probe_proto.call import Call
from probe_server.replay.rule import Rule
from probe_server.replay.schemas import Arguments

REQUIRED: Any = object()
# A result's dtype: that of the argument named, a fixed one, one worked out, or None for any.
Dtype = str | torch.dtype | Callable[[Arguments], torch.dtype] | None


@dataclass(frozen=True)
class Reference:
    """`rule.reference` gives what the operator returns: a tuple if it has several results.

    It changes no argument, except that a plugin's may write those that the schema declares written.
    """

    # The arguments that it knows, in the schema's order. The defaults stand in for those that an
    # older release lacks.
    parameters: Mapping[str, Any]
    # One for each result that it knows. None if it is to give as many as the call's schema has.
    results: tuple[Dtype, ...] | None
    rule: Rule
    # Parameters that it can judge only at their defaults.
    unsupported: tuple[str, ...] = ()
    # Arguments that the kernel may write, although its schema does not say so.
    scratch: tuple[str, ...] = ()
    # Outputs that are filled only if the argument named requires a gradient.
    on_demand: Mapping[int, str] = field(default_factory=dict)
    # What the kernel holds every intermediate in, where its source shows that. By default it may
    # use the coarsest dtype among its tensors.
    working_dtype: torch.dtype | None = None
    # Whether it takes arguments of any name.
    variadic: bool = False
    # Which calls it is for, where others of the same name are left to the server's torch.
    applies: Callable[[Call], bool] = lambda call: True


def takes(required: str, /, **defaults: Any) -> dict[str, Any]:
    """Return the parameters of a reference: the space-separated `required`, then the others."""
    return {**dict.fromkeys(required.split(), REQUIRED), **defaults}
