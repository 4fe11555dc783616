"""What the replay needs that not every release of torch has, from 2.1 on.

The offline checks run on the job's own torch, and must give the same verdicts on each.
"""

from functools import cache
from typing import Any

import torch

from probe_server.replay import schemas

# What torch 2.13 tags so. Older releases have no tag for reductions...
_REDUCTIONS = frozenset({
    "all", "amax", "amin", "aminmax", "any", "argmax", "argmin", "count_nonzero", "linalg__powsum",
    "linalg_vector_norm", "logsumexp", "max", "mean", "min", "nansum", "norm", "prod", "std",
    "std_mean", "sum", "var", "var_mean",
})  # fmt: skip
# ...and leave the tag off these.
_POINTWISE = frozenset({
    "_conj_physical", "celu", "elu", "hardshrink", "hardsigmoid", "hardtanh", "isfinite", "isinf",
    "ldexp", "leaky_relu", "mish", "rad2deg", "relu6", "selu", "silu", "silu_backward", "softplus",
    "softshrink", "threshold",
})  # fmt: skip


@cache
def is_pointwise(operator: Any) -> bool:
    return torch.Tag.pointwise in operator.tags or _is_among(operator, _POINTWISE)


@cache
def is_reduction(operator: Any) -> bool:
    if (tag := getattr(torch.Tag, "reduction", None)) is not None and tag in operator.tags:
        return True
    return _is_among(operator, _REDUCTIONS) and not is_pointwise(operator)  # As `max` of two is.


@cache
def key_of_parts(operator: Any) -> Any:
    """Return the dispatch key at which a primitive or a `foreach` calls other operators.

    torch 2.1 has a `foreach`'s loop at the CPU's key, and crashes at a key with no kernel.
    """
    for key in (torch._C.DispatchKey.CompositeExplicitAutograd, torch._C.DispatchKey.CPU):
        if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key):
            return key
    raise NotImplementedError(f"{operator} has no kernel for the CPU")


def unravel_index(indices: torch.Tensor, shape: Any) -> tuple[torch.Tensor, ...]:
    """As `torch.unravel_index`, which came with 2.2."""
    coordinates = []
    for size in reversed(shape):
        coordinates.append(indices % size)
        indices = indices // size
    return tuple(reversed(coordinates))


def _is_among(operator: Any, names: frozenset[str]) -> bool:
    return operator.namespace == "aten" and schemas.base_name(operator) in names
