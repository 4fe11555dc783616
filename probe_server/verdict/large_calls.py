"""Judges a large call block by block, and joins the blocks' verdicts into one for each output."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

import torch

from probe_server.replay.replay import Replay
from probe_server.replay.skip_reasons import reason_of
from probe_server.replay.tiling.grid import Block, Grid, grids_of
from probe_server.verdict import magnitudes, metrics
from probe_server.verdict.metrics import ErrorTotals
from probe_server.verdict.outcome import Row, Status, ThreeWay
from probe_server.verdict.output_verdict import Fault, OutputVerdict, TiledOutput

Check = Callable[[Replay], dict[int, OutputVerdict]]
# The first blocks of a grid touch every edge of the output, so they are always checked.
_ALWAYS_CHECKED = 2


def verdicts(replay: Replay, check: Check, seconds: float, seed: int) -> list[OutputVerdict]:
    """Judge a small replay whole, and a large one's blocks until `seconds` have passed.

    Each `seed` chooses other blocks.
    """
    if not (grids := grids_of(replay)):
        return list(check(replay).values())
    end, stop = time.monotonic() + seconds, f"in the time budget of {seconds:g} s"
    by_output: dict[int, _TiledVerdict] = {}
    unreached: list[OutputVerdict] = []
    try:
        for number, grid in enumerate(grids):
            allowed = (end - time.monotonic()) / (len(grids) - number)
            for block in _blocks(grid, time.monotonic() + allowed, seed):
                found = check(block.replay)
                if misshapen := [item for item in found.items() if item[1].totals is None]:
                    return [_of_whole_form(grid, *item) for item in misshapen]
                for index, verdict in found.items():
                    by_output.setdefault(index, _TiledVerdict(grid, index)).add(block, verdict)
    except Exception as error:  # It skips the call, unless there is a fault to be told.
        if not any(tiled.failed for tiled in by_output.values()):
            raise
        stop = "before a block that could not be"
        if not any(tiled.grid is grids[-1] for tiled in by_output.values()):
            unreached.append(OutputVerdict(Row(Status.SKIP, reason_of(error)), None, None))
    return [*(by_output[index].joined(stop) for index in sorted(by_output)), *unreached]


def _blocks(grid: Grid, end: float, seed: int) -> Iterator[Block]:
    for number, position in enumerate(grid.order(seed)):
        if number >= _ALWAYS_CHECKED and time.monotonic() >= end:
            return
        yield grid.block(position)


def _of_whole_form(grid: Grid, index: int, verdict: OutputVerdict) -> OutputVerdict:
    """Restate a wrong shape or dtype. It shows in the last block, which is examined first."""
    row, fault, output = verdict.row, verdict.fault, grid.whole.outputs[index]
    assert fault is not None
    shape = grid.whole_shape(index, fault.expected.shape)
    if output.actual is not None:
        row.shape = str(tuple(output.actual.shape))
        row.largest, row.non_finite = magnitudes.measure(output.actual)
        if fault.dtype is None:
            row.message = f"wrong shape: {row.shape}, expected {shape}"
    decision = fault.decision._replace(message=row.message, pattern=row.message)
    expected = torch.empty(shape, device="meta")
    return verdict._replace(
        fault=fault._replace(decision=decision, replay=grid.whole, output=output, expected=expected)
    )


class _TiledVerdict:
    """The verdict on one output's blocks so far. Only the worst block is kept."""

    def __init__(self, grid: Grid, index: int) -> None:
        actual = grid.whole.outputs[index].actual
        assert actual is not None
        self.grid, self._index, self._actual = grid, index, actual
        self._totals = ErrorTotals()
        self._worst: tuple[OutputVerdict, list[int]] | None = None
        self._three_way: ThreeWay | None = None
        self._patterns: set[str] = set()
        self._starts: set[tuple[int, ...]] = set()
        self._within_cann_bar = True
        self.failed = self._checked = self._off = self._non_finite = 0
        self._largest = 0.0
        self._overflowed: float | None = None

    @property
    def _blocks(self) -> int:
        return len(self._starts)

    def add(self, block: Block, verdict: OutputVerdict) -> None:
        row, fault, start = verdict.row, verdict.fault, block.starts[self._index]
        part = block.replay.outputs[self._index].actual
        assert part is not None and verdict.totals is not None
        if tuple(start) in self._starts:  # Every block has all of an optimizer's step count.
            return
        self._starts.add(tuple(start))
        self._totals = self._totals.joined(verdict.totals)
        self._checked += part.numel()
        self._largest = max(self._largest, row.largest or 0.0)
        self._non_finite += row.non_finite or 0
        if row.overflowed and abs(row.overflowed) > abs(self._overflowed or 0):
            self._overflowed = row.overflowed
        if self._worst is None or _rank(verdict) > _rank(self._worst[0]):
            self._worst = verdict, start
        rows = filter(None, (self._three_way, row.three_way))
        self._three_way = max(rows, key=lambda r: r.status.severity, default=None)
        if fault is not None:
            self.failed += 1
            self._within_cann_bar &= row.within_cann_bar
            self._patterns.add(fault.decision.pattern)
            if (mismatch := fault.decision.mismatch) and fault.decision.off is not None:
                self._off += mismatch.off
                self._wrong.view(-1)[self._whole(start, part).placed(fault.decision.off)] = True

    def joined(self, stop: str) -> OutputVerdict:
        """Return the output's verdict. `stop` says why, if not all of it was checked."""
        assert self._worst is not None
        verdict, start = self._worst
        row = replace(verdict.row, shape=str(tuple(self._actual.shape)))
        row.metrics, row.three_way = metrics.from_totals(self._totals), self._three_way
        row.within_cann_bar &= self._within_cann_bar
        row.largest, row.non_finite = self._largest, self._non_finite
        row.overflowed = self._overflowed
        fault = verdict.fault and self._placed(verdict.fault._replace(row=row), start)
        if self._checked < self._actual.numel():
            row.largest, row.non_finite = magnitudes.measure(self._actual)
            row.checked = self._checked / self._actual.numel()
            share = f"{math.floor(row.checked * 1e4) / 100:g}%"
            note = f"only {share} of it was checked, {stop}"
            row.message = f"{row.message}; {note}" if row.message else note
        return OutputVerdict(row, self._totals, fault)

    @cached_property
    def _wrong(self) -> torch.Tensor:
        return torch.zeros(self._actual.shape, dtype=torch.bool)

    @cached_property
    def _places(self) -> torch.Tensor | None:
        arrange = self.grid.tiling.arranged.get(self._index)
        return (
            arrange(torch.arange(self._actual.numel()).view_as(self._actual)) if arrange else None
        )

    def _whole(self, start: list[int], part: torch.Tensor) -> TiledOutput:
        counts = (self._checked / self._actual.numel(), self._blocks, self.failed)
        return TiledOutput(self._actual, self._wrong, start, part.shape, self._places, *counts)

    def _placed(self, fault: Fault, start: list[int]) -> Fault:
        """Word a block's fault for the whole output."""
        assert fault.output.actual is not None
        whole, decision = self._whole(start, fault.output.actual), fault.decision
        if (mismatch := decision.mismatch) and fault.row.message == decision.message:
            worst = int(whole.placed(torch.tensor([mismatch.worst])))
            mismatch = mismatch._replace(off=self._off, worst=worst, shape=self._actual.shape)
            fault.row.message = str(mismatch)
        if self.failed < self._blocks:
            fault.row.message += f"; in {self.failed:,} of the {self._blocks:,} blocks checked"
        if fault.position is not None and not (whole.everywhere and len(self._patterns) == 1):
            decision = decision._replace(pattern="")
        return fault._replace(decision=decision, whole=whole)


def _rank(verdict: OutputVerdict) -> tuple[int, float]:
    return verdict.row.status.severity, verdict.row.error_to_allowed or 0.0
