"""msprobe's `PrecisionDebugger`, which each adapter completes."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from probe_agent import settings, tasks
from probe_agent.debugger.missing import lacks
from probe_agent.debugger.service import Service, ServiceConfig
from probe_agent.debugger.switch import Switch, without_switch
from probe_agent.dump import settings as dump_settings
from probe_agent.dump.dumper import Dumper
from probe_agent.online.task import OnlineTask, current_task
from probe_agent.runtime import log
from probe_agent.runtime.lifecycle import Lifecycle
from probe_proto import config
from probe_proto.errors import UsageError

_ONLINE_CHECK_ENDS = (
    "the job's PrecisionDebugger asks for no online check, and takes over from the launcher's; to "
    'check online, give it "task": "tensor" with "online_run_ut": true, or turn it off'
)
_ONLINE_CHECK_NARROWS = (
    "the job's PrecisionDebugger takes over from the launcher's check: only calls between its "
    "start() and stop() are checked, with coverage all unless a flag gives another"
)


@contextlib.contextmanager
def _logging_refusals() -> Iterator[None]:
    """Under `--as-msprobe`, also log a refusal, since verl drops each error in silence."""
    try:
        yield
    except UsageError as error:
        if settings.debugger_flags():
            topic = f"refusal-{zlib.crc32(ascii(error).encode())}"
            log.say_once(topic, f"PrecisionDebugger cannot start: {error}")
        raise


class _DebuggerType(type):
    if not TYPE_CHECKING:
        __getattr__ = lacks


class Debugger(metaclass=_DebuggerType):
    """Dumps or checks the calls between `start()` and `stop()`, as config.json says.

        debugger = PrecisionDebugger("config.json")
        for batch in batches:
            debugger.start()
            train(batch)
            debugger.stop()
            debugger.step()

    As in msprobe there is one debugger: later constructions return the first, and the methods work
    on the class too. The arguments override the file. With no file, it dumps statistics of APIs.
    """

    _instance: ClassVar[Debugger | None] = None
    _making: ClassVar[threading.RLock] = threading.RLock()
    _framework: ClassVar[str]
    service: Service
    _capture: Lifecycle[Any]
    _file: config.Section
    _overrides: dict[str, Any]
    _switch: Switch | None
    _process: int
    _model: Callable[[], object]  # It returns the last that was given, or None.
    _rank_id: int | None
    _end_token_range: Callable[[], None] | None
    _said: set[str]

    def __new__(
        cls,
        config_path: str | os.PathLike[str] | None = None,
        task: str | None = None,
        dump_path: str | os.PathLike[str] | None = None,
        level: str | None = None,
        model: object = None,
        step: Iterable[int | str] | None = None,
    ) -> Debugger:
        with cls._making, _logging_refusals():
            if cls._instance is None:
                debugger = super().__new__(cls)
                path = os.fspath(dump_path) if isinstance(dump_path, os.PathLike) else dump_path
                debugger._set_up(config_path, task=task, dump_path=path, level=level, step=step)
                cls._instance = debugger
                debugger._use(model)
            return cls._instance

    @classmethod
    @_logging_refusals()
    def start(
        cls,
        model: object = None,
        token_range: Sequence[int] | None = None,
        rank_id: int | None = None,
        **others: object,
    ) -> None:
        """Begin, if this rank and step are chosen. Modules are named by their place in `model`.

        `token_range` is the first and the last call of `model` to take, counted from 0 at each
        start. `rank_id` replaces the process's rank, as where replicas each have a rank 0.
        """
        debugger = cls._require_instance()
        others.pop("scheduled_tokens", None)  # It only serves the file's `request_id`.
        debugger._ignore("start", others)
        tokens = _parse_token_range(token_range)
        debugger._stop_counting_tokens()
        enabled = debugger._switch is None or debugger._follow_file(debugger._switch)
        # A fork leaves the task to the parent. The online check follows it by itself.
        if debugger._process != os.getpid() and not isinstance(debugger._capture.task, OnlineTask):
            debugger._begin_again()
        if rank_id is not None and rank_id != debugger._rank_id:
            debugger._use_rank(config.parse_count(rank_id, "rank_id", 0, 10**9 - 1))
        debugger._use(model)
        if not enabled:
            debugger._capture.pause()
        elif tokens is None:
            debugger._resume()
        else:
            debugger._take_tokens(tokens)

    @classmethod
    def stop(cls) -> None:
        """Stop. It may start again within the step."""
        debugger = cls._require_instance()
        debugger._stop_counting_tokens()
        debugger._capture.pause()

    @classmethod
    def forward_backward_dump_end(cls) -> None:
        """msprobe's older name for `stop`."""
        cls.stop()

    @classmethod
    def step(cls, **others: object) -> None:
        """End the step."""
        debugger = cls._require_instance()
        debugger._ignore("step", others)
        debugger._capture.step()

    @classmethod
    def set_init_step(cls, step: int) -> None:
        """Count steps from `step`, as after resuming from a checkpoint."""
        step = config.parse_count(step, "set_init_step", 0, 10**12 - 1)
        cls._require_instance()._capture.skip_to(step)

    @classmethod
    def save(cls, variable: object, name: str, save_backward: bool = True) -> None:
        """msprobe records the value at level `debug`, which has no counterpart here."""
        cls._require_instance()._say_once("save() belongs to level debug, and records nothing")

    if not TYPE_CHECKING:
        __getattr__ = lacks

    # For the adapters.

    @classmethod
    def _require_instance(cls) -> Debugger:
        if cls._instance is None:
            raise UsageError(
                'there is no debugger yet; call PrecisionDebugger("config.json") first'
            )
        return cls._instance

    def _take_tokens(self, tokens: range) -> None:
        """Take these calls of the model, and set `_end_token_range`."""
        self._ignore("start", {"token_range": tokens})
        self._resume()

    def _resume(self) -> None:
        capture = self._capture
        capture.resume()
        # The online check speaks for itself, and under PyTorch a task moves to the thread.
        if not (capture.may_have_hooks() or isinstance(capture.task, OnlineTask)):
            self._say_once(
                "start() was called in another thread than made the debugger, so this task sees "
                "no call; make the debugger in the thread that runs the model"
            )

    # The task.

    def _set_up(self, path: str | os.PathLike[str] | None, **arguments: Any) -> None:
        flags = settings.debugger_flags()
        dump = ServiceConfig(lambda: dump_settings.folder(self._settings), self._move_dump)
        self.service, self._said = Service(lambda: self._capture, dump), set()
        self._model, self._rank_id, self._end_token_range = lambda: None, None, None
        self._file = (
            config.load(path) if path else config.Section(Path("PrecisionDebugger"), "", {})
        )
        self._switch = None if self._file.get("dump_enable") is None else Switch(self._file)
        self._overrides = {
            **arguments,
            "rank": flags.get("ranks"),
            "step": flags.get("steps", arguments["step"]),
        }
        if flags:
            _take_over(flags, tasks.chosen(self._settings) is tasks.Task.ONLINE)
        self._begin()

    @property
    def _settings(self) -> config.Section:
        return self._file.overridden(**self._overrides)

    def _begin(self) -> None:
        self._capture = tasks.begin(self._framework, self._settings, launched=False)
        self._process = os.getpid()

    def _begin_again(self) -> None:
        """Replace the task by a new one, in the same step. This never raises."""
        step = self._capture.task.step
        self._capture.close(withdrawn=True)
        try:
            self._begin()
        except UsageError as error:
            self._say_once(f"dumping is off: {error}")
            return
        self._capture.skip_to(step)
        if self._rank_id is not None:
            self._use_rank(self._rank_id)
        self._use(self._model())

    def _follow_file(self, switch: Switch) -> bool:
        """Take up the changes to config.json, and return its `dump_enable`."""
        try:
            file = switch.reload()
        except UsageError as error:
            self._say_once(f"dumping is off until the file is corrected: {error}")
            return False
        if file is not None and without_switch(file) != without_switch(self._file):
            if isinstance(self._capture.task, Dumper):
                self._file = file
                self._begin_again()
            else:
                self._say_once(f"{file.path} has changed, but this task only follows dump_enable")
        return switch.enabled

    def _move_dump(self, path: str | os.PathLike[str]) -> None:
        text = os.fspath(path) if isinstance(path, os.PathLike) else path
        folder = dump_settings.folder(self._settings.overridden(dump_path=text))
        task, before = self._capture.task, self.service.config.dump_path
        self._overrides["dump_path"] = folder
        if isinstance(task, Dumper) and folder != task.path:
            self.service.reset_status()
            task.path = folder
        elif folder != before and not isinstance(task, OnlineTask):
            self._say_once(f"this task cannot change its dump_path, and stays in {before}")

    def _use(self, model: object) -> None:
        if model is not None:
            self._capture.name_modules(model)
            self._model = _weakly(model)

    def _use_rank(self, number: int) -> None:
        self._rank_id, task = number, self._capture.task
        self._capture.run_contained(lambda: task.join_as(number))

    def _stop_counting_tokens(self) -> None:
        end, self._end_token_range = self._end_token_range, None
        if end is not None:
            end()

    def _ignore(self, method: str, keywords: Mapping[str, object]) -> None:
        for key in (key for key, value in keywords.items() if value is not None):
            self._say_once(f"{method}({key}=...) is not supported, and has no effect")

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            log.say(text, self._capture.task.rank.number)


