"""Matrix products: linear layers, the backward of a whole `matmul`, and grouped products."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from probe_server.replay.npu import group_lists, quantised_groups
from probe_server.replay.npu.copies import dtype_of
from probe_server.replay.rule import OperatorSpec, Rule, Sum, one_result, takes
from probe_server.replay.scaled import ascend, product
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged
from probe_server.replay.tiling.plan import Axis, Tiling, untiled

_ALONG_ROWS, _ALONG_TERMS = 0, 2  # Values of `group_type`.
_QUANTISATION = (
    "scale", "offset", "antiquant_scale", "antiquant_offset", "per_token_scale",
)  # fmt: skip
_ACTIVATION = ("activation_input", "activation_quant_scale", "activation_quant_offset")
_PACKED_DTYPES = ("x_dtype", "weight_dtype", "scale_dtype", "per_token_scale_dtype")


def _linear(a: Arguments) -> Tensor:
    return torch.nn.functional.linear(a.input, a.weight, a.bias)


def _with_shapes(a: Arguments, observed: list[Any]) -> Arguments:
    return a.replaced(shapes=[None if grad is None else tuple(grad.shape) for grad in observed])


def _matmul_backward(a: Arguments) -> tuple[Tensor | None, Tensor | None]:
    left, right, grad = a.self, a.other, a.grad
    if a.other.dim() == 1:
        right, grad = right[:, None], grad.unsqueeze(-1)
    if a.self.dim() == 1:
        left, grad = left[None], grad.unsqueeze(-2)
    grad_left = grad_right = None
    if a.mask[0]:
        grad_left = _summed(grad @ right.mT, a.self.shape, a.shapes[0])
    if a.mask[1]:
        if a.shapes[1] == tuple(a.other.shape) and right.dim() == 2:  # One product, not a batch.
            left, grad = left.flatten(0, -2), grad.flatten(0, -2)
        whole = left.mT @ grad
        whole = whole.squeeze(-1) if a.other.dim() == 1 else whole
        grad_right = _summed(whole, a.other.shape, a.shapes[1])
    return grad_left, grad_right


def _matmul_backward_tilings(a: Arguments, observed: list[Any]) -> Sequence[Tiling]:
    """Only that of a linear layer, whose weight is one matrix, is tiled."""
    shapes = [
        getattr(grad, "shape", ()) for grad, wanted in zip(observed, a.mask, strict=True) if wanted
    ]
    if a.self.dim() < 2 or a.other.dim() != 2 or not set(shapes) <= {a.self.shape, a.other.shape}:
        return ()
    terms = {"self": -1, "other": -2}
    rows = [Axis(n, {"self": d, "grad": d}, {0: d}) for d, n in enumerate(a.self.shape[:-1])]
    axes = (
        [*rows, Axis(len(a.other), terms, {0: -1})],
        [
            Axis(len(a.other), terms, {1: -2}),
            Axis(a.other.shape[1], {"grad": -1, "other": -1}, {1: -1}),
        ],
    )

    def tiling(output: int) -> Tiling:
        mask = [output == 0, output == 1]
        return Tiling(axes[output], (output,), share=1 / 2, shared_arguments=lambda: {"mask": mask})

    return [tiling(output) for output in (0, 1) if a.mask[output]]


def _summed(grad: Tensor, own: torch.Size, returned: tuple[int, ...] | None) -> Tensor:
    """The kernel may leave broadcast axes for autograd to sum, so any shape on the way is right."""
    grad = grad.reshape(*[1] * (len(returned or ()) - grad.dim()), *grad.shape)
    if returned and _broadcasts(own, returned) and _broadcasts(returned, grad.shape):
        return grad.sum_to_size(returned)
    return grad.sum_to_size(own)


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    pairs = zip(shape[::-1], to[::-1], strict=False)
    return len(shape) <= len(to) and all(size in (1, wanted) for size, wanted in pairs)


def _with_groups(a: Arguments, observed: list[Any]) -> Arguments:
    """Add `groups`, which is None if each has an `x` of its own. Restate a quantised call."""
    listed = a.group_list.tolist() if torch.is_tensor(a.group_list) else list(a.group_list or ())
    along_terms, groups = a.group_type == _ALONG_TERMS, None
    if len(a.x) == 1 and listed:
        if a.group_type not in (None, -1, _ALONG_ROWS, _ALONG_TERMS):
            raise NotJudged(f"the reference does not know `group_type={a.group_type}`")
        # The overload that takes a Python list does not pass `group_list_type` on to its kernel.
        kind = a.group_list_type if torch.is_tensor(a.group_list) else group_lists.ENDS
        if along_terms and kind == group_lists.NUMBERED_SIZES:
            raise NotJudged(f"the reference does not cover `group_list_type={kind}` here")
        groups = group_lists.groups(listed, kind, a.x[0].shape[-1 if along_terms else 0])
    elif along_terms:
        raise NotJudged("the reference covers groups along K only for one `x` with a list")
    if quantised_groups.is_quantised(a):
        return quantised_groups.restated(a.replaced(groups=groups), along_terms)
    if a.output_dtype is not None:
        dtype_of(a.output_dtype)
    return a.replaced(groups=groups)


def _by_form(plain: Callable[..., Any], quantised: Callable[..., Any]) -> Callable[..., Any]:
    """Return the one of a grouped product's two functions that fits its arguments."""
    return lambda a, *rest: (quantised if quantised_groups.is_quantised(a) else plain)(a, *rest)


