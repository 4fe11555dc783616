"""HCCL's collectives, and the kernels that fuse one with a product. `runtime/hccl.cpp` calls them.

Each gets what every member has posted for this rank, in the order of their ranks.
"""

import inspect
import pickle
from functools import reduce
from pathlib import Path

import numpy as np

from tests.cann.registry import Out, kernel, register
from tests.cann.tensors import rounded

_REDUCTIONS = np.add, np.multiply, np.maximum, np.minimum  # HcclReduceOp
_MOVES = "Broadcast", "Scatter", "AllGather", "AllGatherV", "AlltoAll", "AlltoAllV", "Send", "Recv"


def _parse(place):
    ranks, _, path = place.partition(" ")
    rank, *members = map(int, ranks.split(","))
    return rank, members, path


@kernel
def HcclPost(place: str, sent):
    rank, members, path = _parse(place)
    for member, part in zip(members, sent, strict=True):
        unfinished = Path(f"{path}.{rank}.new")
        unfinished.write_bytes(pickle.dumps(part))
        unfinished.rename(f"{path}.{rank}.{member}")


def _exchange(function, name=None):
    """Register a function of the posted parts. It may also take `rank`, `option` and `out`."""
    wanted = inspect.signature(function).parameters

    def finish(place, option, out, *_):
        rank, members, path = _parse(place)
        files = [Path(f"{path}.{member}.{rank}") for member in members]
        posted = [pickle.loads(file.read_bytes()) for file in files]
        for file in files:
            file.unlink()
        known = {"rank": rank, "option": option, "out": out}
        results = function(posted, **{key: known[key] for key in known.keys() & wanted})
        return (*results, None, None)[:3]

    register(name or function.__name__, [str, int, Out, Out, Out], finish)
    return function


def _narrowed(values, dtype):
    return rounded(values, dtype) if dtype.endswith("float16") else values


def _moved(posted):
    return (posted,)


def _reduced(posted, out, option=0):
    """As in a ring, each partial result is stored in the dtype of the data."""
    if out is None:
        return (None,)
    return (reduce(lambda a, b: _narrowed(_REDUCTIONS[option](a, b), out.dtype), posted),)


for _name in _MOVES:
    _exchange(_moved, f"Hccl{_name}")
for _name in "AllReduce", "Reduce", "ReduceScatter", "ReduceScatterV":
    _exchange(_reduced, f"Hccl{_name}")


def _product(dtype, x1, x2, bias=None, x1_scale=None, x2_scale=None, x3=None):
    """Return one rank's product as it is stored before it is sent."""
    wide = np.int32 if x1.dtype == np.int8 else np.float32
    values = x1.astype(wide) @ x2.astype(wide)
    values = (values if bias is None else values + bias).astype(np.float32)
    if x2_scale is not None:
        values = values * x2_scale.ravel()
    if x1_scale is not None:
        values = values * x1_scale.reshape(*x1.shape[:-1], 1)
    values = _narrowed(values, dtype)
    return values if x3 is None else _narrowed(values + x3, dtype)


@_exchange
def aclnnAllGatherMatmul(posted, rank, out):
    _, x2, bias, *scales = posted[rank]
    x1 = np.concatenate([inputs[0] for inputs in posted])
    if scales and scales[0] is not None:
        scales[0] = np.concatenate([inputs[3] for inputs in posted])
    return _product(out.dtype, x1, x2, bias, *scales), x1


@_exchange
def aclnnMatmulAllReduce(posted, out):
    return _reduced([_product(out.dtype, *inputs) for inputs in posted], out)


@_exchange
def aclnnMatmulReduceScatter(posted, rank, out):
    (whole,) = aclnnMatmulAllReduce(posted, out)
    return (np.split(whole, len(posted))[rank],)


@_exchange
def aclnnWeightQuantMatmulAllReduce(posted, out, option):
    def product(x1, x2, bias, scale, offset, x3):
        def by_row(values):
            return np.repeat(values, option, 0)[: len(x2)] if option else values

        shifted = x2 if offset is None else _narrowed(x2 + by_row(offset), out.dtype)
        return _product(out.dtype, x1, _narrowed(shifted * by_row(scale), out.dtype), bias, x3=x3)

    return _reduced([product(*inputs) for inputs in posted], out)


def _weight(values, transposed):
    return values.swapaxes(-1, -2) if transposed else values


def _shared_expert(inputs, option):
    *_, x, weight = inputs
    return None if x is None else x @ _weight(weight, option & 2)


@_exchange
def aclnnAlltoAllvGroupedMatMul(posted, rank, option):
    """Tokens leave ordered by rank and then by expert, and are used by expert and then by rank."""
    weights = _weight(posted[rank][1], option & 1)
    pieces = [np.split(x, np.cumsum(counts)) for x, _, counts, *_ in posted]
    experts = range(rank * len(weights), (rank + 1) * len(weights))
    tokens = [np.concatenate([sender[expert] for sender in pieces]) for expert in experts]
    products = [x @ weight for x, weight in zip(tokens, weights, strict=True)]
    return np.concatenate(products), _shared_expert(posted[rank], option), np.concatenate(tokens)


@_exchange
def aclnnGroupedMatMulAlltoAllv(posted, rank, option):
    """The way back. The counts are still ordered by rank and then by expert."""
    received = []
    for x, weights, counts, *_ in posted:
        by_expert = np.reshape(counts, (len(posted), -1)).T
        pieces = np.split(x, np.cumsum(by_expert))
        for expert, weight in enumerate(_weight(weights, option & 1)):
            received.append(pieces[expert * len(posted) + rank] @ weight)
    return np.concatenate(received), _shared_expert(posted[rank], option)
