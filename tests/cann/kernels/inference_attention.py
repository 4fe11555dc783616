"""Inference attention, a head of a sequence at a time, and the indexer of sparse attention."""

from itertools import product
from types import SimpleNamespace

import numpy as np

from tests.cann.registry import Handle, Out, kernel, register
from tests.cann.tensors import rounded

_TILE = 16  # The keys that the online softmax takes at once.


def online_softmax(scores, values, dtype, sink=None):
    """Return the output, and each row's highest score and sum. The weights are rounded."""
    peak = np.full((len(scores), 1), -3e38 if sink is None else sink, np.float32)
    total = np.full_like(peak, sink is not None)
    out = np.zeros((len(scores), values.shape[1]), np.float32)
    for start in range(0, len(values), _TILE):
        tile = scores[:, start : start + _TILE]
        higher = np.maximum(peak, tile.max(1, keepdims=True))
        weights, fade = np.exp(tile - higher), np.exp(peak - higher)
        total = total * fade + weights.sum(1, keepdims=True)
        out, peak = out * fade + rounded(weights, dtype) @ values[start : start + _TILE], higher
    return out / total, peak, total


def _head_major(x, layout, heads):
    """Return a view as [batch, heads, tokens, features]."""
    if layout == "BSH":
        x, layout = x.reshape(*x.shape[:2], heads, -1), "BSND"
    target = "BNSD" if "B" in layout else layout.translate({ord("N"): None}).replace("D", "")
    if "B" in layout:
        return np.einsum(f"{layout}->{target}", x)
    return np.einsum(f"{layout}->N{target}D", x)[None]


