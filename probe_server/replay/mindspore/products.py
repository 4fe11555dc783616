"""Matrix products, and the layers that are made of them."""

from typing import Any

import torch
from torch.nn import functional

from probe_server.replay.mindspore.spec import ALL, Only, api, by_name, in_order
from probe_server.replay.rule import takes
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged

_SCALES = {"beta": 1, "alpha": 1}
# A primitive may hold the number that MindSpore has for a format, in place of its name.
CHANNELS_FIRST = ("NCHW", "NCDHW", 0, 15)
_CHANNELS_LAST = ("NHWC", 1)
_LSTM_SIZES = dict.fromkeys(("input_size", "hidden_size", "has_bias"))  # The shapes say the same.
# `nn.LSTM` calls the primitive once for each layer and direction.
_ONE_PLAIN_LAYER = {
    "num_layers": Only(1), "bidirectional": Only(False), "dropout": Only(0.0), "proj_size": Only(0),
}  # fmt: skip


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


def _lstm(a: Arguments) -> Any:
    """The weights are in one tensor: the input's, the state's, then one bias, or two on a GPU."""
    width, size = a.input.shape[-1], a.h.shape[-1]
    gates, weights = 4 * size, a.w.flatten()
    biases = len(weights) - gates * (width + size)
    if len(a.h) != 1 or biases not in (0, gates, 2 * gates):
        raise NotJudged("the template covers only one layer in one direction")
    of_input, of_state, bias = weights.split([gates * width, gates * size, biases])
    driven = functional.linear(a.input, of_input.view(gates, width))
    if biases:
        driven = driven + bias.view(-1, gates).sum(0)
    h, c, outputs, feedback = a.h[0], a.c[0], [], of_state.view(gates, size).T
    for step in driven:
        total = step + h @ feedback
        i, f, _, o = total.sigmoid().chunk(4, -1)  # Each kernel of a replay costs milliseconds.
        c = f * c + i * total.narrow(-1, 2 * size, size).tanh()
        h = o * c.tanh()
        outputs.append(h)
    return torch.stack(outputs), h[None], c[None], None, None


SPECS = [
    *api(
        f"{ALL}.matmul Tensor.__matmul__ Primitive.MatMulExt",
        takes("input other"),
        in_order(torch.matmul),
    ),
    *api("Tensor.__rmatmul__", takes("input other"), lambda a: a.other @ a.input),
    *api(f"{ALL}.mm|bmm Primitive.BatchMatMulExt", takes("input mat2"), in_order(torch.matmul)),
    *api(
        "Primitive.MatMul|BatchMatMul",
        takes("input other transpose_a transpose_b"),
        _transposed_product,
    ),
    *api(
        "MintFunctional.linear Functional.dense Primitive.Dense",
        takes("input weight", bias=None, has_bias=Only(True, False)),
        in_order(functional.linear),
    ),
    *api("Functional.bias_add", takes("input bias"), _add_bias),
    *api("Primitive.BiasAdd", takes("input bias", data_format=None), _add_bias),
    *api(f"{ALL}.addmm", takes("input mat1 mat2", **_SCALES), by_name(torch.addmm)),
    *api(f"{ALL}.baddbmm", takes("input batch1 batch2", **_SCALES), by_name(torch.baddbmm)),
    *api(f"{ALL}.outer", takes("input vec2"), in_order(torch.outer)),
    *api(f"{ALL}.dot", takes("input other"), _dot),
    *api("Mint|Functional.mv", takes("input vec"), in_order(torch.mv)),
    *api("Mint|Functional.einsum", takes("equation operands"), _einsum, variadic=True),
    *api(
        "Primitive.LSTM",
        takes("input h c w", **_LSTM_SIZES, **_ONE_PLAIN_LAYER),
        _lstm,
    ),
]
