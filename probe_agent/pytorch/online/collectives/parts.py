"""Reads a rank's tensors before and after a collective, and makes its `Part` of them."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch

from probe_agent.pytorch.online.collectives.checksums import Reader
from probe_agent.pytorch.online.collectives.sketches import begin_sketches
from probe_agent.pytorch.online.collectives.transfers import Side, Transfer, tensors_of
from probe_proto.collectives import (
    EVERY_RANK,
    Kind,
    Part,
    Sketch,
    combine,
    described_receivers,
    fold,
)
from probe_proto.fused_communication import Block
from probe_proto.torch_values import dtype_name

_Values = tuple[int, ...] | tuple[Sketch, ...] | tuple[Block, ...]
_MOST_DIMENSIONS = 16
_MOST_RANKS_WITH_SAMPLES = 16  # Of data that is only moved, where they serve the diagnosis alone.


class PartReader:
    """Each `read_` method raises Unreadable. `finish` once the reader's download has arrived."""

    def __init__(self, part: Part, transfer: Transfer, reader: Reader) -> None:
        self.part = part
        self.reader = reader
        self._fields: dict[str, Callable[[], _Values]] = {}
        tensors = tensors_of(transfer.received) + tensors_of(transfer.sent)
        part.root = transfer.root
        part.dtype = dtype_name(tensors[0].dtype)
        part.shape = tuple(tensors[0].shape)[:_MOST_DIMENSIONS]
        part.strided = not all(tensor.is_contiguous() for tensor in tensors)
        if transfer.kind is Kind.SEND:
            part.message_bytes = tensors[0].numel() * tensors[0].element_size()

    def read_inputs(self, transfer: Transfer) -> None:
        fields, sent = {}, transfer.sent
        with self.reader.reading():
            if self.part.reduction:
                fields["inputs"] = self._sketches(sent, transfer.kind is Kind.REDUCE_SCATTER)
            elif sent:
                fields["sent"] = self._checksums(sent, self._for_receivers)
                fields["inputs"] = self._samples(sent)
            if transfer.received and not transfer.is_over:
                fields["before"] = self._checksums(transfer.received, fold)
        self._fields |= fields

    def read_result(self, transfer: Transfer) -> None:
        if not transfer.received:
            return
        with self.reader.reading():
            fields = {"received": self._checksums(transfer.received, fold)}
            if self.part.reduction:
                fields["outputs"] = self._sketches(transfer.received, by_receiver=False)
            else:
                fields["outputs"] = self._samples(transfer.received)
        self._fields |= fields

    def read_at_use(self, transfer: Transfer) -> None:
        with self.reader.reading():
            self._fields["at_use"] = self._checksums(transfer.received, fold)

    def forget(self) -> None:
        self._fields.clear()

    def finish(self) -> Part:
        part = self.part
        for name, values in self._fields.items():
            setattr(part, name, values())
        for output in part.outputs if part.kind == Kind.REDUCE_SCATTER else ():
            output.receiver = part.index
        return part

    def _for_receivers(self, checksums: list[int]) -> tuple[int, ...]:
        receivers = described_receivers(len(checksums), self.part.count)
        return tuple(checksums[index] for index in receivers)

    def _checksums(
        self, side: Side, keep: Callable[[list[int]], tuple[int, ...]]
    ) -> Callable[[], _Values]:
        begun = [[self.reader.checksums(*cut) for cut in cuts] for cuts in side]

        def finish() -> _Values:
            lines = [[each for later in line for each in later()] for line in begun]
            return keep([combine(of_peer) for of_peer in zip(*lines, strict=True)])

        return finish

    def _samples(self, side: Side) -> Callable[[], _Values]:
        is_floating = all(cut.tensor.is_floating_point() for cut in side[0])
        wanted = is_floating and self.part.size <= _MOST_RANKS_WITH_SAMPLES
        return self._sketches(side[:1] if wanted else [], by_receiver=False)

    def _sketches(self, side: Side, by_receiver: bool) -> Callable[[], _Values]:
        """The lists of a coalesced call are cut alike, so those of one dtype go together."""
        by_dtype: defaultdict[torch.dtype, Side] = defaultdict(list)
        for cuts in side:
            by_dtype[cuts[0].tensor.dtype].append(cuts)
        begun = [
            [
                begin_sketches(self.reader, self.part, [c.tensor for c in alike], alike[0].pieces)
                for alike in zip(*lines, strict=True)
            ]
            for lines in by_dtype.values()
        ]
        return partial(self._finish_sketches, begun, by_receiver)

    def _finish_sketches(
        self, begun: list[list[Callable[[], list[Sketch]]]], by_receiver: bool
    ) -> _Values:
        kept = []
        for line in begun:
            sketches = [sketch for later in line for sketch in later()]
            for index in described_receivers(len(sketches), self.part.count):
                sketches[index].receiver = index if by_receiver else EVERY_RANK
                kept.append(sketches[index])
        return tuple(kept)
