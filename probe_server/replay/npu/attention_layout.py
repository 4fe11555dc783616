"""The layouts of fusion attention, to and from one form: [batch x heads, tokens, size].

TND is one batch whose tokens are cut into sequences.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from probe_server.replay.rule import NotJudged
from probe_server.replay.schemas import Arguments

# For each layout, the order of its axes that gives [batch, heads, tokens, size].
_AXES = {
    "BNSD": (0, 1, 2, 3), "BSND": (0, 2, 1, 3), "BSH": (0, 2, 1, 3), "SBH": (1, 2, 0, 3),
    "TND": (0, 2, 1, 3),
}  # fmt: skip
_STATISTIC_COPIES = 8


@dataclass(frozen=True)
class Layout:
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
