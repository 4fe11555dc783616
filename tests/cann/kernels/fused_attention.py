"""Flash attention and its gradient, in every version that torch_npu's wrappers choose among.

The outputs of a forward kernel are the row maxima, the row sums, an unused one and the result, so
a fault in the result is planted with `@3`.
"""

from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from tests.cann.kernels.random import generator, kept
from tests.cann.registry import Handle, Out, register
from tests.cann.tensors import chip, rounded

# A hidden score is replaced by the lowest float32, not by minus infinity.
LARGEST = np.finfo(np.float32).max
DEFAULT, WHOLE_MASK, TOP_LEFT, BOTTOM_RIGHT, BAND, PREFIX, SHORT_PREFIX = range(7)
LAST_IN_BAND, FIRST_IN_BAND = 7, 8
_STATISTIC_COPIES = 8
_TO_BNSD = {"BNSD": (0, 1, 2, 3), "BSND": (0, 2, 1, 3), "BSH": (0, 2, 1, 3), "SBH": (1, 2, 0, 3)}


class Sequence(NamedTuple):
    """One member of a batch. `scores_before` counts the scores of all earlier members."""

    index: int
    queries: slice
    keys: slice
    scores_before: int

    @property
    def shape(self):
        return self.queries.stop - self.queries.start, self.keys.stop - self.keys.start


