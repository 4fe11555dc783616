"""One output beside its reference, and the words for how they differ."""

from __future__ import annotations

import math
from functools import cached_property
from typing import NamedTuple

import torch

from probe_server.replay import formats
from probe_server.verdict.outcome import Status


class Mismatch(NamedTuple):
    """The parts of a failure's message, which the blocks of a large output can join."""

    cause: str
    off: int
    shape: torch.Size
    worst: int  # A flat index.
    values: str

    def __str__(self) -> str:
        index = [int(i) for i in formats.unravel_index(torch.tensor(self.worst), self.shape)]
        count = f"{self.off:,} of {self.shape.numel():,} elements are off"
        if not self.off:
            count = f"its {self.shape.numel():,} elements are off together, though none is alone"
        return f"{self.cause}: {count}; worst at {index}: {self.values}"


class Decision(NamedTuple):
    """The result of one test on an output."""

    status: Status
    error_to_allowed: float = 0.0
    message: str = ""
    off: torch.Tensor | None = None  # The flat indices of the elements at fault, the worst first.
    pattern: str = ""  # A diagnosis, where the test that failed is one in itself.
    mismatch: Mismatch | None = None


class OutputPair:
    """An actual output of `dtype`, beside the expected one, which is widened.

    `actual` and `before` are widened when they are first read, which most outputs never need.
    """

    def __init__(
        self,
        actual: torch.Tensor,
        expected: torch.Tensor,
        dtype: torch.dtype,
        before: torch.Tensor | None = None,
        origin: tuple[torch.Size, torch.Tensor] | None = None,
    ) -> None:
        self.given = actual, before if before is not None and before.shape == actual.shape else None
        self.expected, self.dtype, self.shape = expected, dtype, actual.shape
        # For a part of an output: the output's shape, and the flat indices of the part's elements.
        self.origin = origin

    @cached_property
    def actual(self) -> torch.Tensor:
        return self.given[0].to(formats.at_precision(self.given[0].dtype))

    @cached_property
    def before(self) -> torch.Tensor | None:
        before: torch.Tensor | None = formats.converted(self.given[1])
        return before

    @cached_property
    def nearest(self) -> torch.Tensor:
        """The correctly rounded result."""
        return formats.rounded(self.expected, self.dtype)

    @cached_property
    def right(self) -> torch.Tensor:
        return same(self.actual, self.nearest)

    @property
    def least_share(self) -> float:
        """The least relative allowance: two roundings in 16 bits, one library function in more."""
        unit = formats.number_format(self.dtype).unit
        if self.dtype.itemsize == 1:  # One rounding, after those in 16 bits.
            return unit + 2 * formats.number_format(torch.bfloat16).unit
        return unit * (2 if unit > formats.SINGLE_UNIT else 8)

    def least_allowance(self) -> torch.Tensor:
        size = self.expected.abs().nan_to_num_(0, 0, 0)
        return size.mul_(self.least_share).add_(formats.number_format(self.dtype).floor)

    def error(self) -> torch.Tensor:
        """Return the absolute error, which is infinite where a NaN or an infinity is wrong."""
        actual, expected = self.actual, self.expected
        error = (actual - expected).abs()
        if math.isfinite(error.sum()):
            return error
        right = self.right & ~actual.isfinite()
        if not actual.is_complex():  # Rounding may tip a value near the limit over it.
            largest = formats.number_format(self.dtype).largest
            tipped = actual.isinf() & expected.isfinite() & (expected * actual.sign() > largest / 2)
            error = torch.where(tipped, (largest - expected.abs()).clamp(min=0), error)
        return error.nan_to_num(torch.inf, torch.inf).masked_fill(right, 0)

    def part(self, indices: torch.Tensor) -> OutputPair:
        actual, expected = (formats.taken(side, indices) for side in (self.given[0], self.expected))
        return OutputPair(actual, expected, self.dtype, origin=(self.shape, indices))

    def matching(self, other: object) -> torch.Tensor | None:
        """Return the elements of another version of the whole output that match these."""
        shape, indices = self.origin or (self.shape, None)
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
        """Return a failing decision. `excess` is each element's error over its allowance."""
        excess = excess.flatten()
        worst = excess.argmax()
        shape, indices = self.origin or (self.shape, None)
        actual, expected = (
            _number(side.take(worst).item()) for side in (self.actual, self.expected)
        )
        allowance = 0.0 if allowed is None else allowed.take(worst).item()
        off = (excess > 1).nonzero().flatten()
        values = f"actual {actual}, expected {expected}, allowed error {allowance:.3g}"
        mismatch = Mismatch(
            cause, len(off), shape, int(worst if indices is None else indices[worst]), values
        )
        if not len(off):  # It is off only as a whole.
            off = (excess >= excess[worst] / 2).nonzero().flatten()
        off = off[excess[off].argsort(descending=True, stable=True)]
        return Decision(
            status,
            ratio,
            str(mismatch),
            off if indices is None else indices[off],
            mismatch=mismatch,
        )


def same(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    equal = first == second
    if formats.is_inexact(first.dtype) and not equal.all():
        equal |= first.isnan() & second.isnan()
    return equal


def _number(value: complex) -> str:
    return str(value) if isinstance(value, int) else f"{value:.9g}"
