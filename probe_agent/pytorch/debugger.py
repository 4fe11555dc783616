"""msprobe's `PrecisionDebugger`, for its online check."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import ClassVar

from probe_agent import settings
from probe_agent.pytorch.capture import Capture
from probe_proto import config
from probe_proto.errors import UsageError


class PrecisionDebugger:
    """Checks the calls between `start()` and `stop()`, as config.json says.

        debugger = PrecisionDebugger("config.json")
        for batch in batches:
            debugger.start()
            train(batch)
            debugger.stop()
            debugger.step()

    As in msprobe there is one debugger: later constructions return the first, and the methods work
    on the class too. `task`, `level` and `step` override the file. The online check writes no dump
    and finds modules by itself, so it has no use for `dump_path` and `model`.
    """

    _instance: ClassVar[PrecisionDebugger | None] = None
    _capture: Capture

    def __new__(
        cls,
        config_path: str | os.PathLike[str] | None = None,
        task: str | None = None,
        dump_path: str | os.PathLike[str] | None = None,
        level: str | None = None,
        model: object = None,
        step: Iterable[int | str] | None = None,
    ) -> PrecisionDebugger:
        if PrecisionDebugger._instance is None:
            if config_path is None:
                raise UsageError("give config_path: a config.json that names the server")
            file = config.load(config_path).overridden(task=task, level=level, step=step)
            chosen = settings.resolve({"config": file})
            by_itself = file.flag("enable_dataloader")
            debugger = super().__new__(cls)
            debugger._capture = Capture.begin(chosen, manual=not by_itself)
            PrecisionDebugger._instance = debugger
        return PrecisionDebugger._instance

    @classmethod
    def start(cls, model: object = None) -> None:
        """Begin checking, if this rank and step are chosen."""
        cls._running().resume()

    @classmethod
    def stop(cls) -> None:
        """Stop checking. It may start again within the step."""
        cls._running().pause()

    @classmethod
    def forward_backward_dump_end(cls) -> None:
        """msprobe's older name for `stop`."""
        cls.stop()

    @classmethod
    def step(cls) -> None:
        """End the step."""
        cls._running().step()

    @classmethod
    def _running(cls) -> Capture:
        if PrecisionDebugger._instance is None:
            raise UsageError(
                'there is no debugger yet; call PrecisionDebugger("config.json") first'
            )
        return PrecisionDebugger._instance._capture
