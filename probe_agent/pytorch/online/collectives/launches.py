"""Sees each launch of a collective and each wait for one, on any thread and under no mode.

Its kernels, and the patches of `methods`, stay for the life of the process. Another thread may be
inside one at any time, and the counts must go on, or a later check could not tell which calls
belong together. Whatever happens in the observer, the job's call runs exactly once.
"""

import threading
import time
import weakref
from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import torch

from probe_agent.pytorch import compat
from probe_agent.pytorch.online import gate_build
from probe_agent.pytorch.online.collectives import c10d
from probe_agent.pytorch.online.collectives.fused_launches import FusedCall, FusedLaunches
from probe_agent.pytorch.online.collectives.methods import Methods
from probe_agent.pytorch.online.collectives.series import Group, Series
from probe_agent.pytorch.online.collectives.transfers import (
    COLLECTIVES,
    FROM_ANY_RANK,
    MESSAGES,
    Transfer,
)
from probe_agent.pytorch.online.gate import HEARS_ALL, IN_FLIGHT, Gate
from probe_agent.runtime.job_errors import pass_on_if_the_jobs
from probe_agent.runtime.patches import Function
from probe_proto import fused_communication

_BARRIER = "c10d.barrier"
ALL_REDUCES = ("c10d.allreduce_", "c10d.allreduce_coalesced_")
_ARGUMENTS_WITHOUT_SOURCE = 3
_SECONDS_PER_LOOK = 10.0  # For a gate that has been built meanwhile.
_META = compat.DispatchKey.Meta


class Turn(NamedTuple):
    """A collective, or one message, with its place in its series."""

    operator: str
    group: Group
    series: Series
    number: int
    transfer: Callable[[], Transfer]  # Raises Unreadable.


class WaitObserver(Protocol):
    def waiting(self, work: Any, tensor: torch.Tensor | None) -> Callable[[bool], None] | None:
        """Return what to call after a wait for one of the two, with whether that succeeded."""

    def future_of(self, work: Any, future: Any) -> Any: ...
    def end_coalescing(self, group: Group, work: Any) -> None: ...
    def end_broadcasts(self) -> None: ...


class Observer(Protocol):
    @property
    def waits(self) -> WaitObserver: ...
    def is_on(self) -> bool: ...
    def before_launch(self, turns: Sequence[Turn]) -> Callable[[Any, bool], None] | None:
        """Return what to call with the `Work`, and whether the launch is still to come."""

    def after_fused(self, turn: Turn, call: FusedCall) -> None: ...
    def fail(self, error: BaseException) -> None: ...


class _Thread(threading.local):
    launches = 0
    # The group and the arguments of a blocking receive whose sender is not known yet.
    from_any_rank: tuple[Group, Sequence[Any]] | None = None
    in_backend = 0  # How deep it is in a launch that we have seen.