def _grouped_matmul(a: Arguments) -> list[Tensor]:
    x, weights, biases = (
        a.x[0],
        group_lists.per_group(a.weight, 2),
        group_lists.per_group(a.bias, 1),
    )
    if a.groups is None:
        factors = [(n, part, weights[n]) for n, part in enumerate(a.x)]
    elif a.group_type == _ALONG_TERMS:
        factors = [
            (n, x[:, start:end], weights[0][start:end] if len(weights) == 1 else weights[n])
            for n, start, end in a.groups
        ]
    else:
        factors = [(n, x[start:end], weights[n]) for n, start, end in a.groups]
    parts = [left @ right + biases[n] if biases else left @ right for n, left, right in factors]
    if not a.split_item or a.split_item == 1:
        return parts
    if a.group_type == _ALONG_TERMS:
        return [torch.stack(parts)]
    rest = len(x) - a.groups[-1][2] if a.groups else 0
    return [torch.cat([*parts, x.new_zeros(rest, parts[0].shape[-1])] if rest else parts)]


def _within_groups(a: Arguments, outputs: list[Any]) -> list[Any]:
    """Rows beyond the last group, and the product of a group with no terms, may be left unset."""
    if a.groups is None:
        return outputs
    joined = a.split_item in (2, 3)
    if a.group_type == _ALONG_TERMS:
        parts = zip(outputs[0] if joined else outputs, a.groups, strict=True)
        kept = [part if end > start else torch.zeros_like(part) for part, (_, start, end) in parts]
        return [torch.stack(kept)] if joined else kept
    if not joined:
        return outputs
    return [outputs[0].index_fill(0, torch.arange(a.groups[-1][2], len(outputs[0])), 0)]


def _grouped_dtype(a: Arguments) -> Any:
    return a.x[0].dtype if a.output_dtype is None else dtype_of(a.output_dtype)


# A matrix unit never rounds a product, but a kernel may round the product before it adds a bias.
_PRODUCT = Sum(unit="matmul", term_roundings=0.25)

SPECS = {
    "npu.npu_linear": one_result(takes("input weight", bias=None), "input", _linear, sum=_PRODUCT),
    "npu.npu_linear_backward": OperatorSpec(
        takes("grad input weight"),
        ("grad", "grad"),
        Rule(reference=lambda a: (a.grad @ a.weight, a.grad.mT @ a.input), sum=_PRODUCT),
    ),
    # PyTorch declares it, but has no kernel for it. Each product of a batch may be rounded before
    # the batch is summed.
    "aten.matmul_backward": OperatorSpec(
        takes("grad self other mask"),
        ("grad", None),
        Rule(
            prepare=_with_shapes,
            reference=_matmul_backward,
            sum=Sum(unit="matmul", term_roundings=1.0),
            tilings=_matmul_backward_tilings,
        ),
    ),
    "npu.npu_grouped_matmul": OperatorSpec(
        takes(
            "x weight",
            **dict.fromkeys(("bias", *_QUANTISATION, "group_list", *_ACTIVATION)),
            split_item=0,
            group_type=None,
            group_list_type=0,
            act_type=0,
            **dict.fromkeys(("tuning_config", "output_dtype", *_PACKED_DTYPES)),
        ),
        (_by_form(_grouped_dtype, lambda a: a.dtype),),
        Rule(
            prepare=partial(product.prepare, _with_groups),
            reference=_by_form(_grouped_matmul, product.reference),
            invariant=_by_form(_within_groups, product.within_groups),
            sum=_PRODUCT,
            quantised=_by_form(lambda a: {}, product.quantised),
            accumulation=lambda a: a.get("accumulation"),
            tilings=_by_form(untiled, partial(product.tilings, _with_groups)),
        ),
        unsupported=("offset", *_ACTIVATION, "act_type"),
        scratch=ascend.splits_in_place("x", "weight"),
    ),
}
