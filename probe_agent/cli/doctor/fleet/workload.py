"""The work that every device runs: the operators in which training spends its time."""

import math
import zlib
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch.nn import functional

from probe_agent.cli.doctor.device import DTYPES
from probe_agent.cli.doctor.fleet.records import Case
from probe_proto.torch_values import dtype_name

_WIDTHS_ON_HOST, _WIDTHS_ON_DEVICE = (128, 256, 512), (256, 1024, 4096)
_NUMBERS = (1 << 20) + 7  # A prime, so that no two rows of a larger tensor are alike.

Shapes = Callable[[int], Sequence[Sequence[int]]]  # Of the inputs, for a model of that width.


class Exercise(NamedTuple):
    """An operator. With `backward`, the last input is its output's gradient."""

    function: Callable[..., torch.Tensor]
    shapes: Shapes
    backward: bool = False

    def run(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if not self.backward:
            return [self.function(*inputs)]
        leaves = [tensor.detach().requires_grad_() for tensor in inputs[:-1]]
        output = self.function(*leaves)
        return [output.detach(), *torch.autograd.grad(output, leaves, inputs[-1])]


def _rows(count: int) -> Shapes:
    return lambda n: [(n // 2, n)] * count


def _uneven(n: int) -> list[tuple[int, ...]]:
    rows, outputs = n // 4 + 1, n - 5
    return [(rows, n), (outputs, n), (outputs,), (rows, outputs)]


def _attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    return functional.scaled_dot_product_attention(query, key, value, is_causal=True)


def _layer_norm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return functional.layer_norm(x, weight.shape, weight, bias)


def _lookup(table: torch.Tensor) -> torch.Tensor:
    rows = torch.arange(len(table)) * 37 % len(table)
    return functional.embedding(rows.to(table.device), table)


def _update(weight: torch.Tensor, mean: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    return weight.addcdiv(mean.lerp(gradient, 0.125), (gradient * gradient + 1).sqrt())


EXERCISES = {
    "mm": Exercise(torch.mm, lambda n: [(n // 2, n), (n, n)]),
    "mm of few rows": Exercise(torch.mm, lambda n: [(3, n), (n, n)]),
    "linear and its backward": Exercise(functional.linear, _uneven, True),
    "bmm": Exercise(torch.bmm, lambda n: [(8, n // 4, 128), (8, 128, n // 4)]),
    "attention and its backward": Exercise(_attention, lambda n: [(1, 8, n // 4, 128)] * 4, True),
    "conv2d": Exercise(
        functional.conv2d, lambda n: [(2, n // 16, 18, 18), (n // 16, n // 16, 3, 3)]
    ),
    "softmax and its backward": Exercise(lambda x: x.softmax(-1), _rows(2), True),
    "layer_norm and its backward": Exercise(
        _layer_norm, lambda n: [(n // 2, n), (n,), (n,), (n // 2, n)], True
    ),
    "sum": Exercise(lambda x: torch.cat([x.sum(0), x.sum(1)]), _rows(1)),
    "add": Exercise(torch.add, _rows(2)),
    "mul": Exercise(torch.mul, _rows(2)),
    "exp": Exercise(torch.exp, _rows(1)),
    "silu and its backward": Exercise(functional.silu, _rows(2), True),
    "Adam's update": Exercise(_update, _rows(3)),
    "embedding": Exercise(_lookup, _rows(1)),
    "cast": Exercise(lambda x: x.half() if x.dtype == torch.float32 else x.float(), _rows(1)),
    "copy": Exercise(torch.clone, _rows(1)),
    "transposing copy": Exercise(lambda x: x.t().contiguous(), _rows(1)),
    "copy to the host and back": Exercise(lambda x: x.to("cpu", copy=True).to(x.device), _rows(1)),
}


def rounds(device_type: str) -> list[list[Case]]:
    """Return the cases of each size, from the smallest."""
    return [
        [Case(name, dtype_name(dtype), width) for name in EXERCISES for dtype in DTYPES]
        for width in (_WIDTHS_ON_HOST if device_type == "cpu" else _WIDTHS_ON_DEVICE)
    ]


def inputs_of(case: Case) -> list[torch.Tensor]:
    """Return them on the host."""
    numbers, inputs = _numbers(getattr(torch, case.dtype)), []
    for position, shape in enumerate(EXERCISES[case.exercise].shapes(case.width)):
        start = zlib.crc32(f"{case}/{position}".encode()) % _NUMBERS
        whole, rest = divmod(math.prod(shape), _NUMBERS)
        parts = [numbers[start : start + count] for count in (*[_NUMBERS] * whole, rest)]
        inputs.append(torch.cat(parts).view(tuple(shape)))
    return inputs


@cache
def _numbers(dtype: torch.dtype) -> torch.Tensor:
    """Return numbers between -2 and 2, twice over. `randn` would depend on the host's CPU."""
    generator = torch.Generator().manual_seed(0)
    first, second = torch.randint(1 << 23, (2, _NUMBERS), generator=generator)
    return torch.div((first - second).float(), 1 << 22).to(dtype).repeat(2)
