"""Operators with jumps, dtype-dependent defaults or idle outputs, and the elementary steps."""

from typing import Any

import torch

from probe_server.replay.rule import Rule, Step, always, each, ignoring, refusing
from probe_server.replay.schemas import Arguments, invoke


def _own_epsilon(a: Arguments, observed: list[Any]) -> Arguments:
    """With no `eps`, the norm uses that of the precision that it computes in."""
    dtype = torch.promote_types(a.input.dtype, torch.float32)
    return a if a.eps is not None else a.replaced(eps=torch.finfo(dtype).eps)


def _sampling(operator: Any) -> Rule:
    """The kernel turns the grid into pixel positions, and may round them on the way."""

    def reference(a: Arguments) -> Any:
        position = ((a.grid + 1) * 2 - 1) / 2  # Exact in float64, but disturbed in each trial.
        return invoke(operator, a.replaced(grid=position - 0.5))

    return Rule(reference=reference)


def _polygamma(a: Arguments) -> Any:
    """PyTorch's trigamma divides by a sine that is never quite zero, even in float64."""
    is_pole = (a.n == 1) & (a.self <= 0) & (a.self % 1 == 0)
    return torch.polygamma(a.n, a.self).masked_fill(is_pole, torch.inf)


RULES = [
    # Masks of minus infinity pass through these.
    *each("add sub", Rule(strict_with_infinities=True, step=Step.ADDITION)),
    *each("mul div", Rule(strict_with_infinities=True, step=Step.ARITHMETIC)),
    *each("exp log", Rule(strict_with_infinities=True, step=Step.FUNCTION)),
    ("sum", Rule(strict_with_infinities=True, step=Step.SUM)),
    ("mean", Rule(strict_with_infinities=True, step=Step.MEAN)),
    ("logsumexp", Rule(strict_with_infinities=True)),
    # The other steps that formulas are split into.
    *each("sqrt rsqrt reciprocal", Rule(step=Step.ARITHMETIC)),
    *each("pow tanh erf sin cos var var_mean", Rule(step=Step.FUNCTION)),
    ("linalg_vector_norm", Rule(step=Step.NORM)),
    # These reduce each slot, so they are not elementwise as any other `foreach` is.
    ("_foreach_max", Rule(exact=always, per_slot=True)),
    *each("_foreach_norm _foreach_powsum _foreach_mm", Rule(per_slot=True)),
    *(
        (name, _sampling(getattr(torch.ops.aten, name).default))
        for name in (f"grid_sampler_{n}d{way}" for n in (2, 3) for way in ("", "_backward"))
    ),
    ("polygamma", Rule(reference=_polygamma, elementwise=True)),
    *each("rms_norm _fused_rms_norm", Rule(prepare=_own_epsilon)),
    *each(
        """
        _dyn_quant_pack_4bit_weight _dyn_quant_matmul_4bit
        _weight_int4pack_mm_with_scales_and_zeros
        """,
        refusing("its weights are packed by a vendor's library, in an order that is not known"),
    ),
    # The CPU has no kernel for it.
    ("_masked_scale", Rule(reference=lambda a: a.self * a.mask * a.scale, elementwise=True)),
    # The second result is a buffer for backward, which each backend fills in its own way.
    *each("_ctc_loss log_sigmoid_forward", Rule(unjudged=ignoring(1))),
    # Bookkeeping for backward, whose very shape depends on the dtype.
    *each("_embedding_bag _embedding_bag_forward_only", Rule(unjudged=ignoring(1, 2, 3))),
    # The total weight is left unset when nothing is reduced.
    *each(
        "nll_loss_forward nll_loss2d_forward",
        Rule(unjudged=lambda a: () if a.reduction else (1,)),
    ),
    *each(
        """
        floor_divide remainder fmod histc histogram _histogramdd_from_bin_cts
        _histogramdd_from_bin_tensors fractional_max_pool2d fractional_max_pool3d
        fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask
        _fake_quantize_per_tensor_affine_cachemask_tensor_qparams
        """,
        Rule(jumps=True),
    ),
    # For the maximum norm these look for the difference that equals the saved, rounded distance.
    *each("_pdist_backward _cdist_backward", Rule(jumps=True)),
]
