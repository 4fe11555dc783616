"""Decides what becomes of each kernel call."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from probe_agent.online.gaps import Unreadable
from probe_agent.online.scheduler import integer_in_signature
from probe_agent.online.task import OnlineTask
from probe_agent.pytorch import compat, devices, distributed
from probe_agent.pytorch.hooks.labels import Labels
from probe_agent.pytorch.hooks.mode_stacks import DISPATCH_MODES
from probe_agent.pytorch.hooks.threads import current
from probe_agent.pytorch.online.api_capture import ApiCapture, Finish
from probe_agent.pytorch.online.collectives.capture import Collectives
from probe_agent.pytorch.online.gate import ON_HOST
from probe_agent.pytorch.online.judgeable import JudgeableCalls
from probe_agent.pytorch.online.kernel_sender import KernelSender
from probe_agent.pytorch.online.outside_kernels.calls import UNNAMED
from probe_agent.pytorch.online.races import Race, Races
from probe_agent.pytorch.online.reruns import Reruns
from probe_agent.pytorch.operators import Operator
from probe_proto.call import Call, Fate, Site, leaves
from probe_proto.torch_values import tensors_in

_CALLS_PER_JOIN = 64
_WITHOUT_VALUES = ("FakeTensor", "FunctionalTensor")


class Kernels:
    """The decision on each kernel call. `Capture` calls it from inside the dispatch mode."""

    def __init__(
        self, task: OnlineTask, labels: Labels, join: Callable[[], bool], apis: ApiCapture | None
    ) -> None:
        """`join` is called when the process computes, and returns whether to go on."""
        self.remember: Callable[[int], object] | None = None  # The gate's.
        self.races = Races()
        self.collectives: Collectives | None = None
        self.seen = 0  # Computing calls on the device that is checked.
        self._task = task
        self._labels = labels
        self._join = join
        self._apis = apis
        self._has_accelerator: bool | None = None
        self._used_accelerator = self._trains_on_host = False
        self.sender = KernelSender(task)
        self._judgeable = JudgeableCalls(task, self.sender)
        self._reruns = Reruns(task, self.sender)
        self._calls = 0
        self._joined_in_group: bool | None = None

    def before(
        self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Callable[[object], None] | None:
        """Return what to call with the kernel's result, if anything."""
        if not operator.computes:
            self._task.count(Fate.NOT_COMPUTING)
            return None
        values = _flat(args, kwargs)
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        device_type = _device_type(tensors, kwargs)
        # Only PyTorch's own tracing modes lie below ours.
        if device_type == "meta" or DISPATCH_MODES.length():
            self._task.count(Fate.NOT_COMPUTING)
            return None
        if not self._joined():
            return None
        api, backward, place = self._labels.kernel(operator.api)
        site = Site(self._task.step, api, backward, place.module, place.source)
        if self.collectives is not None and self.collectives.takes(operator, args, kwargs):
            self.sender.note_call(operator, args, tensors, device_type)
            return self.collectives.begin_kernel(operator, site)
        if not self._checks(device_type, tensors, backward or bool(place.module)):
            if self.remember is not None and self._used_accelerator:
                self.remember(ON_HOST)
            self._task.count(Fate.ON_HOST)
            return None
        self.seen += 1
        self.sender.note_call(operator, args, tensors, device_type)
        if self._apis is not None and not operator.name.startswith("custom."):
            with suppress(Unreadable):
                take = partial(self._take_whole, site, place.modules, device_type)
                if self._apis.absorbs(operator, args, kwargs, take):
                    return None
        signature = partial(_signature, operator, values)
        if operator.gap:
            self._task.note_unseen(operator.gap)
            if self._task.decide(site, place.modules, signature, operator.name):
                self._task.send(Call(operator.name, site, unreadable=UNNAMED))
            return None
        # The sender must see each copy that goes on in the background.
        remember = (
            None if operator.name == "aten.copy_.default" and any(args[2:]) else self.remember
        )
        if not self._task.decide(site, place.modules, signature, operator.name, remember):
            return None
        if current.thread.has_modes:
            self.races.note_thread()
        race = self.races.begin_call(operator, args, kwargs) if self.races.are_possible else None
        amend = race.amend if race else None
        send = self._judgeable.begin(operator, args, kwargs, site, device_type, amend)
        send = self._reruns.follow(send, operator, args, kwargs, site, device_type)
        return partial(self._send_beside_threads, race, site, send) if race else send

    def takes_on_host(self, operator: Operator) -> bool:
        """Whether a call on the host's tensors needs no more of `before` than its label."""
        task = self._task
        if not task.checks_all or (task.scrutinises and operator.name in task.scrutiny.operators):
            return False
        return self._joined() and self._checks("cpu", (), False)

    def checked_device(
        self, tensors: Sequence[torch.Tensor], kwargs: Mapping[str, Any], in_model: bool
    ) -> str | None:
        """Return where a call outside the kernel hook runs, if such calls are checked."""
        device_type = _device_type(tensors, kwargs)
        if (
            device_type != "meta"
            and (self._joined() or self._task.streams)  # New compiled code needs no window.
            and self._checks(device_type, tensors, in_model)
        ):
            return device_type
        return None

    def take_replaced(
        self,
        api: str,
        operator: Operator,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Finish | None:
        """Take a call of the job's own function in place of an API, if it is chosen."""
        place = self._labels.here()
        device_type = self.checked_device(
            tensors_in(args, *kwargs.values()), {}, bool(place.module)
        )
        if device_type is None:
            return None
        site = Site(self._task.step, api, False, place.module, place.source)
        with suppress(Unreadable):
            return self._take_whole(site, place.modules, device_type, operator, args, kwargs)
        return None

    def _send_beside_threads(
        self, race: Race, site: Site, send: Callable[[object], None], result: object
    ) -> None:
        """Another thread may have ended the step or the stream while the kernel ran."""
        try:
            with self._task.ordering:
                if not self._task.finished:
                    site.step = self._task.step
                    send(result)
        finally:
            self.races.end_call(race)

    def _joined(self) -> bool:
        """Join, though seldom: finding the rank is slow, and mostly a new group changes it."""
        self._calls += 1
        grouped = distributed.has_group()
        if grouped != self._joined_in_group or self._calls % _CALLS_PER_JOIN == 0:
            self._joined_in_group = grouped if self._join() else None
        return self._joined_in_group is not None

    def _take_whole(
        self,
        site: Site,
        modules: Sequence[str],
        device_type: str,
        operator: Operator,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Finish | None:
        """Return None for a call that is not chosen. Raises Unreadable."""
        signature = partial(_signature, operator, _flat(args, kwargs))
        if not self._task.decide(site, modules, signature, operator.name):
            return None
        return self.sender.begin_whole(operator, args, kwargs, site, device_type)

    def _checks(self, device_type: str, tensors: Sequence[torch.Tensor], in_model: bool) -> bool:
        """Whether to check it. The CPU's kernels count only in a job that uses no accelerator."""
        if device_type != "cpu":
            self._used_accelerator = True
            return True
        if self._has_accelerator is None:
            self._has_accelerator = devices.has_accelerator()
        if (
            in_model
            and not self._trains_on_host
            and any(tensor.requires_grad for tensor in tensors)
        ):
            self._trains_on_host = True
        return not self._used_accelerator and (self._trains_on_host or not self._has_accelerator)


def _flat(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    values: list[Any] = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, (list, tuple)):
            values.extend(leaves(value))
        else:
            values.append(value)
    return values


def _device_type(tensors: Sequence[torch.Tensor], kwargs: Mapping[str, Any]) -> str:
    """Return where a call runs: "meta" for one on tensors that have no values."""
    types = set()
    for tensor in tensors:
        if type(tensor).__name__ in _WITHOUT_VALUES:
            return "meta"
        if not tensor.is_cpu:
            types.add(tensor.device.type)
    if isinstance(place := kwargs.get("device"), compat.Device) and place.type != "cpu":
        types.add(place.type)
    if not types:
        return "cpu"
    return "meta" if "meta" in types else min(types)


def _signature(operator: Operator, values: Sequence[Any]) -> Hashable:
    parts: list[Hashable] = []
    for value in values:
        if isinstance(value, torch.Tensor):
            parts += value.dtype, value.is_cpu or value.device
            if value.layout is torch.strided and not value.is_nested:
                parts += value.shape, value.stride()
            if not operator.schema:
                parts.append(value.requires_grad and torch.is_grad_enabled())
        elif value is None or isinstance(value, (bool, str, torch.dtype)):
            parts.append(value)
        elif isinstance(value, int):
            parts.append(integer_in_signature(value))
    return tuple(parts)
