"""One output beside its reference, and the words for how they differ."""

from __future__ import annotations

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
    off: torch.Tensor | None = None  # The flat indices of the elements at fault, the worst first.
    pattern: str = ""  # A diagnosis, where the test that failed is one in itself.


@dataclass
class Comparison:
    """Both sides are widened. `dtype` is the one that the device returned."""

    actual: torch.Tensor
    expected: torch.Tensor
    dtype: torch.dtype
    before: torch.Tensor | None = None
    # For a part of an output: the output's shape, and the flat indices of the part's elements.
    origin: tuple[torch.Size, torch.Tensor] | None = None

    @cached_property
    def nearest(self) -> torch.Tensor:
        """The correctly rounded result."""
        return formats.rounded(self.expected, self.dtype)

    @cached_property
    def right(self) -> torch.Tensor:
        return same(self.actual, self.nearest)

    def part(self, indices: torch.Tensor) -> Comparison:
        actual, expected = self.actual.take(indices), self.expected.take(indices)
        return Comparison(actual, expected, self.dtype, origin=(self.actual.shape, indices))

    def matching(self, other: object) -> torch.Tensor | None:
        """Return the elements of another version of the whole output that match these."""
        shape, indices = self.origin or (self.actual.shape, None)
        if not isinstance(other, torch.Tensor) or other.shape != shape:
            return None
        return (other if indices is None else other.take(indices)).to(self.actual.dtype)

    def failure(
        self,
        status: Status,
        ratio: float,
        cause: str,
        excess: torch.Tensor,
        allowed: torch.Tensor | None = None,
    ) -> Decision:
        """`excess` is each element's error over its allowance, so that above 1 it is off."""
        excess = excess.flatten()
        worst = excess.argmax()
        shape, indices = self.origin or (self.actual.shape, None)
        index = torch.unravel_index(worst if indices is None else indices[worst], shape)
        actual, expected = (
            _number(side.take(worst).item()) for side in (self.actual, self.expected)
        )
        allowance = 0.0 if allowed is None else allowed.take(worst).item()
        off = (excess > 1).nonzero().flatten()
        message = (
            f"{cause}: {len(off):,} of {shape.numel():,} elements are off; "
            f"worst at {[int(i) for i in index]}: actual {actual}, expected {expected}, "
            f"allowed error {allowance:.3g}"
        )
        if not len(off):  # It is off only as a whole.
            off = (excess >= excess[worst] / 2).nonzero().flatten()
        off = off[excess[off].argsort(descending=True, stable=True)]
        return Decision(status, ratio, message, off if indices is None else indices[off])


def same(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    equal = first == second
    if formats.is_inexact(first.dtype) and not equal.all():
        equal |= first.isnan() & second.isnan()
    return equal


def _number(value: complex) -> str:
    return str(value) if isinstance(value, int) else f"{value:.9g}"
