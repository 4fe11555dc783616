"""Batch norms, and the steps of SyncBatchNorm, for which the CPU has no kernels."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from probe_server.replay.cuts import Axis, Cut
from probe_server.replay.rule import Rule, each, ignoring
from probe_server.replay.schemas import Arguments


def _saved_statistics(a: Arguments) -> Collection[int]:
    """In evaluation the saved mean and deviation are empty or stale."""
    return () if a.get("training") else (1, 2)


def _channels(a: Arguments, observed: list[Any]) -> Sequence[Cut]:
    """Each tensor is like the input, or has one value for each channel."""

    def dims(values: Any) -> dict[Any, int]:
        return {key: min(v.dim(), 2) - 1 for key, v in values if torch.is_tensor(v)}

    arguments = dims(pair for pair in a.items() if pair[0] != "count")
    return [Cut([Axis(a.input.shape[1], arguments, dims(enumerate(observed)))])]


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


RULES = [
    *each(
        """
        native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training
        _native_batch_norm_legit_functional
        """,
        Rule(unjudged=_saved_statistics, cuts=_channels),
    ),
    ("native_batch_norm_backward", Rule(cuts=_channels)),
    *each(
        "cudnn_batch_norm _batch_norm_no_update",
        Rule(unjudged=lambda a: (*_saved_statistics(a), 3)),
    ),
    ("_batch_norm_with_update", Rule(unjudged=ignoring(3))),
    ("batch_norm_stats", Rule(reference=_statistics, cuts=_channels)),
    *each("batch_norm_gather_stats batch_norm_gather_stats_with_counts", Rule(reference=_gathered)),
    ("batch_norm_elemt", Rule(reference=_normalized, cuts=_channels)),
    ("batch_norm_backward_reduce", Rule(reference=_gradient_sums, cuts=_channels)),
    ("batch_norm_backward_elemt", Rule(reference=_input_gradient, cuts=_channels)),
]
