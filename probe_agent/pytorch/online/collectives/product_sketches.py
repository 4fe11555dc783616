"""Sketches of matrix products, made without forming the product, and with no matrix unit."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from probe_agent.pytorch.online.collectives.checksums import (
    WIDTH,
    Later,
    Reader,
    as_bytes,
    weighted_sums,
)
from probe_proto.formats import FLOAT32
from probe_proto.fused_communication import Block, Role

# An output's position, the index of its receiver, and the number of a piece of it.
Place = tuple[int, int, int]


@dataclass(frozen=True)
class Folded:
    """A matrix whose every line is cut into buckets."""

    length: int  # Of a line.
    later: Later

    def read(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return what `_sums` gives for each line and bucket."""
        signed, plain, squares = self.later().double().unbind(-1)
        return signed, plain, squares + self.length * FLOAT32.floor  # They may have underflowed.


class ProductSketches:
    """The blocks of one call. Add them inside the reader's `reading`, and `finish` them later."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._blocks: list[Callable[[], Block]] = []

    def finish(self) -> tuple[Block, ...]:
        return tuple(block() for block in self._blocks)

    def plain(self, tensor: Tensor) -> Tensor:
        """Return a tensor that can be read. A transposed weight is not copied."""
        if tensor.dim() > 1 and not tensor.is_contiguous() and tensor.mT.is_contiguous():
            return self.plain(tensor.mT).mT
        return self._reader.flat(tensor).view(tensor.shape)

    def fold(self, matrix: Tensor, buckets: int) -> Folded:
        length = matrix.shape[1]
        later = self._reader.by_rows(matrix, _width(length, buckets), _sums)
        return Folded(length, later)

    def add_result(self, place: Place, y: Tensor, buckets: tuple[int, int], role: Role) -> None:
        """Add a matrix that is at hand: a piece of a result, or a term that is added to one."""
        (rows, columns), folded = y.shape, self.fold(y.T, buckets[0])

        def block() -> Block:
            host = Reader(torch.device("cpu"), None)
            sums, _, squares = folded.read()
            width = _width(columns, buckets[1])
            sums = host.by_rows(sums.T, width, weighted_sums)()
            squares = host.by_rows(squares.T, width, lambda each: each.sum(-1))()
            return _block(role, place, rows, columns, sums, squares)

        self._blocks.append(block)

    def add_term(self, place: Place, left: Folded, right: Folded) -> None:
        def block() -> Block:
            (*xs, x_squares), (*ws, w_squares) = left.read(), right.read()
            products, squares = [x.T @ w for x in xs for w in ws], x_squares.T @ w_squares
            # `squares` is right for terms with random signs. Or a product is larger.
            known = squares.isfinite()
            excess = max(each[known].square().sum() / squares[known].sum() for each in products)
            sums, squares = products[0], squares * excess.nan_to_num().clamp(min=1)
            return _block(Role.TERM, place, left.length, right.length, sums, squares)

        self._blocks.append(block)

    def add_factor(self, place: Place, factor: Folded, role: Role) -> None:
        shape = (factor.length, 0) if role is Role.LEFT else (0, factor.length)
        self._blocks.append(lambda: _block(role, place, *shape, factor.read()[0].T))

    def add_checksum(self, place: Place, piece: Tensor, role: Role) -> None:
        (rows, columns), later = piece.shape, self._reader.checksums(piece)
        self._blocks.append(lambda: Block(role.value, *place, rows, columns, checksum=later()[0]))


def _width(length: int, buckets: int) -> int:
    """It is odd, so that the signs never cancel an error that is the same throughout."""
    return min(-(-length // buckets) | 1, WIDTH - 1)


def _sums(rows: Tensor) -> Tensor:
    """Return the sum under signs, the plain sum over the root of the width, and that of squares."""
    wide = rows.float()
    plain = wide.sum(-1) * rows.shape[-1] ** -0.5
    return torch.stack([weighted_sums(wide), plain, (wide * wide).sum(-1)], -1)


def _block(
    role: Role, place: Place, rows: int, columns: int, sums: Tensor, squares: Tensor | None = None
) -> Block:
    norms = b"" if squares is None else as_bytes(squares.sqrt().float())
    return Block(role.value, *place, rows, columns, len(sums), as_bytes(sums.float()), norms)
