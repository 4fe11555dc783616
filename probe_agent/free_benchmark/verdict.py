"""Perturbs one call, and decides whether its outputs moved more than an honest kernel's would.

Most outputs stay within a few roundings, and that settles it. For the rest, the call is run in
float64 to learn how the mathematics itself answers the perturbation, and how far it carries the
rounding of its inputs. Only what neither explains is a finding.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from probe_agent.free_benchmark.adapter import (
    HALVES,
    NotChecked,
    Rerun,
    Tensor,
    Tensors,
    Values,
    Way,
)
from probe_proto.formats import FORMATS, NumberFormat

# A call's usual error, in unit roundoffs: one in 16 bits. Wider formats round every term of a sum.
_UNITS = {"bfloat16": 1, "float16": 1, "float32": 256, "float64": 8192}
_FORMATS = {name: FORMATS[name] for name in _UNITS}
_WAYS = {"improve_precision": Way.RAISED, "to_cpu": Way.HOST}
_NOISES = ("add_noise", "bit_noise")
# Two results are each rounded once, and a fused call rounds what it passes on inside.
_MARGIN = 4
_JITTERED_RUNS = 3
# msprobe's limit for float32, 2e-4, is about this many times its spacing.
_ILL_CONDITIONED = 2048


class Finding(NamedTuple):
    """An output that moved further than rounding explains."""

    output: int
    ratio: float | None  # The worst element's relative change. None if it changed its sign.
    cause: str


def perturbed_result(
    mode: str, call: Rerun, outputs: Sequence[Tensor | None], tensors: Tensors
) -> Sequence[Tensor | None]:
    """Return what `fix` hands to the job. Raises NotChecked."""
    return _Trial(mode, call, outputs, tensors).after


def judge(
    mode: str, call: Rerun, outputs: Sequence[Tensor | None], tensors: Tensors, forward: bool
) -> list[Finding]:
    """Return a finding for each output that does not hold. Raises NotChecked."""
    trial = _Trial(mode, call, outputs, tensors)
    judged = [
        index
        for index, output in enumerate(outputs)
        if output is not None and (mode == "no_change" or tensors.format(output) in _FORMATS)
    ]
    if not judged:
        raise NotChecked("it has no floating output, and integers may turn on a tie")
    findings = [trial.finding(index, forward) for index in judged]
    return [finding for finding in findings if finding is not None]


class _Trial:
    """One call's perturbed run, and the further runs that are made only if needed."""

    def __init__(
        self, mode: str, call: Rerun, outputs: Sequence[Tensor | None], tensors: Tensors
    ) -> None:
        self._mode = mode
        self._call = call
        self._before = outputs
        self._tensors = tensors
        present = [tensor for tensor in (*call.inputs, *outputs) if tensor is not None]
        self._names = {*map(tensors.format, present)}

    @cached_property
    def after(self) -> Sequence[Tensor | None]:
        if self._mode == "improve_precision" and self._names.isdisjoint(HALVES):
            raise NotChecked("it has no 16-bit tensor to raise")
        return self._run(self._perturbed, _WAYS.get(self._mode, Way.SAME))

    def finding(self, index: int, forward: bool) -> Finding | None:
        tensors, before, after = self._tensors, self._before[index], self.after[index]
        assert before is not None and after is not None
        if tensors.identical(before, after):
            return None
        old, new = tensors.values(before, before), tensors.values(after, before)
        if self._mode == "no_change":
            return self._worst(index, old, new, self._gap(old, new), "the same call gave another")
        number = _FORMATS[tensors.format(before)]
        if self._mode in _WAYS and self._has_mask():  # A mask is meant to overflow.
            new = tensors.where(abs(new) > number.largest, new * math.inf, new)
            new = tensors.where((abs(new) == math.inf) & (abs(old) >= number.largest), old, new)
        size = self._finite(abs(old), number)
        allowed = _MARGIN * (self._rounding * self._with_neighbours(size) + number.floor)
        gap = self._gap(old, new)
        if (gap <= allowed).all():
            return None
        moved = self._finite(gap, number)
        if forward and self._mode in _NOISES and self._is_amplified(index, moved, size):
            return self._worst(index, old, new, moved, "the call is ill-conditioned")
        if self._mode not in _WAYS and self._reference is not None:
            gap, reach = self._unexplained(index, old, new)
            reach = self._with_neighbours(self._finite(reach, number))
            allowed = self._larger(allowed, _MARGIN * self._rounding * reach)
        elif self._mode == "change_value":
            raise NotChecked("it cannot run at a higher precision, to show what the swap should do")
        if (gap <= allowed).all():
            return None
        spread = self._with_neighbours(self._finite(self._spread(index), number))
        allowed = self._larger(allowed, _MARGIN * spread)
        if (gap <= allowed).all():
            return None
        return self._worst(index, old, new, gap / allowed, "rounding does not explain the change")

    @cached_property
    def _rounding(self) -> float:
        names = (*self._names, self._call.inner_format)
        return max(_usual_error(name) for name in names if name in _FORMATS)

    @cached_property
    def _floating(self) -> list[int]:
        formats = map(self._tensors.format, self._call.inputs)
        return [at for at, name in enumerate(formats) if name in _FORMATS]

    @cached_property
    def _perturbed(self) -> Sequence[Tensor]:
        tensors, inputs = self._tensors, list(self._call.inputs)
        if self._mode == "no_change" or self._mode in _WAYS:
            return inputs
        for at in self._floating:
            if self._mode == "add_noise":  # Towards zero, so that a probability stays one.
                changed = tensors.scaled(inputs[at], 1 - self._noise(at), seed=0)
            elif self._mode == "bit_noise":
                changed = tensors.flipped(inputs[at])
            else:
                changed = tensors.swapped(inputs[at])
            if not tensors.identical(changed, inputs[at]):
                inputs[at] = changed
                return inputs
        raise NotChecked("it has no floating input that the perturbation changes")

    def _noise(self, at: int) -> float:
        """Return the relative size of an input's noise. Less than a spacing changes nothing."""
        name = self._tensors.format(self._call.inputs[at])
        added = _usual_error(name) / _MARGIN if self._mode == "add_noise" else 0.0
        return max(2 * _FORMATS[name].unit, added)

    def _run(self, inputs: Sequence[Tensor], way: Way) -> Sequence[Tensor | None]:
        outputs = self._call.run(inputs, way)
        shapes = [
            [None if output is None else tuple(output.shape) for output in side]
            for side in (outputs, self._before)
        ]
        if shapes[0] != shapes[1]:
            raise NotChecked("the shape of its result depends on the values")
        return outputs

    @cached_property
    def _reference(self) -> tuple[Way, Sequence[Tensor | None]] | None:
        """Return a more precise way to run the call, and its outputs. Fused ones have no CPU's."""
        for way in (Way.EXACT,) if self._names.isdisjoint(HALVES) else (Way.EXACT, Way.RAISED):
            try:
                return way, self._run(self._call.inputs, way)
            except NotChecked:
                continue
        return None

    @cached_property
    def _reference_after(self) -> Sequence[Tensor | None]:
        assert self._reference is not None
        return self._run(self._perturbed, self._reference[0])

    def _unexplained(self, index: int, old: Values, new: Values) -> tuple[Values, Values]:
        """Return the change that the mathematics does not ask for, and the size of the values."""
        assert self._reference is not None
        tensors, beside = self._tensors, self._before[index]
        first = tensors.values(self._reference[1][index], beside)
        second = tensors.values(self._reference_after[index], beside)
        largest = _FORMATS[tensors.format(beside)].largest
        in_range = (abs(first) < largest) & (abs(second) < largest)
        gap = self._gap(new - old, second - first)
        gap = tensors.where(in_range & (self._gap(old, new) + abs(second - first) > 0), gap, 0.0)
        return gap, self._larger(abs(first), abs(second))

    @cached_property
    def _jittered(self) -> list[tuple[Sequence[Tensor | None], Sequence[Tensor | None]]]:
        """Pairs of outputs, without and with two roundings of noise on half of every input."""
        way, plain = self._reference or (Way.SAME, self._before)
        starts = [(self._call.inputs, plain)]
        if self._mode == "change_value":
            starts.append((self._perturbed, self._reference_after))
        pairs = []
        for inputs, outputs in starts:
            for run in range(_JITTERED_RUNS):
                jittered = list(inputs)
                for at in self._floating:
                    factor = 1 - 2 * self._rounding
                    jittered[at] = self._tensors.scaled(
                        inputs[at], factor, 1 + run + _JITTERED_RUNS * at
                    )
                pairs.append((outputs, self._run(jittered, way)))
        return pairs

    def _spread(self, index: int) -> Values:
        """Return how far each element moves when the inputs are rounded another way."""
        tensors, beside = self._tensors, self._before[index]
        gaps = [
            self._gap(tensors.values(plain[index], beside), tensors.values(jittered[index], beside))
            for plain, jittered in self._jittered
        ]
        return sum(gaps) / len(gaps)

    def _is_amplified(self, index: int, moved: Values, size: Values) -> bool:
        """Return whether the call magnifies noise.

        A step, such as that of `floor`, moves few elements, or does not move them again.
        """
        tensors, inputs, beside = self._tensors, list(self._perturbed), self._before[index]
        (at,) = (at for at in self._floating if inputs[at] is not self._call.inputs[at])
        limit = _ILL_CONDITIONED * self._noise(at) * self._with_neighbours(size)
        many = max(2, math.prod(size.shape) / 10)
        if float((moved > limit).sum()) < many:
            return False
        further = []
        for multiple in (2, 3):
            inputs[at] = tensors.scaled(self._call.inputs[at], 1 - multiple * self._noise(at))
            further.append(tensors.values(self._run(inputs, Way.SAME)[index], beside))
        return float((self._gap(*further) > limit).sum()) >= many

    def _has_mask(self) -> bool:
        for at in self._floating:
            tensor = self._call.inputs[at]
            largest = _FORMATS[self._tensors.format(tensor)].largest
            if (abs(self._tensors.values(tensor, tensor)) > largest / 2).any():
                return True
        return False

    def _gap(self, one: Values, other: Values) -> Values:
        """Return the distance: none between like infinities or NaNs, else infinite to a NaN."""
        where, gap = self._tensors.where, abs(one - other)
        alike = (one == other) | ((one != one) & (other != other))
        return where(alike, 0.0, where(gap != gap, math.inf, gap))

    def _finite(self, sizes: Values, number: NumberFormat) -> Values:
        return self._tensors.where(sizes <= number.largest * 1.01, sizes, 0.0)

    def _with_neighbours(self, sizes: Values) -> Values:
        """Add the size typical of the row or tensor, whose error a cancelled element has too."""
        if not sizes.shape:
            return sizes
        typical = self._tensors.where(sizes < 1e30, sizes, 0.0)  # A mask says nothing of the rest.
        return sizes + self._larger(typical.mean(-1)[..., None], typical.mean())

    def _larger(self, one: Values, other: Values) -> Values:
        return self._tensors.where(one > other, one, other)

    def _worst(self, index: int, old: Values, new: Values, excess: Values, cause: str) -> Finding:
        at = int(excess.reshape(-1).argmax())
        first, second = float(old.reshape(-1)[at]), float(new.reshape(-1)[at])
        if first * second < 0:
            return Finding(index, None, cause)
        least = min(abs(first), abs(second))
        return Finding(index, abs(first - second) / least if least else math.inf, cause)


def _usual_error(name: str) -> float:
    return _UNITS[name] * _FORMATS[name].unit
