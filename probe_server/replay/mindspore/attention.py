"""Attention and rotary embedding, which run the same kernels on an NPU as torch_npu's."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from probe_proto.call import Call, Tensor, leaves, map_leaves
from probe_proto.torch_values import to_torch
from probe_server.replay.api import fused_replays
from probe_server.replay.mindspore.adapter import without_idle_gradients
from probe_server.replay.mindspore.spec import Only, api
from probe_server.replay.npu.rotary import turned
from probe_server.replay.operands import Operand
from probe_server.replay.replay import Replay
from probe_server.replay.rule import takes
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged

_IN_TORCH_NPU = {
    "real_shift": "pse", "attn_mask": "atten_mask", "scalar_value": "scale", "scale_value": "scale",
    "pre_tokens": "pre_tockens", "next_tokens": "next_tockens",
}  # fmt: skip
_LENGTHS = ("prefix", "actual_seq_qlen", "actual_seq_kvlen")
_TENSORS = {
    "real_shift": None, "drop_mask": Only(None), "padding_mask": Only(None), "attn_mask": None,
    **dict.fromkeys(_LENGTHS),
}  # fmt: skip
_ROTARY_MODES = ("half", "interleave")


def _as_fusion_attention(call: Call, given: Arguments) -> Iterator[Replay]:
    """The primitive returns its statistics first. They are judged through the gradients."""
    if not isinstance(given.input_layout, str):
        raise NotJudged("the template does not cover this value of `input_layout`")

    def sent(key: str, value: Any) -> Any:
        if key in _LENGTHS and isinstance(value, Operand):
            return to_torch(value.before).tolist()
        return map_leaves(lambda leaf: getattr(leaf, "before", leaf), value)

    kwargs = {_IN_TORCH_NPU.get(key, key): sent(key, value) for key, value in given.items()}
    fused = replace(call, operator="NPU.npu_fusion_attention", args=(), kwargs=kwargs, writes={})
    if not call.site.backward:
        return fused_replays(replace(fused, result=list(leaves(call.result))[-1]))
    call = without_idle_gradients(call, [given.real_shift, given.attn_mask])
    *others, incoming = leaves(call.incoming)
    if any(others) or not isinstance(incoming, Tensor) or not isinstance(call.result, list):
        raise NotJudged("a gradient enters at its statistics")
    gradients = dict(zip(map(id, call.inputs), call.result, strict=True))
    result = [gradients[id(source)] for source in fused.inputs]
    # The reference needs only the shape of what forward returned.
    return fused_replays(replace(fused, result=result, outputs=incoming, incoming=[incoming]))


SPECS = [
    *api(
        "Functional.flash_attention_score",
        takes(
            "query key value head_num",
            **_TENSORS, keep_prob=1.0, scalar_value=1.0, pre_tokens=2**31 - 1,
            next_tokens=2**31 - 1, inner_precise=0, input_layout="BSH", sparse_mode=0,
        ),
        lambda a: None,
        template=_as_fusion_attention,
    ),
    *api(
        "Primitive.FlashAttentionScore",
        takes("query key value", **_TENSORS)
        | takes(
            "head_num keep_prob scale_value pre_tokens next_tokens inner_precise input_layout"
            " sparse_mode"
        ),
        lambda a: None,
        template=_as_fusion_attention,
    ),
    *api(
        "Functional.rotary_position_embedding Primitive.RotaryPositionEmbedding",
        takes("input cos sin", mode=0),
        lambda a: a.input * a.cos + turned(a.input, _ROTARY_MODES[a.mode]) * a.sin,
        applies=lambda a: a.mode in (0, 1),
        constants=("cos", "sin"),
    ),
]  # fmt: skip
