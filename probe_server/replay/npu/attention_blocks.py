"""Cuts fusion attention into blocks that fit in memory, each with its mask and its position bias.

In a mask, True hides. Most sparse modes state the pattern themselves, and are given only a fixed
triangle as their mask.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from probe_server.replay.npu.attention_layout import Layout
from probe_server.replay.rule import NotJudged
from probe_server.replay.schemas import Arguments

_BLOCK_SCORES = 1 << 24
_COMPRESSED_BIAS_ROWS = 1024
# The values of `sparse_mode`.
_BANDED_MASK, _MASK, _TOP_LEFT, _BOTTOM_RIGHT, _BAND = range(5)
_PREFIX_MASK, _PREFIX, _LAST_IS_BAND, _FIRST_IS_BAND = range(5, 9)
_LINEAR_SLOPES, _ROOT_SLOPES = (
    2,
    3,
)  # The values of `pse_type` for which `pse` holds ALiBi's slopes.
_WHOLE_MASKS = (_BANDED_MASK, _MASK, _PREFIX_MASK)


@dataclass(frozen=True)
class Block:
    """Some of the heads of one sequence."""

    rows: slice | Tensor  # Of batch x heads.
    queries: slice
    keys: slice
    sequence: int
    layout: Layout
    # Of the sequence's queries and keys, those that a mask or a bias is wanted for.
    part: tuple[slice, slice] = (slice(None), slice(None))

    @property
    def positions(self) -> tuple[Tensor, Tensor]:
        """The part's queries as a column, and its keys as a row."""
        queries, keys = self.shape
        return torch.arange(queries)[self.part[0], None], torch.arange(keys)[self.part[1]]

    @property
    def shape(self) -> tuple[int, int]:
        return self.queries.stop - self.queries.start, self.keys.stop - self.keys.start

    @property
    def heads(self) -> Tensor:
        return self._numbers % self.layout.heads

    @property
    def batches(self) -> Tensor:
        """In TND each sequence counts as a batch."""
        return self._numbers // self.layout.heads + self.sequence

    @property
    def _numbers(self) -> Tensor:
        return torch.arange(self.layout.batch * self.layout.heads)[self.rows]

    def cropped(self, x: Tensor) -> Tensor:
        """Pick its heads and its part from a mask or a bias."""
        for dim, size, part in zip((-2, -1), self.shape, self.part, strict=True):
            if x.shape[dim] > 1:
                start, stop, _ = part.indices(size)
                x = x.narrow(dim, start, stop - start)
        return self.of(x)

    def of(self, x: Tensor) -> Tensor:
        """Pick this block's heads from a tensor that broadcasts to [batch, heads, ., .]."""
        x = x.reshape(*[1] * (4 - x.dim()), *x.shape)
        if x.shape[:2] == (1, 1):
            return x[0]
        return x[self.batches % x.shape[0], self.heads % x.shape[1]]


