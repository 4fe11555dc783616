"""Records the kernels that an API call runs on the server, whose rules say how to judge it."""

from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from probe_proto.call import leaves
from probe_proto.torch_operators import base_name, is_bookkeeping, may_be_random
from probe_server.replay import formats, permitted, schemas
from probe_server.replay.rule import Rule
from probe_server.replay.rules import rule_for
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged


class TracedKernel(NamedTuple):
    """One kernel call inside an API call."""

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
    """A mode that records kernels, and refuses any that the wire could not have named directly."""

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)
        self.kernels: list[TracedKernel] = []
        self.written: set[int] = set()  # The addresses of storages.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_bookkeeping(func):
            return func(*args, **kwargs)
        permitted.resolve(str(func))
        if may_be_random(func):
            raise NotJudged("it draws random numbers inside; --unit kernel checks its kernels")
        arguments, result = schemas.bind(func, args, kwargs), func(*args, **kwargs)
        rule = rule_for(base_name(func))
        keys = (*schemas.written(func), *rule.undeclared_writes)
        targets = leaves([arguments.get(key) for key in keys])
        self.written.update(address(target) for target in targets if target is not None)
        self.kernels.append(TracedKernel(func, rule, arguments, list(leaves(result))))
        return result


def address(tensor: torch.Tensor) -> int:
    """Return a number that is equal for the views of one storage, also after a resize."""
    return int(tensor.untyped_storage()._cdata)
