"""The calls that `probe-agent doctor` sends: a little of what training does.

The fused operators have shapes that CANN's manual allows on every chip that has them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import functional

Make = Callable[..., torch.Tensor]  # From a shape to random values on the device, with a gradient.
_npu = torch.ops.npu

_ONE_TENSOR_IN_AND_OUT = 3  # A grouped product's `split_item`.


class Exercise(NamedTuple):
    """A few calls to try on the device. `run` returns what to differentiate, if anything."""

    name: str
    run: Callable[[Make], Any]
    fused: bool = False  # Only for an NPU, and not every chip or CANN release has it.

    @property
    def is_in_build(self) -> bool:
        operator = self.name.split()[0]
        return not operator.startswith("npu_") or hasattr(_npu, operator)


def _indices(like: torch.Tensor) -> torch.Tensor:
    return torch.arange(len(like)).to(like.device)


def _copies(make: Make) -> torch.Tensor:
    values = make(33, 17)
    return values.cpu().to(values.device).t().float().contiguous()


def _loss(make: Make) -> torch.Tensor:
    logits = make(16, 100)
    return functional.cross_entropy(logits, _indices(logits))


def _embedding(make: Make) -> torch.Tensor:
    table = make(32, 16)
    return functional.embedding(_indices(table).flip(0), table)


def _batch_norm(make: Make) -> torch.Tensor:
    mean, variance = make(8).detach(), make(8).detach().abs()
    return functional.batch_norm(make(4, 8, 6, 6), mean, variance, make(8), make(8), training=True)


def _update(make: Make, **options: Any) -> None:
    weight = make(33, 17)
    weight.grad = make(33, 17).detach()
    torch.optim.AdamW([weight], lr=0.1, eps=1e-3, **options).step()


def _fused_attention(make: Make) -> Any:
    query, key, value = (make(1, 2, 64, 64) for _ in range(3))
    hidden = torch.ones(64, 64, dtype=torch.bool).triu(1).to(query.device)
    options = {"atten_mask": hidden, "scale": 0.125}
    return _npu.npu_fusion_attention(query, key, value, 2, "BNSD", **options)[0]


def _add_rms_norm(make: Make) -> None:
    _npu.npu_add_rms_norm(make(16, 64).detach(), make(16, 64).detach(), make(64).detach())


def _rotary(make: Make) -> Any:
    angles = make(1, 1, 32, 128).detach()
    return _npu.npu_rotary_mul(make(2, 2, 32, 128), angles.cos(), angles.sin())


def _fused_loss(make: Make) -> Any:
    logits = make(16, 100)
    return _npu.npu_cross_entropy_loss(logits, _indices(logits))[0]


def _masked_softmax(make: Make) -> Any:
    scores = make(1, 2, 32, 32)
    hidden = torch.ones(1, 1, 32, 32, dtype=torch.bool).triu(1).to(scores.device)
    return _npu.npu_scaled_masked_softmax(scores, hidden, 0.5, False)


def _grouped_product(make: Make) -> None:
    tokens, experts, ends = make(48, 64).detach(), make(3, 64, 32).detach(), [8, 32, 48]
    options: dict[str, Any] = {"group_list": ends, "split_item": _ONE_TENSOR_IN_AND_OUT}
    if "group_type" in str(_npu.npu_grouped_matmul.default._schema):
        options.update(group_list=torch.tensor(ends).to(tokens.device), group_type=0)
        _npu.npu_grouped_matmul([tokens], [experts], **options)
    else:  # The oldest builds take each expert as a tensor of its own.
        _npu.npu_grouped_matmul([tokens], list(experts), **options)


def _routing(make: Make) -> Any:
    tokens = make(16, 64)
    experts = torch.rand(16, 4).topk(2).indices.int().to(tokens.device)
    permuted, order = _npu.npu_moe_token_permute(tokens, experts)
    return _npu.npu_moe_token_unpermute(permuted, order, make(16, 2))


def _fused_update(make: Make) -> None:
    weight, first, second, gradient = (make(33, 17).detach() for _ in range(4))
    scalars = 0.9, 0.99, 0.1, 0.1, 0.9, 0.99, 1e-3
    state = [weight, first, second.abs()]
    _npu.npu_apply_adam_w(*scalars, gradient, None, False, False, out=state)


_GENERAL: dict[str, Callable[[Make], Any]] = {
    "copies": _copies,
    "arithmetic": lambda make: (make(33, 17) + make(17, 33).t()) * make(33, 17).sigmoid(),
    "activations": lambda make: functional.gelu(functional.silu(make(33, 17))),
    "reductions": lambda make: make(65, 130).sum(1) * make(130, 65).mean(0),
    "linear": lambda make: functional.linear(make(2, 33, 64), make(48, 64), make(48)),
    "softmax": lambda make: make(33, 130).softmax(-1),
    "layer norm": lambda make: functional.layer_norm(make(2, 256), [256], make(256), make(256)),
    "batch norm": _batch_norm,
    "convolution": lambda make: functional.conv2d(make(1, 4, 12, 12), make(8, 4, 3, 3)),
    "max pool": lambda make: functional.max_pool2d(make(2, 4, 12, 12), 3, 2, 1),
    "attention": lambda make: functional.scaled_dot_product_attention(
        make(1, 2, 32, 64), make(1, 2, 32, 64), make(1, 2, 32, 64), is_causal=True
    ),
    "dropout": lambda make: functional.dropout(make(64, 64), 0.25),
    "embedding": _embedding,
    "cross entropy": _loss,
    "AdamW": _update,
}
# A name that begins with an operator of torch_npu needs that operator.
_FUSED: dict[str, Callable[[Make], Any]] = {
    "npu_fusion_attention": _fused_attention,
    "npu_rms_norm": lambda make: _npu.npu_rms_norm(make(16, 64), make(64))[0],
    "npu_add_rms_norm": _add_rms_norm,
    "npu_rotary_mul": _rotary,
    "npu_swiglu": lambda make: _npu.npu_swiglu(make(16, 64)),
    "npu_gelu with erf": lambda make: _npu.npu_gelu(make(33, 17)),
    "npu_gelu with tanh": lambda make: _npu.npu_gelu(make(33, 17), approximate="tanh"),
    # Up to 2.7, torch_npu.npu_fast_gelu calls this one, and only this one has a derivative.
    "npu_fast_gelu": lambda make: _npu.fast_gelu(make(33, 17)),
    "npu_geglu": lambda make: _npu.npu_geglu(make(16, 64))[0],
    "npu_scaled_masked_softmax": _masked_softmax,
    "npu_cross_entropy_loss": _fused_loss,
    "npu_grouped_matmul": _grouped_product,
    "npu_moe_token_permute and unpermute": _routing,
    "npu_apply_adam_w": _fused_update,
    "AdamW with fused=True": lambda make: _update(make, fused=True),
}


def exercises_for(device_type: str) -> list[Exercise]:
    general = [Exercise(name, run) for name, run in _GENERAL.items()]
    fused = [Exercise(name, run, fused=True) for name, run in _FUSED.items()]
    return general + fused if device_type == "npu" else general
