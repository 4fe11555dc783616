"""What comes before multi-head latent attention: its projections, and the writes to its caches."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from probe_server.replay import codes
from probe_server.replay.codes import Quantised
from probe_server.replay.non_aten import Updated, shows_writes
from probe_server.replay.npu.caches import TILE_BYTES, Slots, writing
from probe_server.replay.npu.norms import rms_norm
from probe_server.replay.npu.rotary import INTERLEAVE_HALF, rotated
from probe_server.replay.rule import OperatorSpec, takes
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged

_SCALES = {"k_cache": "k_rope_scale", "ckv_cache": "c_kv_scale"}


def _in_tiles(widths: dict[int, int], cache: Tensor) -> Tensor:
    """Its shape says [blocks, slots of a block, ...], but its memory has the NZ layout."""
    return cache.view(len(cache), -1, cache.shape[1], widths[cache.shape[-1]]).transpose(1, 2)


def _paged_slots(mode: str, numbers: Tensor, *caches: Tensor) -> Slots:
    """A tile's width follows from a cache's own dtype. The two caches differ in their features."""
    numbers = numbers.long().flatten()
    widths = {cache.shape[-1]: TILE_BYTES // cache.itemsize for cache in caches}
    return Slots(numbers, partial(_in_tiles, widths)) if mode.endswith("NZ") else Slots(numbers)


def _cache_slots(a: Arguments) -> Slots:
    mode, index, (batch, _, tokens, _) = a.cache_mode, a.index, a.kv.shape
    if mode == "Norm":
        numbers = index + torch.arange(batch)[:, None] * a.k_cache.shape[2]
        return Slots(numbers.masked_fill(index < 0, -1).flatten(), lambda cache: cache[:, 0])
    if mode in ("PA_BLK_BNSD", "PA_BLK_NZ"):  # It names the first slot of each block.
        places, size = torch.arange(tokens), a.k_cache.shape[1]
        firsts = index.view(batch, -1)[:, places // size]
        index = (firsts + places % size).masked_fill(firsts < 0, -1)
    elif mode not in ("PA", "PA_BNSD", "PA_NZ"):
        raise NotJudged(f"the reference does not know the cache mode {mode!r}")
    return _paged_slots(mode, index, a.k_cache, a.ckv_cache)


def _norm_rope_cache(a: Arguments) -> Updated:
    """Its first two results are the caches themselves."""
    latent, rotary = a.kv.split([len(a.gamma), a.kv.shape[-1] - len(a.gamma)], -1)
    latent = rms_norm(latent, a.gamma, a.epsilon)[0]
    rotary = rotated(rotary, a.cos, a.sin, INTERLEAVE_HALF)
    returned = (rotary, latent) if a.is_output_kv and a.cache_mode != "Norm" else (None, None)
    caches = {}
    for (name, scale), new in zip(_SCALES.items(), (rotary, latent), strict=True):
        caches[name] = a.slots.stored(a[name].to(new), new if a[scale] is None else new * a[scale])
    return Updated(caches, (None, None, *returned))


def _quantised_caches(a: Arguments) -> dict[int, Quantised]:
    """They follow its four results."""
    found = ((at, codes.of_dtype(a[name].dtype)) for at, name in enumerate(_SCALES, 4))
    return {at: Quantised(code) for at, code in found if code}


def _prolog_slots(a: Arguments) -> Slots:
    if a.cache_mode not in ("PA_BSND", "PA_NZ"):
        raise NotJudged(f"the reference does not cover the cache mode {a.cache_mode!r}")
    return _paged_slots(a.cache_mode, a.cache_index, a.kv_cache, a.kr_cache)


def _prolog(a: Arguments) -> Updated:
    heads, size, rank = a.weight_uk.shape
    compressed = rms_norm(a.token_x @ a.weight_dq, a.rmsnorm_gamma_cq, a.rmsnorm_epsilon_cq)[0]
    compressed = compressed * a.qc_qr_scale
    query = torch.unflatten(compressed @ a.weight_uq_qr, -1, (heads, -1))
    absorbed = torch.einsum("...nd,ndr->...nr", query[..., :size], a.weight_uk)
    cos, sin = a.rope_cos.unsqueeze(-2), a.rope_sin.unsqueeze(-2)
    query_rope = rotated(query[..., size:], cos, sin, INTERLEAVE_HALF)
    key = a.token_x @ a.weight_dkv_kr
    latent = rms_norm(key[..., :rank], a.rmsnorm_gamma_ckv, a.rmsnorm_epsilon_ckv)[0] * a.kc_scale
    rotary = rotated(key[..., rank:], a.rope_cos, a.rope_sin, INTERLEAVE_HALF)
    return Updated(
        {
            "kv_cache": a.slots.stored(a.kv_cache, latent),
            "kr_cache": a.slots.stored(a.kr_cache, rotary),
        },
        (absorbed, query_rope, None, compressed if a.query_norm_flag else None, None),
    )


_CACHE_FORMS = dict.fromkeys(("k_rope_offset", "c_kv_offset", "v"))
_PROLOG_FORMS: dict[str, Any] = {
    **dict.fromkeys(("weight_quant_mode", "kv_cache_quant_mode", "query_quant_mode"), 0),
    **dict.fromkeys(("ckvkr_repo_mode", "quant_scale_repo_mode"), 0),
    **{f"dequant_scale_{x}": None for x in ("x", "w_dq", "w_uq_qr", "w_dkv_kr")},
    **dict.fromkeys(
        ("quant_scale_ckv", "quant_scale_ckr", "smooth_scales_cq", "k_nope_clip_alpha")
    ),
    **{f"{x}_dtype": None for x in ("token_x", "weight_dq", "weight_uq_qr", "weight_dkv_kr")},
    "kv_cache_dtype": None,
}

SPECS = {
    "npu.npu_kv_rmsnorm_rope_cache": OperatorSpec(
        takes(
            "kv gamma cos sin index k_cache ckv_cache", k_rope_scale=None, c_kv_scale=None,
            **_CACHE_FORMS, epsilon=1e-5, cache_mode="Norm", is_output_kv=False,
        ),
        (None, None, "kv", "kv"),
        writing(2, _cache_slots, _norm_rope_cache, quantised=_quantised_caches),
        unsupported=tuple(_CACHE_FORMS),
        applies=shows_writes,
    ),
    "npu.npu_mla_prolog_v3": OperatorSpec(
        takes(
            "token_x weight_dq weight_uq_qr weight_uk weight_dkv_kr rmsnorm_gamma_cq"
            " rmsnorm_gamma_ckv rope_sin rope_cos kv_cache kr_cache",
            cache_index=None, actual_seq_len=None, rmsnorm_epsilon_cq=1e-5,
            rmsnorm_epsilon_ckv=1e-5, cache_mode="PA_BSND", query_norm_flag=False, tile_size=128,
            qc_qr_scale=1.0, kc_scale=1.0, **_PROLOG_FORMS,
        ),
        ("token_x", "token_x", None, "token_x", None),
        writing(2, _prolog_slots, _prolog),
        unsupported=tuple(_PROLOG_FORMS),
        applies=shows_writes,
    ),
}  # fmt: skip
