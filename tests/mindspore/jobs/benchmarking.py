"""Calls for the free benchmark, with faults planted in place of MindSpore's functions."""

import itertools
from unittest import mock

import mindspore as ms
import numpy as np
from dumping import dumping
from mindspore import mint, nn, ops

_EXP = mint.exp


def coarse_in_half(x):
    return _EXP(x) * (1.05 if x.dtype == ms.float16 else 1)


def jumpy(x):
    """In float32 it depends on the lowest bits of its input."""
    if x.dtype != ms.float32:
        return _EXP(x)
    bits = np.frombuffer(x.get_bytes(), np.int32).reshape(x.shape)
    return _EXP(x) * ms.Tensor((1 + bits % 7 / 100).astype(np.float32))


def unrepeatable(x, calls=itertools.count()):  # noqa: B008
    return _EXP(x) * (1 + next(calls) % 2 / 1000)


def wrong_at_the_first(x):
    factors = np.ones(x.shape)
    factors[0, 0] += x.dtype == ms.float32
    return _EXP(x) * ms.Tensor(factors, x.dtype)


def planted(config, fault, dtype):
    def loss(x):
        return mint.sin(mint.exp(x)).sum()

    x = ms.Tensor(np.random.default_rng(0).uniform(-1, 1, (4, 8)), getattr(ms, dtype))
    with mock.patch.object(mint, "exp", globals()[fault]), dumping(config):
        value, gradient = ms.value_and_grad(loss)(x)
    return [str(value.dtype), float(value), gradient.asnumpy().tolist()]


def stateful(config):
    weight = ms.Parameter(ms.Tensor([1.0, 2.0], ms.float16), name="weight")
    with dumping(config):
        ops.assign_add(weight, ms.Tensor([1.0, 1.0], ms.float16))
    return weight.asnumpy().tolist()


def normalised_twice(config):
    norm = nn.LayerNorm((16,))
    x = norm(ms.Tensor(np.random.default_rng(0).normal(size=(12, 16)), ms.float32))
    with dumping(config):
        norm(x)
