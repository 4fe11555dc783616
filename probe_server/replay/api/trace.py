"""The kernels that an API call comes to on the server. They tell how the call is to be judged."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from probe_proto.call import leaves
from probe_server.replay import formats, permitted, schemas
from probe_server.replay.failure import NotJudged
from probe_server.replay.rule import Rule
from probe_server.replay.rules import rule_for
from probe_server.replay.schemas import Arguments

# Composites use these for their own scratch tensors.
_BOOKKEEPING = frozenset({
    "empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided",
    "resize", "resize_as", "_resize_output", "_unsafe_view", "_local_scalar_dense", "unsafe_split",
    "unsafe_split_with_sizes", "_efficientzerotensor", "_linalg_check_errors", "is_same_size",
    "_assert_async", "_assert_tensor_metadata", "_reshape_alias", "promote_types", "can_cast",
})  # fmt: skip


class TracedKernel(NamedTuple):
    operator: Any
    rule: Rule
    arguments: Arguments
    results: list[Any]

    @property
    def exact(self) -> bool:
        return self.rule.exact(self.arguments)

    @property
    def chooses(self) -> bool:
        """Whether it picks one of equal values, where another device may pick another."""
        source, last = self.arguments.get("self"), self.results[-1]
        gives_indices = formats.holds_fractions(source) and not formats.holds_fractions(last)
        return self.exact and self.rule.invariant is not None and gives_indices


class Trace(TorchDispatchMode):
    """Also keeps the call to the kernels that the wire could have named directly."""

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)
        self.kernels: list[TracedKernel] = []
        self.written: set[int] = set()  # The addresses of storages.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = schemas.base_name(func), kwargs or {}
        if not computes(func):
            return func(*args, **kwargs)
        permitted.resolve(str(func))
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise NotJudged("it draws random numbers inside; --unit kernel checks its kernels")
        arguments, result = schemas.bind(func, args, kwargs), func(*args, **kwargs)
        keys = schemas.written(func)
        if "batch_norm" in name and "backward" not in name:
            keys = (*keys, "running_mean", "running_var")
        targets = leaves([arguments.get(key) for key in keys])
        self.written.update(address(target) for target in targets if target is not None)
        self.kernels.append(TracedKernel(func, rule_for(name), arguments, list(leaves(result))))
        return result


@cache
def computes(operator: Any) -> bool:
    name = schemas.base_name(operator)
    reshapes = torch.Tag.inplace_view in operator.tags and name != "set"
    return not (schemas.is_view(operator) or reshapes or name in _BOOKKEEPING)


def address(tensor: torch.Tensor) -> int:
    """Return a number that is equal for the views of one storage, also after a resize."""
    return int(tensor.untyped_storage()._cdata)
