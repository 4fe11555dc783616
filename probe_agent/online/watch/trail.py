"""What the watch reads in one pass through a model."""

import math
from typing import Any, NamedTuple

# A value that is this negative, and dwarfs the largest beside it, is a mask's.
_LEAST_MASK = 1e4
_MASK_OVER_LARGEST = 100.0


class Point(NamedTuple):
    """A place in the model. All but the last field are those of `Magnitude` in probe.proto."""

    phase: str
    module: str
    quantity: str
    source: str = ""
    parameter: str = ""
    position: int = 0  # Among a whole model's inputs, or its outputs.


LOSS = Point("forward", "", "loss")
# What the loss was multiplied by, and so each gradient that follows.
FACTOR = Point("forward", "", "factor")
SCALE = Point("forward", "", "scale")  # The same, where it is known to be a gradient scaler's.

# A point, a dtype, and the least and the largest element. A norm is given as both.
Entry = tuple[Point, Any, float, float]


class Trail:
    """The entries of a forward pass, and of the backward and the update that follow it.

    An adapter's subclass may have values that are still on a device.
    """

    def __init__(self, step: int, parts: int) -> None:
        self.step = step
        self.parts = parts  # That are read.
        self.entries: list[Entry] = []
        self.outputs: list[list[int]] = []  # For each call of a model, the indices of its results.
        self.has_backward = self.has_update = False
        self.accumulates = False  # Whether its gradients include those of earlier trails.
        self.obstacle = ""  # Why some of it could not be read.

    def close(self) -> None:
        """Note that nothing more is read."""

    def has_arrived(self) -> bool:
        """Return whether the entries hold their values. Never waits."""
        return True


def magnitude(low: float, high: float) -> float:
    """Return the largest absolute value, leaving out a mask's."""
    if math.isnan(low) or math.isnan(high):
        return math.nan
    if low <= -_LEAST_MASK and -low >= _MASK_OVER_LARGEST * abs(high):
        return abs(high) if high > -math.inf else 0.0
    return max(abs(low), abs(high))
