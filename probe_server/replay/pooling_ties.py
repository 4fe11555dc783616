"""The gradient of a max pool whose choices are not known, because they are in an opaque mask.

A window's gradient may go to any of its equal maxima. Elements that tie in some window form a
group, and groups that share an element are one. What each group gets in all is then certain, and
so are the least and the most that each element can get. Any other element has one answer.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor

from probe_server.replay import formats
from probe_server.replay.schemas import Arguments

# An element's bounds are widened by this many roundings of its terms.
_SLACK_UNITS = 4


def with_choices(dimensions: int, a: Arguments, observed: list[Any]) -> Arguments:
    """Replace the mask by the first maximum of each window, and add what `gradient` needs."""
    values = a.self.double().nan_to_num(math.inf, math.inf, -math.inf).flatten()
    grad, plane = a.grad_output.double().flatten(), math.prod(a.self.shape[-dimensions:])
    peak = torch.full_like(grad, -math.inf)
    for places in _members(dimensions, a):
        peak = torch.where(places >= 0, torch.maximum(peak, values[places]), peak)
    first = torch.full(grad.shape, -1)
    links = []
    low, high = torch.zeros_like(values), torch.zeros_like(values)
    for places in _members(dimensions, a):
        highest = (places >= 0) & (values[places] == peak)
        further = highest & (first >= 0) & (grad != 0)
        links.append(torch.stack([first[further], places[further]]))
        first = torch.where(highest & (first < 0), places, first)
        low.index_add_(0, places[highest], grad[highest].clamp(max=0))
        high.index_add_(0, places[highest], grad[highest].clamp(min=0))
    a = a.replaced(indices=(first % plane).view(a.grad_output.shape), tied=None)
    tied, pairs = torch.cat(links, 1).unique(return_inverse=True)
    if not len(tied) or observed[0] is None or observed[0].shape != a.self.shape:
        return a
    groups, seen = _groups(len(tied), pairs), observed[0].flatten()[tied].double()
    low, high = low[tied], high[tied]
    slack = (high - low) * (_SLACK_UNITS * formats.number_format(a.grad_output.dtype).unit)
    claimed = seen.nan_to_num(0, 0, 0).clamp(low - slack, high + slack)
    # What a group lacks is put on its elements in proportion, as their rounding errors are.
    sizes = claimed.abs()
    sizes = torch.where(_totals(groups, sizes) == 0, (high - low).nan_to_num(1, 1), sizes)
    # An overflow may have gone to any element of its group.
    overflowed = ~_totals(groups, high - low).isfinite() & ~_totals(groups, seen).isfinite()
    return a.replaced(
        tied=tied,
        groups=groups,
        claimed=torch.where(overflowed, seen, claimed),
        shares=sizes / _totals(groups, sizes),
        overflowed=overflowed,
    )


def gradient(kernel: Callable[[Arguments], list[Tensor]], a: Arguments) -> Tensor:
    """Return the right gradient that shares out the ties most as the device's does."""
    (plain,) = kernel(a)
    if a.tied is None:
        return plain
    lacking = _totals(a.groups, plain.flatten()[a.tied] - a.claimed)
    shared = torch.where(a.overflowed, a.claimed, a.claimed + a.shares * lacking)
    return plain.flatten().index_copy(0, a.tied, shared).view(plain.shape)


def _members(dimensions: int, a: Arguments) -> Iterator[Tensor]:
    """For each position in a window, yield its flat index in every window, or -1 in the padding."""
    sizes, counts = a.self.shape[-dimensions:], a.grad_output.shape[-dimensions:]

    def spread(setting: Sequence[int]) -> list[int]:
        return list(setting) * (dimensions // len(setting))

    # An adaptive pool has a mask only where its windows divide the input.
    kernel = spread(a.get("kernel_size") or [n // m for n, m in zip(sizes, counts, strict=True)])
    stride = spread(a.get("stride") or kernel)
    padding, dilation = spread(a.get("padding") or [0]), spread(a.get("dilation") or [1])
    for offsets in product(*map(range, kernel)):
        places = torch.arange(math.prod(a.self.shape[:-dimensions]))
        for dim, offset in enumerate(offsets):
            along = torch.arange(counts[dim]) * stride[dim] + offset * dilation[dim] - padding[dim]
            outside = (places[..., None] < 0) | (along < 0) | (along >= sizes[dim])
            places = (places[..., None] * sizes[dim] + along).masked_fill(outside, -1)
        yield places.flatten()


def _groups(count: int, pairs: Tensor) -> Tensor:
    """Label each of `count` elements with the least one that `pairs` connect it to."""
    labels = torch.arange(count)
    while (pairs := labels[pairs][:, labels[pairs[0]] != labels[pairs[1]]]).numel():
        labels.scatter_reduce_(0, pairs.amax(0), pairs.amin(0), "amin")
        while not torch.equal(roots := labels[labels], labels):
            labels = roots
    return labels


def _totals(groups: Tensor, values: Tensor) -> Tensor:
    """Return, for each element, the sum over its group."""
    return torch.zeros_like(values).index_add(0, groups, values)[groups]
