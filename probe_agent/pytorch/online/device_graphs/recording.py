"""Remembers the calls that are captured in a device graph, and those that update them."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

from probe_agent.pytorch import compat, devices, graph_captures
from probe_agent.pytorch.hooks.labels import Place, Places
from probe_agent.pytorch.hooks.mode_stacks import DISPATCH_MODES
from probe_agent.pytorch.hooks.modes import Modes, unseen
from probe_agent.pytorch.hooks.threads import current
from probe_agent.pytorch.online.device_graphs.memory import Memory
from probe_agent.pytorch.online.device_graphs.recorded_call import CallReader, RecordedCall
from probe_agent.pytorch.online.device_graphs.stale_buffers import Holders
from probe_agent.pytorch.operators import Operator

_MOST_CALLS = 50_000
_MOST_PLACES = 200_000
_OTHER_UPDATE = "an update of the graph put other calls in its place"


@dataclass(eq=False)
class Group:
    """The calls that one update of a graph replaces."""

    recording: "Recording"
    handle: object
    indices: range
    outdated: bool = False  # Whether its last update was not recorded.
    recorded_in: int = 0  # The second of the last one that was, by the wall clock.


class Shared:
    """What the recordings of one job have in common."""

    def __init__(self, enclosing: bool, fail: Callable[[BaseException], None]) -> None:
        self.fail = fail
        self.places = Places(enclosing)
        self.storages: dict[int, Any] = {}
        self._forward: dict[int, Place] = {}  # By the number of its autograd node.

    def locate(self) -> tuple[Place, bool]:
        """Return the running call's place, which for a backward call is that of its forward."""
        place = self.places.here()
        if (node := compat.current_node()) is None:
            if len(self._forward) > _MOST_PLACES:
                self._forward.clear()
            self._forward.setdefault(compat.next_node_number() - 1, place)
            return place, False
        if place.recomputing:
            return place, False
        return self._forward.get(node._sequence_nr(), place), True


class Recording:
    """The calls of one graph, and the observer of a dispatch mode while more may come.

    That mode lies above the agent's own, so it is in whatever the sampling says. It launches
    nothing and allocates nothing on the device.
    """

    _running: ClassVar[list["Recording"]] = []

    @classmethod
    def running(cls) -> "Recording | None":
        """Return the one that sees the kernels of the calling code."""
        if not cls._running or current.thread.in_own_kernel:
            return None
        return next((each for each in cls._running if DISPATCH_MODES.holds(each._mode)), None)

    def __init__(self, device_type: str, shared: Shared) -> None:
        self.device_type = device_type
        self.calls: list[RecordedCall] = []
        self.groups: list[Group] = []
        self.holders = Holders()
        self.obstacle = ""  # Why no replay can be judged.
        self.version = 0  # It rises when an update changes which memory a call has.
        self.updates_follow = False  # Whether its last checked replay began before its updates.
        self.active = False
        self.fail = shared.fail
        self._seconds = 0.0
        self._shared = shared
        self._memory = Memory(device_type, shared.storages)
        self._modes = Modes(None, self)
        self._mode = self._modes.kernel_mode
        self._hidden_runs = graph_captures.hidden_runs()
        self._updated: Group | None = None
        self._new_calls = self.calls

    def begin(self, updated: Group | None = None) -> None:
        """Record this thread's calls: those of the capture, or those that update a group."""
        self.stop()
        self._updated, self._new_calls = updated, [] if updated else self.calls
        self.active = True
        Recording._running.append(self)
        DISPATCH_MODES.insert_above_ours(self._mode)

    def stop(self) -> None:
        if self.active:
            self.active = False
            Recording._running.remove(self)
            DISPATCH_MODES.remove(self._mode)

    @property
    def is_outdated(self) -> bool:
        return any(group.outdated for group in self.groups)

    def take_seconds(self) -> float:
        """Return the time that the mode has taken since this was last asked."""
        seconds, self._seconds = self._seconds, 0.0
        return seconds

    def end_capture(self, graph: object) -> None:
        if not self.obstacle and graph_captures.hidden_runs() != self._hidden_runs:
            self.obstacle = "it holds compiled code or another graph"
        try:
            self._memory.end_capture(graph)
        except RuntimeError:
            self.obstacle = "the device's allocator does not tell which memory is the graph's"
        self.holders.end_capture()

    def end_update(self, group: Group) -> None:
        old = [self.calls[index] for index in group.indices]
        new = self._new_calls
        if len(new) != len(old):
            new = [replace(call, obstacle=_OTHER_UPDATE) for call in old]
        for index, before, after in zip(group.indices, old, new, strict=True):
            self.calls[index] = replace(after, place=before.place, backward=before.backward)
            self.version += _layout(before) != _layout(after)
        self._updated, group.outdated, group.recorded_in = None, False, int(time.time())

    def run_kernel(
        self, operator: Operator, arguments: Mapping[str, Any], run: Callable[[], object]
    ) -> object:
        """Run and record a kernel that the dispatcher does not see."""
        after = self._contain(partial(self.before_kernel, operator, (), arguments))
        with self._modes.ignoring_kernels():
            result = run()
        if after is not None:
            self._contain(partial(after, result))
        return result

    def _contain(self, action: Callable[[], Any]) -> Any:
        try:
            with unseen():
                return action()
        except Exception as error:
            self.fail(error)

    def before_kernel(
        self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Callable[[object], None] | None:
        began = time.perf_counter()
        replaced = [self.calls[index] for index in self._updated.indices] if self._updated else []
        among = [view.buffer for call in replaced for view in (*call.reads, *call.writes)]
        reader = CallReader(self._memory, among, operator, args, kwargs)
        if len(self.calls) >= _MOST_CALLS:
            self.obstacle = f"it has more than {_MOST_CALLS:,} calls"
        elif self._updated is None:
            place = self._shared.locate()  # Also for a view, which has a backward too.
            if operator.computes and devices.is_recording_graph(self.device_type):
                self.holders.note(view.buffer for view in reader.read_arguments(*place).reads)
        elif operator.computes:
            reader.read_arguments(Place(), False)
        self._seconds += time.perf_counter() - began
        return partial(self._after_kernel, reader, len(self._new_calls))

    def _after_kernel(self, reader: CallReader, count: int, result: object) -> None:
        began = time.perf_counter()
        call = reader.finish(result)
        # An operator that is written in Python is known by the calls that it has made.
        if call is not None and (len(self._new_calls) == count or call.operator.collective):
            self._new_calls.append(call)
        self._seconds += time.perf_counter() - began


def _layout(call: RecordedCall) -> object:
    return call.operator, call.reads, call.writes, call.obstacle
