"""How far two honest runs may be apart at one tensor."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from probe_server.compare.distance import SINGLE_GRAIN, Distance

# A call has several inputs, and each may count more than once, as in a square.
_GROWTH = 4
# In grains: two sides that each round once differ by less than one, and two steps are usual.
_ROUNDS_ONCE, _ROUNDS_OFTEN = 2, 6


class Noise(NamedTuple):
    """Differences, each relative to the size of the tensor."""

    rms: float = 0.0
    peak: float = 0.0
    scale: float = 0.0  # Of the norm, in which independent errors average out.


def loudest(noises: Iterable[Noise]) -> Noise:
    return Noise(*map(max, zip(Noise(), *noises, strict=True)))


def measured(distance: Distance) -> Noise:
    if not distance.size or not distance.top:
        return Noise(*[0.0 if distance.same else math.inf] * 3)
    return Noise(distance.rms / distance.size, distance.peak / distance.top, distance.scale)


def averaging(distance: Distance, elements: int) -> float:
    """Return the most of its elements' noise that reaches a tensor's norm."""
    norm = distance.size * math.sqrt(elements)
    return min(1.0, 4 * distance.top / norm) if norm else 1.0


class Path(NamedTuple):
    """The way from a call's inputs to one tensor."""

    grain: float
    inherited: Noise
    simple: bool = False
    amplification: float = 1.0
    cancellation: float = 1.0  # How much larger the result would be if nothing cancelled.
    turning: float = 0.0  # The noise on values at which the result jumps.
    keeps_scale: bool = False  # Whether errors of different elements are independent.


def excess(distance: Distance, elements: int, path: Path) -> float:
    """Return the difference over its allowance. Above 1, rounding does not explain it."""
    found = measured(distance)
    if math.isinf(found.rms):
        return math.inf
    own = (_ROUNDS_ONCE if path.simple else _ROUNDS_OFTEN) * path.grain + distance.slack
    # A simple operator sums in float32, whatever it returns.
    own += (
        2 * (min(path.grain, SINGLE_GRAIN) if path.simple else path.grain) * (path.cancellation - 1)
    )
    gain = _GROWTH * path.amplification * path.cancellation
    noise, share = path.inherited, averaging(distance, elements)
    if path.turning:  # That share of the elements turns, or at least a few, each by its whole size.
        return found.rms / (own + gain * noise.rms + 2 * math.sqrt(path.turning) + share / 2)
    ratios = [
        found.rms / (own + gain * noise.rms),
        found.peak / (2 * own + 1.5 * gain * max(noise.peak, noise.rms)),
    ]
    if path.keeps_scale:
        ratios.append(found.scale / (own + gain * (noise.scale + noise.rms * share)))
    return max(ratios)
