"""The rotary position embedding and its gradient."""

import numpy as np

from tests.cann.registry import Out, kernel

HALF, INTERLEAVE, QUARTER, INTERLEAVE_HALF = range(4)


def turned(x, mode):
    """Replace each pair (a, b) by (-b, a). The mode says which elements are paired."""
    runs = {INTERLEAVE: x.shape[-1] // 2, QUARTER: 2}.get(mode, 1)
    pairs = x.reshape(*x.shape[:-1], runs, 2, -1)
    return np.stack([-pairs[..., 1, :], pairs[..., 0, :]], -2).reshape(x.shape)


def _source_order(x, mode):
    order = np.arange(x.shape[-1])
    return np.concatenate([order[::2], order[1::2]]) if mode == INTERLEAVE_HALF else order


def _summed_like(values, table):
    shape = (1,) * (values.ndim - table.ndim) + table.shape
    return values.sum(tuple(axis for axis, size in enumerate(shape) if size == 1))


@kernel
def aclnnRotaryPositionEmbedding(x, cos, sin, mode: int, out: Out):
    x = x[..., _source_order(x, mode)]
    return x * cos + turned(x, mode) * sin


@kernel
def aclnnRotaryPositionEmbeddingV2(x, cos, sin, mode: int, rotate, out: Out):
    if rotate is None:
        return aclnnRotaryPositionEmbedding(x, cos, sin, mode, out)
    return x * cos + (x @ rotate) * sin


@kernel
def aclnnRotaryPositionEmbeddingGrad(dy, cos, sin, x, mode: int, dx: Out, dcos: Out, dsin: Out):
    """Without `x`, the gradients of the tables are left unwritten."""
    order = _source_order(dy, mode)
    gradient = (dy * cos - turned(dy * sin, mode))[..., np.argsort(order)]
    if x is None:
        return gradient, None, None
    x = x[..., order]
    return gradient, _summed_like(dy * x, cos), _summed_like(dy * turned(x, mode), sin)
