"""msprobe's `SingleSave`, by which MindSpeed RL keeps a step's rewards, losses and responses."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

import torch

from probe_agent.dump.folder import file_name
from probe_agent.pytorch import distributed
from probe_agent.pytorch.dump import statistics
from probe_agent.pytorch.hooks.modes import unseen
from probe_agent.runtime import log
from probe_agent.runtime.folders import writable_folder
from probe_agent.runtime.job_errors import pass_on_if_the_jobs
from probe_proto.errors import UsageError


class SingleSave:
    """Saves named tensors in `data/<name>/step<N>/rank<N>/micro_step<N>`, with their statistics.

    As in msprobe there is one: later constructions return the first.
    """

    _instance: ClassVar[SingleSave | None] = None
    _root: Path
    _step: int
    _counts: Counter[str]  # How often each name has been saved in this step.
    _failed: set[str]

    def __new__(cls, dump_path: str | os.PathLike[str], fmk: str = "pytorch") -> SingleSave:
        if fmk != "pytorch":
            raise UsageError(f"npu-probe's SingleSave is for pytorch; for {fmk}, use msprobe's")
        if cls._instance is None:
            saver = super().__new__(cls)
            saver._root = Path(writable_folder(os.path.abspath(dump_path), "dump_path"), "data")
            saver._step, saver._counts, saver._failed = 0, Counter(), set()
            cls._instance = saver
        return cls._instance

    def step(self) -> None:
        """End the step."""
        self._step += 1
        self._counts.clear()

    def save(self, data: Mapping[str, object]) -> None:
        """Save each value: a tensor, or lists and dicts of them. A failure is only logged."""
        if not isinstance(data, Mapping):
            raise UsageError(f'save() was given a {type(data).__name__}; give {{"name": tensor}}')
        log.mark(log.JOINED)
        rank = distributed.find_rank().number
        for key, value in data.items():
            name = _plain(key)
            place = f"step{self._step}/rank{rank}/micro_step{self._counts[name]}"
            self._counts[name] += 1
            try:
                folder = Path(writable_folder(str(self._root / name / place), "dump_path"))
                with unseen():
                    described = _save(value, folder, name)
                (folder / f"{name}.json").write_text(json.dumps({"data": described}))
            except Exception as error:
                pass_on_if_the_jobs(error)
                if name not in self._failed:
                    self._failed.add(name)
                    log.say(f"{name} is not saved, and the job goes on: {error}", rank)


def _save(value: object, folder: Path, name: str) -> object:
    """Write the tensors in `value` as `.npy` files, and return their statistics in its shape."""
    import numpy

    if isinstance(value, Mapping):
        return {str(k): _save(part, folder, f"{name}.{_plain(k)}") for k, part in value.items()}
    if isinstance(value, list | tuple):
        return [_save(part, folder, f"{name}.{index}") for index, part in enumerate(value)]
    if not isinstance(value, torch.Tensor):
        raise UsageError(f"it holds a {type(value).__name__}; give only tensors")
    values = statistics.on_host(value.detach()).float()
    numpy.save(folder / f"{name}.npy", values.numpy())
    measured = statistics.measure(values)
    figures = {key.lower(): measured[key] for key in ("Max", "Min", "Mean", "Norm")}
    return {**figures, "shape": list(values.shape)}


def _plain(key: object) -> str:
    """Return a name for a file or a folder that stays inside its parent."""
    return file_name(str(key)).strip(".") or "_"
