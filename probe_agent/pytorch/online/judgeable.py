"""Passes on to be copied only what the server can judge.

Until a server has said what that is, every operator is taken to have a reference, and the sidecar
keeps back what turns out to have none.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from probe_agent.online.gaps import ReadFailed, Unreadable
from probe_agent.online.task import OnlineTask
from probe_agent.pytorch import devices
from probe_agent.pytorch.online.excerpt_reader import is_plain
from probe_agent.pytorch.online.excerpt_rules import INDEXING, RANDOM_FILLS
from probe_agent.pytorch.online.excerpts import ExcerptedCall
from probe_agent.pytorch.online.kernel_sender import After, Amend, KernelSender
from probe_agent.pytorch.operators import Operator
from probe_proto.call import Call, Site
from probe_proto.capabilities import NO_REFERENCE, Capabilities
from probe_proto.torch_values import stored_bytes, tensors_in

_EXCERPTED = frozenset({*INDEXING, *RANDOM_FILLS})
_MOST_BYTES_PER_ELEMENT = 32  # A complex128, before and after.
# A write beside a view is an error with no reference too. So much is copied in order to see one.
_MOST_WATCHED_BYTES = 16 << 20


class JudgeableCalls:
    """The step between a call's being taken and its being copied."""

    def __init__(self, task: OnlineTask, sender: KernelSender) -> None:
        self._task = task
        self._sender = sender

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
        if operator.name in _EXCERPTED and (
            after := self._begin_excerpted(operator, args, kwargs, site, device_type, amend)
        ):
            return after
        if (capabilities := self._capabilities()) is not None and not operator.collective:
            if _exceeds(capabilities.call_bytes, operator, args, kwargs):
                marked = partial(_unread, capabilities.too_large, amend)
                return _without_result(
                    self._sender.begin(operator, (), {}, site, device_type, marked)
                )
            if not capabilities.has_reference(operator.name):
                return self._begin_unjudged(operator, args, kwargs, site, device_type, amend)
        return self._sender.begin(operator, args, kwargs, site, device_type, amend)

    def _capabilities(self) -> Capabilities | None:
        sidecar = self._task.sidecar
        return None if sidecar is None else sidecar.findings.capabilities

    def _begin_unjudged(
        self,
        operator: Operator,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        site: Site,
        device_type: str,
        amend: Amend | None,
    ) -> After:
        """Take a call with no reference. Only a view that it writes makes it worth reading."""
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        watched = {key: given[key] for key in operator.written & given.keys()}
        watched = {key: value for key, value in watched.items() if _is_small_view(value)}
        if watched and not _exceeds(_MOST_WATCHED_BYTES, operator, args, kwargs):
            return self._sender.begin(operator, args, kwargs, site, device_type, amend)
        args = [watched.get(position) for position in range(len(args))] if watched else ()
        kwargs = {key: value for key, value in watched.items() if isinstance(key, str)}
        marked = partial(_unread, NO_REFERENCE, amend)
        return _without_result(
            self._sender.begin(operator, args, kwargs, site, device_type, marked)
        )

    def _begin_excerpted(
        self,
        operator: Operator,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        site: Site,
        device_type: str,
        amend: Amend | None,
    ) -> After | None:
        """Take a call on a part of a large tensor. Return None if it is not one."""
        try:
            if (excerpted := ExcerptedCall.of(operator, args, kwargs)) is None:
                return None
        except devices.CannotWait:
            return None
        except (MemoryError, RuntimeError) as error:
            marked = partial(_unread, self._note_failure(error), amend)
            return _without_result(self._sender.begin(operator, (), {}, site, device_type, marked))
        failures: list[str] = []

        def complete(call: Call) -> Call:
            if failures:
                return _unread(failures[0], amend, call)
            return amend(excerpted.amend(call)) if amend else excerpted.amend(call)

        def finish(result: object) -> None:
            try:
                result = excerpted.finish(result)
            except (Unreadable, MemoryError, RuntimeError) as error:
                failures.append(self._note_failure(error))
                result = None
            after(result)

        after = self._sender.begin(operator, excerpted.args, kwargs, site, device_type, complete)
        return finish

    def _note_failure(self, error: Exception) -> str:
        """Return why a call comes without its values. Raises `error` if it is the job's."""
        if isinstance(error, Unreadable | devices.CannotWait):
            return str(error)
        self._task.note_unreadable(failure := ReadFailed(error))
        return str(failure)


def _unread(reason: str, amend: Amend | None, call: Call) -> Call:
    call = replace(call, args=(), kwargs={}, result=None, writes={}, unreadable=reason)
    return amend(call) if amend else call


def _without_result(after: After) -> After:
    return lambda result: after(None)


def _is_small_view(argument: object) -> bool:
    tensors = tensors_in(argument)
    return (
        all(map(is_plain, tensors))
        and sum(tensor.nbytes for tensor in tensors) <= _MOST_WATCHED_BYTES
        and any(tensor.nbytes < tensor.untyped_storage().nbytes() for tensor in tensors)
    )


def _exceeds(
    limit: int, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> bool:
    """Tell whether the arguments alone would make a payload of over `limit` bytes."""
    elements = 0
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
