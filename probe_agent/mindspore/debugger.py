"""msprobe's `PrecisionDebugger` and `seed_all`."""

from typing import Any

import mindspore

from probe_agent.debugger.precision_debugger import Debugger
from probe_agent.debugger.seeding import seed_process

_DROPOUT_FUNCTIONS = ("dropout", "dropout1d", "dropout2d", "dropout3d")
_DROPOUT_LAYERS = ("Dropout", "Dropout1d", "Dropout2d", "Dropout3d")


class PrecisionDebugger(Debugger):
    __doc__ = Debugger.__doc__
    _framework = "mindspore"


def seed_all(seed: int = 1234, mode: bool = False, rm_dropout: bool = False) -> None:
    """Seed Python, NumPy and MindSpore.

    `mode` asks for deterministic kernels and collectives. `rm_dropout` turns dropout off, because
    devices and frameworks draw different masks from one seed.
    """
    seed_process(seed, mode)
    mindspore.set_seed(seed)
    mindspore.manual_seed(seed)  # `mint` draws from another generator than `ops`.
    if mode:
        mindspore.set_deterministic(True)
    if rm_dropout:
        for space in (mindspore.ops, mindspore.mint.nn.functional):
            for name in _DROPOUT_FUNCTIONS:
                if hasattr(space, name):
                    setattr(space, name, _keep_everything)
        for space in (mindspore.nn, mindspore.mint.nn):
            for name in _DROPOUT_LAYERS:
                if hasattr(space, name):
                    getattr(space, name).construct = _pass_on


def _keep_everything(
    input: Any, p: float = 0.5, training: bool = True, inplace: Any = False, seed: Any = None
) -> Any:
    return input


def _pass_on(self: Any, x: Any) -> Any:
    return x
