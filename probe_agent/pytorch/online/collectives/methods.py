"""Patches what waits for a collective, or launches one, and is a method rather than an operator."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from probe_agent.pytorch import compat
from probe_agent.pytorch.online.collectives import c10d
from probe_agent.pytorch.online.collectives.series import Group
from probe_agent.pytorch.online.collectives.transfers import FROM_ANY_RANK
from probe_agent.pytorch.online.gate import IN_FLIGHT
from probe_agent.runtime.patches import Function, Patch

if TYPE_CHECKING:
    from probe_agent.pytorch.online.collectives.launches import Launches


class Methods:
    """Each patch tells `Launches`, or its observer, and leaves the job's call as it is."""

    def __init__(self, seen: "Launches") -> None:
        self._seen = seen
        self._backends: dict[int, Group | None] = {}
        self._patched: set[type] = set()

    def patch(self) -> None:
        work, group = c10d.work_class(), c10d.group_class()
        for name in c10d.WAITS:
            Patch(work, name, self._patched_wait).apply()
        after = [
            (work, "is_completed", self._after_query),
            (work, "get_future", self._after_future),
            (work, c10d.SOURCE_RANK, self._after_source),
            (group, c10d.START_COALESCING, self._after_start),
            (group, c10d.END_COALESCING, self._after_end),
            (group, c10d.GET_BACKEND, self._after_backend),
            (torch.distributed, c10d.BROADCAST_COALESCED, self._after_broadcasts),
        ]
        for owner, name, action in after:
            Patch(owner, name, partial(self._followed_by, action)).apply()

    def _patched_wait(self, original: Function) -> Function:
        attention = self._seen.attention

        def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
            if compat.is_compiling() or not attention[IN_FLIGHT]:
                return original(work, *args, **kwargs)
            return self._seen.wait(work, None, partial(original, work, *args, **kwargs))

        return wait

    def _followed_by(self, action: Callable[[Any, Any], Any], original: Function) -> Function:
        """`action` takes the first argument and the result, and may return another result."""

        def call(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if compat.is_compiling():
                return result
            other = self._seen.contain(action, args[0] if args else None, result)
            return result if other is None else other

        return call

    def _after_query(self, work: Any, is_completed: bool) -> None:
        if is_completed:
            self._seen.wait(work, None, lambda: True)

    def _after_future(self, work: Any, future: Any) -> Any:
        if self._seen.attention[IN_FLIGHT] and self._seen.observer is not None:
            return self._seen.observer.waits.future_of(work, future)
        return None

    def _after_source(self, work: Any, source: int) -> None:
        """Count a receive from any rank, now that its sender is known."""
        thread = self._seen.thread
        if (receive := thread.from_any_rank) is not None:
            thread.from_any_rank, (group, args) = None, receive
            self._seen.launch(FROM_ANY_RANK, lambda: (group, (*args, source)), lambda: None, False)

    def _after_start(self, native: Any, _: None) -> None:
        self._seen.coalescing.add(self._seen.group(native))

    def _after_end(self, native: Any, work: Any) -> None:
        self._seen.coalescing.discard(group := self._seen.group(native))
        if group is not None and self._seen.observer is not None:
            self._seen.observer.waits.end_coalescing(group, work)

    def _after_broadcasts(self, *_: object) -> None:
        if self._seen.attention[IN_FLIGHT] and self._seen.observer is not None:
            self._seen.observer.waits.end_broadcasts()

    def _after_backend(self, native: Any, backend: Any) -> None:
        if (cls := type(backend)).__name__ == c10d.HCCL_BACKEND:
            self._backends[id(backend)] = self._seen.group(native)
            if cls not in self._patched:
                self._patched.add(cls)
                self._seen.fused.put_kernels()  # A job needs the backend to name a communicator.
                for method, way in c10d.HCCL_METHODS.items():
                    Patch(cls, method, partial(self._launching_method, *way)).apply()

    def _launching_method(self, name: str, arrange: Function, original: Function) -> Function:
        def method(backend: Any, *args: Any, **kwargs: Any) -> Any:
            def find() -> tuple[Group | None, Sequence[Any]]:
                with suppress(IndexError, AttributeError):  # It has another form than torch_npu's.
                    if not kwargs and isinstance(args[0], (list, torch.Tensor)):
                        return self._backends.get(id(backend)), arrange(args)
                return None, ()

            return self._seen.launch(name, find, partial(original, backend, *args, **kwargs))

        return method
