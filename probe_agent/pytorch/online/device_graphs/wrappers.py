"""Wraps the capture, the updates and the replays of `NPUGraph` and `CUDAGraph`."""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch

from probe_agent.online.task import OnlineTask
from probe_agent.pytorch import compat, graph_captures, npu_graphs
from probe_agent.pytorch.hooks.modes import unseen
from probe_agent.pytorch.hooks.threads import current
from probe_agent.pytorch.online.compiled.hooks import in_checked_graph
from probe_agent.pytorch.online.device_graphs.recorded_call import ADDRESS
from probe_agent.pytorch.online.device_graphs.recording import Group, Recording, Shared
from probe_agent.pytorch.online.device_graphs.sampling import ReplaySampler
from probe_agent.pytorch.online.device_graphs.taken_replay import TakenReplay
from probe_agent.runtime.import_watch import ImportWatch
from probe_agent.runtime.patches import Function, Patch, Patches

_UNSEEN = "the job replays a device graph whose kernels are not seen, since {}"
_EARLIER = _UNSEEN.format("it was captured before the agent began; start the agent earlier")
_EAGERLY = "; to check them, run it eagerly"
_NPU, _NPU_GRAPHS = "torch_npu.npu", "torch_npu.npu.graphs"
# These capture Inductor's kernels, which pass no hook.
_COMPILERS = compat.INDUCTOR_PACKAGES
_LIBRARIES = ("probe_", "torch.", "torch_npu.")  # They launch nothing with an address.
_ADDRESS_METHODS = ("data_ptr", "__dlpack__")


class Host(Protocol):
    """What `Capture` does for the check of replays."""

    paused: bool

    def before_replay(self, graph: object) -> bool: ...
    def note_copies(self) -> None: ...
    def run_contained(self, action: Callable[[], object]) -> None: ...
    def fail(self, error: BaseException) -> None: ...


