"""The tilings that a rule may declare."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from probe_server.replay.schemas import Arguments


@dataclass(frozen=True)
class Axis:
    """An axis along which a span of the outputs needs only the same span of the arguments."""

    size: int
    # Its dimension in each tensor. An argument that broadcasts along it is left whole.
    arguments: Mapping[str, int]
    outputs: Mapping[int, int]
    # Whether a tensor may have several positions for each of the axis's, as query heads do.
    grouped: bool = False


@dataclass(frozen=True)
class Tiling:
    """One way to split a call. Its functions get one value for each of `axes`."""

    axes: Sequence[Axis]
    # The outputs that it is for, if another tiling is for the rest.
    outputs: Collection[int] | None = None
    # How many elements the reference holds inside, given the block's extents.
    inner: Callable[[Sequence[int]], int] = lambda extents: 0
    # A block's size, as a share of the largest untiled call. Small ones stay in the cache,
    # but large ones repeat less work on the arguments that blocks share.
    share: float = 1 / 8
    # Arguments to add before tiling, for what only the whole call shows.
    shared_arguments: Callable[[], Mapping[str, Any]] = dict
    # Arguments that tell the reference where its block lies.
    block_arguments: Callable[[Sequence[range]], Mapping[str, Any]] = lambda spans: {}
    # False if the server's own kernel, which is told nothing, would get a block wrong.
    kernel_can_run: bool = True
    # Puts an output's elements in an order in which they can be tiled, within the same shape.
    arranged: Mapping[int, Callable[[torch.Tensor], torch.Tensor]] = field(default_factory=dict)


# From the arguments and the outputs observed. Between them the tilings cover every judged output.
Tilings = Callable[[Arguments, list[Any]], Sequence[Tiling]]


def untiled(arguments: Arguments, observed: list[Any]) -> Sequence[Tiling]:
    return ()


def elementwise(arguments: Arguments, observed: list[Any]) -> Sequence[Tiling]:
    """Split every axis. An empty argument may be an `out=` that is resized, so it has no say."""
    try:
        shape = torch.broadcast_shapes(*(t.shape for t in arguments.tensors() if t.numel()))
    except RuntimeError:
        return ()
    return [along(shape, range(len(shape)), list(arguments), len(observed))]


def along(
    shape: Sequence[int], dims: Collection[int], names: Sequence[str], outputs: int
) -> Tiling:
    """Split `dims` of `shape`, which the outputs have, and to which the arguments broadcast."""
    ends = [dim - len(shape) for dim in dims]
    every = range(outputs)
    return Tiling([Axis(shape[d], dict.fromkeys(names, d), dict.fromkeys(every, d)) for d in ends])
