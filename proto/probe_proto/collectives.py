"""One rank's part in a collective: what the server needs to judge it beside the other ranks'.

A part holds checksums and sketches in place of tensors, so its size does not depend on theirs.
A rank's **index** is its position among the members.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum

from probe_proto.fused_communication import Block

# `Call.unreadable` of a call that carries a part, which is all that an older server reads of it.
NEEDS_JOIN = "a collective cannot be replayed from one rank's data"
EVERY_RANK = -1
MASK = (1 << 64) - 1
# The most senders or receivers that a part describes one by one.
MAX_PEERS = 256
_PEERS_OF_ALL_PARTS = MAX_PEERS**2
_LEAST_PEERS = 16


class Kind(str, Enum):
    ALL_REDUCE = "all_reduce"
    REDUCE = "reduce"
    REDUCE_SCATTER = "reduce_scatter"
    ALL_GATHER = "all_gather"
    GATHER = "gather"
    SCATTER = "scatter"
    BROADCAST = "broadcast"
    ALL_TO_ALL = "all_to_all"
    SEND = "send"  # With its receive. The members are the sender, and then the receiver.


# After these, all members hold the same values.
SAME_FOR_ALL = (Kind.ALL_REDUCE, Kind.ALL_GATHER, Kind.SEND)


@dataclass
class Sketch:
    """What stands for the elements of one dtype that enter or leave a collective.

    The elements are cut into buckets, in their logical order. Each array is of little-endian
    float64, or of int64 for a dtype that is not floating. A complex element counts as two.
    """

    dtype: str
    elements: int
    receiver: int = EVERY_RANK  # The index of the rank whose result these elements are for.
    sample: bytes = field(default=b"", repr=False)  # The elements at `sample_positions`.
    sums: bytes = field(default=b"", repr=False)  # Of each bucket, under weights that all share.
    norms: bytes = field(default=b"", repr=False)  # Of each bucket, if the dtype is floating.
    unit: float = 0.0  # The unit roundoff of the arithmetic that made the sums.


@dataclass
class Part:
    """Parts of one job belong together if their `key` is the same."""

    group: str  # Names the process group, and for a send also its two ends and its tag.
    count: int  # Of the group's earlier collectives.
    members: tuple[range, ...]  # The ranks in the job, as `runs_of` gives them.
    index: int
    kind: str  # A `Kind`, unless a later release sent it.
    reduction: str = ""  # sum, avg, premul_sum, product, min, max, band, bor or bxor.
    factor: float = 1.0  # Of premul_sum.
    root: int = 0  # An index.
    # Whether the group was in use before this rank counted, so that `count` may be off.
    count_is_estimate: bool = False
    witness: int = 0  # If not 0, ranks that have the same have been shown to count alike.
    # Checksums. Of what it sent: one for each of `described_receivers`, or one if all get the same.
    sent: tuple[int, ...] = ()
    received: tuple[int, ...] = ()  # One for each sender, after `fold`. A reduction has one.
    before: tuple[int, ...] = ()  # Likewise, of what those buffers held at the launch.
    earlier: tuple[int, ...] = ()  # Likewise, of the group's last such call that was read.
    at_use: tuple[int, ...] = ()  # Likewise, when the job used them, if that was read apart.
    message_bytes: int = 0  # Of a send or a receive.
    # Of a reduction. Data that is only moved may have a sample of each piece, for the diagnosis.
    inputs: tuple[Sketch, ...] = ()
    outputs: tuple[Sketch, ...] = ()
    blocks: tuple[Block, ...] = ()  # Of an operator that is fused with a product.
    dtype: str = ""  # With `shape`, of the first tensor that it received, or else sent.
    shape: tuple[int, ...] = ()
    strided: bool = False  # Whether any of its tensors is not contiguous.
    touched: str = ""  # What used a buffer before the job had waited, and where.
    raced: bool = False  # Whether the collective is known to have been unfinished then.
    read_late: bool = False  # Whether the job may have changed the result before it was read.
    unread: str = ""  # Why it lacks its result, and perhaps what it sent too.

    @property
    def key(self) -> tuple[str, int]:
        return self.group, self.count

    @property
    def size(self) -> int:
        return sum(map(len, self.members))

    def rank_at(self, index: int) -> int:
        """Return the rank in the job of a member."""
        for run in self.members:
            if index < len(run):
                return run[index]
            index -= len(run)
        raise IndexError("the group has no such member")


def runs_of(ranks: Iterable[int]) -> tuple[range, ...]:
    """Return the ranks in their order, as evenly spaced runs with positive steps."""
    runs: list[range] = []
    for rank in ranks:
        last = runs[-1] if runs else range(0)
        if last and rank > last[-1] and (len(last) == 1 or rank - last[-1] == last.step):
            runs[-1] = range(last.start, rank + 1, rank - last[-1])
        else:
            runs.append(range(rank, rank + 1))
    return tuple(runs)


def scramble(number: int) -> int:
    """Return 64 bits that look random, and differ for each number of 64 bits."""
    for multiplier in 0xD6E8FEB86659FD93, 0xCA5A826395121157, 0x9E3779B97F4A7C15:
        number = (number + 1) * multiplier & MASK
        number ^= number >> 32
    return number


def combine(checksums: Iterable[int]) -> int:
    """Return one checksum for several, which depends on their order. That of one is itself."""
    total = None
    for checksum in checksums:
        total = checksum if total is None else scramble(total) + checksum & MASK
    return total or 0


def peers_described(size: int) -> int:
    return min(size, max(_PEERS_OF_ALL_PARTS // size, _LEAST_PEERS))


def fold(checksums: Sequence[int]) -> tuple[int, ...]:
    """Return a checksum for each sender. In a large group, senders share one in turn."""
    kept = peers_described(len(checksums))
    return tuple(combine(checksums[first::kept]) for first in range(kept))


def described_receivers(size: int, count: int) -> list[int]:
    """Return the indices for which a sender describes what each gets. A large group takes turns."""
    kept = peers_described(size)
    first = scramble(count) % size if kept < size else 0
    return [(first + at) % size for at in range(kept)]


def sample_positions(elements: int, wanted: int, count: int) -> range:
    """Return `wanted` evenly spaced positions, or all, which move on from call to call."""
    if elements <= wanted:
        return range(elements)
    step = elements // wanted
    step -= step > 1 and step % 2 == 0  # An even step would stay in a few columns of a matrix.
    first = scramble(count) % (elements - step * (wanted - 1))
    return range(first, first + step * (wanted - 1) + 1, step)
