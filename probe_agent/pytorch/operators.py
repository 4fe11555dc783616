"""What the agent needs to know of an operator, worked out once for each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from probe_agent.pytorch import compat
from probe_proto.torch_operators import computes, is_collective, is_random, written_arguments
from probe_proto.torch_values import tensors_in

_BACKENDS = ("CPU", "CUDA", "PrivateUse1", "CompositeExplicitAutograd")
# Their schemas say that they are views. They are composites, and may launch a copy or a cast.
_MAY_COPY = ("to", "contiguous", "reshape", "reshape_as", "flatten", "ravel")


@dataclass(frozen=True)
class Operator:
    """A kernel, or a whole API, as the agent sends it."""

    name: str
    api: str  # What its calls are named when no API launched them.
    schema: str
    computes: bool
    collective: bool
    composite: bool  # It only calls other operators, and is seen whole only in inference mode.
    written: frozenset[int | str]  # Positions and keywords.
    random: bool = False
    has_parts: bool = False  # It is a library's, and written in Python or only of other operators.
    gap: str = ""  # Why its calls are only counted, if it bypasses the dispatcher.

    def written_tensors(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
        given = (*enumerate(args), *kwargs.items()) if self.written else ()
        return tensors_in([value for key, value in given if key in self.written])


@cache
def describe(overload: Any) -> Operator:
    schema = overload._schema
    namespace, _, name = schema.name.partition("::")
    written: set[int | str] = set()
    written_names = written_arguments(schema)
    for position, argument in enumerate(schema.arguments):
        if argument.name in written_names:
            written.update((position, argument.name))
    may_compute = computes(overload) or name in _MAY_COPY
    return Operator(
        name=str(overload),
        api=f"{'NPU' if namespace == 'npu' else 'Aten'}.{name}",
        schema=str(schema),
        computes=computes(overload),
        collective=is_collective(overload),
        random=is_random(overload),
        composite=namespace == "aten" and may_compute and _is_composite(overload.name()),
        has_parts=namespace not in ("aten", "npu")
        and (compat.has_python_kernel(overload.name()) or _is_composite(overload.name())),
        written=frozenset(written),
    )


def _is_composite(name: str) -> bool:
    has_kernel = compat.has_kernel_for_key
    return (
        compat.has_kernel(name)
        and has_kernel(name, "CompositeImplicitAutograd")
        and not any(has_kernel(name, backend) for backend in _BACKENDS)
    )
