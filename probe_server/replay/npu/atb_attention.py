"""The entries of ATB's attention. Each restates its call for `inference_attention`.

Its tokens lie in turn, and its lengths are each sequence's own. On a 310P its caches and most of
its masks have the NZ layout: [blocks or batches, tiles, rows, a tile's columns].
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, bfloat16
from torch.nn.utils.rnn import pad_sequence

from probe_server.replay.non_aten import Updated
from probe_server.replay.npu import inference_attention as attention
from probe_server.replay.npu.caches import TILE_BYTES
from probe_server.replay.npu.inference_attention import BOTTOM_RIGHT, MASK
from probe_server.replay.npu.sequences import laid_out, lengths
from probe_server.replay.rule import OperatorSpec, takes
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged

_HIDES = -9000  # Jobs hide a key by adding -10000 or less, as their dtype holds that.


def _may_be_tiled(x: Tensor) -> bool:
    return x.dim() == 4 and x.shape[-1] * x.itemsize == TILE_BYTES


def _common(a: Arguments) -> Arguments:
    layout, output = ("TH" if x.dim() == 2 else "TND" for x in (a.query, a.out))
    return a.replaced(
        layout=layout, key_layout=layout, output_layouts=(output,), out=None, scale=a.scale_value,
        heads=a.num_heads, key_heads=a.num_kv_heads or a.num_heads,
        query_lengths=lengths(a.get("seq_len"), cumulative=False),
    )  # fmt: skip


def _unpadded(a: Arguments) -> Arguments:
    a = _common(a)
    return a.replaced(key_lengths=a.query_lengths)


def _paged(a: Arguments) -> Arguments:
    """Without `seq_len`, each sequence has one query."""
    a, keys = _common(a), lengths(a.context_lens, cumulative=False) or []
    features = a.query.shape[1:].numel() // a.heads
    is_plain = a.key_cache.shape[2:] == (a.key_heads, features)
    if not is_plain and not _may_be_tiled(a.key_cache):
        raise NotJudged(attention.UNKNOWN_CACHE)
    return a.replaced(
        key=a.key_cache, value=a.value_cache, key_cache=None, value_cache=None,
        token_axis=1 if is_plain else -2, query_lengths=a.query_lengths or [1] * len(keys),
        key_lengths=keys,
    )  # fmt: skip


def _hidden(a: Arguments, is_scaled: bool) -> Tensor:
    """Return the mask, which is added to the scores, as [batch, queries, keys] where True hides.

    If it `is_scaled`, the kernel first multiplies one in bfloat16 by a huge negative number.
    """
    mask: Tensor = a.mask.transpose(1, 2).flatten(2) if _may_be_tiled(a.mask) else a.mask
    hidden = mask != 0
    hides = mask == 1 if is_scaled and mask.dtype == bfloat16 else mask < _HIDES
    if mask.shape[1:-2].numel() > 1 or not hides.equal(hidden):
        raise NotJudged("the reference covers only a plain mask that hides a key or leaves it")
    return hidden.reshape(-1, *hidden.shape[-2:])


def _with_mask(a: Arguments, hidden: Tensor, mode: int) -> Arguments:
    a = a.replaced(mask=None, atten_mask=hidden, sparse_mode=mode)
    return a.replaced(atten_mask=attention.checked_mask(a))


def _chunked(a: Arguments) -> Arguments:
    """Its mask has a row for each query of all sequences in turn."""
    a, hidden = _paged(a), _hidden(a, is_scaled=False)
    if len(hidden) != 1 or hidden.shape[1] < sum(a.query_lengths):
        raise NotJudged("the reference covers only a mask with a row for each query")
    each = hidden[0, : sum(a.query_lengths)].split(a.query_lengths)
    return _with_mask(a, pad_sequence([*each], batch_first=True), MASK)


def _entry(restate: Callable[[Arguments], Arguments], names: str, **defaults: Any) -> OperatorSpec:
    def results(a: Arguments, output: Tensor, *sums: Tensor) -> Updated:
        return Updated({"out": laid_out(output, a.output_layouts[0])})

    parameters = takes(f"query {names} scale_value num_heads num_kv_heads out", **defaults)
    unsupported = ("mask_type",) if "mask_type" in defaults else ()
    return OperatorSpec(parameters, (), attention.rule(restate, results), unsupported)


_CACHES = "key_cache value_cache block_table context_lens"

# Where the mode is BOTTOM_RIGHT, the mask is a triangle of a fixed size, whatever the lengths.
SPECS = {
    "atb._npu_flash_attention_unpad": _entry(_unpadded, "key value seq_len"),
    "atb._npu_flash_attention": _entry(
        lambda a: _with_mask(_unpadded(a), _hidden(a, is_scaled=True), MASK),
        "key value mask seq_len",
    ),
    "atb._npu_flash_attention_v3": _entry(
        lambda a: _with_mask(_unpadded(a), _hidden(a, is_scaled=True), BOTTOM_RIGHT),
        "key value mask seq_len",
        mask_type=3,
    ),
    "atb._npu_flash_attention_qlens": _entry(
        lambda a: _with_mask(_paged(a), _hidden(a, is_scaled=True), BOTTOM_RIGHT),
        f"{_CACHES} mask seq_len",
    ),
    "atb._npu_paged_attention": _entry(_paged, _CACHES, workspace=None),
    "atb._npu_paged_attention_splitfuse": _entry(_chunked, f"{_CACHES} mask seq_len"),
    "atb._npu_paged_attention_splitfuse_v2": _entry(
        lambda a: _with_mask(_paged(a), _hidden(a, is_scaled=False), BOTTOM_RIGHT),
        f"{_CACHES} mask seq_len",
        mask_type=5,
    ),
}
