"""Judges a large call block by block, and joins the blocks' verdicts into one for each output."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

import torch

from probe_server.replay.blocks import Block, Grid
from probe_server.verdict import metrics
from probe_server.verdict.examination import reason_of
from probe_server.verdict.fault import Fault, Judgement, Whole
from probe_server.verdict.metrics import Totals
from probe_server.verdict.outcome import Row, Status, ThreeWay

Examine = Callable[[Grid, Block], dict[int, Judgement]]
# The first blocks of a cut touch every edge of the output, so they are checked whatever they take.
_ALWAYS_CHECKED = 2
_SEVERITY = list(Status)


def judgements(grids: list[Grid], examine: Examine, seconds: float, turn: int) -> list[Judgement]:
    """No block is begun after `seconds`. Each `turn` chooses other blocks."""
    end, stop = time.monotonic() + seconds, f"in the time budget of {seconds:g} s"
    tallies: dict[int, _Tally] = {}
    unreached: list[Judgement] = []
    try:
        for number, grid in enumerate(grids):
            allowed = (end - time.monotonic()) / (len(grids) - number)
            for block in _blocks(grid, time.monotonic() + allowed, turn):
                found = examine(grid, block)
                if misshapen := [pair for pair in found.items() if pair[1].totals is None]:
                    return [_of_whole_form(grid, *pair) for pair in misshapen]
                for index, judgement in found.items():
                    tallies.setdefault(index, _Tally(grid, index)).add(block, judgement)
    except Exception as error:  # It skips the call, unless there is a fault to be told.
        if not any(tally.failed for tally in tallies.values()):
            raise
        stop = "before a block that could not be"
        if not any(tally.grid is grids[-1] for tally in tallies.values()):
            unreached.append(Judgement(Row(Status.SKIP, reason_of(error)), None, None))
    return [*(tallies[index].joined(stop) for index in sorted(tallies)), *unreached]


def _blocks(grid: Grid, end: float, turn: int) -> Iterator[Block]:
    for number, place in enumerate(grid.order(turn)):
        if number >= _ALWAYS_CHECKED and time.monotonic() >= end:
            return
        yield grid.block(place)


def _of_whole_form(grid: Grid, index: int, judgement: Judgement) -> Judgement:
    """Restate a wrong shape or dtype. It shows in the last block, which is examined first."""
    row, fault, output = judgement.row, judgement.fault, grid.whole.outputs[index]
    assert fault is not None
    shape = grid.whole_shape(index, fault.expected.shape)
    if output.actual is not None:
        row.shape = str(tuple(output.actual.shape))
        if fault.dtype is None:
            row.message = f"wrong shape: {row.shape}, expected {shape}"
    decision = fault.decision._replace(message=row.message, pattern=row.message)
    expected = torch.empty(shape, device="meta")
    return judgement._replace(
        fault=fault._replace(decision=decision, replay=grid.whole, output=output, expected=expected)
    )


class _Tally:
    """One output's blocks so far. Only the worst is kept."""

    def __init__(self, grid: Grid, index: int) -> None:
        actual = grid.whole.outputs[index].actual
        assert actual is not None
        self.grid, self._index, self._actual = grid, index, actual
        self._totals = Totals()
        self._worst: tuple[Judgement, list[int]] | None = None
        self._three_way: ThreeWay | None = None
        self._patterns: set[str] = set()
        self._starts: set[tuple[int, ...]] = set()
        self._within_cann_bar = True
        self.failed = self._checked = self._off = 0

    @property
    def _blocks(self) -> int:
        return len(self._starts)

    def add(self, block: Block, judgement: Judgement) -> None:
        row, fault, start = judgement.row, judgement.fault, block.starts[self._index]
        part = block.replay.outputs[self._index].actual
        assert part is not None and judgement.totals is not None
        if tuple(start) in self._starts:  # Every block has all of an optimizer's step count.
            return
        self._starts.add(tuple(start))
        self._totals = self._totals.joined(judgement.totals)
        self._checked += part.numel()
        if self._worst is None or _rank(judgement) > _rank(self._worst[0]):
            self._worst = judgement, start
        rows = filter(None, (self._three_way, row.three_way))
        self._three_way = max(rows, key=lambda r: _SEVERITY.index(r.status), default=None)
        if fault is not None:
            self.failed += 1
            self._within_cann_bar &= row.within_cann_bar
            self._patterns.add(fault.decision.pattern)
            if (flaw := fault.decision.flaw) and fault.decision.off is not None:
                self._off += flaw.off
                self._wrong.view(-1)[self._whole(start, part).placed(fault.decision.off)] = True

    def joined(self, stop: str) -> Judgement:
        """`stop` says why, if not all of it was checked."""
        assert self._worst is not None
        judgement, start = self._worst
        row = replace(judgement.row, shape=str(tuple(self._actual.shape)))
        row.metrics, row.three_way = metrics.from_totals(self._totals), self._three_way
        row.within_cann_bar &= self._within_cann_bar
        fault = judgement.fault and self._placed(judgement.fault._replace(row=row), start)
        if self._checked < self._actual.numel():
            row.checked = self._checked / self._actual.numel()
            share = f"{math.floor(row.checked * 1e4) / 100:g}%"
            note = f"only {share} of it was checked, {stop}"
            row.message = f"{row.message}; {note}" if row.message else note
        return Judgement(row, self._totals, fault)

    @cached_property
    def _wrong(self) -> torch.Tensor:
        return torch.zeros(self._actual.shape, dtype=torch.bool)

    @cached_property
    def _places(self) -> torch.Tensor | None:
        arrange = self.grid.cut.arranged.get(self._index)
        return (
            arrange(torch.arange(self._actual.numel()).view_as(self._actual)) if arrange else None
        )

    def _whole(self, start: list[int], part: torch.Tensor) -> Whole:
        counts = (self._checked / self._actual.numel(), self._blocks, self.failed)
        return Whole(self._actual, self._wrong, start, part.shape, self._places, *counts)

    def _placed(self, fault: Fault, start: list[int]) -> Fault:
        """Word a block's fault for the whole output."""
        assert fault.output.actual is not None
        whole, decision = self._whole(start, fault.output.actual), fault.decision
        if (flaw := decision.flaw) and fault.row.message == decision.message:
            worst = int(whole.placed(torch.tensor([flaw.worst])))
            flaw = flaw._replace(off=self._off, worst=worst, shape=self._actual.shape)
            fault.row.message = str(flaw)
        if self.failed < self._blocks:
            fault.row.message += f"; in {self.failed:,} of the {self._blocks:,} blocks checked"
        if fault.position is not None and not (whole.everywhere and len(self._patterns) == 1):
            decision = decision._replace(pattern="")
        return fault._replace(decision=decision, whole=whole)


def _rank(judgement: Judgement) -> tuple[int, float]:
    return _SEVERITY.index(judgement.row.status), judgement.row.error_to_allowed or 0.0
