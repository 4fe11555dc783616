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


@kernel
def AtbPagedAttention(inputs, fields, out: Out, unused: Out):
    query, key_cache, value_cache, tables, lengths, *chunked = inputs
    (mask, counts), rows, start = chunked or (None, [1] * len(query)), [], 0
    for count, blocks, length in zip(counts, tables, lengths, strict=True):
        places, own = np.arange(length), slice(start, start := start + count)
        index = blocks[places // key_cache.shape[1]], places % key_cache.shape[1]
        given = query[own], key_cache[index], value_cache[index], mask[own] if chunked else None
        rows.append(_attend(*given, fields[1], out.dtype))
    return np.concatenate(rows), None


@kernel
def AtbSelfAttention(inputs, fields, out: Out, unused: Out):
    mask = inputs[3] * np.float32(-3e38 if out.dtype == "bfloat16" else 1) if inputs[4:] else None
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
