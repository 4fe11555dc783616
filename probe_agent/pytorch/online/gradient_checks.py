"""Sends a sample of whole backward calls beside their kernels, to have their formulas checked.

Every kernel can be right while the derivative that they compute is the wrong one. A formula does
not change, so each kind of call is taken ever more seldom: the 1st, the 4th, the 16th and so on.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from probe_agent.online.checker import Checker
from probe_agent.online.gaps import Unreadable
from probe_agent.online.scheduler import integer_in_signature
from probe_agent.pytorch import compat, devices
from probe_agent.pytorch.hooks import gradients
from probe_agent.pytorch.hooks.labels import Labels
from probe_agent.pytorch.hooks.threads import current
from probe_agent.pytorch.online.api_capture import as_run, backward_span, drops_out
from probe_agent.pytorch.online.downloads import DEVICE_TYPES
from probe_agent.pytorch.online.kernels import Kernels
from probe_agent.pytorch.online.pending_calls import keep_later, new_download
from probe_agent.pytorch.online.snapshot import Snapshot
from probe_agent.pytorch.online.whole_backward import WholeBackward
from probe_agent.pytorch.operators import Operator
from probe_proto import torch_apis
from probe_proto.call import Call, Site, Tensor, leaves
from probe_proto.torch_values import PLAIN_TYPES, storage_key, stored_bytes, tensors_in

# After so many calls of an API, its arguments are looked at only now and then. A prime number of
# calls apart, those looks reach every layer.
_FIRST_LOOKS, _CALLS_PER_LOOK = 64, 17
_SPACING = 4
_MOST_KINDS = 10_000
# The server runs the call about a dozen times in float64.
_MOST_ELEMENTS = 1 << 24
_MOST_HELD_BYTES = 256 << 20
_CHANGED = "the job reached its tensors through .data before backward, and may have changed them"
_NO_CALL: tuple[Any, Any, int] = (), {}, 0


class _Open(threading.local):
    call = _NO_CALL  # The arguments of the thread's API call, and the number of its first node.


class GradientChecks:
    """The choice and the capture of those calls. Any thread that computes calls it."""

    def __init__(
        self, checker: Checker, kernels: Kernels, labels: Labels, contain: gradients.Contain
    ) -> None:
        self._checker = checker
        self._kernels = kernels
        self._labels = labels
        self._contain = contain
        self._calls: Counter[str] = Counter()
        self._looks: Counter[Hashable] = Counter()
        self._next_look: dict[Hashable, int] = {}
        # The storages of each call that waits for its backward, and the bytes kept of it.
        self._waiting: WeakKeyDictionary[WholeBackward, tuple[set[Hashable], int]]
        self._waiting = WeakKeyDictionary()
        self._seconds = 0.0
        self._open = _Open()

    def enter(self, args: Any, kwargs: Any) -> None:
        self._open.call = args, kwargs, compat.next_node_number()

    def leave(self, returned: Sequence[object]) -> None:
        """End what `enter` began. `returned` holds the result, or nothing if the call raised."""
        (args, kwargs, first_node), self._open.call = self._open.call, _NO_CALL
        if returned and (api := current.thread.api) and compat.next_node_number() != first_node:
            self.offer(api, args, kwargs, returned[0], first_node)

    def offer(
        self, api: tuple[str, int], args: Any, kwargs: Any, result: object, first_node: int
    ) -> None:
        """Hear of an API call that has just made nodes for autograd."""
        calls = self._calls[api[0]] = self._calls[api[0]] + 1
        if calls <= _FIRST_LOOKS or not calls % _CALLS_PER_LOOK:
            self._timed(partial(self._consider, api, args, kwargs or {}, result, first_node))

    def note_data_access(self, tensor: torch.Tensor) -> None:
        """A write through `.data` changes what backward reads, as straight-through code intends."""
        if self._waiting:
            self._contain(partial(self._give_up_on, tensor))

    def _give_up_on(self, tensor: torch.Tensor) -> None:
        if _is_plain(tensor):
            key = storage_key(tensor)
            for backward, (storages, _) in self._all_waiting():
                if key in storages:
                    backward.give_up(_CHANGED)

    def _all_waiting(self) -> list[tuple[WholeBackward, tuple[set[Hashable], int]]]:
        """A loop over the dictionary itself raises if another thread changes it meanwhile."""
        alive = filter(None, (key() for key in self._waiting.keyrefs()))
        return [(backward, held) for backward in alive if (held := self._waiting.get(backward))]

    def _timed(self, action: Callable[[], None]) -> None:
        began = time.thread_time()
        self._checker.end_call()
        self._contain(action)
        self._seconds += time.thread_time() - began

    def _consider(
        self,
        api: tuple[str, int],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        result: object,
        first_node: int,
    ) -> None:
        name, values = api[0], list(leaves([args, list(kwargs.values())]))
        inputs, outputs = tensors_in(values), tensors_in(result)
        if not _is_checkable(name, inputs, outputs) or drops_out(name, args, kwargs):
            return
        place = self._labels.here()
        kind = name, "" if place.module else place.source, *kwargs, *map(_part_of_kind, values)
        if len(self._looks) >= _MOST_KINDS:
            self._looks, self._next_look = Counter(), {}
        looks = self._looks[kind] = self._looks[kind] + 1
        if looks < self._next_look.get(kind, 0):
            return
        size = sum(map(stored_bytes, inputs))
        held = sum(each for _, (_, each) in self._all_waiting())
        if held + size > _MOST_HELD_BYTES or not self._checker.affords_extra(self._seconds):
            return
        self._next_look[kind] = looks * _SPACING
        device_type = self._kernels.checked_device(inputs, kwargs, bool(place.module))
        if device_type is None or devices.obstacle(device_type):
            return
        if (span := backward_span(inputs, outputs, first_node)) is None:
            return
        site = Site(self._checker.step, f"{name}.{api[1]}", False, place.module, place.source)
        backward = WholeBackward(self._checker, Call(name, site), len(inputs), len(outputs), size)
        with suppress(Unreadable, devices.CannotWait):
            self._read_inputs(backward, site, name, args, kwargs, device_type)
            self._waiting[backward] = set(map(storage_key, [*inputs, *outputs])), size
            send = partial(self._send, backward)
            gradients.GradientWatch(span, gradients.Covered(), backward.read, send, self._timed)

    def _read_inputs(
        self,
        backward: WholeBackward,
        site: Site,
        name: str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        device_type: str,
    ) -> None:
        operator = Operator(name, name, "", True, False, False, frozenset())
        download = new_download(self._checker) if device_type in DEVICE_TYPES else None
        try:
            snapshot = Snapshot(operator, args, kwargs, device_type, set(), None, download)
        finally:
            if download is not None:
                download.mark()
        forward = as_run(compat.autocast_dtype(device_type), snapshot.inputs_only(site))
        keep = partial(backward.keep, forward)
        if download is None:
            keep()
        else:
            keep_later(self._checker, download, keep)

    def _send(
        self,
        backward: WholeBackward,
        incoming: Mapping[int, Tensor],
        outgoing: Mapping[int, Sequence[Tensor]],
    ) -> None:
        self._waiting.pop(backward, None)
        backward.send(incoming, outgoing, partial(replace, gradient_check=True))


def _is_checkable(name: str, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> bool:
    """Its inputs are read after the call, so it must not have written them."""
    tensors = [*inputs, *outputs]
    if compat.current_node() is not None or compat.in_functorch_transform():
        return False
    if not (outputs and torch_apis.is_whole(name) and all(map(_is_plain, tensors))):
        return False
    wanted = {id(tensor): tensor for tensor in inputs if tensor.requires_grad}.values()
    if len({(t.data_ptr(), t.shape, t.stride()) for t in wanted}) < len(wanted):
        return False  # The server takes two aliases for one, but only one may get a gradient.
    is_new = set(map(storage_key, inputs)).isdisjoint(map(storage_key, outputs))
    elements = sum(tensor.numel() for tensor in tensors)
    if "attention" in name and inputs[1:]:  # The server holds all its scores.
        elements += inputs[0].shape[:-1].numel() * max(inputs[1].shape[:-1], default=1)
    return is_new and elements <= _MOST_ELEMENTS


def _is_plain(tensor: torch.Tensor) -> bool:
    if type(tensor) not in PLAIN_TYPES or tensor.layout is not torch.strided:
        return False
    return not (tensor.is_nested or tensor.is_meta) and compat.has_storage(tensor)


def _part_of_kind(value: object) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.dtype, value.dim(), value.requires_grad
    if value is None or isinstance(value, bool | str | torch.dtype):
        return value
    return integer_in_signature(value) if isinstance(value, int) else type(value).__name__
