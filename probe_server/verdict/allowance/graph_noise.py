"""Estimates how far from the reference an honest run of a graph may be, for each element.

Trials disturb each step as `RoundingNoise` does one operator, at that step's own precision. They
seldom flip a comparison that the device may have flipped. So pairs of wide trials follow, with
errors several times as large and of opposite signs: what is smooth cancels, and the jumps remain.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch

from probe_proto.call import leaves
from probe_server.replay import formats
from probe_server.replay.graphs.kernels import Kernel
from probe_server.replay.graphs.steps import Compute, Step, Value, Variant, evaluate, steps_for
from probe_server.replay.rule import Accumulation
from probe_server.replay.schemas import Arguments
from probe_server.verdict.allowance.noise import RoundingNoise
from probe_server.verdict.allowance.summation import Arithmetic

# An honest error is seldom over one deviation. Four of them flip what it can, in most pairs.
_WIDE = 4.0
# No kernel rounds one of these whose result its dtype can hold, as with positions and masks.
_EXACT_IF_IT_FITS = ("add", "sub", "rsub", "mul", "arange")
# Their vectorised forms subtract from 1, and so err by float32's unit also near zero.
_FROM_ONE = ("erf", "tanh", "expm1")
_SAMPLE = 4096


def gain(result: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the share by which the larger half of the elements is typically too large."""
    step = expected.numel() // _SAMPLE + 1
    result, expected = (side.flatten()[::step] for side in (result, expected))
    sizes = expected.abs().nan_to_num(0, 0)
    larger = (sizes > 0) & (sizes >= sizes.median())
    return float((result[larger] / expected[larger] - 1).real.nan_to_num(0).median().nan_to_num(0))


