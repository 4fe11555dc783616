"""Further layers of inference: a clipped gate, products of a batch, and two that keep a state."""

import numpy as np

from tests.cann.kernels.cube import product
from tests.cann.registry import Float32, Int8, Int32, Out, Ref, kernel


@kernel
def aclnnClippedSwiglu(
    x, groups, dim: int, alpha: float, limit: float, bias: float, interleaved: bool, out: Out
):
    places = np.arange(x.shape[dim])
    halves = (places[::2], places[1::2]) if interleaved else np.split(places, 2)
    gate, linear = np.minimum(x.take(halves[0], dim), limit), x.take(halves[1], dim)
    y = gate / (1 + np.exp(-alpha * gate)) * (np.clip(linear, -limit, limit) + bias)
    if groups is not None:
        y.reshape(np.prod(x.shape[:dim]), -1)[groups.sum() :] = np.nan
    return y


@kernel
def aclnnTransposeBatchMatMul(
    x1, x2, bias, scale, perm_x1, perm_x2, perm_y, cube_math_type: Int8, split: Int32, out: Out
):
    y = product(x1.transpose(perm_x1), x2.transpose(perm_x2), cube_math_type).transpose(perm_y)
    return np.stack(np.split(y.reshape(len(y), -1), split, 1))


@kernel
def aclnnGroupedMatmulAdd(x, weight, ends, y: Ref, transpose_x: bool, transpose: bool, kind: int):
    pairs = zip(np.split(x, ends)[:-1], np.split(weight, ends)[:-1], strict=True)
    return y + np.reshape([left.T @ right for left, right in pairs], y.shape)


@kernel
def aclnnAttentionUpdate(sums, outputs, kind: int, out: Out, total: Out):
    sums = np.where(np.isposinf(sums), -np.inf, sums)
    peak = np.max(sums, 0)
    weights = np.exp(sums - peak)
    joined = np.einsum("pn,pnd->nd", weights / weights.sum(0), outputs)
    return joined, peak + np.log(weights.sum(0))


@kernel
def aclnnChunkGatedDeltaRule(
    query, key, value, beta, states, lengths, g, scale: Float32, out: Out, final: Out
):
    """It goes token by token, as the manual's formula does."""
    group, outputs = value.shape[1] // key.shape[1], np.empty_like(value)
    for token, sequence in enumerate(np.repeat(np.arange(len(lengths)), lengths)):
        for head, state in enumerate(states[sequence]):
            own = key[token, head // group]
            state *= 1 if g is None else np.exp(g[token, head])
            state += np.outer(beta[token, head] * (value[token, head] - state @ own), own)
            outputs[token, head] = state @ query[token, head // group] * scale
    return outputs, states
