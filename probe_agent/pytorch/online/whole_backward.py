"""The backward of one API call, made of its forward's inputs and its gradients."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch

from probe_agent.online.checker import Checker
from probe_agent.pytorch.hooks import gradients
from probe_agent.pytorch.online.downloads import DEVICE_TYPES, Download
from probe_agent.pytorch.online.pending_calls import new_download, read_into, send_later
from probe_proto.call import Call, Tensor, Value, leaves, map_leaves

_WITHOUT_FORWARD = "its forward could not be read"


class WholeBackward:
    """It is given the forward when that is sent, which on a device may be after the gradients."""

    def __init__(self, checker: Checker, bare: Call, inputs: int, outputs: int, size: int) -> None:
        """`bare` is the forward with no values, and `size` the bytes that will be kept of it."""
        self._checker = checker
        self._forward = replace(bare, unreadable=_WITHOUT_FORWARD)
        self._inputs, self._outputs, self._size = inputs, outputs, size
        self._download: Download | None = None
        self.lacks_forward = False

    def keep(self, forward: Call) -> Call:
        """Copy what backward needs of the forward, and return that as it is."""
        self.lacks_forward |= bool(forward.unreadable)
        if not self.lacks_forward:
            own = partial(map_leaves, partial(_with_own_data, {}))
            self._forward = replace(
                forward,
                args=own(forward.args),
                kwargs={key: own(value) for key, value in forward.kwargs.items()},
                result=None,
                writes={},
                stray_bytes=0,
                outputs=own(forward.result) if forward.schema else None,
            )
        return forward

    def give_up(self, reason: str) -> None:
        """Have it sent with no values, for this reason."""
        bare, self.lacks_forward = self._forward, True
        self._forward = Call(bare.operator, bare.site, bare.schema, unreadable=reason)

    def read(self, gradient: torch.Tensor) -> Tensor:
        if gradient.device.type not in DEVICE_TYPES:
            return gradients.copy_to_host(gradient)
        self._download = self._download or new_download(self._checker)
        return read_into(self._download, gradient)

    def send(
        self,
        incoming: Mapping[int, Tensor],
        outgoing: Mapping[int, Sequence[Tensor]],
        amend: Callable[[Call], Call] = lambda call: call,
    ) -> None:
        """Send it with the gradients that `read` gave."""
        checker, download = self._checker, self._download
        site = replace(self._forward.site, step=checker.step, backward=True)
        entering: Value = [incoming.get(at) for at in range(self._outputs)]
        leaving: Value = [list(outgoing.get(at, ())) for at in range(self._inputs)]

        def build() -> Call:
            if self._forward.unreadable:
                return amend(replace(self._forward, site=site))
            if download is not None:
                download.complete()
            return amend(replace(self._forward, site=site, incoming=entering, result=leaving))

        if download is None and self._forward.unreadable != _WITHOUT_FORWARD:
            checker.send(build())
            return
        size = sum(len(t.data) for t in leaves([entering, leaving]) if t is not None)
        pending = download or new_download(checker)
        send_later(checker, pending, build, self._size + size, self._size)
        checker.spend(pending.device_seconds)


def _with_own_data(copies: dict[int, Tensor], value: Value) -> Value:
    """A view's memory is pinned, and is soon used for another call."""
    if not (isinstance(value, Tensor) and isinstance(value.data, memoryview)):
        return value
    if id(value) not in copies:
        copies[id(value)] = replace(value, data=bytes(value.data))
    return copies[id(value)]
