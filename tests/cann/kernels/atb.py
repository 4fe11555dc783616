"""ATB's operations. `fields` are the first of their parameters, as runtime/atb.cpp has them."""

import numpy as np

from tests.cann.kernels.caches import rotary, stored
from tests.cann.kernels.fused_rotary import HALF, INTERLEAVE
from tests.cann.kernels.inference_attention import online_softmax
from tests.cann.registry import Out, kernel


def _attend(query, keys, values, scale, dtype):
    """All are [tokens, heads, features]. `scale` is a float's bits."""
    group, scale = query.shape[1] // keys.shape[1], np.int32(scale).view(np.float32)
    heads = (
        online_softmax(query[:, n] @ keys[:, n // group].T * scale, values[:, n // group], dtype)[0]
        for n in range(query.shape[1])
    )
    return np.stack(list(heads), 1)


@kernel
def AtbPagedAttention(inputs, fields, out: Out, unused: Out):
    (query, key_cache, value_cache, tables, lengths), rows = inputs, []
    for row, blocks, length in zip(query, tables, lengths, strict=True):
        places = np.arange(length)
        index = blocks[places // key_cache.shape[1]], places % key_cache.shape[1]
        rows.append(_attend(row[None], key_cache[index], value_cache[index], fields[1], out.dtype))
    return np.concatenate(rows), None


@kernel
def AtbSelfAttention(inputs, fields, out: Out, unused: Out):
    *tensors, lengths = inputs
    sequences = zip(*(np.split(x, np.cumsum(lengths)[:-1]) for x in tensors), strict=True)
    return np.concatenate([_attend(*own, fields[5], out.dtype) for own in sequences]), None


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
