"""Splits a large call into blocks, each a small replay of its own."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, count, product
from typing import Any, NamedTuple

import torch

from probe_proto.call import leaves, map_leaves
from probe_server.replay.replay import Output, Replay
from probe_server.replay.schemas import Arguments
from probe_server.replay.tiling import plan
from probe_server.replay.tiling.plan import Axis, Tiling

# A call is tiled if its tensors have more elements than this. Judging takes up to 60 bytes each.
LARGE = 1 << 25
# Halving an axis must shrink a block by this much, or the rest of it is what takes the room.
_WORTH_HALVING = 1.1
_GOLDEN = (5**0.5 - 1) / 2


class Block(NamedTuple):
    """A part of a large call, as a replay of its own."""

    replay: Replay  # Call `prepared` on it.
    starts: list[list[int]]  # The index of its first element, in each output.


def grids_of(replay: Replay) -> list["Grid"]:
    """Return a grid for each tiling, or none for a call that is small or has no tiling."""
    declared = replay.rule.tilings or (plan.elementwise if replay.elementwise else plan.untiled)
    observed = [output.actual for output in replay.outputs]
    if replay.rule.tilings is None:  # The quick way out, which most calls take.
        tensors = [*replay.arguments.tensors(), *(t for t in observed if t is not None)]
        if sum(tensor.numel() for tensor in tensors) <= LARGE:
            return []
    found = [Grid(replay, tiling) for tiling in declared(replay.arguments, observed)]
    return found if any(grid.is_large and len(grid) > 1 for grid in found) else []


@dataclass(frozen=True)
class Grid:
    """The blocks that one tiling makes of one call."""

    whole: Replay
    tiling: Tiling

    @property
    def is_large(self) -> bool:
        sizes = [axis.size for axis in self.tiling.axes]
        return all(sizes) and self._elements(sizes, self.whole.arguments) > LARGE

    def __len__(self) -> int:
        return math.prod(self._counts)

    def order(self, seed: int) -> Iterator[tuple[int, ...]]:
        """Yield each block's position once, so that those so far are always spread over the output.

        The last and the first lead, which between them touch every edge. The other corners follow.
        Each `seed` goes through the rest from another start.
        """
        corners = list(product(*(sorted({0, n - 1}) for n in self._counts)))
        total = len(self)
        stride = next(s for s in count(round(total * _GOLDEN)) if math.gcd(s, total) == 1)
        start = int(total * (seed * math.sqrt(2) % 1))
        rest = (self._position((start + i * stride) % total) for i in range(total))
        return chain(corners[-1:], corners[:-1], (p for p in rest if p not in corners))

    def block(self, position: Sequence[int]) -> Block:
        whole, tiling, spans = self.whole, self.tiling, self._spans(position)
        arguments = Arguments(self._arguments)
        for name, value in arguments.items():
            narrowed = partial(_argument, _along(tiling.axes, spans, name))
            arguments[name] = map_leaves(narrowed, value)
        outputs, starts = [], []
        for index, output in enumerate(self._outputs):
            own = _along(tiling.axes, spans, index)
            (actual, start), (before, _) = (_part(t, own) for t in (output.actual, output.before))
            outputs.append(replace(output, actual=actual, before=before))
            starts.append(start)
        arguments.update(tiling.block_arguments(spans))
        rule = replace(whole.rule, unjudged=self._unjudged)
        part = replace(whole, rule=rule, arguments=arguments, outputs=outputs)
        return Block(replace(part, kernel_can_run=tiling.kernel_can_run), starts)

    def whole_shape(self, index: int, last: Sequence[int]) -> tuple[int, ...]:
        """Return the shape of output `index` if its last block has the shape `last`."""
        shape, spans = list(last), self._spans([n - 1 for n in self._counts])
        for axis, span, dim in _along(self.tiling.axes, spans, index):
            if -len(shape) <= dim < len(shape):
                shape[dim] += span.start * (shape[dim] // len(span) if axis.grouped else 1)
        return tuple(shape)

    def _spans(self, position: Sequence[int]) -> list[range]:
        steps = zip(self.tiling.axes, position, self._extents, strict=True)
        return [range(at * step, min((at + 1) * step, axis.size)) for axis, at, step in steps]

    def _has(self, index: int) -> bool:
        return self.tiling.outputs is None or index in self.tiling.outputs

    def _unjudged(self, arguments: Arguments) -> list[int]:
        own = self.whole.rule.unjudged
        others = [index for index in range(len(self._outputs)) if not self._has(index)]
        return [*others, *(own(arguments) if own else ())]

    @cached_property
    def _arguments(self) -> Arguments:
        return self.whole.arguments.replaced(**self.tiling.shared_arguments())

    @cached_property
    def _outputs(self) -> list[Output]:
        outputs = [o if self._has(i) else Output(None) for i, o in enumerate(self.whole.outputs)]
        for index, arrange in self.tiling.arranged.items():
            if (actual := outputs[index].actual) is not None:
                outputs[index] = replace(outputs[index], actual=arrange(actual))
        return outputs

    @cached_property
    def _counts(self) -> list[int]:
        pairs = zip(self.tiling.axes, self._extents, strict=True)
        return [-(-axis.size // extent) if extent else 1 for axis, extent in pairs]

    def _position(self, number: int) -> tuple[int, ...]:
        counts = self._counts
        return tuple(number // math.prod(counts[at + 1 :]) % n for at, n in enumerate(counts))

    @cached_property
    def _extents(self) -> list[int]:
        """Halve the axis that saves most, or an earlier one that saves nearly as much."""
        extents = [axis.size for axis in self.tiling.axes]
        while (size := self._elements(extents)) > LARGE * self.tiling.share and extents:
            halves = [[*extents[:a], -(-n // 2), *extents[a + 1 :]] for a, n in enumerate(extents)]
            least = min(map(self._elements, halves)) * _WORTH_HALVING
            if least >= size:
                break
            extents = next(half for half in halves if self._elements(half) <= least)
        return extents

    def _elements(self, extents: Sequence[int], arguments: Arguments | None = None) -> float:
        spans, total = [range(extent) for extent in extents], float(self.tiling.inner(extents))
        held: list[tuple[str | int, Any]] = [*(arguments or self._arguments).items()]
        held += [(i, output.actual) for i, output in enumerate(self.whole.outputs) if self._has(i)]
        for key, value in held:
            splits = _along(self.tiling.axes, spans, key)
            for tensor in filter(torch.is_tensor, leaves(value)):
                shares = [len(s) / axis.size for axis, s, dim in splits if _extends(tensor, dim)]
                total += tensor.numel() * math.prod(shares)
        return total


_Splits = list[tuple[Axis, range, int]]


def _along(axes: Sequence[Axis], spans: Sequence[range], key: str | int) -> _Splits:
    """Return the span of each axis that splits an argument or an output, with its dimension."""
    dims = (a.arguments.get(key) if isinstance(key, str) else a.outputs.get(key) for a in axes)
    return [
        (axis, span, dim)
        for axis, span, dim in zip(axes, spans, dims, strict=True)
        if dim is not None and len(span) < axis.size
    ]


def _extends(tensor: torch.Tensor, dim: int) -> bool:
    return -tensor.dim() <= dim < tensor.dim() and tensor.shape[dim] != 1


def _argument(splits: _Splits, leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    return _part(leaf, [split for split in splits if _extends(leaf, split[2])])[0]


def _part(tensor: torch.Tensor | None, splits: _Splits) -> tuple[Any, list[int]]:
    """Slice a tensor. The last block takes all that is left, so a wrong shape shows there."""
    if tensor is None:
        return None, []
    slices = [slice(0, None)] * tensor.dim()
    for axis, span, dim in splits:
        if -tensor.dim() <= dim < tensor.dim():
            group = max(tensor.shape[dim] // axis.size, 1) if axis.grouped else 1
            stop = span.stop * group if span.stop < axis.size else None
            slices[dim] = slice(span.start * group, stop)
    return tensor[tuple(slices)].contiguous(), [part.start for part in slices]
