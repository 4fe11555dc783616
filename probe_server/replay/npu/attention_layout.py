"""The layouts, masks and position biases of fusion attention, in chunks that fit in memory.

Every layout is brought to [batch x heads, tokens, size]. In a mask, True hides. Most sparse modes
state the pattern themselves, and are given only a fixed triangle as their mask.

TND is one batch whose tokens are cut into sequences.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged

# For each layout, the order of its axes that gives [batch, heads, tokens, size].
_AXES = {
    "BNSD": (0, 1, 2, 3), "BSND": (0, 2, 1, 3), "BSH": (0, 2, 1, 3), "SBH": (1, 2, 0, 3),
    "TND": (0, 2, 1, 3),
}  # fmt: skip
_STATISTIC_COPIES = 8
_CHUNK_SCORES = 1 << 24
_COMPRESSED_BIAS_ROWS = 1024
# The values of `sparse_mode`.
_BANDED_MASK, _MASK, _TOP_LEFT, _BOTTOM_RIGHT, _BAND = range(5)
_PREFIX_MASK, _PREFIX, _LAST_IS_BAND, _FIRST_IS_BAND = range(5, 9)
_WHOLE_MASKS = (_BANDED_MASK, _MASK, _PREFIX_MASK)
# The values of `pse_type` for which `pse` holds ALiBi's slopes.
_LINEAR_SLOPES, _ROOT_SLOPES = 2, 3


@dataclass(frozen=True)
class Layout:
    """The sizes of one call, and the order of its axes."""

    name: str
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    sequences: tuple[tuple[slice, slice], ...]  # The queries and the keys of each.
    token_major: bool  # Whether TND statistics are in the order that their shape says.

    @classmethod
    def of(cls, a: Arguments) -> "Layout":
        name = a.input_layout.upper()
        if name not in _AXES:
            raise NotJudged(f"the reference does not know the layout {a.input_layout!r}")
        if not a.query.numel() or not a.key.numel():
            raise NotJudged("it has no queries or no keys")
        if name.endswith("H"):
            heads, key_heads = a.head_num, a.key.shape[-1] * a.head_num // a.query.shape[-1]
        else:
            heads, key_heads = a.query.shape[name.index("N")], a.key.shape[name.index("N")]
        if heads != a.head_num:
            raise NotJudged("`head_num` is not the query's number of heads")
        axis = name.index("T" if name == "TND" else "S")
        queries, keys = a.query.shape[axis], a.key.shape[axis]
        if name == "TND":
            batch, ends = 1, (_spans(a.actual_seq_qlen, queries), _spans(a.actual_seq_kvlen, keys))
            sequences = tuple(zip(*ends, strict=False))
        elif any(
            ends is not None and len(ends) for ends in (a.actual_seq_qlen, a.actual_seq_kvlen)
        ):
            raise NotJudged("the reference covers sequence lengths only in the TND layout")
        else:
            batch, sequences = (
                a.query.shape[name.index("B")],
                ((slice(0, queries), slice(0, keys)),),
            )
        token_major = a.softmax_layout.upper() == "TND"
        return cls(name, batch, heads, key_heads, queries, keys, sequences, token_major)

    def split(self, x: Tensor, heads: int) -> Tensor:
        if self.name.endswith("H"):
            x = torch.unflatten(x, -1, (heads, -1))
        return (x[None] if self.name == "TND" else x).permute(_AXES[self.name]).flatten(0, 1)

    def join(self, x: Tensor) -> Tensor:
        """Undo `split`."""
        axes = _AXES[self.name]
        x = torch.unflatten(x, 0, (self.batch, -1)).permute([axes.index(i) for i in range(4)])
        return x.flatten(-2) if self.name.endswith("H") else x[0] if self.name == "TND" else x

    def per_query_head(self, x: Tensor) -> Tensor:
        """Split a key or a value, and repeat each head for the query heads that share it."""
        return self.split(x, self.key_heads).repeat_interleave(self.heads // self.key_heads, 0)

    def groups(self, x: Tensor) -> Tensor:
        """Give the query heads that share a key head an axis of their own, the second."""
        return torch.unflatten(x, 0, (-1, self.heads // self.key_heads))

    def stored(self, statistic: Tensor) -> Tensor:
        """Return a figure for each query, [batch x heads, tokens, 1], as the kernel stores it."""
        if self.name != "TND":
            rows = statistic.reshape(self.batch, self.heads, -1, 1)
        else:
            rows = statistic.flatten()[self._stored_order()].reshape(-1, self.heads, 1)
        return rows.expand(*rows.shape[:-1], _STATISTIC_COPIES)

    def loaded(self, statistic: Tensor) -> Tensor:
        """Undo `stored`."""
        rows = statistic[..., 0].flatten()
        if self.name == "TND":
            rows = rows[self._stored_order().argsort()]
        return rows.reshape(-1, self.queries, 1)

    def _stored_order(self) -> Tensor:
        """By default each sequence in turn is stored head by head, whatever the shape says."""
        places = torch.arange(self.heads * self.queries).reshape(self.heads, -1)
        if self.token_major:
            return places.T.flatten()
        spans = [queries for queries, _ in self.sequences]
        return torch.cat([places[:, s].flatten() for s in (*spans, slice(spans[-1].stop, None))])


def _spans(lengths: Any, total: int) -> list[slice]:
    """The lengths are cumulative. Zeros at the end stand for sequences that are not used."""
    ends = lengths.tolist() if isinstance(lengths, Tensor) else list(lengths or ())
    while ends and not ends[-1]:
        ends.pop()
    spans = [slice(start, end) for start, end in pairwise([0, *ends])]
    if not spans or not all(span.start <= span.stop <= total for span in spans):
        raise NotJudged("its sequence lengths do not fit its tokens, so no value is specified")
    return spans


@dataclass(frozen=True)
class Chunk:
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
        """Pick this chunk's heads from a tensor that broadcasts to [batch, heads, ., .]."""
        x = x.reshape(*[1] * (4 - x.dim()), *x.shape)
        if x.shape[:2] == (1, 1):
            return x[0]
        return x[self.batches % x.shape[0], self.heads % x.shape[1]]


