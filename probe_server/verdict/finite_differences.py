"""Compares a gradient with finite differences of its function, all in float64.

Random directions show whether the two differ anywhere. A difference is then followed to one
element, and counts only if the function is smooth there.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch

# A step is a share of each element's size.
_STEP = 2.0**-22
_WITNESS_STEPS = (2.0**-20, 2.0**-14)
_DIRECTIONS = 2
_AGREEMENT = 1e-6
# So far from the call's values no tie is left, though a step may still cross a few kinks.
_NEARBY, _AGREEMENT_NEARBY = 1e-2, 2e-2
# With more elements, a search among the kinks costs too many runs of the function.
_MOST_SEARCHED_AMONG_KINKS = 1 << 14
_SEARCHES = 4
# Some of PyTorch's special functions are good to fewer digits than float64 has.
_ROUNDING = 64 * 2.0**-53
_LEAST_SHARE = 1e-3
_MARGIN = 16
_MASK_VALUE = 1e30


class Witness(NamedTuple):
    """An element at which the function is smooth, and its gradient is not its derivative."""

    position: int  # Flat, and in a complex tensor among the real and imaginary parts.
    derivative: float
    gradient: float


class Unsettled(Exception):
    """The gradient differs from the finite differences, but only where they cannot be trusted."""


class Function(NamedTuple):
    """A function of one flat, real tensor. Its value is the sum of `outputs` times `weights`."""

    outputs: Callable[[torch.Tensor], list[torch.Tensor]]
    weights: list[torch.Tensor]
    gradient: Callable[[torch.Tensor], torch.Tensor]
    factors: torch.Tensor | float = 1.0  # The gradient is meant to be the derivative times these.


def agrees(function: Function, x: torch.Tensor, gradient: torch.Tensor) -> bool:
    """Whether `gradient` is right at `x`, with no search for where it is not."""
    return _Point(function, x, gradient, torch.Generator().manual_seed(0)).agrees(_AGREEMENT)


def find_witness(function: Function, x: torch.Tensor, gradient: torch.Tensor) -> Witness | None:
    """Return None if `gradient` is right at `x`, apart from any kinks. Raises Unsettled."""
    generator = torch.Generator().manual_seed(0)
    here = _Point(function, x, gradient, generator)
    if here.agrees(_AGREEMENT):
        return None
    if here.passes_through_a_mask():
        raise Unsettled
    moved = x + here.direction() * _NEARBY
    nearby = _Point(function, moved, function.gradient(moved), generator)
    has_kinks = nearby.agrees(_AGREEMENT_NEARBY)
    is_large = len(x) > _MOST_SEARCHED_AMONG_KINKS
    if has_kinks and is_large:
        return None
    searched = here if has_kinks else nearby
    for _ in range(1 if is_large else _SEARCHES):
        position = searched.worst_position()
        # The median of equal values stays where it is when any one of them moves.
        is_tie = (x == x[position]).sum() > 1 and not nearby.witness(position)
        if not is_tie and (witness := here.witness(position)):
            return witness
        searched.sizes[position] = 0
    if not has_kinks:
        raise Unsettled
    return None


class _Point:
    """The function around one input."""

    def __init__(
        self,
        function: Function,
        x: torch.Tensor,
        gradient: torch.Tensor,
        generator: torch.Generator,
    ) -> None:
        self._function, self._x, self._generator = function, x, generator
        usable = (x.abs() < _MASK_VALUE) & gradient.isfinite()
        self._gradient, sizes = gradient.masked_fill(~usable, 0), x.abs().masked_fill(~usable, 0)
        typical = float(sizes.sum() / sizes.count_nonzero().clamp(min=1)) or 1.0
        self.sizes = sizes.masked_fill(usable & (x == 0), typical)

    def direction(self) -> torch.Tensor:
        draw = torch.rand(len(self._x), generator=self._generator, dtype=torch.float64) - 0.5
        return (draw + draw.sign() / 2) * self.sizes

    def agrees(self, share: float) -> bool:
        for _ in range(_DIRECTIONS):
            direction = self.direction()
            gap, rounding = self._gap(direction)
            if not abs(gap) <= share * float((self._gradient * direction).norm()) + rounding:
                return False
        return True

    def worst_position(self) -> int:
        """Halve a direction until one element is left, keeping the half that differs more."""
        direction, low, high = self.direction(), 0, len(self._x)
        total = self._gap(direction)[0]
        while high - low > 1:
            middle, part = (low + high) // 2, torch.zeros_like(direction)
            part[low:middle] = direction[low:middle]
            first = self._gap(part)[0]
            if math.isnan(first) or abs(first) >= abs(total - first):
                high, total = middle, first
            else:
                low, total = middle, total - first
        return low

    def witness(self, position: int) -> Witness | None:
        """The slopes to the left and the right must agree, for a short step and a long one."""
        if not (size := float(self.sizes[position])):
            return None
        unit, slopes, doubt = torch.zeros_like(self._x), [], 0.0
        unit[position] = 1
        for step in (side * share * size for share in _WITNESS_STEPS for side in (1, -1)):
            rise, rounding = self._rise(self._outputs, self._moved(unit * step))
            slopes.append(rise / step)
            doubt = max(doubt, rounding / abs(step))
        if not all(map(math.isfinite, slopes)):
            return None
        # Rounding may have swallowed a change: in a large output, or inside, as in `1 + erf(x)`.
        scale = self._output_size(0 if any(slopes) else 1)
        doubt = max(doubt, scale * _ROUNDING / (_WITNESS_STEPS[-1] * size))
        derivative, gradient = (slopes[0] + slopes[1]) / 2, float(self._gradient[position])
        least = _LEAST_SHARE * max(abs(derivative), abs(gradient))
        least += _AGREEMENT * float((self._gradient * self.sizes).norm()) / size
        least += _MARGIN * (max(slopes) - min(slopes) + doubt)
        return (
            Witness(position, derivative, gradient) if abs(derivative - gradient) > least else None
        )

    def _output_size(self, plus: float) -> float:
        """Return the norm of the terms of the function's value, with `plus` added to each size."""
        pairs = zip(self._outputs, self._function.weights, strict=True)
        return sum(float(((y.abs() + plus) * w).nan_to_num(0, 0, 0).norm()) for y, w in pairs)

    def passes_through_a_mask(self) -> bool:
        """Whether an output that counts is a mask's value, which no step can move."""
        pairs = zip(self._outputs, self._function.weights, strict=True)
        return any(((y <= -_MASK_VALUE) & (w != 0)).any() for y, w in pairs)

    @cached_property
    def _outputs(self) -> list[torch.Tensor]:
        return self._function.outputs(self._x)

    def _moved(self, step: torch.Tensor) -> list[torch.Tensor]:
        return self._function.outputs(self._x + step * self._function.factors)

    def _gap(self, direction: torch.Tensor) -> tuple[float, float]:
        """Return the central difference less the gradient's forecast, and its rounding error."""
        step = direction * _STEP
        rise, rounding = self._rise(self._moved(-step), self._moved(step))
        return rise / (2 * _STEP) - float(self._gradient @ direction), rounding / (2 * _STEP)

    def _rise(self, start: list[torch.Tensor], end: list[torch.Tensor]) -> tuple[float, float]:
        """Return the change of the function's value, and its rounding error."""
        rise = rounding = 0.0
        for before, after, weight in zip(start, end, self._function.weights, strict=True):
            if not before.shape == after.shape == weight.shape:
                return math.nan, 0.0
            idle = (before == after) | (weight == 0)
            rise += float(((after - before) * weight).masked_fill_(idle, 0).sum())
            rounding += float((after * weight).masked_fill_(idle, 0).norm()) * _ROUNDING
        return rise, rounding
