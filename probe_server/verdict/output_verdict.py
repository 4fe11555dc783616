"""The verdict on one output, and what a diagnosis needs if it did not pass."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from probe_server.replay import formats
from probe_server.replay.replay import Output, Replay
from probe_server.verdict.metrics import ErrorTotals
from probe_server.verdict.outcome import Row
from probe_server.verdict.output_pair import Decision

_PART = 1 << 22


class TiledOutput(NamedTuple):
    """The large output that a fault is one block of."""

    actual: torch.Tensor
    wrong: torch.Tensor  # Marks the elements at fault, in all the blocks that were checked.
    start: list[int]  # The index of the block's first element.
    block_shape: torch.Size
    places: torch.Tensor | None  # Each element's flat index, if they were put in another order.
    checked: float  # The share of its elements.
    blocks: int  # How many were checked.
    failed: int

    @property
    def everywhere(self) -> bool:
        return self.failed == self.blocks

    def wrong_indices(self) -> Iterator[torch.Tensor]:
        """Yield the flat indices of `wrong`, a part at a time."""
        for number, marks in enumerate(self.wrong.view(-1).split(_PART)):
            yield marks.nonzero().flatten() + number * _PART

    def placed(self, indices: torch.Tensor) -> torch.Tensor:
        """Turn flat indices in the block into flat indices in the output."""
        flat, shape = torch.zeros_like(indices), self.actual.shape
        for dim, within in enumerate(formats.unravel_index(indices, self.block_shape)):
            flat += (within + self.start[dim]) * math.prod(shape[dim + 1 :])
        return flat if self.places is None else self.places.take(flat)


class Fault(NamedTuple):
    """An output that did not pass, with the replay that showed it."""

    row: Row
    decision: Decision
    replay: Replay
    output: Output
    expected: Any  # A tensor, or the law of a random output.
    position: int | None = None  # Among the replay's outputs. None for an input that changed.
    dtype: torch.dtype | None = None  # The one that was due, if the output has another.
    # With this, all the above but `row` are those of the worst block.
    whole: TiledOutput | None = None


class OutputVerdict(NamedTuple):
    """An output's row, with what is needed to join blocks and to diagnose."""

    row: Row
    totals: ErrorTotals | None  # None if the output has the wrong form, or is missing.
    fault: Fault | None


OnFault = Callable[[Fault], None]