class Batch:
    """A call's operands as [heads, tokens, width], with the sequences end to end."""

    def __init__(self, call):
        self.call, self.heads = call, call.heads
        if call.padding is not None or call.q_scale is not None:
            raise NotImplementedError("padding masks and quantised attention")
        self.key_heads = self._key_heads()
        self.query = self.unpack(call.query, self.heads)
        self.key, self.value = self.shared(call.key), self.shared(call.value)
        self.width = self.query.shape[-1]
        if call.query_rope is not None:
            self.query = np.concatenate([self.query, self.unpack(call.query_rope, self.heads)], -1)
            self.key = np.concatenate([self.key, self.shared(call.key_rope)], -1)
        self.sequences = list(self._sequences())
        self.keeps = self._keeps()

    def _key_heads(self):
        call = self.call
        if "N" in call.layout:
            return call.key.shape[call.layout.index("N")]
        return self.heads * call.key.shape[-1] // call.query.shape[-1]

    def _sequences(self):
        call = self.call
        query_ends, key_ends = call.query_ends, call.key_ends
        if call.layout != "TND":
            members = 1 + np.arange(call.query.shape[call.layout.index("B")])
            query_ends = members * call.query.shape[call.layout.index("S")]
            key_ends = members * call.key.shape[call.layout.index("S")]
        row = column = scores = 0
        for index, (query_end, key_end) in enumerate(zip(query_ends, key_ends, strict=True)):
            if query_end > row:
                if key_end <= column:
                    raise NotImplementedError("queries without keys")
                yield Sequence(index, slice(row, query_end), slice(column, key_end), scores)
                scores += self.heads * (query_end - row) * (key_end - column)
            row, column = max(row, query_end), max(column, key_end)

    def _keeps(self):
        """Dropout's choice for every score. A 950 draws it in the kernel."""
        call = self.call
        count = sum(self.heads * np.prod(sequence.shape) for sequence in self.sequences)
        if call.keep == 1:
            return None
        if call.drop_mask is not None:
            return kept(call.drop_mask, count)
        if chip.is_950:
            return generator(call.seed, call.offset).random(count) < call.keep
        raise ValueError("keepProb is below 1, and there is no dropMask")

    def unpack(self, operand, heads):
        if self.call.layout == "TND":
            return operand.swapaxes(0, 1)
        if operand.ndim == 3:
            operand = operand.reshape(*operand.shape[:2], heads, -1)
        operand = operand.transpose(_TO_BNSD[self.call.layout])
        return operand.swapaxes(0, 1).reshape(heads, -1, operand.shape[-1])

    def shared(self, operand):
        """Unpack keys or values, with a copy of each head for every query head that it serves."""
        return self.unpack(operand, self.key_heads).repeat(self.heads // self.key_heads, 0)

    def pack(self, values):
        layout = self.call.layout
        if layout == "TND":
            return values.swapaxes(0, 1)
        members = self.call.query.shape[layout.index("B")]
        values = values.reshape(len(values), members, -1, values.shape[-1]).swapaxes(0, 1)
        return values.transpose(np.argsort(_TO_BNSD[layout]))

    def pack_shared(self, values):
        return self.pack(values.reshape(self.key_heads, -1, *values.shape[1:]).sum(1))

    def statistic_places(self, sequence):
        """Where a sequence's [heads, rows] lie among the saved maxima or sums."""
        start, rows = sequence.queries.start * self.heads, sequence.shape[0]
        places = np.arange(start, start + self.heads * rows)
        if self.call.softmax_layout == "same_as_input":
            return places.reshape(rows, self.heads).T
        return places.reshape(self.heads, rows)

    def dropped(self, values, sequence):
        if self.keeps is None:
            return values
        keeps = self.keeps[sequence.scores_before :][: values.size].reshape(values.shape)
        return np.where(keeps, values / np.float32(self.call.keep), 0)

    def scores(self, sequence):
        call = self.call
        scores = self.query[:, sequence.queries] @ self.key[:, sequence.keys].swapaxes(1, 2)
        if call.pse is None:
            scores = scores * call.scale
        elif call.pse_type == 1:
            scores = (scores + self._bias(sequence)) * call.scale
        else:
            scores = scores * call.scale + self._bias(sequence)
        return scores if call.mask is None else np.where(self._hidden(sequence), -LARGEST, scores)

    def _bias(self, sequence):
        call, (rows, columns) = self.call, sequence.shape
        if call.pse_type in (2, 3):
            shift = (call.query_start or [0])[0] - (call.key_start or [0])[0]
            distance = np.abs(np.arange(rows)[:, None] + shift - np.arange(columns))
            distance = np.sqrt(distance) if call.pse_type == 3 else distance
            slopes = call.pse[sequence.index] if call.pse.ndim == 2 else call.pse
            return -slopes[:, None, None] * distance.astype(np.float32)
        if call.pse.ndim != 4 or call.pse.shape[2] not in (1, rows):
            raise NotImplementedError("a packed or compressed pse")
        return call.pse[sequence.index % len(call.pse)]

    def _band(self, sequence):
        """How far a row sees before and after the diagonal from the top left corner."""
        call, (rows, columns) = self.call, sequence.shape
        mode = call.sparse_mode
        if mode == LAST_IN_BAND:
            mode = BAND if sequence == self.sequences[-1] else BOTTOM_RIGHT
        elif mode == FIRST_IN_BAND:
            mode = BAND if sequence == self.sequences[0] else TOP_LEFT
        return {
            DEFAULT: (call.before, call.after),
            WHOLE_MASK: (rows, columns),
            TOP_LEFT: (rows, 0),
            BAND: (call.before + rows - columns, call.after + columns - rows),
        }.get(mode, (rows, columns - rows))

    def _hidden(self, sequence):
        call, (rows, columns) = self.call, sequence.shape
        if call.sparse_mode in (DEFAULT, WHOLE_MASK, PREFIX):
            mask = call.mask[sequence.index % len(call.mask)] if call.mask.ndim == 4 else call.mask
            return mask[..., :rows, :columns] != 0
        if call.mask.shape != (3072 if call.sparse_mode == SHORT_PREFIX else 2048, 2048):
            raise ValueError(f"sparseMode {call.sparse_mode} takes no mask of {call.mask.shape}")
        before, after = self._band(sequence)
        ahead = np.arange(columns) - np.arange(rows)[:, None]
        hidden = (ahead > after) | (ahead < -before)
        if call.sparse_mode == SHORT_PREFIX:
            hidden[:, : call.prefix[sequence.index]] = False
        return hidden

    def clears_hidden_rows(self):
        """Whether a row that sees no key gives zeros. Otherwise it gives the mean of the values."""
        call = self.call
        if call.inner_precise == 2:
            return True
        for sequence in self.sequences:
            (rows, columns), (before, after) = sequence.shape, self._band(sequence)
            has_prefix = call.sparse_mode in (PREFIX, SHORT_PREFIX) and call.prefix[sequence.index]
            if (before < rows - columns or after < 0) and not has_prefix:
                return True
        return False


def forward(call):
    batch = Batch(call)
    result = np.zeros((*batch.query.shape[:2], batch.value.shape[-1]), np.float32)
    maxima, sums = np.zeros((2, batch.heads * result.shape[1], _STATISTIC_COPIES), np.float32)
    clears = batch.clears_hidden_rows()
    for sequence in batch.sequences:
        scores = batch.scores(sequence)
        top = scores.max(-1, keepdims=True)
        if call.sink is not None:
            top = np.maximum(top, call.sink[:, None, None])
        weights = np.exp(scores - top)
        total = weights.sum(-1, keepdims=True)
        if call.sink is not None:
            total += np.exp(call.sink[:, None, None] - top)
        if clears:
            weights = np.where(top == -LARGEST, 0, weights)
            total = np.where(top == -LARGEST, LARGEST, total)
        # The cube unit takes the weights in the operands' dtype, before they are normalised.
        weights = rounded(batch.dropped(weights, sequence), call.out.dtype)
        result[:, sequence.queries] = weights @ batch.value[:, sequence.keys] / total
        places = batch.statistic_places(sequence)
        maxima[places], sums[places] = top, total
    return {"max_out": maxima, "sum_out": sums, "out": batch.pack(result)}


def backward(call):
    """The gradient of `pse` is reserved in the manual, and is left unwritten."""
    batch = Batch(call)
    dy, result = batch.unpack(call.dy, batch.heads), batch.unpack(call.result, batch.heads)
    dq, dk, dv = map(np.zeros_like, (batch.query, batch.key, batch.value))
    dsink = np.zeros(batch.heads, np.float32)
    for sequence in batch.sequences:
        queries, keys = np.s_[:, sequence.queries], np.s_[:, sequence.keys]
        top, total = (
            saved.reshape(-1, _STATISTIC_COPIES)[batch.statistic_places(sequence), :1]
            for saved in (call.maxima, call.sums)
        )
        weights = np.exp(batch.scores(sequence) - top) / total
        along = (dy[queries] * result[queries]).sum(-1, keepdims=True)
        dweights = batch.dropped(dy[queries] @ batch.value[keys].swapaxes(1, 2), sequence)
        dscores = rounded((dweights - along) * weights, call.dq.dtype)
        weights = rounded(batch.dropped(weights, sequence), call.dq.dtype)
        dq[queries] = dscores @ batch.key[keys] * call.scale
        dk[keys] = dscores.swapaxes(1, 2) @ batch.query[queries] * call.scale
        dv[keys] = weights.swapaxes(1, 2) @ dy[queries]
        if call.sink is not None:
            dsink -= (np.exp(call.sink[:, None, None] - top) / total * along).sum((1, 2))
    gradients = {
        "dq": batch.pack(dq[..., : batch.width]),
        "dk": batch.pack_shared(dk[..., : batch.width]),
        "dv": batch.pack_shared(dv),
        "dsink": dsink,
    }
    if call.query_rope is not None:
        gradients["dq_rope"] = batch.pack(dq[..., batch.width :])
        gradients["dk_rope"] = batch.pack_shared(dk[..., batch.width :])
    return gradients


_KINDS = {
    name: kind
    for kind, names in {
        float: "scale keep",
        int: "before after heads inner_precise sparse_mode pse_type out_dtype seed offset",
        str: "layout softmax_layout",
        Out: "max_out sum_out softmax_out out dq dk dv dpse dq_rope dk_rope dsink",
    }.items()
    for name in names.split()
}
_ABSENT = {
    **dict.fromkeys(("sink", "query_rope", "q_scale", "query_ends", "key_ends")),
    "pse_type": 1,
    "softmax_layout": "",
}
_PLAIN, _WITH_ROPE = "query key value", "query query_rope key key_rope value"
_MASKS = "pse drop_mask padding mask"
_SAVED = f"dy {_MASKS} maxima sums softmax_in result"
_ENDS, _STARTS = "query_ends key_ends", "query_start key_start"
_SIZES = "scale keep before after heads layout"
_OPTIONS = f"{_SIZES} inner_precise sparse_mode"
_SCALES = "query_rope key_rope q_scale k_scale v_scale"
_FORWARDS = {
    "Score": f"{_PLAIN} {_MASKS} prefix {_OPTIONS}",
    "ScoreV2": f"{_PLAIN} {_MASKS} prefix {_STARTS} {_OPTIONS} pse_type",
    "ScoreV3": f"{_PLAIN} {_MASKS} sink prefix {_STARTS} {_OPTIONS} pse_type",
    "ScoreV4": f"{_PLAIN} {_MASKS} {_SCALES} sink prefix {_ENDS} {_STARTS} {_OPTIONS} out_dtype"
    " pse_type softmax_layout seed offset",
    "VarLenScore": f"{_PLAIN} {_MASKS} prefix {_ENDS} {_OPTIONS}",
    "VarLenScoreV2": f"{_PLAIN} {_MASKS} prefix {_ENDS} {_STARTS} {_OPTIONS} pse_type",
    "VarLenScoreV3": f"{_WITH_ROPE} {_MASKS} prefix {_ENDS} {_STARTS} {_OPTIONS} pse_type",
    "VarLenScoreV4": f"{_PLAIN} {_MASKS} prefix {_ENDS} {_OPTIONS} softmax_layout",
    "VarLenScoreV5": f"{_WITH_ROPE} {_MASKS} sink prefix {_ENDS} {_STARTS} {_OPTIONS} pse_type"
    " softmax_layout",
}
_BACKWARDS = {
    "ScoreGrad": f"{_PLAIN} {_SAVED} prefix {_OPTIONS} dq dk dv dpse",
    "ScoreGradV2": f"{_PLAIN} {_SAVED} prefix {_STARTS} {_OPTIONS} pse_type dq dk dv dpse",
    "ScoreGradV3": f"{_PLAIN} {_SAVED} sink prefix {_STARTS} {_OPTIONS} pse_type dq dk dv dpse"
    " dsink",
    "ScoreGradV4": f"{_PLAIN} {_SAVED} sink {_SCALES} dy_scale result_scale prefix {_ENDS}"
    f" {_STARTS} {_SIZES} softmax_layout inner_precise sparse_mode pse_type seed offset out_dtype"
    " dq dk dv dq_rope dk_rope dpse dsink",
    "UnpaddingScoreGrad": f"{_PLAIN} {_SAVED} prefix {_ENDS} {_OPTIONS} dq dk dv dpse",
    "UnpaddingScoreGradV2": f"{_PLAIN} {_SAVED} prefix {_ENDS} {_STARTS} {_OPTIONS} pse_type"
    " dq dk dv dpse",
    "UnpaddingScoreGradV3": f"{_WITH_ROPE} {_SAVED} prefix {_ENDS} {_STARTS} {_OPTIONS} pse_type"
    " dq dq_rope dk dk_rope dv dpse",
    "UnpaddingScoreGradV4": f"{_PLAIN} {_SAVED} prefix {_ENDS} {_OPTIONS} dq dk dv dpse"
    " softmax_layout",
    "UnpaddingScoreGradV5": f"{_WITH_ROPE} {_SAVED} sink prefix {_ENDS} {_STARTS} {_OPTIONS}"
    " pse_type softmax_layout dq dq_rope dk dk_rope dv dpse dsink",
}


def _launch(function, names, *given):
    outputs = function(SimpleNamespace(**_ABSENT | dict(zip(names, given, strict=True))))
    return [outputs.get(name) for name in names if _KINDS.get(name) is Out]


def _register(version, function, names):
    kinds = [_KINDS.get(name, Handle) for name in names]
    register(f"aclnnFlashAttention{version}", kinds, partial(_launch, function, names))


for _version, _names in _FORWARDS.items():
    _register(_version, forward, f"{_names} max_out sum_out softmax_out out".split())
for _version, _names in _BACKWARDS.items():
    _register(_version, backward, _names.split())
