"""Activations, gated units, and the softmax of scaled scores under a mask in which True hides."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from probe_server.replay import formats
from probe_server.replay.rule import OperatorSpec, Rule, one_result, takes
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged

aten = torch.ops.aten
FAST_GELU_SLOPE = 1.702
_HIDDEN_SCORE = -10000.0


def sigmoid(x: Tensor) -> Tensor:
    """Return sigmoid in steps that are each rounded. The limit keeps autograd clear of infinity."""
    return ((-x).clamp(max=700).exp() + 1).reciprocal()


def swish(x: Tensor, slope: float = 1.0) -> Tensor:
    return x * sigmoid(x if slope == 1 else x * slope)


def swish_derivative(x: Tensor, slope: float = 1.0) -> Tensor:
    x = x if slope == 1 else x * slope
    gate = sigmoid(x)
    return gate * (1 + x * (1 - gate))


def _silu_backward(a: Arguments) -> Any:
    output = swish(a.x0) if a.x1 is None else a.x1
    return a.grad_output * (output + sigmoid(a.x0) * (1 - output))


def swiglu(x: Tensor, dim: int) -> Tensor:
    gate, linear = x.chunk(2, dim)
    return swish(gate) * linear


def _with_row_count(a: Arguments, observed: list[Any]) -> Arguments:
    return a.replaced(rows=None if a.group_index is None else int(a.group_index.sum()))


def _clipped_swiglu(a: Arguments) -> Any:
    dim = a.dim % a.x.dim()
    if a.interleaved:
        gate, linear = torch.unflatten(a.x, dim, (-1, 2)).unbind(dim + 1)
    else:
        gate, linear = a.x.chunk(2, dim)
    return swish(gate.clamp(max=a.limit), a.alpha) * (linear.clamp(-a.limit, a.limit) + a.bias)


def _grouped_rows(a: Arguments, outputs: list[Any]) -> list[Any]:
    """The rows beyond the last group are not written."""
    y, rows = outputs[0], a.x.shape[: a.dim].numel()
    if a.rows is None:
        return outputs
    return [y.reshape(rows, -1).index_fill(0, torch.arange(rows)[a.rows :], 0).view(y.shape)]


def _swiglu_backward(a: Arguments) -> Tensor:
    gate, linear = a.self.chunk(2, a.dim)
    grad = a.grad_output
    return torch.cat([grad * linear * swish_derivative(gate), grad * swish(gate)], a.dim)


def _geglu_parts(a: Arguments) -> tuple[Tensor, Tensor, str]:
    """Return the half that is activated, the other half, and the form of GELU."""
    if a.approximate not in (0, 1):
        raise NotJudged(f"the reference does not know `approximate={a.approximate}`")
    left, right = a.self.chunk(2, a.dim)
    form = "tanh" if a.approximate else "none"
    return (left, right, form) if a.activate_left else (right, left, form)


def _geglu(a: Arguments) -> tuple[Tensor, Tensor]:
    gate, linear, form = _geglu_parts(a)
    activated = functional.gelu(gate, approximate=form)
    return activated * linear, activated


def _geglu_backward(a: Arguments) -> Tensor:
    gate, linear, form = _geglu_parts(a)
    halves = [
        a.grad_output * (functional.gelu(gate, approximate=form) if a.gelu is None else a.gelu),
        aten.gelu_backward(a.grad_output * linear, gate, approximate=form),
    ]
    return torch.cat(halves[::-1] if a.activate_left else halves, a.dim)


def _gelu_mul(a: Arguments) -> Any:
    gate, linear = a.input.chunk(2, -1)
    return functional.gelu(gate, approximate=a.approximate) * linear


def _with_or_without(saved: str, backward: Callable[[Arguments], Any], **rule: Any) -> Rule:
    """A kernel may read the `saved` output or compute it again. It is held to the closer one."""

    def prepare(a: Arguments, observed: list[Any]) -> Arguments:
        def misfit(candidate: Arguments) -> float:
            ours, theirs = backward(candidate.mapped(formats.converted)), observed[0]
            if theirs is None or theirs.shape != ours.shape:
                return 0.0
            return float((ours - theirs).abs().nan_to_num(0, 0).sum())

        return min(a.replaced(**{saved: None}), a, key=misfit)

    return Rule(prepare=prepare, reference=backward, **rule)


_pointwise = partial(one_result, elementwise=True)
_FAST_GELU = _pointwise(takes("self"), "self", lambda a: swish(a.self, FAST_GELU_SLOPE))
_SILU = _pointwise(takes("self"), "self", lambda a: swish(a.self))
_GEGLU_OPTIONS = {"dim": -1, "approximate": 1, "activate_left": False}


def _masked_softmax(a: Arguments) -> Any:
    return (a.x * a.scale).masked_fill(a.mask, _HIDDEN_SCORE).softmax(-1)


def _masked_softmax_backward(a: Arguments) -> Any:
    grad = (a.y_grad - (a.y_grad * a.y).sum(-1, keepdim=True)) * a.y * a.scale
    return grad.masked_fill(a.mask, 0)


def _with_visible_rows(a: Arguments, observed: list[Any]) -> Arguments:
    if a.mask.numel() and a.mask.all():
        raise NotJudged("its mask hides everything, so no value is specified")
    return a.replaced(mask=a.mask.bool())


def _visible_rows(a: Arguments, outputs: list[Any]) -> list[Any]:
    """The manual does not say whether a row that is hidden throughout is uniform or zero."""
    return [outputs[0].masked_fill(a.mask.all(-1, keepdim=True), 0)]


SPECS = {
    "npu.npu_clipped_swiglu": one_result(
        takes("x", group_index=None, dim=-1, alpha=1.702, limit=7.0, bias=1.0, interleaved=True),
        "x",
        _clipped_swiglu,
        prepare=_with_row_count,
        invariant=_grouped_rows,
    ),
    "npu.fast_gelu": _FAST_GELU,
    "npu.npu_fast_gelu": _FAST_GELU,
    "npu.npu_fast_gelu_backward": _pointwise(
        takes("grad self"), "self", lambda a: a.grad * swish_derivative(a.self, FAST_GELU_SLOPE)
    ),
    "npu.npu_gelu": _pointwise(
        takes("self", approximate="none"),
        "self",
        lambda a: functional.gelu(a.self, approximate=a.approximate),
    ),
    "npu.npu_gelu_backward": _pointwise(
        takes("grad_output self", approximate="none"),
        lambda a: torch.result_type(a.grad_output, a.self),
        lambda a: aten.gelu_backward(a.grad_output, a.self, approximate=a.approximate),
    ),
    "npu.npu_silu": _SILU,
    "npu.npu_silu_": _SILU,
    "npu.npu_silu_backward": OperatorSpec(
        takes("grad_output x0 x1"),
        ("grad_output",),
        _with_or_without("x1", _silu_backward, elementwise=True),
    ),
    "npu.npu_mish": _pointwise(takes("self"), "self", lambda a: functional.mish(a.self)),
    "npu.npu_mish_backward": _pointwise(
        takes("grad input"), "input", lambda a: aten.mish_backward(a.grad, a.input)
    ),
    "npu.npu_swiglu": one_result(takes("self", dim=-1), "self", lambda a: swiglu(a.self, a.dim)),
    "npu.npu_swiglu_backward": one_result(
        takes("grad_output self", dim=-1), "self", _swiglu_backward
    ),
    "npu.npu_geglu": OperatorSpec(
        takes("self", **_GEGLU_OPTIONS), ("self", "self"), Rule(reference=_geglu)
    ),
    "npu.npu_geglu_grad": OperatorSpec(
        takes("grad_output self gelu", **_GEGLU_OPTIONS),
        ("self",),
        _with_or_without("gelu", _geglu_backward),
    ),
    "npu.npu_gelu_mul": one_result(takes("input", approximate="none"), "input", _gelu_mul),
    # The manual calls `fixed_triu_mask` unfinished.
    "npu.npu_scaled_masked_softmax": OperatorSpec(
        takes("x mask", scale=1, fixed_triu_mask=False),
        ("x",),
        Rule(prepare=_with_visible_rows, reference=_masked_softmax, invariant=_visible_rows),
        unsupported=("fixed_triu_mask",),
    ),
    "npu.npu_scaled_masked_softmax_backward": OperatorSpec(
        takes("y_grad y mask scale", fixed_triu_mask=False),
        ("y_grad",),
        Rule(
            prepare=_with_visible_rows, reference=_masked_softmax_backward, invariant=_visible_rows
        ),
        unsupported=("fixed_triu_mask",),
    ),
}
