"""Operators that move, select or compare values. They round at most once, and have one answer."""

from typing import Any

import torch

from probe_server.replay.rule import Rule, always, each, refusing
from probe_server.replay.schemas import Arguments

_COPIES = """
    clone _copy_from _copy_from_and_resize contiguous cat stack _chunk_cat block_diag repeat
    repeat_interleave flip roll rot90 tril triu diag_embed im2col pixel_shuffle pixel_unshuffle
    channel_shuffle native_channel_shuffle constant_pad_nd reflection_pad1d reflection_pad2d
    reflection_pad3d replication_pad1d replication_pad2d replication_pad3d alias_copy detach_copy
    diagonal_copy expand_copy lift_fresh_copy narrow_copy permute_copy select_copy slice_copy
    split_copy split_with_sizes_copy squeeze_copy t_copy transpose_copy unbind_copy unfold_copy
    unsqueeze_copy view_copy _reshape_copy view_as_real_copy view_as_complex_copy complex
    _conj_physical conj_physical _pack_padded_sequence _pad_packed_sequence fft_fftshift
    fft_ifftshift fill_diagonal
"""
_FILLS = """
    zeros new_zeros ones new_ones full new_full eye scalar_tensor tril_indices triu_indices
"""
_SELECTIONS = """
    where masked_fill masked_select masked_scatter masked_scatter_backward index _unsafe_index
    _unsafe_masked_index index_select index_fill gather take embedding select_scatter slice_scatter
    diagonal_scatter select_backward slice_backward diagonal_backward amax amin aminmax _aminmax
    maximum minimum fmax fmin clamp clamp_min clamp_max relu hardtanh hardtanh_backward threshold
    threshold_backward hardshrink hardshrink_backward softshrink_backward heaviside
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d one_hot
"""
_COMPARISONS = """
    eq ne lt le gt ge equal allclose isnan isinf isposinf isneginf isin signbit all any nonzero
    nonzero_static count_nonzero logical_and logical_or logical_xor logical_not bucketize
    searchsorted
"""
_SIGNS_AND_WHOLE_PARTS = "neg sign copysign floor ceil trunc frac frexp nextafter"


def _is_real(a: Arguments) -> bool:
    return not any(tensor.is_complex() for tensor in a.tensors())


def _in_own_precision(a: Arguments, observed: list[Any]) -> Arguments:
    """`nan_to_num` puts the dtype's own extremes in place of infinities."""
    if not a.self.is_floating_point():
        return a
    info = torch.finfo(a.self.dtype)
    high, low = a.posinf, a.neginf
    return a.replaced(
        posinf=info.max if high is None else high, neginf=info.min if low is None else low
    )


def _defined_casts(source: str) -> Any:
    """A float that an integer type cannot hold gives whatever the hardware likes."""

    def invariant(a: Arguments, outputs: list[Any]) -> list[Any]:
        values, (result,) = a[source], outputs
        if not values.is_floating_point() or result.is_floating_point() or result.is_complex():
            return outputs
        if result.dtype == torch.bool:
            return outputs
        limits = torch.iinfo(result.dtype)
        defined = (values > limits.min - 1.0) & (values < limits.max + 1.0)
        return [torch.where(defined, result, result.new_zeros(()))]

    return invariant


RULES = [
    *each(_COPIES, Rule(exact=always)),
    *each("fill zero zeros_like ones_like full_like", Rule(exact=always, elementwise=True)),
    *each(_FILLS + _SELECTIONS + _COMPARISONS + _SIGNS_AND_WHOLE_PARTS, Rule(exact=always)),
    ("_to_copy", Rule(exact=always, invariant=_defined_casts("self"), elementwise=True)),
    ("copy", Rule(exact=always, invariant=_defined_casts("src"), elementwise=True)),
    ("nan_to_num", Rule(exact=always, prepare=_in_own_precision)),
    # For complex numbers these take a square root.
    *each("abs sgn", Rule(exact=_is_real)),
    # With `decimals` it multiplies and divides.
    ("round", Rule(exact=lambda a: not a.get("decimals"), jumps=True)),
    *each(
        "as_strided_copy as_strided_scatter",
        refusing("it addresses raw memory, of which only the tensor's own elements are sent"),
    ),
]
