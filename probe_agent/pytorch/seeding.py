"""msprobe's `seed_all`."""

import contextlib
import os
import random
from typing import Any

import torch

from probe_agent import notices
from probe_proto.errors import UsageError

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d")


def seed_all(
    seed: int = 1234, mode: bool = False, rm_dropout: bool = False, is_enhanced: bool = False
) -> None:
    """Seed Python, NumPy, torch and every device.

    `mode` asks for deterministic kernels and collectives. `rm_dropout` turns dropout off, because
    devices draw different masks from one seed.
    """
    if isinstance(seed, bool) or not isinstance(seed, int) or not 0 <= seed < 2**32:
        raise UsageError(f"seed is {seed!r}; give an integer from 0 to 2**32 - 1")
    if is_enhanced:
        notices.say("seed_all(is_enhanced=True) seeds once, and not again before each draw")
    os.environ["PYTHONHASHSEED"] = str(seed)
    os.environ["HCCL_DETERMINISTIC"] = str(bool(mode)).lower()
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    random.seed(seed)
    with contextlib.suppress(ImportError):
        import numpy

        numpy.random.seed(seed)
    torch.manual_seed(seed)
    torch.use_deterministic_algorithms(bool(mode))
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.benchmark = False
    if rm_dropout:
        for name in _DROPOUTS:
            setattr(torch.nn.functional, name, _keep_everything)


def _keep_everything(input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return input