class DeviceGraphs:
    """The wrappers, and each graph's recording. One thread at a time installs them."""

    def __init__(self, task: OnlineTask, host: Host) -> None:
        self._task = task
        self._host = host
        self._shared = Shared(bool(task.settings.scope or task.settings.names), host.fail)
        self._sampler = ReplaySampler(task)
        self._imports = ImportWatch([_NPU], partial(host.run_contained, self._wrap))
        self._installed = False
        self._patches: dict[tuple[object, str], Patch] = {}
        self._recordings: WeakKeyDictionary[Any, Recording] = WeakKeyDictionary()
        self._awaiting: WeakKeyDictionary[Any, TakenReplay] = WeakKeyDictionary()  # Updates.
        self._groups: WeakValueDictionary[int, Group] = WeakValueDictionary()  # By handle's id.
        self._addresses = Patches(
            lambda: (Patch(torch.Tensor, name, _noting_address) for name in _ADDRESS_METHODS)
        )
        self._group_start = 0
        self._updated: Group | None = None

    def set(self, installed: bool) -> None:
        if installed != self._installed:
            self._installed = installed
            self._imports.set(installed)
            if installed:
                self._wrap()
                return
            if any(recording.active for recording in list(self._recordings.values())):
                return  # The wrappers are still to take its mode out.
            while self._patches:
                self._patches.popitem()[1].undo()
            self._recordings.clear()
            self._awaiting.clear()

    def _wrap(self) -> None:
        npu_graphs.watch()  # The wrappers that stay for good lie below these.
        for device_type, place in graph_captures.CLASSES.items():
            if (graph := compat.loaded(*place)) is not None:
                graph_captures.watch(device_type)
                self._patch(graph, "capture_begin", after=partial(self._begin_capture, device_type))
                self._patch(graph, "capture_end", self._stop_capture, self._end_capture)
                self._patch(graph, "reset", self._reset)
                self._patch(graph, "begin_capture_to_if_node", self._note_condition)
                self._apply(graph, "replay", self._replaying)
        if (graphs := sys.modules.get(_NPU_GRAPHS)) is not None:
            self._patch(graphs, "_graph_task_group_begin", self._begin_group)
            self._patch(graphs, "_graph_task_group_end", after=self._end_group)
            self._patch(graphs, "_graph_task_update_begin", after=self._begin_update)
            self._patch(graphs, "_graph_task_update_end", self._stop_update, self._end_update)
        if (event := compat.loaded(_NPU, "ExternalEvent")) is not None:
            self._patch(event, "record", after=self._after_record)

    def _patch(
        self,
        owner: object,
        name: str,
        before: Function | None = None,
        after: Function | None = None,
    ) -> None:
        """`before` is given the call's positional arguments, and `after` first its result."""

        def wrap(original: Function) -> Function:
            def call(*args: Any, **kwargs: Any) -> Any:
                if before is not None:
                    self._host.run_contained(partial(before, *args))
                result = original(*args, **kwargs)
                if after is not None and self._installed:
                    self._host.run_contained(partial(after, result, *args))
                return result

            return call

        self._apply(owner, name, wrap)

    def _apply(self, owner: object, name: str, wrap: Callable[[Function], Function]) -> None:
        if (owner, name) not in self._patches:
            patch = self._patches[owner, name] = Patch(owner, name, wrap)
            patch.apply()

    # Captures.

    def _begin_capture(self, device_type: str, result: None, graph: object, *_: object) -> None:
        recording = self._recordings[graph] = Recording(device_type, self._shared)
        if _is_called_by_a_compiler():
            graph_captures.note_hidden_kernels()
        elif compat.modeless_guard_builder() is not None and compat.compiled_functions():
            recording.obstacle = "this release of torch would compile again under a hook"
        else:
            recording.begin()
            self._addresses.set(True)

    def _stop_capture(self, graph: object) -> None:
        if (recording := self._recordings.get(graph)) is not None and recording.active:
            recording.stop()
            self._addresses.set(False)

    def _end_capture(self, result: None, graph: object) -> None:
        if (recording := self._recordings.get(graph)) is not None:
            began = time.perf_counter()
            recording.end_capture(graph)
            self._task.note_overhead(time.perf_counter() - began + recording.take_seconds())

    def _reset(self, graph: object) -> None:
        self._stop_capture(graph)
        self._recordings.pop(graph, None)

    def _note_condition(self, graph: object, *_: object) -> None:
        if (recording := self._recordings.get(graph)) is not None:
            recording.obstacle = "only the device knows which of its branches run"

    def _begin_group(self, *_: object) -> None:
        if (recording := Recording.running()) is not None:
            self._group_start = len(recording.calls)

    def _end_group(self, handle: object, *_: object) -> None:
        if (recording := Recording.running()) is not None:
            group = Group(recording, handle, range(self._group_start, len(recording.calls)))
            recording.groups.append(group)
            self._groups[id(handle)] = group

    # Updates.

    def _begin_update(self, result: None, stream: object, handle: object) -> None:
        """Record it in a window. If it precedes its replay, it may also precede the window, so
        record it once a second too, since a round begins at a whole second.
        """
        if (group := self._groups.get(id(handle))) is not None:
            group.outdated = True
            is_due = not group.recording.updates_follow and group.recorded_in != int(time.time())
            if self._task.wanted or self._awaiting or is_due:
                self._updated = group
                group.recording.begin(group)

    def _stop_update(self, *_: object) -> None:
        if self._updated is not None:
            self._updated.recording.stop()

    def _end_update(self, *_: object) -> None:
        group, self._updated = self._updated, None
        if group is None:
            return
        group.recording.end_update(group)
        for replay in list(self._awaiting.values()):
            if replay.recording is group.recording:
                with unseen():
                    replay.note_update(group.indices)
        self._task.spend_on_hooks(group.recording.take_seconds())

    def _after_record(self, *_: object) -> None:
        if self._awaiting and (graphs := npu_graphs.watch()) is not None:
            for graph in list(self._awaiting):
                if not graphs.is_waiting(graph):
                    self._end(self._awaiting.pop(graph))

    # Replays.

    def _replaying(self, original: Function) -> Function:
        def replay(graph: Any, *args: Any, **kwargs: Any) -> Any:
            taken = None
            try:
                if self._installed and not compat.is_compiling():
                    taken = self._before_replay(graph)
            except Exception as error:
                self._host.fail(error)
            result = original(graph, *args, **kwargs)
            if taken is not None:
                self._host.run_contained(partial(self._after_replay, graph, taken))
            return result

        return replay

    def _before_replay(self, graph: Any) -> TakenReplay | None:
        graph_captures.note_hidden_kernels()
        if current.thread.in_own_kernel:  # It is part of a call that is judged as a whole.
            return None
        if (recording := self._recordings.get(graph)) is None or recording.obstacle:
            if not in_checked_graph():
                reason = _UNSEEN.format(recording.obstacle) + _EAGERLY if recording else _EARLIER
                self._task.note_unseen(reason)
        elif self._awaiting and graph in self._awaiting:
            self._end(self._awaiting.pop(graph), "it was replayed again before its update")
        elif self._host.before_replay(graph) or (
            not self._host.paused and self._sampler.is_new(recording)
        ):
            graphs = npu_graphs.watch() if recording.device_type == "npu" else None
            waits = (
                (graphs.has_waits(graph), graphs.would_wait(graph)) if graphs else (False, False)
            )
            with unseen():
                self._sampler.begin(replay := TakenReplay(recording, *waits))
            recording.updates_follow = replay.waits
            return replay
        return None

    def _after_replay(self, graph: Any, replay: TakenReplay) -> None:
        with unseen():
            self._sampler.follow(replay)
        if replay.waits:
            self._awaiting[graph] = replay
        else:
            self._end(replay)

    def _end(self, replay: TakenReplay, problem: str = "") -> None:
        for taken in replay.pieces:
            taken.problem = taken.problem or problem
        with unseen():
            self._sampler.end(replay)
        self._host.note_copies()


def _noting_address(original: Function) -> Function:
    def method(tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        recording = None if compat.is_compiling() else Recording.running()
        if recording and not sys._getframe(1).f_globals.get("__name__", "").startswith(_LIBRARIES):
            recording.run_kernel(ADDRESS, {"tensor": tensor}, lambda: None)
        return original(tensor, *args, **kwargs)

    return method


def _is_called_by_a_compiler() -> bool:
    frame: Any = sys._getframe(1)
    while frame is not None and not frame.f_globals.get("__name__", "").startswith(_COMPILERS):
        frame = frame.f_back
    return frame is not None
