"""Tells a spike from a series' own scatter."""

from collections import deque
from statistics import median

_WINDOW = 128
_LEAST_HISTORY = 16
# A series that has fallen towards zero jumps by large factors, and that harms nothing.
_LEAST_OF_THE_START = 0.25
_STARTING_STEPS = 2
_DIVERGED_FACTOR = 100.0
_LEAST_STARTING_LOSS = 1.0  # A policy's loss, or a penalty, starts at zero.


class Series:
    """The recent sizes of one quantity.

    A spike exceeds the largest of them by `least_factor`, and by the square of the factor between
    that and their median. So a series that scatters widely must jump much further.
    """

    def __init__(self, least_factor: float) -> None:
        self._least_factor = least_factor
        self._recent: deque[float] = deque(maxlen=_WINDOW)
        self._start = 0.0

    @property
    def recent(self) -> list[float]:
        return list(self._recent)

    def is_spike(self, size: float) -> bool:
        """Judge a finite size, and add it to the series."""
        recent, spike = self._recent, False
        if len(recent) < _LEAST_HISTORY:
            self._start = median((*recent, size))
        elif size > self._least_factor * recent[-1] and (usual := median(recent)) > 0:
            largest = max(recent)
            scatter = largest / usual
            limit = largest * max(self._least_factor, scatter * scatter)
            if spike := size > max(limit, _LEAST_OF_THE_START * self._start):
                size = self._least_factor * largest  # Or it would hide the next.
        recent.append(size)
        return spike


class Divergence:
    """Notices, once, a loss that has left its start far behind: early, or in many small rises."""

    def __init__(self) -> None:
        self._steps: set[int] = set()  # The first few, in which the start is taken.
        self._start = _LEAST_STARTING_LOSS
        self._has_happened = False

    def happens(self, step: int, size: float) -> bool:
        """Judge the size of a finite loss. A job may have several, which its first steps show."""
        if len(self._steps) < _STARTING_STEPS:
            self._steps.add(step)
        if step in self._steps:
            self._start = max(self._start, size)
        elif size > _DIVERGED_FACTOR * self._start and not self._has_happened:
            self._has_happened = True
            return True
        return False
