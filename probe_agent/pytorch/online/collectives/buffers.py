"""Tells whether a kernel uses memory that a collective in flight reads or writes."""

import re
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

import torch

from probe_agent.pytorch import compat
from probe_agent.pytorch.operators import Operator
from probe_proto.torch_values import gapless, tensors_in

_ONLY_THE_SHAPE = re.compile(r"aten\.(new_\w+|\w+_like)\.\w+")
_SOME_ELEMENTS = re.compile(r"index|gather|scatter|embedding|take|put|masked|narrow|slice|select")


class Overlap(IntEnum):
    NONE = 0
    POSSIBLE = 1
    CERTAIN = 2


class Buffer(NamedTuple):
    """The bytes of a storage that a tensor lies in."""

    storage: int
    start: int
    end: int
    is_whole: bool  # Whether every byte between the two is used.
    is_written: bool

    def overlap(self, other: "Buffer") -> Overlap:
        if self.storage != other.storage or not (self.is_written or other.is_written):
            return Overlap.NONE
        first, second = sorted((self, other))
        if second.start >= first.end:
            return Overlap.NONE
        if first.is_whole or first.start == second.start:
            return Overlap.CERTAIN
        return Overlap.POSSIBLE


def buffers_of(tensors: Iterable[torch.Tensor], is_written: bool) -> list[Buffer]:
    buffers = []
    for tensor in tensors:
        if compat.has_storage(tensor) and not tensor.is_nested and tensor.numel():
            shape, strides, size = tensor.shape, tensor.stride(), tensor.element_size()
            span = 1 + sum((each - 1) * step for each, step in zip(shape, strides, strict=True))
            start, storage = int(tensor.storage_offset()) * size, tensor.untyped_storage()._cdata
            is_whole = bool(gapless(shape, strides))
            buffers.append(Buffer(storage, start, start + span * size, is_whole, is_written))
    return buffers


def used_by(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Buffer]:
    buffers = []
    for key, value in (*enumerate(args), *kwargs.items()):
        is_written = key in operator.written
        if is_written or not _reads_only_the_shape(operator.name):
            buffers += buffers_of(tensors_in(value), is_written)
    return buffers


def worst_overlap(used: Sequence[Buffer], busy: Sequence[Buffer], operator: str = "") -> Overlap:
    found = max((one.overlap(other) for one in used for other in busy), default=Overlap.NONE)
    return min(found, Overlap.POSSIBLE) if found and _SOME_ELEMENTS.search(operator) else found


@cache
def _reads_only_the_shape(operator: str) -> bool:
    return bool(_ONLY_THE_SHAPE.fullmatch(operator))
