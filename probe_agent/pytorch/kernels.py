"""Decides what becomes of each kernel call, and sends those that are taken."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch

from probe_agent.checker import Checker
from probe_agent.interruptions import pass_on_if_the_jobs
from probe_agent.pytorch import devices
from probe_agent.pytorch.guard_band import storage_key
from probe_agent.pytorch.labels import Labels
from probe_agent.pytorch.operators import Operator
from probe_agent.pytorch.snapshot import Snapshot, Unreadable
from probe_agent.pytorch.whole_calls import Finish, WholeCalls
from probe_proto.call import Call, Fate, Site, leaves

_MAX_BUSY_STORAGES = 100_000
_SMALL_INTEGER = 16


class Kernels:
    def __init__(
        self, checker: Checker, labels: Labels, join: Callable[[], bool], whole: WholeCalls | None
    ) -> None:
        """`join` is called when the process computes, and returns whether to go on."""
        self._checker = checker
        self._labels = labels
        self._join = join
        self._whole = whole
        self._has_accelerator: bool | None = None
        self._used_accelerator = self._trains_on_host = False
        self._busy_storages: set[Hashable] = set()

    def before(
        self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Callable[[object], None] | None:
        """Return what to call with the kernel's result, if anything."""
        values = list(leaves([args, list(kwargs.values())])) if operator.computes else []
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        device_type = _device_type(tensors, kwargs)
        if not operator.computes or device_type == "meta":
            self._checker.count(Fate.NOT_COMPUTING)
            return None
        if not self._join():
            return None
        api, backward, place = self._labels.kernel(operator.api)
        if not self._checks(device_type, tensors, backward or bool(place.module)):
            self._checker.count(Fate.ON_HOST)
            return None
        if _writes_in_background(operator, args, device_type):
            self._note_busy(tensors)
        site = Site(self._checker.step, api, backward, place.module, place.source)
        take = partial(self._take, site, place.modules, device_type)
        if self._whole is not None and not operator.name.startswith("custom."):
            with suppress(Unreadable):
                if self._whole.absorbs(operator, args, kwargs, take):
                    return None
        try:
            finish = take(operator, args, kwargs)
        except Unreadable as error:
            unread = _unreadable(operator, site, error)
            return lambda result: self._checker.send(unread)
        return finish and (lambda result: self._checker.send(finish(result)))

    def _take(
        self,
        site: Site,
        modules: Sequence[str],
        device_type: str,
        operator: Operator,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Finish | None:
        """Return None for a call that is not chosen. Raises Unreadable."""
        signature = partial(_signature, operator, args, kwargs)
        if not self._checker.decide(site, modules, signature, operator.name):
            return None
        if operator.collective:
            raise Unreadable("a collective cannot be replayed from one rank's data")
        if devices.is_recording_graph(device_type):
            raise Unreadable("the call was only recorded into a device graph")
        with _reading():
            snapshot = Snapshot(operator, args, kwargs, device_type, self._busy_storages)

        def finish(result: object) -> Call:
            try:
                with _reading():
                    return snapshot.finish(site, result)
            except Unreadable as error:
                return _unreadable(operator, site, error)

        return finish

    def _checks(self, device_type: str, tensors: Sequence[torch.Tensor], in_model: bool) -> bool:
        """The CPU's kernels count only in a job that has no accelerator, or does not use it."""
        if device_type != "cpu":
            self._used_accelerator = True
            return True
        if self._has_accelerator is None:
            self._has_accelerator = devices.has_accelerator()
        if in_model and any(tensor.requires_grad for tensor in tensors):
            self._trains_on_host = True
        return not self._used_accelerator and (self._trains_on_host or not self._has_accelerator)

    def _note_busy(self, tensors: Sequence[torch.Tensor]) -> None:
        if len(self._busy_storages) > _MAX_BUSY_STORAGES:
            self._busy_storages.clear()
        self._busy_storages.update(storage_key(t) for t in tensors if t.layout == torch.strided)


def _writes_in_background(operator: Operator, args: Sequence[Any], device_type: str) -> bool:
    non_blocking = operator.name == "aten.copy_.default" and any(args[2:])
    on_side_stream = bool(operator.written) and devices.on_side_stream(device_type)
    return operator.collective or non_blocking or on_side_stream


def _device_type(tensors: Sequence[torch.Tensor], kwargs: Mapping[str, Any]) -> str:
    """Return where a call runs: "meta" for one on tensors that have no values."""
    if torch._C._len_torch_dispatch_stack() or any(_is_fake(tensor) for tensor in tensors):
        return "meta"  # Only PyTorch's own tracing modes lie below ours.
    places = [tensor.device for tensor in tensors] + [kwargs.get("device")]
    types = {place.type for place in places if place is not None} - {"cpu"}
    return "meta" if "meta" in types else min(types, default="cpu")


def _is_fake(tensor: torch.Tensor) -> bool:
    return type(tensor).__name__ in ("FakeTensor", "FunctionalTensor")


def _signature(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Hashable:
    """A small integer is a dimension, a stride or a mode. Other numbers do not pick the kernel."""
    parts: list[Hashable] = []
    for value in leaves([args, list(kwargs.values())]):
        if isinstance(value, torch.Tensor):
            parts.append(not operator.schema and value.requires_grad and torch.is_grad_enabled())
            plain = value.layout == torch.strided and not value.is_nested
            parts.append((value.dtype, value.device, plain and (value.shape, value.stride())))
        elif isinstance(value, bool | str | torch.dtype | None):
            parts.append(value)
        elif isinstance(value, int):  # As text, because -1 and -2 have the same hash.
            parts.append(str(value) if abs(value) <= _SMALL_INTEGER else "large")
    return tuple(parts)


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        pass_on_if_the_jobs(error)
        raise Unreadable(f"reading it failed: {error!r}") from None


def _unreadable(operator: Operator, site: Site, error: Unreadable) -> Call:
    return Call(operator.name, site, operator.schema, unreadable=str(error)[:500])
