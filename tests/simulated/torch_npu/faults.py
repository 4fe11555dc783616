"""Which faults are planted. The package's docstring lists them."""

import os
from contextlib import contextmanager

_planted = {os.environ.get("SIMULATED_NPU_FAULT")}


@contextmanager
def planted(name):
    _planted.add(name)
    try:
        yield
    finally:
        _planted.discard(name)


def is_planted(name):
    return name in _planted


def spoil(output):
    if output.is_floating_point():
        output.mul_(1.1)
    else:
        output.copy_(output == 0)
