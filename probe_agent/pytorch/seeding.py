"""msprobe's `seed_all`."""

import os
from typing import Any

import torch

from probe_agent import notices
from probe_agent.seeding import seed_process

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
        notices.say("seed_all(is_enhanced=True) seeds once, and not again before each draw")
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
