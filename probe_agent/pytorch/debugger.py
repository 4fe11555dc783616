"""msprobe's `PrecisionDebugger`, `module_dump`, `module_dump_end` and `seed_all`."""

from __future__ import annotations

import itertools
import os
from typing import Any

import torch

from probe_agent.debugger.precision_debugger import Debugger
from probe_agent.debugger.seeding import seed_process
from probe_agent.pytorch.dump.capture import DumpCapture
from probe_agent.pytorch.hooks.module_hooks import ModuleHook
from probe_agent.runtime import log
from probe_proto.errors import UsageError

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d")


def seed_all(
    seed: int = 1234, mode: bool = False, rm_dropout: bool = False, is_enhanced: bool = False
) -> None:
    """Seed Python, NumPy, torch and every device.

    `mode` asks for deterministic kernels and collectives. `rm_dropout` turns dropout off, because
    devices draw different masks from one seed.
    """
    seed_process(seed, mode)
    if is_enhanced:
        log.say("seed_all(is_enhanced=True) seeds once, and not again before each draw")
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.manual_seed(seed)
    torch.use_deterministic_algorithms(bool(mode))
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.benchmark = False
    if rm_dropout:
        for name in _DROPOUTS:
            setattr(torch.nn.functional, name, _keep_everything)


def _keep_everything(input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return input


class PrecisionDebugger(Debugger):
    __doc__ = Debugger.__doc__
    _framework = "torch"

    def _take_tokens(self, tokens: range) -> None:
        model = given[0] if isinstance(given := self._model(), list) else given
        if not isinstance(model, torch.nn.Module):
            raise UsageError("token_range counts the calls of a model; give start() the model too")
        numbers = itertools.count()

        def before(module: torch.nn.Module, args: object) -> None:
            if module is model:
                if (number := next(numbers)) == tokens.start:
                    self._resume()
                elif number == tokens.stop:
                    self._capture.pause()

        def end() -> None:
            hook.remove()
            if next(numbers) <= tokens.start and self._capture.task.in_chosen_step:
                self._say_once("the model ran too seldom to reach token_range; give an earlier one")

        self._capture.pause()
        hook, self._end_token_range = ModuleHook(before), end


def module_dump(module: torch.nn.Module, dump_name: str) -> None:
    """Until `module_dump_end`, dump `module` as `Module.<dump_name>.<Class>`, and nothing else."""
    if not isinstance(module, torch.nn.Module):
        raise UsageError(f"module_dump was given a {type(module).__name__}; give a torch.nn.Module")
    if not isinstance(dump_name, str) or not dump_name:
        raise UsageError(f'dump_name is {dump_name!r}; give a name, like "attention"')
    if isinstance(capture := PrecisionDebugger._require_instance()._capture, DumpCapture):
        capture.dump_as_unit((module, dump_name))


def module_dump_end() -> None:
    """Go back to dumping what the level says."""
    if isinstance(capture := PrecisionDebugger._require_instance()._capture, DumpCapture):
        capture.dump_as_unit(None)
