"""The kernels of layers: batch norms, softmax, losses and fused recurrent layers.

The CPU has no kernels for the steps of SyncBatchNorm, and no float64 one for an LSTM.
"""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from probe_server.replay.rule import Rule, each, ignoring
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged
from probe_server.replay.tiling import plan
from probe_server.replay.tiling.plan import Axis, Tiling

_LSTM_MODE = 2


def _saved_statistics(a: Arguments) -> Collection[int]:
    """In evaluation the saved mean and deviation are empty or stale."""
    return () if a.get("training") else (1, 2)


def _channels(a: Arguments, observed: list[Any]) -> Sequence[Tiling]:
    """Each tensor is like the input, or has one value for each channel."""

    def dims(values: Any) -> dict[Any, int]:
        return {key: min(v.dim(), 2) - 1 for key, v in values if torch.is_tensor(v)}

    arguments = dims(pair for pair in a.items() if pair[0] != "count")
    return [Tiling([Axis(a.input.shape[1], arguments, dims(enumerate(observed)))])]


def _others(a: Arguments) -> list[int]:
    return [0, *range(2, a.input.dim())]


def _spread(a: Arguments, values: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (a.input.dim() - 2))


def _statistics(a: Arguments) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(a.input, _others(a), correction=0)
    return mean, (variance + a.eps).rsqrt()


def _gathered(a: Arguments) -> list[Tensor]:
    """Join the statistics of the ranks. Those of a rank with no samples mean nothing."""
    counts = a.counts if "counts" in a else torch.full((len(a.mean),), a["count"])
    counts = counts.to(a.mean.dtype).reshape(-1, 1)
    means, invstds = (values.masked_fill(counts == 0, 1) for values in (a.mean, a.invstd))
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    squares = ((1 / (invstds * invstds) - a.eps + (means - mean).square()) * counts).sum(0)
    running = [(a.running_mean, mean), (a.running_var, squares / (total - 1))]
    updated = [old * (1 - a.momentum) + new * a.momentum for old, new in running if old is not None]
    return [mean, (squares / total + a.eps).rsqrt(), *updated]


def _gain(a: Arguments) -> Tensor:
    return _spread(a, a.invstd if a.weight is None else a.invstd * a.weight)


def _normalized(a: Arguments) -> Tensor:
    scaled: Tensor = (a.input - _spread(a, a.mean)) * _gain(a)
    return scaled if a.bias is None else scaled + _spread(a, a.bias)


def _gradient_sums(a: Arguments) -> list[Tensor | None]:
    total = a.grad_out.sum(_others(a))
    moment = (a.grad_out * (a.input - _spread(a, a.mean))).sum(_others(a))
    sums = [total, moment, moment * a.invstd, total]
    wanted = [a.input_g, a.input_g, a.weight_g, a.bias_g]
    return [value if keep else None for value, keep in zip(sums, wanted, strict=True)]


def _input_gradient(a: Arguments) -> Tensor:
    count = a["count"].sum()
    slope = _spread(a, a.sum_dy_xmu / count * a.invstd * a.invstd)
    along_input: Tensor = (a.input - _spread(a, a.mean)) * slope
    centred: Tensor = a.grad_out - _spread(a, a.sum_dy / count)
    return (centred - along_input) * _gain(a)


def _beside_dim(a: Arguments, observed: list[Any]) -> Sequence[Tiling]:
    shape = a.tensors()[0].shape
    others = [dim for dim in range(len(shape)) if dim != a.dim % len(shape)]
    return [plan.along(shape, others, list(a), len(observed))]


def _by_sample(a: Arguments, observed: list[Any]) -> Sequence[Tiling]:
    """The mean's divisor is an argument, so no sample depends on another."""
    names = dict.fromkeys(("grad_output", "self", "target", "grad_input"), 0)
    return [Tiling([Axis(len(a.self), names, {0: 0})])] if a.self.dim() > 1 else ()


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


def _lstm_forward(a: Arguments) -> list[Any]:
    outputs = _lstm(a, a.input, a.weight0, a.weight1, a.weight2, a.weight3, a.hx_, a.cx_)
    return [*outputs, None]  # The last is a workspace.


def _lstm_backward(a: Arguments) -> list[Any]:
    given = (a.input, a.weight1, a.weight2, a.weight3, a.weight4, a.hx_, a.cx_tmp)
    inputs = [tensor.detach().requires_grad_() for tensor in given]
    with torch.enable_grad():
        pairs = zip(_lstm(a, *inputs), (a.grad_output, a.grad_hy, a.grad_cy), strict=True)
        outputs, grads = zip(
            *((o, g.reshape(o.shape)) for o, g in pairs if g is not None), strict=True
        )
        return list(torch.autograd.grad(outputs, inputs, grads, allow_unused=True))


_batch_norm = partial(Rule, undeclared_writes=("running_mean", "running_var"))
# Forward hands scratch memory to backward, which may use it up.
_backward = partial(Rule, scratch=("workspace", "reserve", "reserveSpace"))

RULES = [
    *each(
        """
        native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training
        _native_batch_norm_legit_functional
        """,
        _batch_norm(unjudged=_saved_statistics, tilings=_channels),
    ),
    ("native_batch_norm_backward", Rule(tilings=_channels)),
    *each(
        "cudnn_batch_norm _batch_norm_no_update",
        _batch_norm(unjudged=lambda a: (*_saved_statistics(a), 3)),
    ),
    ("_batch_norm_with_update", _batch_norm(unjudged=ignoring(3))),
    *each("batch_norm _batch_norm_impl_index _batch_norm_with_update_functional", _batch_norm()),
    *each("batch_norm_update_stats miopen_batch_norm", _batch_norm()),
    ("batch_norm_stats", Rule(reference=_statistics, tilings=_channels)),
    *each(
        "batch_norm_gather_stats batch_norm_gather_stats_with_counts",
        _batch_norm(reference=_gathered),
    ),
    ("batch_norm_elemt", Rule(reference=_normalized, tilings=_channels)),
    ("batch_norm_backward_reduce", Rule(reference=_gradient_sums, tilings=_channels)),
    ("batch_norm_backward_elemt", Rule(reference=_input_gradient, tilings=_channels)),
    # Masks of minus infinity pass through these.
    *each("_softmax _log_softmax", Rule(strict_with_infinities=True, tilings=_beside_dim)),
    *each(
        "_safe_softmax _softmax_backward_data _log_softmax_backward_data", Rule(tilings=_beside_dim)
    ),
    *each("nll_loss_backward nll_loss2d_backward", Rule(tilings=_by_sample)),
    ("mkldnn_rnn_layer", Rule(prepare=_only_lstm, reference=_lstm_forward)),
    ("mkldnn_rnn_layer_backward", _backward(prepare=_only_lstm, reference=_lstm_backward)),
    *each(
        """
        batch_norm_backward cudnn_batch_norm_backward _cudnn_rnn_backward miopen_rnn_backward
        _thnn_fused_gru_cell_backward _thnn_fused_lstm_cell_backward
        _thnn_fused_lstm_cell_backward_impl
        """,
        _backward(),
    ),
]
