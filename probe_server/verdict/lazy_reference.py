"""The expected outputs of one replay, and the further runs that may show the device right."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from probe_server.replay import formats
from probe_server.replay.replay import GpuUse, Replay
from probe_server.verdict.allowance import Deviations
from probe_server.verdict.output_pair import OutputPair, same

# Where an operator has jumps, two results this close have landed on the same side.
_SAME_SIDE_UNITS = 4


class LazyReference:
    """The reference's results. `OutputChecker` makes one; all but `outputs` is run on demand."""

    def __init__(self, replay: Replay, gpu: GpuUse | None, on_progress: Callable[[], None]) -> None:
        if own := replay.rule.accumulation and replay.rule.accumulation(replay.arguments):
            replay = replace(
                replay,
                rule=replace(replay.rule, sum=own.sum),
                working_dtype=own.working_dtype,
                precision={**replay.precision, **own.flags},
            )
        self.outputs = replay.expected(gpu)
        self.jumps = replay.rule.jumps
        self._replay = replay
        self._on_progress = on_progress
        self._deviations: dict[bool, Deviations] = {}

    @cached_property
    def expected(self) -> list[Any]:
        return self._replay.comparable(self.outputs)

    @cached_property
    def same_precision_result(self) -> list[Any] | None:
        """What the server's CPU gives at the call's own precision."""
        return self._replay.same_precision_result()

    def matches_same_precision(
        self, index: int, pair: OutputPair, units: float = 0
    ) -> torch.Tensor:
        """Mark the elements that are within `units` of rounding of `same_precision_result`."""
        return self._agreement(self.same_precision_result, index, pair, units)

    def from_rounded_scalars(self, index: int, pair: OutputPair) -> torch.Tensor:
        """Mark the elements that are right if the scalars were first rounded like the output."""

        def narrowed(leaf: Any) -> Any:
            if isinstance(leaf, float):
                return formats.rounded_scalar(leaf, pair.dtype)
            is_scalar = formats.holds_fractions(leaf) and leaf.numel() == 1
            return formats.rounded(leaf, pair.dtype) if is_scalar else leaf

        outputs = self._replay.evaluate(self._replay.wide_arguments().mapped(narrowed))
        return self._agreement(outputs, index, pair, 0)

    def excuses(self, index: int, part: OutputPair) -> tuple[torch.Tensor, torch.Tensor]:
        """Mark the elements that differ for an honest reason, and those that overflowed."""
        excused = overflowed = torch.zeros(part.actual.shape, dtype=torch.bool)
        if self.jumps:
            excused = self.matches_same_precision(index, part, _SAME_SIDE_UNITS)
        odd = ~(part.actual.isfinite() & part.nearest.isfinite()) & ~part.right
        if odd.any():
            # What comes of an overflow on the way, or of a NaN or infinity that was put in,
            # depends on the formula. It is no fault if float32 on the server gives the same.
            alike = odd & self._agreement(self._float32_result, index, part, 0)
            if all(formats.converted(t).isfinite().all() for t in self._replay.arguments.tensors()):
                overflowed = alike
            elif not self._replay.rule.strict_with_infinities:
                neither = ~part.actual.isfinite() & ~part.nearest.isfinite()
                alike |= odd & neither & (part.actual != -part.nearest)
                alike |= odd & self._passes_on_nan(index, part)
            excused = excused | alike
        return excused, overflowed

    def _passes_on_nan(self, index: int, part: OutputPair) -> torch.Tensor:
        """Mark the NaNs that attention was given, and may have passed on through its mask.

        A kernel adds or multiplies by a mask, where the reference leaves the hidden scores out.
        """
        replay, nans = self._replay, part.actual.isnan()
        given = (formats.converted(t) for t in replay.arguments.tensors())
        if "attention" not in replay.name or not any(t.isnan().any() for t in given):
            return torch.zeros_like(nans)
        if self.expected[index].isnan().any():
            return nans
        return nans & self.matches_same_precision(index, part)

    def deviations(
        self, index: int, part: OutputPair, trials: tuple[int, ...]
    ) -> Iterator[torch.Tensor]:
        """Yield ever better estimates of the deviation of each element of `part`."""
        assert part.origin is not None
        if self._replay.elementwise:  # The trials need only these elements.
            source = Deviations(self._replay, self.expected, ordered=False, only=part.origin)
        else:
            source = self._whole(ordered=False)
        for count in trials if source.needs_trials else trials[:1]:
            self._on_progress()
            yield source.of(index, part.origin[1], count)

    def deviation_in_worst_order(
        self, index: int, part: OutputPair, trials: int
    ) -> torch.Tensor | None:
        """Return the deviations in the worst order of sums, or None if order does not matter."""
        assert part.origin is not None
        if self._replay.elementwise or not self._whole(ordered=False).depends_on_order:
            return None
        return self._whole(ordered=True).of(index, part.origin[1], trials)

    @cached_property
    def _float32_result(self) -> list[Any] | None:
        return self._replay.float32_result()

    def _whole(self, ordered: bool) -> Deviations:
        if ordered not in self._deviations:
            self._deviations[ordered] = Deviations(self._replay, self.expected, ordered)
        return self._deviations[ordered]

    def _agreement(
        self, outputs: list[Any] | None, index: int, pair: OutputPair, units: float
    ) -> torch.Tensor:
        other = pair.matching(outputs and self._replay.comparable(outputs)[index])
        if other is None:
            return torch.zeros(pair.actual.shape, dtype=torch.bool)
        agrees = same(pair.actual, formats.rounded(other, pair.dtype))
        if units:
            bound = other.abs() * (units * formats.number_format(pair.dtype).unit)
            agrees |= (pair.actual - other).abs() < bound
        return agrees
