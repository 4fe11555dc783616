"""ATB's operations. `fields` are the first of their parameters, as runtime/atb.cpp has them."""

import numpy as np

from tests.cann.kernels.caches import rotary, stored
from tests.cann.kernels.fused_rotary import HALF, INTERLEAVE
from tests.cann.kernels.inference_attention import online_softmax
from tests.cann.registry import Out, kernel


def _attend(query, keys, values, mask, scale, dtype):
    """All but the mask are [tokens, heads, features]. `scale` is a float's bits."""
    group, scale = query.shape[1] // keys.shape[1], np.int32(scale).view(np.float32)
    bias = 0 if mask is None else mask[: len(query), : len(keys)]
    scores = (query[:, n] @ keys[:, n // group].T * scale + bias for n in range(query.shape[1]))
    heads = [online_softmax(own, values[:, n // group], dtype)[0] for n, own in enumerate(scores)]
    return np.stack(heads, 1)


def _causal(queries, keys):
    """What a compressed mask stands for."""
    return np.triu(np.full((queries, keys), -np.inf, np.float32), keys - queries + 1)


def _tokens(cache, blocks, length, size):
    """Return [tokens, heads, features]. A cache in the NZ layout has narrower rows than a head."""
    cache = cache if cache.shape[-1] == size else cache.swapaxes(1, 2)
    block, offset = np.divmod(np.arange(length), cache.shape[1])
    return cache[blocks[block], offset].reshape(length, -1, size)


def _paged(query, caches, tables, counts, lengths, mask_of, scale, dtype):
    rows, start = [], 0
    for count, blocks, length in zip(counts, tables, lengths, strict=True):
        own = slice(start, start := start + count)
        keys, values = (_tokens(cache, blocks, length, query.shape[-1]) for cache in caches)
        rows.append(_attend(query[own], keys, values, mask_of(own, length), scale, dtype))
    return np.concatenate(rows), None


def _compressed(rows, length):
    return _causal(rows.stop - rows.start, length)


def _plain(mask):
    """A mask of four dimensions has the NZ layout."""
    return np.concatenate(mask[0], 1) if mask.ndim == 4 else mask


@kernel
def AtbPagedAttention(inputs, fields, out: Out, unused: Out):
    query, *caches, tables, lengths = inputs[:5]
    mask, counts = inputs[5:] or (None, [1] * len(query))
    is_causal = mask is None or mask.shape == (2048, 2048)
    mask_of = _compressed if is_causal else lambda rows, length: _plain(mask)[rows]
    return _paged(query, caches, tables, counts, lengths, mask_of, fields[1], out.dtype)


@kernel
def AtbSelfAttention(inputs, fields, out: Out, unused: Out):
    if len(inputs) == 7:  # The prompt's start is in a cache.
        query, *caches, tables, _, counts, lengths = inputs
        return _paged(query, caches, tables, counts, lengths, _compressed, fields[5], out.dtype)
    factor = np.float32(-3e38 if out.dtype == "bfloat16" else 1)
    mask = _plain(inputs[3]) * factor if inputs[4:] else None
    sequences = zip(*(np.split(x, np.cumsum(inputs[-1])[:-1]) for x in inputs[:3]), strict=True)
    return np.concatenate([_attend(*own, mask, fields[5], out.dtype) for own in sequences]), None


@kernel
def AtbReshapeAndCache(inputs, fields, keys: Out, values: Out):
    key, value, key_cache, value_cache, slots = inputs
    return stored(key_cache, key, slots), stored(value_cache, value, slots)


@kernel
def AtbRope(inputs, fields, query_out: Out, key_out: Out):
    query, key, cos, sin, _ = inputs
    mode = HALF if fields[0] == 2 else INTERLEAVE
    heads = (x.reshape(len(cos), -1, cos.shape[1]) for x in (query, key))
    return [rotary(x, cos[:, None], sin[:, None], mode, None) for x in heads]


@kernel
def AtbLinear(inputs, fields, out: Out, unused: Out):
    x, weight, total = inputs
    return total + x.T @ weight, None
