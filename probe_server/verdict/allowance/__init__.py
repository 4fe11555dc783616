"""Estimates how far from the reference an honest kernel may typically be, for each element."""

import math
from functools import cached_property
from typing import Any

import torch

from probe_server.replay import formats, skip_reasons
from probe_server.replay.replay import Replay
from probe_server.verdict.allowance import summation
from probe_server.verdict.allowance.noise import RoundingNoise
from probe_server.verdict.allowance.summation import Arithmetic


class Deviations:
    """The deviations of one replay's outputs, refined on demand: most pass on a rough estimate.

    For an elementwise call, `only` may give its shape and the flat indices that will be asked for.
    """

    def __init__(
        self,
        replay: Replay,
        expected: list[Any],
        ordered: bool,
        only: tuple[torch.Size, torch.Tensor] | None = None,
    ) -> None:
        self._replay = replay
        self._expected = expected
        self._only = only
        self._arithmetic = Arithmetic(replay.working_dtype, replay.precision, ordered)
        self._arguments = replay.arguments.mapped(lambda v: formats.converted(self._picked(v)))
        self._baseline: list[Any] = []
        self._squares: list[Any] = [None] * len(expected)
        self._counts: list[Any] = [0] * len(expected)  # Of the trials that stayed finite.
        self._trials = 0
        self._derived: list[Any] | None = None
        kind = replay.rule.sum
        if kind and self._arguments.get("reduce") in (None, "add"):
            self._derived = summation.of_linear(
                replay.evaluate, self._arguments, expected, kind, self._arithmetic
            )

    @cached_property
    def _noise(self) -> RoundingNoise:
        return RoundingNoise(self._arithmetic)

    @property
    def needs_trials(self) -> bool:
        return self._derived is None

    @property
    def depends_on_order(self) -> bool:
        """Whether assuming the least favourable order of sums would change the estimate."""
        return self._derived is not None or self._noise.met_linear_operator

    def of(self, output: int, indices: torch.Tensor, trials: int) -> torch.Tensor:
        """Return the deviations at flat `indices`, from `trials` or more runs if need be.

        One is infinite if no trial gave the element a finite value.
        """
        if self._derived is not None:
            terms: summation.Terms = self._derived[output]
            return terms.deviation(indices, self._arithmetic.working)
        if not self._baseline:
            self._find_baseline()
        while self._trials < trials:
            self._add_trial()
        if (squares := self._squares[output]) is None:
            all_failed = self._trials and formats.holds_fractions(self._baseline[output])
            return torch.full((len(indices),), torch.inf if all_failed else 0, dtype=torch.float64)
        counts = self._counts[output]
        if self._only is None:
            squares = formats.taken(squares, indices)
            counts = counts if isinstance(counts, int) else formats.taken(counts, indices)
        return torch.sqrt(squares / counts).nan_to_num_(torch.inf, torch.inf)

    def _picked(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor) or self._only is None or leaf.numel() <= 1:
            return leaf
        shape, indices = self._only
        if leaf.shape == shape and formats.holds_fractions(leaf):
            return formats.taken(leaf, indices)
        return leaf.expand(shape)[formats.unravel_index(indices, shape)]

    def _run(self, trial: int) -> list[Any]:
        outputs = self._noise.trial(trial, self._replay.evaluate, self._arguments)
        return self._replay.comparable(outputs, self._arguments)

    def _find_baseline(self) -> None:
        self._baseline = self._run(0)
        if self._only is None and not all(map(_agree, self._baseline, self._expected)):
            # PyTorch's decomposition of this call computes something else than its kernel.
            self._noise = RoundingNoise(self._arithmetic, take_apart=False)
            self._baseline = self._run(0)

    def _add_trial(self) -> None:
        self._trials += 1
        try:
            outputs = self._run(self._trials)
        except (RuntimeError, IndexError, ValueError) as error:
            if skip_reasons.is_out_of_memory(error):
                raise
            return  # The disturbance left the operator's domain.
        for index, (output, baseline) in enumerate(zip(outputs, self._baseline, strict=True)):
            if formats.holds_fractions(baseline) and output.shape == baseline.shape:
                moved = output - baseline
                moved = (moved.abs() if moved.is_complex() else moved).square_().flatten()
                finite: Any = 1
                if not math.isfinite(moved.sum()):
                    moved = moved.masked_fill(~baseline.isfinite().flatten(), 0)
                    finite, moved = moved.isfinite().to(torch.uint8), moved.nan_to_num(0, 0)
                self._counts[index] = self._counts[index] + finite
                earlier = self._squares[index]
                self._squares[index] = moved if earlier is None else earlier + moved


def _agree(baseline: Any, expected: Any) -> bool:
    if not formats.holds_fractions(expected) or not expected.numel():
        return True
    if not formats.holds_fractions(baseline) or baseline.shape != expected.shape:
        return False
    if torch.equal(baseline, expected):
        return True
    gap = (baseline - expected).abs().nan_to_num(0, 0, 0).max()
    return bool(gap <= 1e-6 * expected.abs().nan_to_num(0, 0, 0).max() + 1e-12)