class _Spread:
    """How one output has moved in the runs so far."""

    def __init__(self, expected: torch.Tensor, baseline: Any) -> None:
        self.expected = expected
        # A decomposition may compute something else than the kernel, which is no rounding error.
        self.baseline = baseline if self.is_like(baseline) else expected
        self.squares: Any = 0.0
        self.jumps: Any = 0.0
        self.farthest = torch.zeros((), dtype=torch.float64)  # In any run that counts in full.
        self.gains = [0.0]
        self.trials = self.pairs = 0

    def is_like(self, result: Any) -> bool:
        return torch.is_tensor(result) and result.shape == self.expected.shape

    def _moved(self, result: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
        """It is NaN where one is finite and the other is not, or is not in the same way."""
        if not formats.holds_fractions(result):
            return (result.long() - start.long()).double()
        moved = result - start
        if not moved.sum().isfinite():
            same = (result == start) | (result.isnan() & start.isnan())
            moved = moved.masked_fill(~moved.isfinite(), torch.nan).masked_fill(same, 0)
        return moved

    def add_trial(self, result: Any) -> None:
        if self.is_like(result):
            self.squares += self._moved(result, self.baseline).abs().square_().nan_to_num_(0)
            self.trials += 1
            if formats.holds_fractions(result) and result.numel():
                self.gains.append(gain(result, self.baseline))

    def add_pair(self, *results: Any) -> None:
        if all(map(self.is_like, results)):
            first, second = (self._moved(result, self.baseline) for result in results)
            if formats.holds_fractions(self.expected):
                self.jumps += (first + second).abs().square_()
            else:
                self.farthest = self.farthest.maximum(first.abs().maximum(second.abs()))
            self.pairs += 1

    def add_other_form(self, result: Any) -> None:
        if self.is_like(result):
            self.farthest = self.farthest.maximum(self._moved(result, self.expected).abs())

    def deviation(self, wide: bool) -> torch.Tensor:
        found = (self.farthest if wide else torch.zeros(()).double()).expand(self.expected.shape)
        for total, count in [(self.squares, self.trials), (self.jumps, self.pairs)][: 1 + wide]:
            if torch.is_tensor(total):
                found = found.maximum((total / count).sqrt_())
        if wide and not self.pairs:  # Each changed a shape, or left an operator's domain.
            found = torch.full_like(found, torch.inf)
        return found.nan_to_num(torch.inf, torch.inf).flatten()


class GraphDeviations:
    """The deviations of one region's outputs, refined on demand. They are asked for in order."""

    def __init__(
        self,
        targets: Sequence[Value],
        flags: Mapping[str, str],
        fused: bool,
        habitual: bool,
        on_progress: Callable[[], None],
        room: int,
    ) -> None:
        """It keeps `room` bytes of widened inputs, and widens the others at each use."""
        self._targets, self._flags, self._fused = targets, flags, fused
        self._habitual, self._on_progress = habitual, on_progress
        self._widened: dict[Value, torch.Tensor] = {}
        self._room = room
        self._noises: dict[tuple[object, torch.dtype], RoundingNoise] = {}
        self._settled: set[Value] = set()  # Every honest run has the very same of these.
        self._spreads: dict[int, _Spread] = {}
        self._trials = self._pairs = 0
        self.expected = evaluate(targets, self._read, self._plain)

    def of(self, index: int, trials: int, pairs: int) -> torch.Tensor:
        """Return the flat deviations of an output. One is infinite if there is no bound on it."""
        self._spreads = {at: spread for at, spread in self._spreads.items() if at >= index}
        if not self._spreads:
            baselines = evaluate(self._targets, self._read, self._noting_settled)
            self._spreads = {
                at: _Spread(expected, baselines[at])
                for at, expected in enumerate(self.expected)
                if at >= index and torch.is_tensor(expected)
            }
        spreads = self._spreads.values()
        while self._trials < trials:
            self._trials += 1
            for spread, result in zip(spreads, self._trial(self._trials), strict=True):
                spread.add_trial(result)
        if pairs and not self._pairs:
            for results in self._run(self._read, self._rounding), self._recomputed():
                for spread, result in zip(spreads, results, strict=False):
                    spread.add_other_form(result)
        while self._pairs < pairs:
            self._pairs += 1
            sides = (self._trial(self._pairs, sign * _WIDE) for sign in (1, -1))
            for spread, *results in zip(spreads, *sides, strict=True):
                spread.add_pair(*results)
        return self._spreads[index].deviation(wide=bool(pairs))

    def largest_gain(self, index: int, trials: int) -> float:
        """Return how far an honest run has scaled an output as a whole."""
        self.of(index, trials, 0)
        rounded, spread = self.rounded_at_each_step[index], self._spreads[index]
        systematic = gain(rounded, spread.expected) if spread.is_like(rounded) else math.inf
        return max(map(abs, [systematic, *spread.gains]))

    def shape_varies(self, index: int, pairs: int) -> bool:
        self.of(index, 0, pairs)
        return self._spreads[index].pairs < self._pairs

    @cached_property
    def rounded_at_each_step(self) -> list[Any]:
        """What a run of the graph's operators one by one would give."""
        return evaluate(self._targets, self._read, self._rounding)

    def from_inputs(self, given: Mapping[Value, Any]) -> list[Any]:
        """Run the reference on other stored values."""
        return evaluate(self._targets, given.__getitem__, self._plain)

    @cached_property
    def inputs(self) -> list[Value]:
        """The stored values that the outputs are worked out from."""
        reads = [value for step in steps_for(self._targets) for value in step.reads]
        reads += [target for target in self._targets if target.step is None]
        return list(dict.fromkeys(value for value in reads if value.stored is not None))

    def _run(self, read: Callable[[Value], Any], compute: Compute) -> list[Any]:
        return evaluate([self._targets[at] for at in self._spreads], read, compute)

    def _read(self, value: Value) -> torch.Tensor:
        if (wide := self._widened.get(value)) is None:
            wide = formats.converted(value.stored)
            if wide.nbytes <= self._room:
                self._widened[value], self._room = wide, self._room - wide.nbytes
        return wide

    def _is_loose(self, value: Value) -> bool:
        """Tell whether a kernel may have used a stored value as it was before its rounding."""
        return self._fused and value.step is not None and value.is_inexact

    def _plain(self, step: Step, arguments: Arguments, choice: int = 0) -> Any:
        self._on_progress()
        run, arguments = step.runnable(arguments, Variant(self._habitual, choice))
        return run(arguments)

    def _rounding(self, step: Step, arguments: Arguments) -> Any:
        if not isinstance(step, Kernel):
            return self._plain(step, arguments)
        if step.is_exact:  # Such as a comparison, which rounds its scalar first.
            narrowed = partial(formats.rounded_scalar, dtype=step.replay.working_dtype)
            arguments = arguments.mapped(lambda v: narrowed(v) if isinstance(v, float) else v)
        return [
            formats.rounded(result, value.dtype)
            if torch.is_tensor(result) and value.dtype
            else result
            for result, value in zip(self._plain(step, arguments), step.results, strict=True)
        ]

    def _recomputed(self) -> list[Any]:
        """A kernel may work out again what another has stored."""
        if not (loose := list(filter(self._is_loose, self.inputs))):
            return []
        again = {
            value: result
            for value, result in zip(loose, evaluate(loose, self._read, self._plain), strict=True)
            if torch.is_tensor(result)
        }
        return self._run(lambda v: again[v] if v in again else self._read(v), self._plain)

    def _noting_settled(self, step: Step, arguments: Arguments) -> Any:
        results = list(leaves(self._disturbed(0, 1.0, step, arguments)))
        is_settled = all(
            value in self._settled if value.stored is None else not self._is_loose(value)
            for value in step.reads
        )
        if is_settled and isinstance(step, Kernel) and _rounds(step):
            pairs = zip(results, step.results, strict=True)
            is_settled = (step.is_exact or step.replay.name in _EXACT_IF_IT_FITS) and all(
                formats.rounded(result, value.dtype).equal(result)
                for result, value in pairs
                if value.dtype and result is not None
            )
        if is_settled:
            self._settled.update(step.results)
        return results

    def _trial(self, number: int, width: float = 1.0) -> list[Any]:
        disturbed: dict[Value, Any] = {}

        def read(value: Value) -> Any:
            if not self._is_loose(value):
                return self._read(value)
            if value not in disturbed:
                disturbed[value] = self._rounded(value, self._read(value), number, width)
            return disturbed[value]

        return self._run(read, partial(self._disturbed, number, width))

    def _disturbed(self, number: int, width: float, step: Step, arguments: Arguments) -> Any:
        choice = 0 if width == 1 else 2 * number + (width < 0)
        if not isinstance(step, Kernel) or not _rounds(step) or step.results[0] in self._settled:
            return self._plain(step, arguments, choice)
        if step.is_exact:
            pairs = zip(step.results, self._plain(step, arguments, choice), strict=True)
            return [self._rounded(value, result, number, width) for value, result in pairs]
        self._on_progress()
        run, arguments = step.runnable(arguments, Variant(self._habitual, choice))
        own = step.accumulation or Accumulation(step.replay.working_dtype)
        dtype = own.working_dtype
        results = self._noise(step, dtype, own.flags).trial(number, run, arguments, width)
        if step.replay.name in _FROM_ONE:
            noise = self._noise(step.results[0], torch.promote_types(dtype, torch.float32))
            return noise.trial(number, lambda a: a.x + 1.0 - 1.0, Arguments(x=results[0]), width)
        return results

    def _rounded(self, value: Value, result: Any, number: int, width: float) -> Any:
        """In a trial, multiplying by one stands for a rounding. Eight bits are really rounded."""
        if not (number and value.dtype and value.is_inexact and value.dtype.itemsize > 1):
            return result
        noise = self._noise(value, value.dtype)
        return noise.trial(number, lambda a: a.x * 1.0, Arguments(x=result), width)

    def _noise(self, owner: object, dtype: torch.dtype, flags: Any = ()) -> RoundingNoise:
        if (key := (owner, dtype)) not in self._noises:
            arithmetic = Arithmetic(dtype, {**self._flags, **dict(flags)}, ordered=True)
            self._noises[key] = RoundingNoise(arithmetic, seed=len(self._noises))
        return self._noises[key]


def _rounds(step: Kernel) -> bool:
    """Tell whether a step may round. An exact one does if it narrows a tensor or a scalar."""
    results = [value.dtype for value in step.results if value.dtype and value.is_inexact]
    if not results or not step.is_exact:
        return bool(results or step.replay.rule.quantised)
    unit = formats.number_format(results[0]).unit
    sources = [value.dtype for value in step.reads if value.dtype and value.is_inexact]
    scalars = (leaf for leaf in leaves(list(step.arguments.values())) if type(leaf) is float)
    return (
        not sources
        or step.replay.name == "copy"
        or any(formats.number_format(source).unit < unit for source in sources)
        or any(formats.rounded_scalar(scalar, results[0]) != scalar for scalar in scalars)
    )
