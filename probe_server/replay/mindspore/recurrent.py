"""Recurrent layers that are one primitive. `nn.LSTM` calls it once for each layer and direction."""

from typing import Any

import torch
from torch.nn import functional

from probe_server.replay.mindspore.meaning import Only, means
from probe_server.replay.reference import takes
from probe_server.replay.rule import NotJudged
from probe_server.replay.schemas import Arguments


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


MEANINGS = means(
    "Primitive.LSTM",
    takes(
        "input h c w",
        input_size=None, hidden_size=None, has_bias=None,  # The shapes say the same.
        num_layers=Only(1), bidirectional=Only(False), dropout=Only(0.0), proj_size=Only(0),
    ),
    _lstm,
)  # fmt: skip
