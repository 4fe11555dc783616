"""Fusion attention, one sequence at a time. Backward rebuilds the softmax from saved statistics."""

import itertools
import types

import torch

from torch_npu.fused.registry import kernel

_REPEATS = 8  # Of each row's statistics.
_HIDDEN_SCORE = torch.finfo(torch.float32).min

_QKV = "Tensor query, Tensor key, Tensor value"
_HEADS = "int head_num, str input_layout"
_MASKS = "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None"
_SAVED = (
    "Tensor? softmax_max=None, Tensor? softmax_sum=None, Tensor? softmax_in=None,"
    " Tensor? attention_in=None"
)
_ROPE = "Tensor? query_rope=None, Tensor? key_rope=None"
_BAND = (
    "float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647,"
    " int inner_precise=0"
)
_BAND_V2 = _BAND.replace("tockens", "tokens")
_SEED = "int seed=0, int offset=0"
_LENGTHS = "int[]? prefix=None, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None"
_LENGTHS_V3 = "SymInt[]? prefix=None, Tensor? actual_seq_qlen=None, Tensor? actual_seq_kvlen=None"
_MODE = "int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False"
_PSE_V2 = "int pse_type=1, int[]? q_start_idx=None, int[]? kv_start_idx=None"
_SINK = 'str softmax_layout="", Tensor? sink=None'
_FOUR = "Tensor, Tensor, Tensor, Tensor"


class _Call(types.SimpleNamespace):
    """A call's arguments, under the names of the first version."""

    def __init__(self, arguments):
        renamed = {
            "scale_value": "scale",
            "pre_tokens": "pre_tockens",
            "next_tokens": "next_tockens",
        }
        super().__init__(pse_type=1, query_rope=None)
        vars(self).update({renamed.get(name, name): value for name, value in arguments.items()})
        if self.pse_type > 1 or self.query_rope is not None or self.padding_mask is not None:
            raise NotImplementedError("ALiBi slopes, rope inputs and padding are not simulated")
        self.packed = self.input_layout == "TND"
        self.head_size = self.query.shape[-1] // self.head_num
        self.noise = torch.Generator().manual_seed(int(getattr(self, "seed", None) or 0))

    def split(self, tensor, of_keys=False):
        """Return views of `tensor`, one for each sequence, as [heads, tokens, size]."""
        if self.packed:
            ends = [int(n) for n in (self.actual_seq_kvlen if of_keys else self.actual_seq_qlen)]
            while ends[-1] == 0:
                ends.pop()
            return [tensor[a:b].transpose(0, 1) for a, b in itertools.pairwise([0, *ends])]
        if self.input_layout in ("BSH", "SBH"):
            heads = self.key.shape[-1] // self.head_size if of_keys else self.head_num
            tensor = tensor.unflatten(-1, (heads, -1))
        axes = self.input_layout.replace("H", "ND")
        return list(tensor.permute([axes.index(axis) for axis in "BNSD"]))

    def statistics(self, tensor):
        """As `split`. Packed statistics lie head by head within each sequence, unless asked."""
        if not self.packed:
            return list(tensor)
        pieces = self.split(tensor)
        if self.softmax_layout == "TND":
            return pieces
        return [piece.transpose(0, 1).view(piece.shape) for piece in pieces]

    def sequences(self):
        """Yield each one's index, query, key, value and scores. Grouped heads are repeated."""
        parts = self.split(self.query), self.split(self.key, True), self.split(self.value, True)
        for index, (query, key, value) in enumerate(zip(*parts, strict=True)):
            if query.shape[1] == 0:
                continue
            group = len(query) // len(key)
            key, value = (t.float().repeat_interleave(group, 0) for t in (key, value))
            scores = query.float() @ key.mT * self.scale
            if self.pse is not None:
                bias = self.pse[index % len(self.pse)].float()
                scores = scores + bias * (self.scale if self.pse_type == 1 else 1)
            if self.atten_mask is not None:
                hidden = self._hidden(index, index == len(parts[0]) - 1, *scores.shape[1:])
                scores = scores.masked_fill(hidden, _HIDDEN_SCORE)
            yield index, query.float(), key, value, scores

    def dropout(self, shape):
        if self.keep_prob == 1:
            return 1.0
        return (torch.rand(shape, generator=self.noise) < self.keep_prob) / self.keep_prob

    def counted(self, scores):
        """A row that is wholly hidden gives zeros if `inner_precise` is 2, and else a mean."""
        return scores != _HIDDEN_SCORE if self.inner_precise == 2 else 1.0

    def _hidden(self, index, is_last, rows, columns):
        mode, everything = self.sparse_mode, torch.ones(rows, columns, dtype=torch.bool)
        if mode in (0, 1):
            mask = self.atten_mask.bool()
            return mask[index % len(mask)] if mask.dim() == 4 else mask[:rows, :columns]
        corner = columns - rows
        if mode == 4 or (mode == 7 and is_last) or (mode == 8 and index == 0):
            ahead = everything.triu(corner + self.next_tockens + 1)
            return ahead | everything.tril(corner - self.pre_tockens - 1)
        hidden = everything.triu(1 if mode in (2, 8) else corner + 1)
        if mode in (5, 6):
            hidden[:, : self.prefix[index]] = False
        return hidden


