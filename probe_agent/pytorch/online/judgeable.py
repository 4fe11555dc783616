"""Passes on to be copied only what the server can judge.

Until a server has said what that is, every operator is taken to have a reference, and the sidecar
keeps back what turns out to have none.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from probe_agent.online.gaps import ReadFailed, Unreadable
from probe_agent.online.task import OnlineTask
from probe_agent.pytorch import devices
from probe_agent.pytorch.online.downloads import DEVICE_TYPES, Download
from probe_agent.pytorch.online.excerpt_reader import is_plain
from probe_agent.pytorch.online.excerpt_rules import INDEXING, RANDOM_FILLS
from probe_agent.pytorch.online.excerpts import ExcerptedCall
from probe_agent.pytorch.online.kernel_sender import After, Amend, KernelSender
from probe_agent.pytorch.online.pending_calls import new_download
from probe_agent.pytorch.online.row_gather import WrongGather
from probe_agent.pytorch.operators import Operator
from probe_proto.call import Call, Site
from probe_proto.capabilities import NO_REFERENCE, Capabilities
from probe_proto.torch_values import stored_bytes, tensors_in

_EXCERPTED = frozenset({*INDEXING, *RANDOM_FILLS})
_MOST_BYTES_PER_ELEMENT = 32  # A complex128, before and after.
# A write beside a view is an error with no reference too. So much is copied in order to see one.
_MOST_WATCHED_BYTES = 16 << 20


class _Taken(NamedTuple):
    """A kernel that is about to run, as `KernelSender.begin` takes it."""

    operator: Operator
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    site: Site
    device_type: str
    amend: Amend | None
    download: Download | None = None


class JudgeableCalls:
    """The step between a call's being taken and its being copied."""

    def __init__(self, task: OnlineTask, sender: KernelSender) -> None:
        self._task = task
        self._sender = sender
        self._trusts_gathers = True

    def begin(
        self,
        operator: Operator,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        site: Site,
        device_type: str,
        amend: Amend | None = None,
    ) -> After:
        """Take a kernel that is about to run."""
        taken = _Taken(operator, args, kwargs, site, device_type, amend)
        if operator.name.startswith(("npu.", "atb.")):
            taken = _as_the_kernel_reads(taken)
        capabilities = self._task.capabilities
        if operator.name in _EXCERPTED and (after := self._begin_excerpted(taken, capabilities)):
            return after
        if capabilities is not None and not operator.collective:
            if _exceeds(capabilities.call_bytes, taken):
                return self._begin_unread(
                    taken._replace(args=(), kwargs={}), capabilities.too_large
                )
            if not capabilities.has_reference(operator.name):
                return self._begin_unjudged(taken)
        return self._sender.begin(*taken)

    def _begin_unread(self, taken: _Taken, reason: str) -> After:
        """Take a call that goes without values. Its arguments are read only for a stray write."""
        after = self._sender.begin(*taken._replace(amend=partial(_unread, reason, taken.amend)))
        return lambda result: after(None)

    def _begin_unjudged(self, taken: _Taken) -> After:
        """Take a call with no reference. Only a view that it writes makes it worth reading."""
        given: dict[Any, Any] = {**dict(enumerate(taken.args)), **taken.kwargs}
        watched = {key: given[key] for key in taken.operator.written & given.keys()}
        watched = {key: value for key, value in watched.items() if _is_small_view(value)}
        if watched and not _exceeds(_MOST_WATCHED_BYTES, taken):
            return self._sender.begin(*taken)
        args = [watched.get(position) for position in range(len(taken.args))] if watched else ()
        kwargs = {key: value for key, value in watched.items() if isinstance(key, str)}
        return self._begin_unread(taken._replace(args=args, kwargs=kwargs), NO_REFERENCE)

    def _begin_excerpted(self, taken: _Taken, server: Capabilities | None) -> After | None:
        """Take a call on a part of a large tensor. Return None if it is not one."""
        if server is not None and not server.has_reference(taken.operator.name):
            return None
        most_bytes = math.inf if server is None else server.call_bytes
        lags = taken.device_type in DEVICE_TYPES
        download = partial(self._new_download, taken.device_type) if lags else None
        try:
            excerpted = ExcerptedCall.of(
                taken.operator, taken.args, taken.kwargs, download, self._trusts_gathers, most_bytes
            )
        except devices.CannotWait:
            return None
        except (MemoryError, RuntimeError) as error:
            return self._begin_unread(taken._replace(args=(), kwargs={}), self._note_failure(error))
        if excerpted is None:
            return None
        failures: list[str] = []
        amend = taken.amend  # A pending call must not keep the job's tensors.

        def complete(call: Call) -> Call:
            try:
                call = call if failures else excerpted.amend(call)
            except WrongGather as error:
                self._trusts_gathers = False
                failures.append(self._note_failure(error))
            if failures:
                return _unread(failures[0], amend, call)
            return amend(call) if amend else call

        def finish(result: object) -> None:
            try:
                result = excerpted.finish(result)
            except (Unreadable, MemoryError, RuntimeError) as error:
                failures.append(self._note_failure(error))
                result = None
            after(result)

        args, kwargs = excerpted.rest
        rest = taken._replace(args=args, kwargs=kwargs, amend=complete, download=excerpted.download)
        after = self._sender.begin(*rest)
        return finish

    def _new_download(self, device_type: str) -> Download:
        """Raises CannotWait."""
        devices.before_copies(device_type)
        return new_download(self._task)

    def _note_failure(self, error: Exception) -> str:
        """Return why a call comes without its values. Raises `error` if it is the job's."""
        if isinstance(error, Unreadable | devices.CannotWait):
            return str(error)
        self._task.note_unreadable(failure := ReadFailed(error))
        return str(failure)


def _as_the_kernel_reads(taken: _Taken) -> _Taken:
    """Leave out a workspace. ATB reads the host's tensors at once, even those in pinned memory."""
    if "workspace" in taken.kwargs:
        taken = taken._replace(kwargs={**taken.kwargs, "workspace": None})
    if taken.operator.name.startswith("atb.") and taken.device_type != "cpu":
        copies = (x.clone() if isinstance(x, torch.Tensor) and x.is_cpu else x for x in taken.args)
        taken = taken._replace(args=tuple(copies))
    return taken


def _unread(reason: str, amend: Amend | None, call: Call) -> Call:
    call = replace(call, args=(), kwargs={}, result=None, writes={}, unreadable=reason)
    return amend(call) if amend else call


def _is_small_view(argument: object) -> bool:
    tensors = tensors_in(argument)
    return (
        all(map(is_plain, tensors))
        and sum(tensor.nbytes for tensor in tensors) <= _MOST_WATCHED_BYTES
        and any(tensor.nbytes < tensor.untyped_storage().nbytes() for tensor in tensors)
    )


def _exceeds(limit: int, taken: _Taken) -> bool:
    """Tell whether the arguments alone would make a payload of over `limit` bytes."""
    operator, args, kwargs, elements = taken.operator, taken.args, taken.kwargs, 0
    for value in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(value, torch.Tensor):
            elements += value.numel()
        elif type(value) is list and value and isinstance(value[-1], torch.Tensor):
            elements += sum([item.numel() for item in value if isinstance(item, torch.Tensor)])
    if elements * _MOST_BYTES_PER_ELEMENT <= limit:
        return False
    sizes = {}
    for key, value in (*enumerate(args), *kwargs.items()):
        for tensor in filter(is_plain, tensors_in(value)):
            view = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
            sizes[view, False] = sizes[view, key in operator.written] = stored_bytes(tensor)
    return sum(sizes.values()) > limit