def blocks(layout: Layout) -> Iterator[Block]:
    count = layout.batch * layout.heads
    for sequence, (queries, keys) in enumerate(layout.sequences):
        if scores := (queries.stop - queries.start) * (keys.stop - keys.start):
            step = max(_BLOCK_SCORES // scores, 1)
            for start in range(0, count, step):
                yield Block(slice(start, min(start + step, count)), queries, keys, sequence, layout)


def strips(layout: Layout) -> Iterator[Block]:
    """Yield some queries of all heads at a time, which is how a whole mask is best looked at."""
    count = layout.batch * layout.heads
    for sequence, (queries, keys) in enumerate(layout.sequences):
        if width := keys.stop - keys.start:
            step = max(_BLOCK_SCORES // (count * width), 1)
            for start in range(0, queries.stop - queries.start, step):
                part = slice(start, start + step), slice(None)
                yield Block(slice(None), queries, keys, sequence, layout, part)


def reads_whole_mask(a: Arguments) -> bool:
    return a.atten_mask is not None and a.sparse_mode in _WHOLE_MASKS


def hidden(a: Arguments, block: Block) -> Tensor:
    """Return a mask that broadcasts to the block's scores. With none given, nothing is hidden."""
    if "masks" in a:
        return _spelt_out(a.masks, block)
    if a.atten_mask is None:
        return torch.zeros(1, 1, 1, dtype=torch.bool)
    if reads_whole_mask(a):
        return block.cropped(a.atten_mask).bool()
    return ~_pattern(a, block)


def _spelt_out(sequences: list[Tensor], block: Block) -> Tensor:
    """Pick from what a block of a large call was told."""
    own = sequences[block.sequence]
    return own if len(own) == 1 else own[block.rows]


def _pattern(a: Arguments, block: Block) -> Tensor:
    """Return the keys that the sparse mode lets each query see."""
    (queries, keys), (query, key) = block.shape, block.positions
    ahead = (key - query)[None]
    mode = a.sparse_mode
    if mode in (_LAST_IS_BAND, _FIRST_IS_BAND):
        used = [i for i, (span, _) in enumerate(block.layout.sequences) if span.stop > span.start]
        cut, others = (used[-1], _BOTTOM_RIGHT) if mode == _LAST_IS_BAND else (used[0], _TOP_LEFT)
        mode = _BAND if block.sequence == cut else others
    if mode not in (_BANDED_MASK, _TOP_LEFT):
        ahead = ahead - (keys - queries)
    if mode in (_BANDED_MASK, _BAND):
        visible: Tensor = (ahead >= -a.pre_tokens) & (ahead <= a.next_tokens)
        return visible
    if mode in (_PREFIX_MASK, _PREFIX):
        return (ahead <= 0) | (key < torch.tensor(a.prefix)[block.batches, None, None])
    return ahead <= 0


def check_mask(a: Arguments, layout: Layout) -> None:
    """The kernel trusts the mode and the mask to agree. If they do not, it may follow either."""
    mode, mask = a.sparse_mode, a.atten_mask
    if mask is None or mode == _MASK:
        return
    if mode not in range(_FIRST_IS_BAND + 1):
        raise NotJudged(f"the reference does not know `sparse_mode={mode}`")
    if mode in (_PREFIX_MASK, _PREFIX) and not a.prefix:
        raise NotJudged("its sparse mode needs a `prefix`, so no value is specified")
    if reads_whole_mask(a):
        agrees = all((hidden(a, block) | _pattern(a, block)).all() for block in strips(layout))
    else:
        size = mask.shape[-1]
        due = torch.ones(size, size, dtype=torch.bool).triu(1)
        if mode == _PREFIX:
            due = torch.cat([due, (torch.arange(size) >= size // 2).expand(size // 2, size)])
        agrees = mask.shape[-2:] == due.shape and bool((mask.bool() == due).all())
    if not agrees:
        raise NotJudged("its mask does not agree with its sparse mode, so no value is specified")


def _is_compressed(a: Arguments, layout: Layout) -> bool:
    rows = a.pse.shape[-2]
    return layout.name == "TND" or (rows == _COMPRESSED_BIAS_ROWS and layout.queries > rows)


def bias(a: Arguments, block: Block) -> Tensor | None:
    if a.get("biases"):
        return _spelt_out(a.biases, block)
    if a.pse is None:
        return None
    if a.pse_type in (_LINEAR_SLOPES, _ROOT_SLOPES):
        distance = torch.sub(*block.positions).abs().double()
        distance = distance.sqrt() if a.pse_type == _ROOT_SLOPES else distance
        return block.of(a.pse[..., None, None]) * -distance.to(a.pse)
    if not _is_compressed(a, block.layout):
        return block.cropped(a.pse)
    behind = torch.sub(*block.positions).clamp(min=0)
    return block.of(a.pse[..., -1:, :])[:, 0].flip(-1)[:, behind]


def check_bias(a: Arguments, layout: Layout) -> None:
    """The last rows of a bias stand for all only if it depends on distance, under a causal mask."""
    if a.pse is None:
        return
    if a.pse_type in (_LINEAR_SLOPES, _ROOT_SLOPES):
        is_square = all(block.shape[0] == block.shape[1] for block in blocks(layout))
        if a.pse.dim() not in (1, 2) or not is_square:
            raise NotJudged("its `pse` is not a slope for each head, over as many keys as queries")
        return
    if a.pse_type not in (0, 1) or a.pse.dim() != 4:
        raise NotJudged("the reference covers `pse` only as a bias of four dimensions")
    if not _is_compressed(a, layout):
        return
    rows, columns = a.pse.shape[-2:]
    changes = (a.pse[..., 1:, 1:] != a.pse[..., :-1, :-1]).tril(columns - rows)

    def is_causal(block: Block) -> bool:
        past = torch.ge(*block.positions)
        return block.shape[0] == block.shape[1] <= columns and bool((hidden(a, block) | past).all())

    if rows != _COMPRESSED_BIAS_ROWS or changes.any() or not all(map(is_causal, strips(layout))):
        raise NotJudged(
            "its `pse` is compressed, but is not a causal bias that depends on distance"
        )
