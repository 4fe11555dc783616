"""Operators that are plain sums. Their allowance follows from the terms, with no trial runs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch

from probe_server.replay.rule import Rule, Sum, each
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged
from probe_server.replay.tiling.plan import Axis, Tiling


def _inner(a: Arguments) -> int:
    first = next(a[name] for name in ("mat1", "batch1", "mat", "self") if name in a)
    return int(first.shape[-1]) + 1 if first.dim() else 1


def _window(a: Arguments) -> int:
    """An upper bound for pooling and resampling, whose weights hide the count."""
    first = a.tensors()[0]
    if kernel := a.get("kernel_size"):
        return int(max(kernel) ** max(first.dim() - 2, 2))
    return math.prod(first.shape[2:] if first.dim() > 3 else first.shape[1:])


def _occurrences(a: Arguments) -> torch.Tensor:
    return torch.bincount(a.indices.flatten(), minlength=a.num_weights)[:, None]


def _grouped(a: Arguments) -> torch.Tensor:
    """The offsets cut whichever operands have no dimension for the groups."""
    left, right = a.self, a.mat2
    if a.bias is not None:
        raise NotJudged("a grouped product with a bias is not checked")
    if a.offs is None:
        return torch.bmm(left, right)
    groups = [slice(start, end) for start, end in pairwise([0, *a.offs.tolist()])]
    if left.dim() == right.dim():
        return torch.stack([left[:, group] @ right[group] for group in groups])
    result: torch.Tensor = left.new_zeros(left.shape[-2], right.shape[-1])
    for number, group in enumerate(groups):
        if left.dim() == 2:
            result[group] = left[group] @ right[number]
        else:
            result[:, group] = left[number] @ right[:, group]
    return result


def _within_groups(a: Arguments, outputs: list[Any]) -> list[Any]:
    """What lies beyond the last group is left uninitialised."""
    if a.self.dim() == a.mat2.dim():
        return outputs
    dim = a.self.dim() - 2
    beyond = torch.arange(int(a.offs[-1]), outputs[0].shape[dim])
    return [outputs[0].index_fill(dim, beyond, 0)]


def _rows_and_columns(a: Arguments, observed: list[Any]) -> Sequence[Tiling]:
    """A tile of a product needs some rows of one factor, and some columns of the other."""
    *added, left, right = (
        name for name in a if name != "out" and isinstance(a[name], torch.Tensor)
    )
    first, second = a[left], a[right]
    if first.dim() != second.dim() or first.dim() < 2:
        return ()

    def axis(dim: int, *factors: str) -> Axis:
        size = max(a[name].shape[dim] for name in factors)
        return Axis(size, dict.fromkeys((*added, *factors, "out"), dim), {0: dim})

    batches = [axis(dim, left, right) for dim in range(-first.dim(), -2)]
    return [Tiling([*batches, axis(-2, left), axis(-1, right)], share=1 / 2)]


def _features(a: Arguments, observed: list[Any]) -> Sequence[Tiling]:
    return [Tiling([Axis(a.grad_output.shape[-1], {"grad_output": -1}, {0: -1})])]


# A matrix unit never rounds a product, but a kernel may round the product before it adds a bias.
_MATMUL = Rule(sum=Sum(_inner, "matmul", term_roundings=0.25), tilings=_rows_and_columns)
# Convolutions by im2col round each tap's partial result.
_CONVOLUTION = Rule(sum=Sum(unit="conv", term_roundings=1.0))

RULES = [
    *each("mm bmm addmm baddbmm", replace(_MATMUL, widens=True)),
    ("matmul", _MATMUL),
    # Vector products may be a multiplication followed by a sum.
    *each("dot vdot mv addmv", Rule(sum=Sum(_inner, "matmul", term_roundings=1.0))),
    # These may be two products in a row, or one for each batch.
    *each("addbmm _trilinear", Rule(sum=Sum(unit="matmul", term_roundings=4.0))),
    # The CPU has no float64 kernel for it.
    (
        "_grouped_mm",
        Rule(
            reference=_grouped,
            invariant=_within_groups,
            sum=Sum(unit="matmul", term_roundings=0.25),
        ),
    ),
    *each(
        """
        convolution _convolution convolution_backward convolution_overrideable
        convolution_backward_overrideable conv_tbc mkldnn_convolution _slow_conv2d_forward
        _slow_conv2d_backward slow_conv3d_forward _conv_depthwise2d conv_tbc_backward
        """,
        _CONVOLUTION,
    ),
    *each(
        """
        cumsum trace scatter_add col2im unfold_backward reflection_pad1d_backward
        reflection_pad2d_backward reflection_pad3d_backward replication_pad1d_backward
        replication_pad2d_backward replication_pad3d_backward upsample_nearest1d_backward
        upsample_nearest2d_backward upsample_nearest3d_backward _upsample_nearest_exact1d_backward
        _upsample_nearest_exact2d_backward _upsample_nearest_exact3d_backward
        _unsafe_masked_index_put_accumulate
        """,
        Rule(sum=Sum()),
    ),
    # Its terms may be divided by their number first.
    (
        "embedding_dense_backward",
        Rule(sum=Sum(_occurrences, term_roundings=1.0), tilings=_features),
    ),
    # Its terms are scaled by `alpha` first.
    ("index_add", Rule(sum=Sum(term_roundings=1.0))),
    *each(
        """
        avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d avg_pool2d_backward
        avg_pool3d_backward _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward
        """,
        Rule(sum=Sum(_window, term_roundings=1.0)),
    ),
    *each(
        """
        upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
        _upsample_bilinear2d_aa _upsample_bicubic2d_aa _upsample_lanczos2d_aa
        upsample_linear1d_backward upsample_bilinear2d_backward upsample_trilinear3d_backward
        upsample_bicubic2d_backward _upsample_bilinear2d_aa_backward
        _upsample_bicubic2d_aa_backward _upsample_lanczos2d_aa_backward
        """,
        Rule(sum=Sum(_window, term_roundings=3.0, interpolates=True)),
    ),
]
