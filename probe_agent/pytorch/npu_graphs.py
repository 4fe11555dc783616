"""Follows a job's NPU graphs, to know when a read would be wrong or a wait would never end.

A graph may hold waits for external events, which the job records only after it has begun the
replay and updated the graph's tasks. torch_npu tells of neither state, so its functions that
change them are wrapped. That holds for the life of the process, since a graph outlives a step.
"""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from probe_agent.runtime.job_errors import pass_on_if_the_jobs

_CAPTURING_ELSEWHERE = "another stream is recording a device graph, which a read would break"
_UPDATING = "the call only updated a task of a device graph"
_BLOCKED = "a stream is waiting for an event that the job has yet to record"


@dataclass(eq=False)
class _Event:
    """An external event. Each wait uses up a record, since newer CANN clears the event with it."""

    spare_records: int = 0  # Below zero while a stream waits for the job to record it.

    def record(self) -> None:
        self.spare_records = min(self.spare_records + 1, 1)

    def wait(self) -> None:
        self.spare_records -= 1

    def reset(self) -> None:
        self.spare_records = min(self.spare_records, 0)


_Action = tuple[Callable[[_Event], None], _Event]


class _Graphs:
    def __init__(self, npu: Any) -> None:
        self._npu = npu
        self._events: WeakKeyDictionary[Any, _Event] = WeakKeyDictionary()
        self._captured: WeakKeyDictionary[Any, list[_Action]] = WeakKeyDictionary()
        self._capturing: WeakKeyDictionary[Any, list[_Action]] = WeakKeyDictionary()
        self._updating = False
        # The stream that last waited for each event that is still to be recorded.
        self._waiting: dict[_Event, Any] = {}
        # Streams that replay a graph whose capture was not seen, by their device and id.
        self._unknown_replays: dict[tuple[int, int], Any] = {}
        # The public functions look these two up at each call, however they were imported.
        _before(npu.graphs, "_graph_task_update_end", self._end_update)
        _after(npu.graphs, "_graph_task_update_begin", self._begin_update)
        _after(npu.NPUGraph, "capture_begin", self._begin_capture)
        _before(npu.NPUGraph, "capture_end", self._end_capture)
        _after(npu.NPUGraph, "replay", self._replay)
        for action in (_Event.record, _Event.wait, _Event.reset):
            note = functools.partial(self._note, action)
            _after(getattr(npu, "ExternalEvent", None), action.__name__, note)

    def obstacle(self) -> str:
        if self._capturing:
            return _CAPTURING_ELSEWHERE
        if self._updating:
            return _UPDATING
        # Any other stream may be queued behind one that is blocked.
        for event, stream in list(self._waiting.items()):
            if _is_busy(stream):
                return _BLOCKED
            event.spare_records = 0  # The stream is idle, so it needed no record after all.
            self._waiting.pop(event, None)
        for key, stream in list(self._unknown_replays.items()):
            if _is_busy(stream):
                return _BLOCKED
            self._unknown_replays.pop(key, None)
        return ""

    def has_waits(self, graph: Any) -> bool:
        return any(action is _Event.wait for action, _ in self._captured.get(graph, ()))

    def is_waiting(self, graph: Any) -> bool:
        """Whether its last replay waits for an event that the job has yet to record."""
        return any(event in self._waiting for _, event in self._captured.get(graph, ()))

    def would_wait(self, graph: Any) -> bool:
        """Whether a replay that began now would."""
        trial: dict[_Event, _Event] = {}
        for action, event in self._captured.get(graph, ()):
            action(trial.setdefault(event, _Event(event.spare_records)))
        return any(event.spare_records < 0 for event in trial.values())

    def _begin_update(self, *_: object, **__: object) -> None:
        self._updating = True

    def _end_update(self, *_: object, **__: object) -> None:
        self._updating = False

    def _begin_capture(self, graph: Any, *_: object, **__: object) -> None:
        self._captured[graph] = self._capturing[graph] = []

    def _end_capture(self, graph: Any, *_: object, **__: object) -> None:
        self._capturing.pop(graph, None)

    def _replay(self, graph: Any, *_: object, **__: object) -> None:
        if (actions := self._captured.get(graph)) is None:
            stream = self._npu.current_stream()
            self._unknown_replays[stream.device_index, stream.stream_id] = stream
        elif actions:
            self._run(actions, self._npu.current_stream())

    def _note(self, action: Callable[[_Event], None], event: Any, stream: Any = None) -> None:
        actions = [(action, self._events.setdefault(event, _Event()))]
        stream = self._npu.current_stream() if stream is None else stream
        if self._capturing and self._is_capturing(stream):
            for captured in list(self._capturing.values()):
                captured += actions
        else:
            self._run(actions, stream)

    def _is_capturing(self, stream: Any) -> bool:
        with self._npu.stream(stream):
            return bool(self._npu.is_current_stream_capturing())

    def _run(self, actions: list[_Action], stream: Any) -> None:
        for action, event in actions:
            action(event)
            if event.spare_records >= 0:
                self._waiting.pop(event, None)
            elif action is _Event.wait:
                self._waiting[event] = stream


def watch() -> _Graphs | None:
    """Begin to follow the graphs, if torch_npu is loaded and has them."""
    npu = sys.modules.get("torch_npu.npu")
    return _graphs_of(npu) if hasattr(npu, "NPUGraph") else None


def obstacle() -> str:
    """Return why no tensor on an NPU may be read now, or nothing."""
    graphs = watch()
    return graphs.obstacle() if graphs else ""


_graphs_of = functools.cache(_Graphs)


def _is_busy(stream: Any) -> bool:
    try:
        return not stream.query()
    except RuntimeError as error:  # A stream that another library made cannot be asked.
        pass_on_if_the_jobs(error)
        return True


def _before(owner: object, name: str, note: Callable[..., None]) -> None:
    if (original := getattr(owner, name, None)) is not None:

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            note(*args, **kwargs)
            return original(*args, **kwargs)

        setattr(owner, name, wrapper)


def _after(owner: object, name: str, note: Callable[..., None]) -> None:
    if (original := getattr(owner, name, None)) is not None:

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            note(*args, **kwargs)
            return result

        setattr(owner, name, wrapper)
