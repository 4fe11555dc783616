"""The entries of CANN's inference attention. Each restates its call for `inference_attention`."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, float32

from probe_server.replay.npu import inference_attention as attention
from probe_server.replay.npu.inference_attention import BOTTOM_RIGHT, ENDLESS, MASK
from probe_server.replay.npu.sequences import laid_out, lengths
from probe_server.replay.rule import OperatorSpec, takes
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged

_HIGH_PRECISION = 10  # Prompt attention takes this as a flag, added to `sparse_mode`.
# The names that the first version has for the second's arguments.
_FIRST_NAMES = {
    "actual_seq_qlen": "actual_seq_lengths", "actual_seq_kvlen": "actual_seq_lengths_kv",
    "dequant_scale_key": "key_antiquant_scale", "dequant_offset_key": "key_antiquant_offset",
    "dequant_scale_value": "value_antiquant_scale",
    "dequant_offset_value": "value_antiquant_offset", "key_quant_mode": "key_antiquant_mode",
    "value_quant_mode": "value_antiquant_mode", "num_query_heads": "num_heads",
    "softmax_scale": "scale", "return_softmax_lse": "softmax_lse_flag", "learnable_sink": "sink",
}  # fmt: skip


def _absent(names: str) -> dict[str, None]:
    return dict.fromkeys(names.split())


def _dequantisers(a: Arguments) -> list[tuple[Any, Any, int]]:
    """The keys' and the values' factors come apart, or else stacked."""
    if a.get("key_antiquant_scale") is not None:
        parts = ("scale", "offset", "mode")
        return [tuple(a[f"{x}_antiquant_{part}"] for part in parts) for x in ("key", "value")]
    stacked = (a.get("antiquant_scale"), a.get("antiquant_offset"))
    scales, offsets = ([None, None] if x is None else x.unbind() for x in stacked)
    return [(*pair, a.get("antiquant_mode", 0)) for pair in zip(scales, offsets, strict=True)]


def _as_decoding(a: Arguments) -> Arguments:
    """With one query a sequence, the kernel ignores the pattern and the queries' lengths."""
    mask = a.atten_mask
    if mask is None or a.sparse_mode == BOTTOM_RIGHT:
        return a.replaced(actual_seq_lengths=None, sparse_mode=MASK, atten_mask=None)
    if a.sparse_mode > MASK:
        raise NotJudged("it has one query a sequence, for which its sparse mode is not specified")
    mask = mask[:, None] if mask.dim() == 2 else mask
    return a.replaced(actual_seq_lengths=None, sparse_mode=MASK, atten_mask=mask)


def _fused(a: Arguments, may_decode: bool = True) -> Arguments:
    layout, _, output = a.input_layout.partition("_")
    is_packed, is_paged = "T" in layout, a.block_table is not None
    if may_decode and "S" in layout and a.query.shape[layout.index("S")] == 1:
        a = _as_decoding(a) if a.query_rope is None else a
    if is_paged and a.key.shape[-2] != a.block_size:
        raise NotJudged(attention.UNKNOWN_CACHE)
    sums = ("TND" if is_packed else "BNSD") if a.get("softmax_lse_flag") else None
    return a.replaced(
        layout=layout,
        key_layout=layout,
        output_layouts=(output or layout, *([sums] if "softmax_lse_flag" in a else [])),
        heads=a.num_heads,
        key_heads=a.num_key_value_heads or a.num_heads,
        query_lengths=lengths(a.actual_seq_lengths, is_packed),
        key_lengths=lengths(a.actual_seq_lengths_kv, is_packed and not is_paged),
        token_axis=-2,
        atten_mask=attention.checked_mask(a),
        dequantisers=_dequantisers(a),
        **{name: None for name in a if name.endswith(("antiquant_scale", "antiquant_offset"))},
    )


def _second_version(a: Arguments) -> Arguments:
    return _fused(Arguments({_FIRST_NAMES.get(name, name): value for name, value in a.items()}))


