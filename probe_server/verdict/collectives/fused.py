"""The verdict on an operator that fuses a product with a collective, from its ranks' blocks.

An honest kernel sums in float32, and rounds each term and each partial sum of terms to the
result's format. Under random signs those errors add up to about 0.4 sigma. Sigma is the unit
roundoff, times the root of the number of roundings, times a bucket's norm.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from probe_proto.collectives import EVERY_RANK, Part
from probe_proto.errors import WireError
from probe_proto.formats import FLOAT32, FORMATS, NumberFormat
from probe_proto.fused_communication import Block, Role
from probe_server.replay.skip_reasons import NotJudged
from probe_server.verdict.collectives.references import Array
from probe_server.verdict.collectives.rows import UNLIKE_TENSORS, wrong
from probe_server.verdict.outcome import Row, Status

_SIGMAS = 6.0  # For one bucket.
# For the root mean square over a piece, which is `1 + this / sqrt(buckets along its shorter side)`.
# Where rows or columns are alike, so are their errors, and only one side's buckets are independent.
_SPREAD = 4.0
_FLOAT32_ROUNDINGS = 256  # What the sums of the kernel and of the sketches amount to.
_OVERFLOW_MARGIN = 8.0  # By this factor an element may exceed the estimate of its bucket's norm.
_NOT_FINITE = "its inputs are not finite, or so large that it may have overflowed"


class _Term(NamedTuple):
    rank: int
    sums: Array
    norms: Array


class _Piece:
    """A piece of a result, with the terms that it should be the sum of."""

    def __init__(self, result: Block, terms: list[_Term], number: NumberFormat) -> None:
        self._terms, self._got, norms = terms, _matrix(result), _matrix(result, result.norms)
        if any(term.sums.shape != self._got.shape for term in terms):
            raise NotJudged(UNLIKE_TENSORS)
        self._expected = np.sum([term.sums for term in terms], 0)
        sizes = np.array([term.norms for term in terms])
        size = np.maximum(np.sqrt((sizes**2).sum(0)), np.where(np.isfinite(norms), norms, 0))
        roundings = len(terms) + (len(terms) > 1)  # All terms together count as one.
        elements = 2 * result.rows * result.columns / self._got.size  # At most, in a bucket.
        unit = number.unit * math.sqrt(roundings) + FLOAT32.unit * _FLOAT32_ROUNDINGS
        self._sigma = unit * size + number.floor * math.sqrt(roundings * elements)
        # The squares of a sketch overflow long before bfloat16 does.
        largest = min(number.largest, math.sqrt(FLOAT32.largest))
        overflowed = ~(norms < largest) & (_OVERFLOW_MARGIN * sizes.sum(0) >= largest)
        self.judged = np.isfinite(self._expected + self._sigma) & ~overflowed

    def error(self, expected: Array | None = None) -> float:
        """Return the error over its allowance, in the buckets that are judged."""
        error = np.abs(self._got - (self._expected if expected is None else expected))
        sigmas = np.nan_to_num(error / self._sigma, nan=math.inf, posinf=math.inf)[self.judged]
        if not sigmas.size:
            return 0.0
        spread = 1 + _SPREAD / math.sqrt(min(*self._got.shape, sigmas.size))
        return float(max(sigmas.max() / _SIGMAS, np.sqrt(np.mean(sigmas**2)) / spread))

    def diagnosis(self) -> str:
        got, expected = self._got[self.judged], self._expected[self.judged]
        if not np.isfinite(got).all():
            return "it gave a NaN or an infinity, though its inputs were finite"
        for term in self._terms if self._terms[1:] else ():
            for sign, mistake in (-1, "left out"), (1, "counted twice"):
                if self.error(self._expected + sign * term.sums) <= 1:
                    return f"a term of rank {term.rank} was {mistake}"
        scale = got @ expected / (expected @ expected)
        if got.size > 1 and self.error(self._expected * scale) <= 1:
            return f"the result is {scale:.3g} times the right one"
        return ""


class _Call:
    def __init__(self, parts: Iterable[Part]) -> None:
        self._entering: dict[tuple[int, int, int], list[tuple[int, Block]]] = defaultdict(list)
        for part in parts:
            for block in part.blocks:
                if block.role not in (Role.RESULT, Role.RIGHT):
                    place = block.output, block.receiver, block.piece
                    self._entering[place].append((part.rank_at(part.index), block))

    def row(self, part: Part) -> Row:
        """An error in any piece outweighs another's not being judged."""
        rights = [_matrix(block) for block in part.blocks if block.role == Role.RIGHT]
        worst, skipped = 0.0, ""
        for result in (block for block in part.blocks if block.role == Role.RESULT):
            try:
                row = self._judge(part, result, rights)
            except NotJudged as reason:
                skipped = str(reason)
                continue
            if row.status is Status.ERROR:
                return row
            worst = max(worst, row.error_to_allowed or 0.0)
        return Row(Status.SKIP, skipped) if skipped else Row(Status.PASS, error_to_allowed=worst)

    def _judge(self, part: Part, result: Block, rights: list[Array]) -> Row:
        places = ((result.output, to, result.piece) for to in (part.index, EVERY_RANK))
        entering = [each for place in places for each in self._entering.get(place, ())]
        if not entering or any(block.rows != result.rows for _, block in entering):
            raise NotJudged(UNLIKE_TENSORS)
        senders = {rank for rank, block in entering if block.role != Role.TERM}
        senders = senders or {rank for rank, _ in entering}
        origin = f", in the rows from rank {min(senders)}" if len(senders) == 1 else ""
        if not result.sums:
            if all(block.checksum == result.checksum for _, block in entering):
                return Row(Status.PASS)
            return wrong(f"output {result.output} has other data than was sent{origin}")
        if (number := FORMATS.get(part.dtype)) is None:
            raise NotJudged(f"the reference does not cover a result in {part.dtype[:40]}")
        right = rights[result.piece % len(rights)] if rights else None
        piece = _Piece(result, [_term(rank, block, right) for rank, block in entering], number)
        if (error := piece.error()) > 1:
            message = f"output {result.output} is off by more than rounding explains{origin}"
            return wrong(message, piece.diagnosis(), error)
        if not piece.judged.all():
            raise NotJudged(_NOT_FINITE)
        return Row(Status.PASS, error_to_allowed=error)


def judge(parts: Mapping[int, Part]) -> dict[int, Row]:
    size = next(iter(parts.values())).size
    if not all(index in parts and not parts[index].unread for index in range(size)):
        return {}
    call = _Call(parts.values())
    return {index: call.row(part) for index, part in parts.items()}


def _term(rank: int, block: Block, right: Array | None) -> _Term:
    sums = _matrix(block)
    if block.role == Role.TERM:
        return _Term(rank, sums, np.maximum(_matrix(block, block.norms), np.abs(sums)))
    if right is None or right.shape[1] != sums.shape[1]:
        raise NotJudged(UNLIKE_TENSORS)
    sums, norms = sums @ right.T, np.sqrt(sums**2 @ right.T**2)
    return _Term(rank, sums, np.maximum(norms, np.abs(sums)))


def _matrix(block: Block, data: bytes | None = None) -> Array:
    """Return a block's sums, or `data` in their shape."""
    data = block.sums if data is None else data
    if (
        not data
        or len(data) != len(block.sums)
        or not block.height
        or len(data) % (4 * block.height)
    ):
        raise WireError("an array of a block does not fit its shape")
    return np.frombuffer(data, "<f4").astype(float).reshape(block.height, -1)
