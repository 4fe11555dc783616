"""One output beside its reference, and the words for how they differ."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from probe_server.replay import formats
from probe_server.verdict.outcome import Status


class Decision(NamedTuple):
    status: Status
    error_to_allowed: float = 0.0
    message: str = ""


@dataclass
class Comparison:
    """Both sides are widened. `dtype` is the one that the device returned."""

    actual: torch.Tensor
    expected: torch.Tensor
    dtype: torch.dtype
    before: torch.Tensor | None = None

    @cached_property
    def nearest(self) -> torch.Tensor:
        """The correctly rounded result."""
        return formats.rounded(self.expected, self.dtype)

    @cached_property
    def right(self) -> torch.Tensor:
        return same(self.actual, self.nearest)

    def describe(
        self, cause: str, excess: torch.Tensor, allowed: torch.Tensor | None = None
    ) -> str:
        """`excess` is each element's error over its allowance, so that above 1 it is off."""
        flat = int(excess.argmax())
        index = [int(i) for i in torch.unravel_index(torch.tensor(flat), excess.shape)]
        actual, expected = self.actual.flatten()[flat].item(), self.expected.flatten()[flat].item()
        allowance = 0.0 if allowed is None else allowed.flatten()[flat].item()
        return (
            f"{cause}: {int((excess > 1).sum()):,} of {excess.numel():,} elements are off; "
            f"worst at {index}: actual {_number(actual)}, expected {_number(expected)}, "
            f"allowed error {allowance:.3g}"
        )


def same(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    equal = first == second
    if formats.is_inexact(first.dtype) and not equal.all():
        equal |= first.isnan() & second.isnan()
    return equal


def _number(value: complex) -> str:
    return str(value) if isinstance(value, int) else f"{value:.9g}"