def _prompt(a: Arguments) -> Arguments:
    mode = a.sparse_mode % _HIGH_PRECISION
    return _fused(a.replaced(scale=a.scale_value, sparse_mode=mode), may_decode=False)


def _incremental(a: Arguments) -> Arguments:
    return _fused(a.replaced(scale=a.scale_value, actual_seq_lengths_kv=a.actual_seq_lengths))


def _results(a: Arguments, output: Tensor, peak: Tensor, total: Tensor) -> Any:
    layout, *others = a.output_layouts
    sums = [own and laid_out(total.log() + peak, own) for own in others]
    return (laid_out(output, layout), *sums) if sums else laid_out(output, layout)


def _entry(
    restate: Callable[[Arguments], Arguments],
    results: int,
    unsupported: Mapping[str, Any],
    **own: Any,
) -> OperatorSpec:
    common = {
        "pse_shift": None,
        "atten_mask": None,
        "num_key_value_heads": 0,
        "input_layout": "BSH",
    }
    return OperatorSpec(
        takes("query key value", **common, **own, **unsupported),
        ("query", float32)[:results],
        attention.rule(restate, _results),
        unsupported=tuple(unsupported),
    )


_PAGED = {"block_table": None, "block_size": 0}
_SPARSE = {"sparse_mode": 0, "pre_tokens": ENDLESS, "next_tokens": ENDLESS}
_FUSED = {**_PAGED, **_SPARSE, **_absent("query_rope key_rope workspace"), "inner_precise": 0}
_LENGTHS = _absent("actual_seq_lengths actual_seq_lengths_kv")
_STACKED_FACTORS = _absent("antiquant_scale antiquant_offset")
_QUANTISED = "quant_scale1 quant_scale2 quant_offset2"
_DTYPES = (
    "query key value query_rope key_rope key_shared_prefix value_shared_prefix dequant_scale_query"
    " dequant_scale_key dequant_scale_value dequant_scale_key_rope out"
)

SPECS = {
    "npu.npu_fused_infer_attention_score": _entry(
        _fused,
        2,
        _absent(
            f"{_QUANTISED} dequant_scale1 dequant_scale2 query_padding_size kv_padding_size"
            " key_shared_prefix value_shared_prefix actual_shared_prefix_len"
            " key_rope_antiquant_scale"
        ),
        **_FUSED, **_LENGTHS, **_STACKED_FACTORS,
        **_absent("key_antiquant_scale key_antiquant_offset"),
        **_absent("value_antiquant_scale value_antiquant_offset"),
        antiquant_mode=0, key_antiquant_mode=0, value_antiquant_mode=0,
        num_heads=1, scale=1.0, softmax_lse_flag=False,
    ),
    "npu.npu_fused_infer_attention_score_v2": _entry(
        _second_version,
        2,
        {
            **_absent("dequant_scale_query dequant_scale_key_rope"),
            **_absent("quant_scale_out quant_offset_out quant_scale_p"),
            **{f"{name}_dtype": None for name in _DTYPES.split()},
        },
        **_FUSED,
        **_absent("actual_seq_qlen actual_seq_kvlen learnable_sink"),
        **_absent("dequant_scale_key dequant_offset_key dequant_scale_value dequant_offset_value"),
        query_quant_mode=0, key_quant_mode=0, value_quant_mode=0,
        num_query_heads=1, softmax_scale=1.0, return_softmax_lse=False,
    ),
    "npu.npu_prompt_flash_attention": _entry(
        _prompt,
        1,
        _absent(f"{_QUANTISED} deq_scale1 deq_scale2 padding_mask"),
        **_SPARSE | {"next_tokens": 0}, **_LENGTHS, num_heads=1, scale_value=1.0,
    ),
    "npu.npu_incre_flash_attention": _entry(
        _incremental,
        1,
        _absent(f"{_QUANTISED} dequant_scale1 dequant_scale2 padding_mask kv_padding_size"),
        **_PAGED, **_STACKED_FACTORS,
        actual_seq_lengths=None, num_heads=1, scale_value=1.0, inner_precise=1,
    ),
}  # fmt: skip
