"""The part of msprobe's `seed_all` that needs no framework."""

import contextlib
import os
import random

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
