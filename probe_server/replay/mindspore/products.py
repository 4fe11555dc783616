"""Matrix products, and the bias that follows them."""

from typing import Any

import torch
from torch.nn import functional

from probe_server.replay.mindspore.meaning import ALL, Only, by_name, in_order, means
from probe_server.replay.reference import takes
from probe_server.replay.rule import NotJudged
from probe_server.replay.schemas import Arguments

_SCALES = {"beta": 1, "alpha": 1}
# A primitive may hold the number that MindSpore has for a format, in place of its name.
CHANNELS_FIRST = ("NCHW", "NCDHW", 0, 15)
_CHANNELS_LAST = ("NHWC", 1)


def _transposed_product(a: Arguments) -> Any:
    return (a.input.mT if a.transpose_a else a.input) @ (a.other.mT if a.transpose_b else a.other)


def _add_bias(a: Arguments) -> Any:
    layout = a.get("data_format", "NCHW")
    if a.input.dim() == 2 or layout in _CHANNELS_LAST:
        return a.input + a.bias
    if layout not in CHANNELS_FIRST and (layout is not None or a.input.shape[-1] == len(a.bias)):
        raise NotJudged("the template needs the attribute `data_format`, which the call lacks")
    return a.input + a.bias.reshape(-1, *[1] * (a.input.dim() - 2))


def _dot(a: Arguments) -> Any:
    """As in NumPy: over the last axis of the first, and the last but one of the second."""
    return torch.tensordot(a.input, a.other, ([-1], [-min(a.other.dim(), 2)]))


def _einsum(a: Arguments) -> Any:
    return torch.einsum(a.equation, *a.operands)


MEANINGS = [
    *means(
        f"{ALL}.matmul Tensor.__matmul__ Primitive.MatMulExt",
        takes("input other"),
        in_order(torch.matmul),
    ),
    *means("Tensor.__rmatmul__", takes("input other"), lambda a: a.other @ a.input),
    *means(f"{ALL}.mm|bmm Primitive.BatchMatMulExt", takes("input mat2"), in_order(torch.matmul)),
    *means(
        "Primitive.MatMul|BatchMatMul",
        takes("input other transpose_a transpose_b"),
        _transposed_product,
    ),
    *means(
        "MintFunctional.linear Functional.dense Primitive.Dense",
        takes("input weight", bias=None, has_bias=Only(True, False)),
        in_order(functional.linear),
    ),
    *means("Functional.bias_add", takes("input bias"), _add_bias),
    *means("Primitive.BiasAdd", takes("input bias", data_format=None), _add_bias),
    *means(f"{ALL}.addmm", takes("input mat1 mat2", **_SCALES), by_name(torch.addmm)),
    *means(f"{ALL}.baddbmm", takes("input batch1 batch2", **_SCALES), by_name(torch.baddbmm)),
    *means(f"{ALL}.outer", takes("input vec2"), in_order(torch.outer)),
    *means(f"{ALL}.dot", takes("input other"), _dot),
    *means("Mint|Functional.mv", takes("input vec"), in_order(torch.mv)),
    *means("Mint|Functional.einsum", takes("equation operands"), _einsum, variadic=True),
]