def _from_cache(cache, blocks, length, heads):
    """Return [heads, tokens, features] from any of the three layouts."""
    size = cache.shape[-2]
    tokens = [
        cache[blocks[at // size], ..., at % size, :].reshape(heads, -1) for at in range(length)
    ]
    return np.stack(tokens, 1)


def _bounds(ends, sequence, is_packed, whole):
    """Return a sequence's first token, and its length."""
    if is_packed:
        start = ends[sequence - 1] if sequence else 0
        return start, ends[sequence] - start
    return 0, ends[sequence % len(ends)] if ends is not None and len(ends) else whole


def _dequantised(x, scale, offset, mode, sequence, dtype):
    def spread(factor):
        if mode == 1:
            return factor.reshape(-1, factor.shape[-1])[sequence, : x.shape[1], None]
        return factor.reshape(len(x) if factor.size > 1 else 1, 1, -1)

    if scale is None:
        return x
    return rounded((x + (0 if offset is None else spread(offset))) * spread(scale), dtype)


def _visible(a, sequence, queries, keys, decodes):
    if a.mask is None:
        return np.ones((queries, keys), bool)
    if a.sparse_mode < 2:
        mask = a.mask[:, None] if decodes and a.mask.ndim == 2 else a.mask
        mask = mask.reshape(-1, *mask.shape[-2:])
        return mask[sequence % len(mask), :queries, :keys] == 0
    shift = 0 if a.sparse_mode == 2 else keys - queries
    if a.sparse_mode < 4:
        return np.tri(queries, keys, shift, bool)
    ahead, behind = (np.tri(queries, keys, shift + n, bool) for n in (a.next, -a.pre - 1))
    return ahead & ~behind


def _attention(a):
    layout, _, out_layout = a.layout.partition("_")
    is_packed, key_heads, dtype = "T" in layout, a.key_heads or a.heads, a.out.dtype
    query = [_head_major(x, layout, a.heads) for x in (a.query, a.query_rope) if x is not None]
    query = np.concatenate(query, -1)
    out, sums = (
        np.zeros(a.out.shape, np.float32),
        np.full((*query.shape[:3], 1), np.inf, np.float32),
    )
    if a.stacked_scale is not None:
        a.key_scale, a.value_scale = a.stacked_scale
        a.key_offset, a.value_offset = (
            (None, None) if a.stacked_offset is None else a.stacked_offset
        )
    for sequence in range(len(a.query_lengths) if is_packed else len(query)):
        batch = 0 if is_packed else sequence
        start, queries = _bounds(a.query_lengths, sequence, is_packed, query.shape[2])

        def own(x, sequence=sequence, batch=batch):
            if a.block_table is not None:
                return _from_cache(x, a.block_table[sequence], a.key_lengths[sequence], key_heads)
            x = _head_major(x, layout, key_heads)[batch]
            first, count = _bounds(a.key_lengths, sequence, is_packed, x.shape[1])
            return x[:, first : first + count]

        if not queries or (a.block_table is not None and not a.key_lengths[sequence]):
            continue
        key = _dequantised(own(a.key), a.key_scale, a.key_offset, a.key_mode, sequence, dtype)
        value = _dequantised(
            own(a.value), a.value_scale, a.value_offset, a.value_mode, sequence, dtype
        )
        key = key if a.key_rope is None else np.concatenate([key, own(a.key_rope)], -1)
        visible = _visible(a, sequence, queries, key.shape[1], query.shape[2] == 1)
        for head in range(a.heads):
            here, shared = (batch, head, slice(start, start + queries)), head * key_heads // a.heads
            scores = query[here] @ key[shared].T * np.float32(a.scale)
            if a.pse is not None:
                scores += a.pse[sequence % len(a.pse), head, :queries, : key.shape[1]]
            sink = None if a.sink is None else a.sink[head]
            scores = np.where(visible, scores, -np.inf)
            mixed, peak, total = online_softmax(scores, value[shared], dtype, sink)
            _head_major(out, out_layout or layout, a.heads)[here] = mixed
            sums[here] = np.log(total) + peak
    if a.sums is None:
        return out
    return out, (sums[0].swapaxes(0, 1) if is_packed else sums) if a.wants_sums else None


_KINDS = {
    **dict.fromkeys(("heads", "key_heads", "pre", "next", "sparse_mode", "number"), int),
    "key_mode": int, "value_mode": int, "scale": float, "layout": str, "wants_sums": bool,
    "out": Out, "sums": Out,
}  # fmt: skip
_FUSED = (
    "query key value pse mask query_lengths key_lengths _ _ _ _ _ stacked_scale stacked_offset"
    " block_table _ _ key_scale key_offset value_scale value_offset _ _ _ query_rope key_rope _ {}"
    " heads scale pre next layout key_heads sparse_mode number number number wants_sums key_mode"
    " value_mode {} out sums"
)


def _register(name, parameters):
    """`_` stands for a tensor that it does not read, and `number` for such an integer."""
    names = parameters.split()

    def run(*given):
        a = dict.fromkeys(_FUSED.format("sink", "").split()) | {"sparse_mode": 0, "key_mode": 0}
        a |= dict(zip(names, given, strict=True))
        a |= {x: a[x][0] for x in ("key", "value") if isinstance(a[x], list)}
        return _attention(SimpleNamespace(**a))

    register(name, [_KINDS.get(each, Handle) for each in names], run)


_register("aclnnFusedInferAttentionScoreV3", _FUSED.format("", ""))
_register("aclnnFusedInferAttentionScoreV4", _FUSED.format("_ sink", "number"))
_register("aclnnFusedInferAttentionScoreV5", _FUSED.format("_ sink _ _", "number number"))
_register(
    "aclnnPromptFlashAttentionV3",
    "query key value pse mask query_lengths key_lengths _ _ _ _ _ heads scale pre next layout"
    " key_heads sparse_mode number out",
)
_register(
    "aclnnIncreFlashAttentionV4",
    "query key value pse mask key_lengths _ _ _ _ _ stacked_scale stacked_offset block_table _"
    " heads scale layout key_heads number number out",
)


def _queries(query, layout, query_lengths, key, key_layout, key_lengths, table, mode):
    """Yield each query's place, and the index of the keys that it may see."""
    is_packed = layout == "TND"
    for sequence in range(len(query_lengths) if is_packed else len(query)):
        start, queries = _bounds(query_lengths, sequence, is_packed, query.shape[1])
        first, keys = _bounds(key_lengths, sequence, key_layout == "TND", key.shape[1])
        for row in range(queries):
            places = np.arange(keys - queries + row + 1 if mode == 3 else keys)
            if key_layout == "PA_BSND":
                index = table[sequence, places // key.shape[1]], places % key.shape[1]
            else:
                index = (first + places,) if is_packed else (sequence, places)
            yield (start + row,) if is_packed else (sequence, row), (*index, 0)


@kernel
def aclnnLightningIndexer(
    query, key, weights, query_lengths, key_lengths, table, layout: str, key_layout: str,
    count: int, mode: int, pre: int, next_: int, wants_values: bool, indices: Out, values: Out,
):  # fmt: skip
    chosen, best = np.full(indices.shape, -1), np.full(indices.shape, -np.inf, np.float32)
    sizes = query, layout, query_lengths, key, key_layout, key_lengths, table, mode
    for place, seen in _queries(*sizes):
        scores = weights[place] @ np.maximum(query[place] @ key[seen].T, 0)
        order = np.argsort(scores, kind="stable")[::-1][:count]
        chosen[place][0, : len(order)], best[place][0, : len(order)] = order, scores[order]
    return chosen, best


@kernel
def aclnnSparseFlashAttention(
    query, key, value, indices, table, query_lengths, key_lengths, query_rope, key_rope,
    scale: float, size: int, layout: str, key_layout: str, mode: int, pre: int, next_: int,
    attention_mode: int, wants_sums: bool, out: Out, peaks: Out, totals: Out,
):  # fmt: skip
    results = [np.zeros(x, np.float32) for x in (out.shape, *[(*out.shape[:-1], 1)] * 2)]
    sizes = query, layout, query_lengths, key, key_layout, key_lengths, table, mode
    for place, seen in _queries(*sizes):
        keys, turned, values = key[seen], key_rope[seen], value[seen]
        chosen = (block * size + at for block, at in product(indices[place][0], range(size)))
        chosen = [at for at in chosen if 0 <= at < len(keys)]
        scores = query[place] @ keys[chosen].T + query_rope[place] @ turned[chosen].T
        own = online_softmax(scores * np.float32(scale), values[chosen], out.dtype)
        for whole, part in zip(results, own, strict=True):
            whole[place] = part
    return results
