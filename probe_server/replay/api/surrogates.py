"""The gradients that PyTorch means to differ from the derivative of their forward."""

from collections.abc import Sequence

import torch

from probe_proto.torch_operators import base_name
from probe_server.replay import formats
from probe_server.replay.api.trace import TracedKernel

_LOOKUPS = ("embedding", "_embedding_bag")
# By the beginning of the name of a kernel, or of an API that has none of its own.
_REASONS = {
    ("fake_quantize", "_fake_quantize", "_fused_moving_avg_obs"): "it passes straight through",
    ("embedding_renorm",): "it leaves out the renormalising of the table",
    ("nextafter",): "it is zero where its inputs are equal",
    ("_ctc_loss", "ctc_loss"): "it is that of the logits before a log-softmax",
    ("binary_cross_entropy", "cosine_similarity"): "it is clamped in another way than its forward",
    ("cholesky", "linalg_cholesky", "_linalg_eigh", "linalg_ldl"): "it is made symmetric",
    ("index_copy", "index_put", "_index_put", "put", "scatter", "max_unpool"): (
        "it goes to every write to a repeated index"
    ),
}


def reason(api: str, kernels: Sequence[TracedKernel]) -> str:
    """Return why the gradient of a call with these forward kernels may not be its derivative."""
    results = (result for kernel in kernels for result in kernel.results)
    if any(
        formats.holds_fractions(t) and t.dtype != formats.at_precision(t.dtype) for t in results
    ):
        return "it passes straight through a cast"
    names = [api, *(base_name(kernel.operator) for kernel in kernels)]
    found = (text for starts, text in _REASONS.items() for name in names if name.startswith(starts))
    return next(found, "")


def factors(source: torch.Tensor, kernels: Sequence[TracedKernel]) -> torch.Tensor | None:
    """Return what the documentation says that the derivative for `source` is multiplied by."""
    for kernel in kernels:
        given = kernel.arguments
        if base_name(kernel.operator) in _LOOKUPS and torch.equal(given.weight, source):
            by_row = source.new_ones(len(source))
            if given.scale_grad_by_freq:
                by_row /= given.indices.flatten().bincount(minlength=len(source)).clamp(min=1)
            if given.padding_idx >= 0:
                by_row[given.padding_idx] = 0
            return by_row[:, None].expand(source.shape)
    return None
