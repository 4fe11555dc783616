"""A call of each fused operator, with its kernel written in another way than its reference.

Each module here with `CASES` is a family. `arguments(t)` makes the arguments from `t(*shape)`, a
random tensor in the dtype under test. Each backward kernel is autograd of the forward kernel.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch


class Case(NamedTuple):
    name: str
    kernel: Callable
    arguments: Callable  # It returns the positional arguments, and may end in a dict of the others.
    single: tuple = ()  # The results that are float32 whatever the input.
    differentiable: bool = True


def fine(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))
