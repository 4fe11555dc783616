"""Fused recurrent layers, from their definition. The CPU has no float64 kernel for them."""

from typing import Any

import torch

from probe_server.replay.rule import NotJudged, Rule
from probe_server.replay.schemas import Arguments

_LSTM_MODE = 2


def _only_lstm(a: Arguments, observed: list[Any]) -> Arguments:
    if a.mode != _LSTM_MODE or a.batch_sizes:
        raise NotJudged("of the fused recurrent layers, only an LSTM on padded input is checked")
    return a


def _cell(gates: torch.Tensor, cell: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    enter, forget, candidate, leave = gates.chunk(4, dim=-1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * candidate.tanh()
    return leave.sigmoid() * cell.tanh(), cell


def _lstm(a: Arguments, *tensors: torch.Tensor) -> list[torch.Tensor]:
    inputs, input_weight, hidden_weight, input_bias, hidden_bias, hidden, cell = tensors
    projected = inputs @ input_weight.mT
    if a.has_biases:
        projected = projected + input_bias + hidden_bias
    states = []
    for gates in (projected.flip(0) if a.reverse else projected).unbind():
        hidden, cell = _cell(gates + hidden @ hidden_weight.mT, cell)
        states.append(hidden)
    sequence = torch.stack(states[::-1] if a.reverse else states)
    return [sequence.flatten(1, -2), hidden, cell]


def _forward(a: Arguments) -> list[Any]:
    outputs = _lstm(a, a.input, a.weight0, a.weight1, a.weight2, a.weight3, a.hx_, a.cx_)
    return [*outputs, None]  # The last is a workspace.


def _backward(a: Arguments) -> list[Any]:
    given = (a.input, a.weight1, a.weight2, a.weight3, a.weight4, a.hx_, a.cx_tmp)
    inputs = [tensor.detach().requires_grad_() for tensor in given]
    with torch.enable_grad():
        pairs = zip(_lstm(a, *inputs), (a.grad_output, a.grad_hy, a.grad_cy), strict=True)
        outputs, grads = zip(
            *((o, g.reshape(o.shape)) for o, g in pairs if g is not None), strict=True
        )
        return list(torch.autograd.grad(outputs, inputs, grads, allow_unused=True))


RULES = [
    ("mkldnn_rnn_layer", Rule(prepare=_only_lstm, reference=_forward)),
    ("mkldnn_rnn_layer_backward", Rule(prepare=_only_lstm, reference=_backward)),
]