def _take_over(flags: Mapping[str, Any], checks_online: bool) -> None:
    """Tell the user, and the server, what becomes of the check that the launcher was asked for."""
    other, task = Lifecycle.current, current_task()
    if other is None or task is None or not other.launched:
        if not checks_online and flags.keys() - {"launch_id", "ranks", "steps"}:
            log.say_once("taken-over", _ONLINE_CHECK_ENDS)
    elif checks_online:
        log.say_once("taken-over", _ONLINE_CHECK_NARROWS)
    else:
        other.run_contained(lambda: task.note_gap(_ONLINE_CHECK_ENDS, in_any_step=True))
        other.run_contained(other.note_model)  # So that the server hears of the rank and the gap.
        other.give_way(withdrawn=False)


def _weakly(model: object) -> Callable[[], object]:
    """Refer to a model, or a list of them, without keeping its weights in memory."""
    if isinstance(model, list | tuple):
        parts = [_weakly(part) for part in model]
        return lambda: [alive for part in parts if (alive := part()) is not None] or None
    try:
        return weakref.ref(model)
    except TypeError:  # It is no model, which only matters at some levels.
        return lambda: None


def _parse_token_range(value: object) -> range | None:
    match value:
        case None:
            return None
        case [int(first), int(last)] if 0 <= first <= last:
            return range(first, last + 1)
    raise UsageError(f"token_range is {value!r}; give the first and last token, like [0, 3]")
