"""The lists by which a grouped product is told where its groups lie."""

from itertools import accumulate, pairwise
from typing import Any

from torch import Tensor

from probe_server.replay.skip_reasons import NotJudged

ENDS, SIZES, NUMBERED_SIZES = 0, 1, 2  # Values of `group_list_type`.
Group = tuple[int, int, int]  # The number of its weight, and where it starts and ends.


def groups(listed: list[Any], kind: int | None, extent: int) -> list[Group]:
    numbers = list(range(len(listed)))
    if kind == NUMBERED_SIZES:
        numbers, listed = [pair[0] for pair in listed], [pair[1] for pair in listed]
    elif kind not in (None, ENDS, SIZES):
        raise NotJudged(f"the reference does not cover `group_list_type={kind}` here")
    spans = list(pairwise([0, *(accumulate(listed) if kind else listed)]))
    if not all(start <= end <= extent for start, end in spans):
        raise NotJudged("its `group_list` does not fit `x`, so no value is specified")
    return [(number, *span) for number, span in zip(numbers, spans, strict=True)]


def filled(found: list[Group]) -> list[Group]:
    """Leave out the groups of rows that are empty, as most experts' are, unless all are."""
    return [group for group in found if group[2] > group[1]] or found[:1]


def per_group(tensors: list[Tensor] | None, dimensions: int) -> list[Any]:
    """One tensor with a further dimension in front stands for a list."""
    stacked = tensors and len(tensors) == 1 and tensors[0].dim() == dimensions + 1
    return list(tensors[0] if tensors and stacked else tensors or ())
