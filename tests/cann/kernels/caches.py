"""The cache's writes and reads, a token at a time, and the rotary forms of inference."""

import numpy as np

from tests.cann.kernels.fused_rotary import HALF, INTERLEAVE, INTERLEAVE_HALF, QUARTER
from tests.cann.kernels.fused_rotary import aclnnRotaryPositionEmbedding as rotary
from tests.cann.registry import Out, Ref, kernel
from tests.cann.tensors import rounded


def stored(cache, tokens, slots, is_nz=False):
    for token, slot in zip(tokens.reshape(slots.size, -1), slots.ravel(), strict=True):
        block, offset = divmod(slot, cache.shape[2 if is_nz else 1])
        if slot >= 0:
            target = cache[block, :, offset] if is_nz else cache[block, offset]
            target[...] = token.reshape(target.shape)
    return cache


def _stored_latent(cache, tokens, slots, mode):
    """In these operators an NZ cache keeps the shape of a plain one."""
    if "NZ" not in mode:
        return stored(cache, tokens, slots)
    width = 32 if cache.dtype == np.int8 else 16
    return stored(cache.reshape(len(cache), -1, cache.shape[1], width), tokens, slots, is_nz=True)


def _normalised(x, gamma, epsilon):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + np.float32(epsilon)) * gamma


@kernel
def aclnnScatterPaKvCache(
    key, key_cache: Ref, slots, value, value_cache: Ref, compress_lens, compress_offsets, seq_lens,
    mode: str, scatter_mode: str, strides, offsets,
):  # fmt: skip
    is_nz = mode == "PA_NZ"
    return stored(key_cache, key, slots, is_nz), stored(value_cache, value, slots, is_nz)


@kernel
def aclnnScatterPaCache(
    key, cache: Ref, slots, compress_lens, compress_offsets, seq_lens, mode: str
):
    return stored(cache, key, slots)


@kernel
def aclnnScatterNdUpdate(var: Ref, indices, updates):
    var[tuple(np.moveaxis(indices, -1, 0))] = updates
    return var


@kernel
def aclnnGatherPaKvCache(
    key_cache,
    value_cache,
    tables,
    lengths,
    key: Ref,
    value: Ref,
    offsets,
    mode: str,
    cumulative: bool,
):
    size, row = key_cache.shape[1], 0
    for sequence, length in enumerate(np.diff(lengths) if cumulative else lengths):
        first = 0 if offsets is None else offsets[sequence] // size
        for at in range(length):
            place = tables[sequence, first + at // size], at % size
            key[row], value[row], row = key_cache[place], value_cache[place], row + 1
    return key, value


@kernel
def aclnnKvRmsNormRopeCache(
    kv, gamma, cos, sin, index, k_cache: Ref, ckv_cache: Ref, k_scale, ckv_scale, k_offset,
    ckv_offset, epsilon: float, mode: str, wants_kv: bool, k_rope: Out, c_kv: Out,
):  # fmt: skip
    latent = _normalised(kv[..., : gamma.size], gamma, epsilon)
    turned = rotary(kv[..., gamma.size :], cos, sin, INTERLEAVE_HALF, None)
    if ckv_scale is not None:
        latent = np.clip(np.rint(latent * ckv_scale), -128, 127)
    if mode == "Norm":
        for batch, places in enumerate(index):
            k_cache[batch, 0, places], ckv_cache[batch, 0, places] = (
                turned[batch, 0],
                latent[batch, 0],
            )
        return k_cache, ckv_cache, None, None
    if "BLK" in mode:
        index = (index[:, None] + np.arange(k_cache.shape[1])).reshape(len(kv), -1)[
            :, : kv.shape[2]
        ]
    caches = (
        _stored_latent(k_cache, turned, index, mode),
        _stored_latent(ckv_cache, latent, index, mode),
    )
    return *caches, *((turned, latent) if wants_kv else (None, None))


@kernel
def aclnnMlaPrologV3WeightNz(
    x, w_dq, w_uq_qr, w_uk, w_dkv_kr, gamma_cq, gamma_ckv, sin, cos, kv_cache: Ref, kr_cache: Ref,
    index, x_scale, dq_scale, uq_scale, dkv_scale, ckv_scale, ckr_scale, smooth, lengths, clip,
    epsilon_cq: float, epsilon_ckv: float, mode: str, weight_mode: int, cache_mode: int,
    query_mode: int, repo_mode: int, scale_repo_mode: int, tile: int, q_scale: float,
    k_scale: float, query: Out, query_rope: Out, query_scale: Out, norm: Out, norm_scale: Out,
):  # fmt: skip
    def product(left, right):
        return rounded(left @ right, "bfloat16")

    c_q = rounded(_normalised(product(x, w_dq), gamma_cq, epsilon_cq) * q_scale, "bfloat16")
    heads = np.split(product(c_q, w_uq_qr), len(w_uk), -1)
    size, rank = w_uk.shape[1:]
    absorbed = [head[..., :size] @ weight for head, weight in zip(heads, w_uk, strict=True)]
    turned = [rotary(head[..., size:], cos, sin, INTERLEAVE_HALF, None) for head in heads]
    c_kv, k_r = np.split(product(x, w_dkv_kr), [rank], -1)
    return (
        _stored_latent(kv_cache, _normalised(c_kv, gamma_ckv, epsilon_ckv) * k_scale, index, mode),
        _stored_latent(kr_cache, rotary(k_r, cos, sin, INTERLEAVE_HALF, None), index, mode),
        np.stack(absorbed, -2), np.stack(turned, -2), None, c_q, None,
    )  # fmt: skip


@kernel
def aclnnInterleaveRope(x, cos, sin, out: Out):
    return rotary(x, cos, sin, INTERLEAVE_HALF, out)


@kernel
def aclnnApplyRotaryPosEmbV2(query: Ref, key: Ref, cos, sin, layout: int, mode: str):
    number = {"half": HALF, "interleave": INTERLEAVE, "quarter": QUARTER}[mode]
    return [rotary(x, cos, sin, number, None) for x in (query, key)]


@kernel
def aclnnRopeWithSinCosCacheV2(
    positions, query, key, table, sections, head_size: int, is_neox: bool, cache_mode: int,
    query_out: Out, key_out: Out,
):  # fmt: skip
    half = table.shape[1] // 2
    turns = table[positions, :half] + 1j * table[positions, half:]
    if positions.ndim == 2 and cache_mode:
        for axis in (1, 2):
            turns[0, :, axis : 3 * sections[1] : 3] = turns[axis, :, axis : 3 * sections[1] : 3]
        turns = turns[0]
    elif positions.ndim == 2:
        parts = np.split(turns, np.cumsum(sections)[:-1], -1)
        turns = np.concatenate([part[axis] for axis, part in enumerate(parts)], -1)
    real, imaginary = (
        (np.s_[..., :half], np.s_[..., half : 2 * half])
        if is_neox
        else (np.s_[..., : 2 * half : 2], np.s_[..., 1 : 2 * half : 2])
    )
    for x in query, key:
        heads = x.reshape(len(x), -1, head_size)
        turned = (heads[real] + 1j * heads[imaginary]) * turns[:, None]
        heads[real], heads[imaginary] = turned.real, turned.imag
    return query, key
