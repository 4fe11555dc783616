"""Finds the tensors that a graph still uses, though the job has freed or replaced them."""

import sys
import weakref
from collections.abc import Iterable
from typing import NamedTuple

import torch

from probe_agent.pytorch import compat
from probe_agent.pytorch.online.device_graphs.memory import (
    Buffer,
    Origin,
    View,
    address_of,
    tables_of,
)
from probe_proto.stale_buffers import FREED, REPLACED
from probe_proto.torch_values import dtype_name

_REMEDY = "write new values into it with copy_, or capture the graph again"


class _Holder(NamedTuple):
    """The attribute of a module that held a buffer at the capture."""

    module: "weakref.ref[torch.nn.Module]"
    table: int  # In `tables_of`.
    name: str
    label: str

    def holds_another(self, buffer: Buffer) -> bool:
        if (module := self.module()) is None:
            return False
        return address_of(tables_of(module)[self.table].get(self.name)) not in (0, buffer.address)


class Holders:
    """The modules' attributes that hold a graph's inputs.

    Nothing refers to the tensors themselves, since `swap_tensors` refuses even a weak reference.
    """

    def __init__(self) -> None:
        self._holders: dict[Buffer, _Holder | None] = {}
        self._watched: set[Buffer] = set()

    def note(self, buffers: Iterable[Buffer]) -> None:
        """Look for the running call's arguments in the innermost module and its children."""
        for buffer in buffers:
            if buffer.origin is Origin.OWNED and buffer not in self._holders:
                self._holders[buffer] = _find(buffer)

    def end_capture(self) -> None:
        """Watch parameters and registered buffers. Other attributes often change on purpose."""
        self._watched = {
            buffer
            for buffer, holder in self._holders.items()
            if holder and holder.table < 2 and not holder.holds_another(buffer)
        }

    def staleness(self, view: View, operator: str) -> tuple[str, str] | None:
        """Return the kind of a stale argument of `operator`, and the text for the user."""
        buffer, holder = view.buffer, self._holders.get(view.buffer)
        replaced = holder is not None and holder.holds_another(buffer)
        if not (buffer.was_freed or (replaced and buffer in self._watched)):
            return None
        name = f"`{holder.label}`, " if holder else ""
        what = f"{operator} in the graph uses {name}a {dtype_name(view.dtype)}{list(view.shape)}"
        if not buffer.was_freed:
            return REPLACED, f"{what} that the job has replaced since the capture; {_REMEDY}"
        fate = "replaced and freed" if replaced else "freed"
        return FREED, f"{what} that the job has {fate} since the capture; keep it, and {_REMEDY}"


def _find(buffer: Buffer) -> _Holder | None:
    frame, call = sys._getframe(1), compat.module_call_code()
    while frame.f_code is not call:
        if frame.f_back is None:
            return None
        frame = frame.f_back
    inner: torch.nn.Module = frame.f_locals["self"]
    for prefix, module in ("", inner), *((f"{n}.", m) for n, m in inner.named_children()):
        for index, table in enumerate(tables_of(module)):
            for name, value in table.items():
                if address_of(value) == buffer.address:
                    return _Holder(weakref.ref(module), index, name, prefix + name)
    return None
