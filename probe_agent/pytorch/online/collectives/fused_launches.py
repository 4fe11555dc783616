"""Sees each call of a fused communication operator, and reads it just after its launch.

Such a kernel runs on the job's own stream and has no `Work`, so its results follow in stream order.
"""

import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from probe_agent.pytorch import compat
from probe_agent.pytorch.online.collectives import c10d, fused
from probe_agent.pytorch.online.collectives.checksums import Reader
from probe_agent.pytorch.online.collectives.parts import PartReader
from probe_agent.pytorch.online.collectives.transfers import Cut, Transfer
from probe_proto.collectives import Kind, Part
from probe_proto.fused_communication import OPERATORS


@dataclass
class FusedCall:
    operator: str
    overload: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any

    def transfer(self) -> Transfer:
        """Return the first result, which gives the part its device, dtype and shape."""
        first = self.result if isinstance(self.result, torch.Tensor) else self.result[0]
        return Transfer(Kind.ALL_TO_ALL, received=[[Cut(first)]])


class FusedReader(PartReader):
    def __init__(self, part: Part, call: FusedCall, reader: Reader) -> None:
        super().__init__(part, call.transfer(), reader)
        self._unread = [call]  # It must not keep the job's tensors while its copies are under way.

    def read_result(self, transfer: Transfer) -> None:
        call, part = self._unread.pop(), self.part
        name, given = call.operator.partition(".")[2], _changed_arguments(call)
        with self.reader.reading():
            blocks = fused.begin_blocks(
                self.reader, name, given, call.result, part.size, part.index
            )
        self._fields["blocks"] = blocks


class FusedLaunches:
    """Its kernels stay for the life of the process, as those of `Launches` do."""

    def __init__(self, launched: Callable[[FusedCall], object]) -> None:
        """`launched` is called after each launch, and must not raise."""
        self._launched = launched
        self._library: torch.library.Library | None = None
        self._groups: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()

    def put_kernels(self) -> None:
        """Call it once there is a process group. Without torch_npu it does nothing."""
        for name in OPERATORS:
            overload = c10d.overload_of(name)
            if overload is not None and not compat.has_kernel_for_key(overload.name(), c10d.KEY):
                self._library = self._library or torch.library.Library("npu", "IMPL")
                kernel = partial(self._kernel, name, overload, c10d.redispatcher(overload))
                self._library.impl(overload, kernel, c10d.KEY, with_keyset=True)

    def group_of(self, call: FusedCall) -> Any:
        """Return the process group that the call names by its communicator, or None."""
        name, groups = call.args[c10d.position_of(call.overload, "hcom")], c10d.groups()
        if self._groups.get(name) not in groups:
            self._groups.clear()
            for group in groups:
                # It may have no HCCL backend, or one that cannot be asked without connecting it.
                with suppress(RuntimeError, AttributeError, TypeError):
                    self._groups[c10d.communicator_of(group, call.args[0].device)] = group
        return self._groups.get(name)

    def _kernel(
        self, name: str, overload: Any, redispatch: Any, keys: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        result = redispatch(keys, *args, **kwargs)
        if not keys.has(compat.DispatchKey.Meta):  # A compiler runs it, and need not on each rank.
            self._launched(FusedCall(name, overload, args, kwargs, result))
        return result


def _changed_arguments(call: FusedCall) -> dict[str, Any]:
    """Return by name the arguments that are not at their defaults."""
    parameters = call.overload._schema.arguments
    given = dict(zip((each.name for each in parameters), call.args, strict=False)) | call.kwargs
    defaults = {each.name: each.default_value for each in parameters if each.has_default_value()}
    return {
        name: value
        for name, value in given.items()
        if isinstance(value, torch.Tensor) or name not in defaults or value != defaults[name]
    }