@kernel(
    f"npu_fusion_attention({_QKV}, {_HEADS}, {_MASKS}, float scale=1., {_BAND}, {_LENGTHS},"
    f" {_MODE}, {_SINK}, Tensor? dropout_mask=None, {_SEED}) -> ({_FOUR}, int, int, int)",
    f"npu_fusion_attention_v2({_QKV}, {_HEADS}, *, {_MASKS}, {_ROPE}, float scale=1., {_BAND_V2},"
    f" {_LENGTHS}, {_MODE}, {_PSE_V2}, {_SINK}, Tensor? dropout_mask=None, {_SEED})"
    f" -> ({_FOUR}, int, int, int)",
    random=True,
)
def attention(**arguments):
    seed = int(torch.randint(2**31, ())) if arguments["keep_prob"] < 1 else 0
    call = _Call({**arguments, "seed": seed})
    query, value = call.query, call.value
    ratio = value.shape[-1] / call.key.shape[-1]
    out = query.new_zeros(*query.shape[:-1], round(query.shape[-1] * ratio))
    outs = call.split(out)
    rows = query.shape[:2] if call.packed else (len(outs), *outs[0].shape[:2])
    largest, total, count = torch.zeros(*rows, _REPEATS), torch.zeros(*rows, _REPEATS), 0
    for index, _, _, value, scores in call.sequences():
        peak = scores.amax(-1, keepdim=True)
        if call.sink is not None:
            peak = torch.maximum(peak, call.sink[:, None, None])
        terms = (scores - peak).exp()
        mass = terms.sum(-1, keepdim=True)
        if call.sink is not None:
            mass += (call.sink[:, None, None] - peak).exp()
        outs[index].copy_((terms * call.counted(scores) * call.dropout(terms.shape)) @ value / mass)
        call.statistics(largest)[index].copy_(peak)
        call.statistics(total)[index].copy_(mass)
        count += scores.numel()
    return out, largest, total, query.new_empty(0), seed, 0, count


@kernel(
    f"npu_fusion_attention_v3({_QKV}, {_HEADS}, {_MASKS}, float scale=1., {_BAND}, {_LENGTHS_V3},"
    f" {_MODE}, {_SINK}) -> ({_FOUR}, Tensor, Tensor)",
    random=True,
)
def attention_v3(**arguments):
    *outputs, seed, offset, _ = attention(**arguments)
    return *outputs, torch.tensor([seed]), torch.tensor([offset])


@kernel(
    f"npu_fusion_attention_grad({_QKV}, Tensor dy, {_HEADS}, *, {_MASKS}, {_SAVED},"
    f" float scale_value=1., {_BAND}, {_SEED}, int numels=0, {_LENGTHS}, {_MODE}, {_SINK})"
    f" -> ({_FOUR}, Tensor)",
    f"npu_fusion_attention_grad_v3({_QKV}, Tensor dy, {_HEADS}, *, {_MASKS}, {_SAVED},"
    f" float scale_value=1., {_BAND}, Tensor? seed=None, Tensor? offset=None, {_LENGTHS_V3},"
    f" {_MODE}, {_SINK}) -> ({_FOUR}, Tensor)",
)
def attention_grad(**arguments):
    call = _Call(arguments)
    dq, dk, dv = (t.new_zeros(t.shape) for t in (call.query, call.key, call.value))
    dpse = torch.zeros(0 if call.pse is None else call.pse.shape)
    dsink = torch.zeros(0 if call.sink is None else call.sink.shape)
    for index, query, key, value, scores in call.sequences():
        peak, mass = (
            call.statistics(t)[index][..., :1] for t in (call.softmax_max, call.softmax_sum)
        )
        dy, out = (call.split(t)[index].float() for t in (call.dy, call.attention_in))
        weights = (scores - peak).exp() / mass * call.counted(scores)
        kept = call.dropout(scores.shape)
        drift = (dy * out).sum(-1, keepdim=True)
        dscores = weights * (dy @ value.mT * kept - drift)
        call.split(dq)[index].copy_(dscores @ key * call.scale)
        for grad, per_head in (dk, dscores.mT @ query * call.scale), (dv, (weights * kept).mT @ dy):
            piece = call.split(grad, of_keys=True)[index]
            piece.copy_(per_head.unflatten(0, (len(piece), -1)).sum(1))
        if call.pse is not None:
            factor = call.scale if call.pse_type == 1 else 1
            dpse[index % len(dpse)] += (dscores * factor).sum_to_size(dpse.shape[1:])
        if call.sink is not None:
            dsink -= ((call.sink[:, None, None] - peak).exp() / mass * drift).sum((1, 2))
    return dq, dk, dv, dpse.to(dq.dtype), dsink


@kernel(
    f"npu_fusion_attention_grad_v2({_QKV}, Tensor dy, {_HEADS}, *, {_MASKS}, {_SAVED}, {_ROPE},"
    f" float scale_value=1., {_BAND_V2}, {_SEED}, int numels=0, {_LENGTHS}, {_MODE}, {_PSE_V2},"
    f" {_SINK}) -> ({_FOUR}, Tensor, Tensor, Tensor)"
)
def attention_grad_v2(**arguments):
    dq, dk, dv, dpse, dsink = attention_grad(**arguments)
    return dq, dk, dv, dpse, dq.new_empty(0), dk.new_empty(0), dsink
