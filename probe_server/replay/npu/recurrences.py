"""Attention that carries a state: the gated delta rule, and the joining of partial results."""

import math
from typing import Any

import torch
from torch import Tensor, float32

from probe_server.replay.rule import OperatorSpec, Rule, takes
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged
from probe_server.replay.tiling.plan import Axis, Tiling

_CHUNK = 64  # The tokens that the kernel takes at once.


def _with_decays(a: Arguments, observed: list[Any]) -> Arguments:
    """Add each sequence's `chunks`, and what is left of a write by each later token of its chunk.

    A kernel keeps these in float32, so they are not among the steps that round to 16 bits.
    """
    if any(a[name] is None for name in ("beta", "initial_state", "actual_seq_lengths")):
        raise NotJudged("it lacks `beta`, a state or the lengths, so no value is specified")
    if int(a.actual_seq_lengths.sum()) != len(a.value):
        raise NotJudged("its sequence lengths do not fit its tokens, so no value is specified")
    logs = (torch.zeros_like(a.beta) if a.g is None else a.g).double().T
    chunks, start = list[list[Any]](), 0
    for end in a.actual_seq_lengths.cumsum(0).tolist():
        chunks.append([])
        for first in range(start, end, _CHUNK):
            tokens = slice(first, min(first + _CHUNK, end))
            total = logs[:, tokens, None].cumsum(1)
            chunks[-1].append((tokens, total.exp(), (total - total.mT).tril().exp().tril()))
        start = end
    return a.replaced(chunks=chunks, g=None)


def _delta_rule(a: Arguments) -> tuple[Tensor, Tensor]:
    """Each token decays the state, and moves its answer to the key towards the value."""
    group = a.value.shape[1] // a.key.shape[1]
    queries, keys = (x.transpose(0, 1).repeat_interleave(group, 0) for x in (a.query, a.key))
    queries = queries * (1.0 if a.scale is None else a.scale)
    values, rates = a.value.transpose(0, 1), a.beta.T[..., None]
    outputs, states = [], []
    for state, chunks in zip(a.initial_state, a.chunks, strict=True):
        for tokens, of_state, of_writes in chunks:
            query, key, value, rate = (x[:, tokens] for x in (queries, keys, values, rates))
            writes = torch.linalg.solve_triangular(
                (key @ key.mT * of_writes * rate).tril(-1),
                (value - key @ state.mT * of_state) * rate,
                upper=False,
                unitriangular=True,
            )
            outputs.append(query @ state.mT * of_state + (query @ key.mT * of_writes) @ writes)
            state = state * of_state[:, -1:] + writes.mT @ (key * of_writes[:, -1:].mT)
        states.append(state)
    return torch.cat(outputs, 1).transpose(0, 1), torch.stack(states)


def _by_heads(a: Arguments, observed: list[Any]) -> list[Tiling]:
    names = ("query", "key", "value", "beta", "g", "initial_state")
    return [Tiling([Axis(a.key.shape[1], dict.fromkeys(names, 1), {0: 1, 1: 1}, grouped=True)])]


def _with_open_rows(a: Arguments, observed: list[Any]) -> Arguments:
    """Attention marks a query that saw no key by an infinity. The kernel gives that part no weight.

    A row is `open` if it has no other part.
    """
    sums = [own.masked_fill(own == math.inf, -math.inf) for own in a.lse]
    return a.replaced(lse=sums, open=(torch.stack(sums) == -math.inf).all(0))


def _joined(a: Arguments) -> tuple[Tensor, Tensor | None]:
    sums = torch.stack(a.lse)
    total = sums.logsumexp(0)
    output = (torch.stack(a.local_out) * (sums - total).exp()[..., None]).sum(0)
    return output, total if a.update_type == 1 else None


def _closed_rows(a: Arguments, outputs: list[Any]) -> list[Any]:
    output, total = outputs
    total = total.masked_fill(a.open, 0) if a.update_type == 1 else None
    return [output.masked_fill(a.open[..., None], 0), total]


def _by_rows(a: Arguments, observed: list[Any]) -> list[Tiling]:
    outputs = {0: 0, 1: 0} if a.update_type == 1 else {0: 0}
    return [Tiling([Axis(len(a.lse[0]), {"lse": 0, "local_out": 0}, outputs)])]


SPECS = {
    "npu.npu_chunk_gated_delta_rule": OperatorSpec(
        takes(
            "query key value",
            **dict.fromkeys(("beta", "initial_state", "actual_seq_lengths", "scale", "g")),
        ),
        (None, "initial_state"),
        Rule(prepare=_with_decays, reference=_delta_rule, tilings=_by_heads),
    ),
    "npu.npu_attention_update": OperatorSpec(
        takes("lse local_out update_type"),
        ("local_out", float32),
        Rule(prepare=_with_open_rows, reference=_joined, invariant=_closed_rows, tilings=_by_rows),
        working_dtype=float32,
    ),
}
