"""msprobe's `PrecisionDebugger`, which each adapter completes."""

from __future__ import annotations

import contextlib
import os
import random
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

from probe_agent import tasks
from probe_agent.runtime import log
from probe_agent.runtime.identity import Rank
from probe_agent.runtime.lifecycle import Lifecycle
from probe_proto import config
from probe_proto.errors import UsageError


def seed_process(seed: int, deterministic: bool) -> None:
    """Seed Python and NumPy. Raises UsageError."""
    if isinstance(seed, bool) or not isinstance(seed, int) or not 0 <= seed < 2**32:
        raise UsageError(f"seed is {seed!r}; give an integer from 0 to 2**32 - 1")
    os.environ["PYTHONHASHSEED"] = str(seed)
    os.environ["HCCL_DETERMINISTIC"] = str(bool(deterministic)).lower()
    random.seed(seed)
    with contextlib.suppress(ImportError):
        import numpy

        numpy.random.seed(seed)


class Debugger(ABC):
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
    _framework: ClassVar[str]
    _capture: Lifecycle[Any]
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
        if cls._instance is None:
            nothing = config.Section(Path("PrecisionDebugger"), "", {})
            file = nothing if config_path is None else config.load(config_path)
            path = os.fspath(dump_path) if isinstance(dump_path, os.PathLike) else dump_path
            debugger = super().__new__(cls)
            debugger._said = set()
            file = file.overridden(task=task, dump_path=path, level=level, step=step)
            debugger._capture = tasks.begin(cls._framework, file, launched=False)
            cls._instance = debugger
            if model is not None:
                debugger._capture.name_modules(model)
        return cls._instance

    @classmethod
    def start(cls, model: object = None, **others: object) -> None:
        """Begin, if this rank and step are chosen. Modules are named by their place in `model`."""
        debugger = cls._require_instance()
        for key in (key for key, value in others.items() if value is not None):
            debugger._say_once(f"start({key}=...) is not supported, and has no effect")
        if model is not None:
            debugger._capture.name_modules(model)
        debugger._capture.resume()

    @classmethod
    def stop(cls) -> None:
        """Stop. It may start again within the step."""
        cls._require_instance()._capture.pause()

    @classmethod
    def forward_backward_dump_end(cls) -> None:
        """msprobe's older name for `stop`."""
        cls.stop()

    @classmethod
    def step(cls) -> None:
        """End the step."""
        cls._require_instance()._capture.step()

    @classmethod
    def set_init_step(cls, step: int) -> None:
        """Count steps from `step`, as after resuming from a checkpoint."""
        step = config.parse_count(step, "set_init_step", 0, 10**12 - 1)
        cls._require_instance()._capture.skip_to(step)

    @classmethod
    def save(cls, variable: object, name: str, save_backward: bool = True) -> None:
        """msprobe records the value at level `debug`, which has no counterpart here."""
        cls._require_instance()._say_once("save() belongs to level debug, and records nothing")

    @classmethod
    def _require_instance(cls) -> Debugger:
        if cls._instance is None:
            raise UsageError(
                'there is no debugger yet; call PrecisionDebugger("config.json") first'
            )
        return cls._instance

    @staticmethod
    @abstractmethod
    def _find_rank() -> Rank: ...

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            log.say(text, self._find_rank().number)