def chunks(layout: Layout) -> Iterator[Chunk]:
    count = layout.batch * layout.heads
    for sequence, (queries, keys) in enumerate(layout.sequences):
        if scores := (queries.stop - queries.start) * (keys.stop - keys.start):
            step = max(_CHUNK_SCORES // scores, 1)
            for start in range(0, count, step):
                yield Chunk(slice(start, min(start + step, count)), queries, keys, sequence, layout)


def strips(layout: Layout) -> Iterator[Chunk]:
    """Yield some queries of all heads at a time, which is how a whole mask is best looked at."""
    count = layout.batch * layout.heads
    for sequence, (queries, keys) in enumerate(layout.sequences):
        if width := keys.stop - keys.start:
            step = max(_CHUNK_SCORES // (count * width), 1)
            for start in range(0, queries.stop - queries.start, step):
                part = slice(start, start + step), slice(None)
                yield Chunk(slice(None), queries, keys, sequence, layout, part)


def reads_whole_mask(a: Arguments) -> bool:
    return a.atten_mask is not None and a.sparse_mode in _WHOLE_MASKS


def hidden(a: Arguments, chunk: Chunk) -> Tensor:
    """Return a mask that broadcasts to the chunk's scores. With none given, nothing is hidden."""
    if "masks" in a:
        return _spelt_out(a.masks, chunk)
    if a.atten_mask is None:
        return torch.zeros(1, 1, 1, dtype=torch.bool)
    if reads_whole_mask(a):
        return chunk.cropped(a.atten_mask).bool()
    return ~_pattern(a, chunk)


def _spelt_out(sequences: list[Tensor], chunk: Chunk) -> Tensor:
    """Pick from what a block of a large call was told."""
    own = sequences[chunk.sequence]
    return own if len(own) == 1 else own[chunk.rows]


def _pattern(a: Arguments, chunk: Chunk) -> Tensor:
    """Return the keys that the sparse mode lets each query see."""
    (queries, keys), (query, key) = chunk.shape, chunk.positions
    ahead = (key - query)[None]
    mode = a.sparse_mode
    if mode in (_LAST_IS_BAND, _FIRST_IS_BAND):
        used = [i for i, (span, _) in enumerate(chunk.layout.sequences) if span.stop > span.start]
        cut, others = (used[-1], _BOTTOM_RIGHT) if mode == _LAST_IS_BAND else (used[0], _TOP_LEFT)
        mode = _BAND if chunk.sequence == cut else others
    if mode not in (_BANDED_MASK, _TOP_LEFT):
        ahead = ahead - (keys - queries)
    if mode in (_BANDED_MASK, _BAND):
        visible: Tensor = (ahead >= -a.pre_tokens) & (ahead <= a.next_tokens)
        return visible
    if mode in (_PREFIX_MASK, _PREFIX):
        return (ahead <= 0) | (key < torch.tensor(a.prefix)[chunk.batches, None, None])
    return ahead <= 0


def check_mask(a: Arguments, layout: Layout) -> None:
    """Refuse a mask that disagrees with the sparse mode: the kernel may follow either."""
    mode, mask = a.sparse_mode, a.atten_mask
    if mask is None or mode == _MASK:
        return
    if mode not in range(_FIRST_IS_BAND + 1):
        raise NotJudged(f"the reference does not know `sparse_mode={mode}`")
    if mode in (_PREFIX_MASK, _PREFIX) and not a.prefix:
        raise NotJudged("its sparse mode needs a `prefix`, so no value is specified")
    if reads_whole_mask(a):
        agrees = all((hidden(a, chunk) | _pattern(a, chunk)).all() for chunk in strips(layout))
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


def bias(a: Arguments, chunk: Chunk) -> Tensor | None:
    if a.get("biases"):
        return _spelt_out(a.biases, chunk)
    if a.pse is None:
        return None
    if a.pse_type in (_LINEAR_SLOPES, _ROOT_SLOPES):
        distance = torch.sub(*chunk.positions).abs().double()
        distance = distance.sqrt() if a.pse_type == _ROOT_SLOPES else distance
        return chunk.of(a.pse[..., None, None]) * -distance.to(a.pse)
    if not _is_compressed(a, chunk.layout):
        return chunk.cropped(a.pse)
    behind = torch.sub(*chunk.positions).clamp(min=0)
    return chunk.of(a.pse[..., -1:, :])[:, 0].flip(-1)[:, behind]


def check_bias(a: Arguments, layout: Layout) -> None:
    """Refuse a bias that is not specified.

    The last rows of a bias stand for all only if it depends on distance, under a causal mask.
    """
    if a.pse is None:
        return
    if a.pse_type in (_LINEAR_SLOPES, _ROOT_SLOPES):
        is_square = all(chunk.shape[0] == chunk.shape[1] for chunk in chunks(layout))
        if a.pse.dim() not in (1, 2) or not is_square:
            raise NotJudged("its `pse` is not a slope for each head, over as many keys as queries")
        return
    if a.pse_type not in (0, 1) or a.pse.dim() != 4:
        raise NotJudged("the reference covers `pse` only as a bias of four dimensions")
    if not _is_compressed(a, layout):
        return
    rows, columns = a.pse.shape[-2:]
    changes = (a.pse[..., 1:, 1:] != a.pse[..., :-1, :-1]).tril(columns - rows)

    def is_causal(chunk: Chunk) -> bool:
        past = torch.ge(*chunk.positions)
        return chunk.shape[0] == chunk.shape[1] <= columns and bool((hidden(a, chunk) | past).all())

    if rows != _COMPRESSED_BIAS_ROWS or changes.any() or not all(map(is_causal, strips(layout))):
        raise NotJudged(
            "its `pse` is compressed, but is not a causal bias that depends on distance"
        )