class Launches:
    """A process has one, which `launches` returns."""

    def __init__(self) -> None:
        self.observer: Observer | None = None
        self.attention = array("q", [0, 0, 0])
        self.thread = _Thread()
        self._uses: Counter[str] = Counter()
        self._groups: dict[int, Group] = {}  # By the id of the process group.
        self.coalescing: set[Group | None] = set()
        self._libraries: list[torch.library.Library] = []
        self._overloads: dict[str, Any] = {}
        self._gate: Gate | None = None
        self._threads: set[int] = set()
        self.fused = FusedLaunches(partial(self.contain, self._after_fused))
        for group in c10d.groups():
            self.group(group, c10d.count_so_far(group))
        if self._groups:
            self.fused.put_kernels()
        for name in (*COLLECTIVES, *MESSAGES, _BARRIER, c10d.WAIT_TENSOR):
            if not name.startswith("npu_"):
                self._put_kernel(name)
        Methods(self).patch()
        self._find_gate()

    @property
    def groups(self) -> list[Group]:
        return list(self._groups.values())

    @property
    def all_series(self) -> list[Series]:
        return [series for group in self.groups for series in group.all_series]

    def group(self, native: Any, before: int | None = None) -> Group | None:
        """Return ours for a `ProcessGroup`, or None if its members are not known."""
        if (key := id(native)) not in self._groups:
            if not (ranks := c10d.ranks_of(native)):
                return None
            group = Group(native.group_name, ranks, native.rank(), self._uses, before)
            self._groups[key] = group
            weakref.finalize(native, self._groups.pop, key, None).atexit = False
        return self._groups[key]

    def _put_kernel(self, name: str) -> None:
        overload = c10d.overload_of(name)
        if overload is None or compat.has_kernel_for_key(overload.name(), c10d.KEY):
            return
        make = self._waiting_kernel if name == c10d.WAIT_TENSOR else self._launching_kernel
        self._libraries.append(library := torch.library.Library(overload.namespace, "IMPL"))
        library.impl(overload, make(name, overload), c10d.KEY, with_keyset=True)
        self._overloads[name] = overload

    def _launching_kernel(self, name: str, overload: Any) -> Function:
        redispatch, unbox = c10d.redispatcher(overload), c10d.group_class().unbox
        group_at = c10d.position_of(overload, "process_group")
        async_at = c10d.position_of(overload, "async_op")
        may_be_quiet, attention, groups = name in COLLECTIVES, self.attention, self._groups

        def kernel(keys: Any, *args: Any) -> Any:
            if keys.has(_META):  # A compiler runs it, and need not on each rank.
                return redispatch(keys, *args)
            if (
                may_be_quiet and not attention[HEARS_ALL] and self._gate is None
            ):  # As the gate does.
                group = groups.get(id(unbox(args[group_at])))
                if group is not None and (series := group.collectives()).is_quiet:
                    result = redispatch(keys, *args)
                    series.add(1, _summed(name, args))
                    return result
            is_async = not 0 <= async_at < len(args) or args[async_at]
            run = partial(redispatch, keys, *args)
            return self.launch(
                name, lambda: (self.group(unbox(args[group_at])), args), run, is_async
            )

        return kernel

    def _waiting_kernel(self, name: str, overload: Any) -> Function:
        redispatch = c10d.redispatcher(overload)
        return lambda keys, tensor: self.wait(None, tensor, partial(redispatch, keys, tensor))

    def launch(
        self,
        name: str,
        find: Callable[[], tuple[Group | None, Sequence[Any]]],
        run: Callable[[], Any],
        is_async: bool = True,
    ) -> Any:
        thread, turns = self.thread, list[Turn]()
        after = self.contain(self._before_launch, name, find, turns)
        thread.in_backend += 1
        try:
            result = run()
        except Exception:  # Mostly its arguments were refused, and no other rank has heard of it.
            for turn in turns:
                turn.series.add(-1)
            raise
        finally:
            thread.in_backend -= 1
        if after is not None:
            self.contain(self._after_launch, after, turns[0].group, result, is_async)
        return result

    def _before_launch(
        self, name: str, find: Callable[[], tuple[Group | None, Sequence[Any]]], turns: list[Turn]
    ) -> Callable[[Any, bool], None] | None:
        """Count the call, and add its turns to the list."""
        with compat.DisableTorchFunction():
            group, args = find()
            if group is None:
                return None
            turns[:], is_quiet = self._count(name, group, args)
            self.thread.launches += 1
            return None if is_quiet else self._announce(turns)

    def _after_launch(
        self, after: Callable[[Any, bool], None], group: Group, result: Any, is_async: bool
    ) -> None:
        work = c10d.work_in(result)
        after(work, group in self.coalescing or (work is None and is_async))

    def _announce(self, turns: Sequence[Turn]) -> Callable[[Any, bool], None] | None:
        if (observer := self.observer) is not None and observer.is_on():
            return observer.before_launch(turns)
        for turn in turns:
            turn.series.rest()
        return None

    def _count(self, name: str, group: Group, args: Sequence[Any]) -> tuple[list[Turn], bool]:
        """Return the call's turns, and whether nobody need hear of them."""
        if name == FROM_ANY_RANK and len(args) == _ARGUMENTS_WITHOUT_SOURCE:
            self.thread.from_any_rank = (group, args) if c10d.in_recv() else None
            if self.thread.from_any_rank:
                return [], True
        if name in MESSAGES:
            found = [(group.channel(each), each.transfer) for each in MESSAGES[name](args)]
        elif name == _BARRIER:
            group.collectives().add(1)
            return [], True
        else:
            found = [(group.collectives(), partial(COLLECTIVES[name], group.place, args))]
        summed = _summed(name, args)
        is_quiet = all(series.is_quiet for series, _ in found) and not self.attention[HEARS_ALL]
        turns = [Turn(name, group, each, each.add(1, summed), make) for each, make in found]
        if self._gate is None:
            self._look_for_gate()
        elif name in self._overloads and not found[0][0].obstacle:
            self._gate.count_in(found[0][0].words)
        return turns, is_quiet

    def _after_fused(self, call: FusedCall) -> None:
        with compat.DisableTorchFunction():
            native = self.fused.group_of(call)
            if native is None or (group := self.group(native)) is None:
                return
            self.thread.launches += 1
            series = group.collectives(fused_communication.KIND)
            is_quiet = series.is_quiet and not self.attention[HEARS_ALL]
            turn = Turn(call.operator, group, series, series.add(1), call.transfer)
            if is_quiet:
                return
            if (observer := self.observer) is not None and observer.is_on():
                observer.after_fused(turn, call)
            else:
                series.rest()

    def wait(self, work: Any, tensor: torch.Tensor | None, run: Callable[[], Any]) -> Any:
        if not self.attention[IN_FLIGHT] or (observer := self.observer) is None:
            return run()
        after, result = self.contain(observer.waits.waiting, work, tensor), False
        try:
            result = run()
            return result
        finally:
            if after is not None:
                self.contain(after, result is not False)

    def contain(self, action: Callable[..., Any], *args: Any) -> Any:
        """Run code of ours, so that the job sees neither its errors nor, in Dynamo, its frames."""
        try:
            if compat.in_compiled_function():
                return _without_dynamo()(action, args)
            return action(*args)
        except Exception as error:
            pass_on_if_the_jobs(error)
            if self.observer is not None:
                self.observer.fail(error)
            return None

    # The gate counts without Python.

    def _look_for_gate(self) -> None:
        """A kernel cannot be replaced while another thread may be calling it."""
        if compat.current_graph_task() == -1:
            self._threads.add(threading.get_ident())
            if time.monotonic() > self._look_at and len(self._threads) == 1:
                self._find_gate()

    def _find_gate(self) -> None:
        self._look_at = time.monotonic() + _SECONDS_PER_LOOK
        if (gate := gate_build.find()) is not None:
            gate.attend_to(self.attention)
            for name, overload in self._overloads.items():
                if name not in (FROM_ANY_RANK, _BARRIER):
                    group_at = c10d.position_of(overload, "process_group")
                    gate.add_collective(overload, group_at, name in MESSAGES, name in ALL_REDUCES)
            self._gate = gate


@cache
def _without_dynamo() -> Function:
    function: Function = compat.disable_dynamo(lambda action, args: action(*args))
    return function


def _summed(name: str, args: Sequence[Any]) -> int:
    if name not in ALL_REDUCES:
        return 0
    with compat.DisableTorchFunction():
        return sum(map(torch.Tensor.numel, args[0]))


@cache
def launches() -> Launches | None:
    """Begin to count, unless this torch cannot."""
    return Launches() if c10d.is_supported() else None


def series_by_group() -> dict[str, Series]:
    """Return the series of each process group's collectives, by the group's name."""
    seen = launches()
    return {group.name: group.collectives() for group in (seen.groups if seen else ())}
