"""Reading and writing at places that a tensor names, as expert routing and sequence models do."""

from typing import Any

import torch

from probe_server.replay.mindspore.meaning import ALL, Only, means, plain
from probe_server.replay.reference import takes
from probe_server.replay.rule import NotJudged
from probe_server.replay.schemas import Arguments

_UPDATES = takes("input indices updates")
_TWICE = "it writes one place twice, and either value may stay"


def _places(a: Arguments) -> tuple[torch.Tensor, ...]:
    return tuple(a.indices.long().unbind(-1))


def _update(a: Arguments) -> Any:
    rows = a.indices.reshape(-1, a.indices.shape[-1])
    if len(rows.unique(dim=0)) < len(rows):
        raise NotJudged(_TWICE)
    return a.input.index_put(_places(a), a.updates)


def _scatter_elements(a: Arguments) -> Any:
    places = a.indices.long() % a.input.shape[a.dim]
    if a.reduction == "add":
        return a.input.scatter_add(a.dim, places, a.updates)
    if (places.sort(a.dim).values.diff(dim=a.dim) == 0).any():
        raise NotJudged(_TWICE)
    return a.input.scatter(a.dim, places, a.updates)


def _sum_segments(a: Arguments) -> Any:
    """A negative id drops its row."""
    ids = a.segment_ids.long().flatten()
    rows = a.input.reshape(len(ids), *a.input.shape[a.segment_ids.dim() :])
    empty = rows.new_zeros(plain(a.num_segments), *rows.shape[1:])
    return empty.index_add(0, ids[ids >= 0], rows[ids >= 0])


def _reverse_sequences(a: Arguments) -> Any:
    """Only the first `seq_lengths` steps of each sequence are reversed."""
    value = a.input.movedim((a.batch_dim, a.seq_dim), (0, 1))
    steps, lengths = torch.arange(value.shape[1]), a.seq_lengths.long()[:, None]
    places = torch.where(steps < lengths, lengths - 1 - steps, steps)
    turned = value[torch.arange(len(value))[:, None], places]
    return turned.movedim((0, 1), (a.batch_dim, a.seq_dim))


MEANINGS = [
    *means(
        "Functional.gather_nd Primitive.GatherNd",
        takes("input indices"),
        lambda a: a.input[_places(a)],
    ),
    *means(
        "Functional.tensor_scatter_add Primitive.TensorScatterAdd",
        _UPDATES,
        lambda a: a.input.index_put(_places(a), a.updates, accumulate=True),
    ),
    *means("Primitive.TensorScatterUpdate", _UPDATES, _update),
    *means(
        "Functional.tensor_scatter_elements",
        _UPDATES | {"dim": 0, "reduction": "none"},
        _scatter_elements,
        applies=lambda a: a.reduction in ("none", "add"),
    ),
    *means(
        "Functional.unsorted_segment_sum Primitive.UnsortedSegmentSum",
        takes("input segment_ids num_segments"),
        _sum_segments,
    ),
    *means(
        "Functional.reverse_sequence Primitive.ReverseSequence",
        takes("input seq_lengths seq_dim", batch_dim=0),
        _reverse_sequences,
    ),
    *means(f"{ALL}.nonzero", takes("input", as_tuple=Only(False)), lambda a: a.input.nonzero()),
]
