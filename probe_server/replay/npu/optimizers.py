"""Adam and AdamW. The weight and both moments come in the list `out`, and are inputs as well."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from probe_server.replay import formats
from probe_server.replay.rule import OperatorSpec, Rule, takes
from probe_server.replay.schemas import Arguments

_DECAYS = ("beta1", "beta2", "beta1_power", "beta2_power")


def _moments(a: Arguments) -> tuple[Tensor, Tensor]:
    grad = -a.grad if a.get("maximize") else a.grad
    return a.m * a.beta1 + grad * (1 - a.beta1), a.v * a.beta2 + grad * grad * (1 - a.beta2)


def _adam_w(a: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    """The powers given are the previous step's. `max_grad_norm` is the running maximum of `v`."""
    mean, square = _moments(a)
    peak = torch.maximum(a.max_grad_norm, square) if a.amsgrad else square
    spread = (peak / (1 - a.beta2_power * a.beta2)).sqrt() + a.epsilon
    step = mean / (1 - a.beta1_power * a.beta1) * a.lr / spread
    return a.var * (1 - a.lr * a.weight_decay) - step, mean, square


def _adam(a: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    """The powers given are this step's, and epsilon is added before the bias is corrected."""
    mean, square = _moments(a)
    heading = mean * a.beta1 + a.grad * (1 - a.beta1) if a.use_nesterov else mean
    rate = a.lr * (1 - a.beta2_power) ** 0.5 / (1 - a.beta1_power)
    return a.var - heading * rate / (square.sqrt() + a.epsilon), mean, square


def _with_scalars_as_used(a: Arguments, observed: list[Any]) -> Arguments:
    """Some kernels get the scalars in the weight's dtype, which in 16 bits changes `1 - beta`.

    The moments show whether this one did. A beta that rounds to 1 stops the update: no excuse.
    """
    dtype = a.var.dtype
    if dtype.itemsize > 2 or any(moment.shape != a.grad.shape for moment in observed[1:3]):
        return a
    scalars = {k: torch.tensor(v).to(dtype).item() for k, v in a.items() if isinstance(v, float)}
    if any(scalars.get(key) == 1 != a[key] for key in _DECAYS):
        return a

    def misfit(candidate: Arguments) -> float:
        pairs = zip(_moments(candidate.mapped(formats.converted)), observed[1:3], strict=True)
        return sum(float((ours.to(dtype) != theirs).sum()) for ours, theirs in pairs)

    return min(a, a.replaced(**scalars), key=misfit)


def _update(names: str, reference: Callable[[Arguments], Any], **options: Any) -> OperatorSpec:
    rule = Rule(prepare=_with_scalars_as_used, reference=reference, elementwise=True, **options)
    return OperatorSpec(takes(f"{names} var m v"), ("var", "m", "v"), rule)


SPECS = {
    "npu.npu_apply_adam_w": _update(
        "beta1_power beta2_power lr weight_decay beta1 beta2 epsilon grad max_grad_norm amsgrad "
        "maximize",
        _adam_w,
        scratch=("max_grad_norm",),  # No source says whether the kernel keeps it up to date.
    ),
    "npu.npu_apply_adam": _update(
        "beta1_power beta2_power lr beta1 beta2 epsilon grad use_locking use_nesterov", _adam
    ),
}
