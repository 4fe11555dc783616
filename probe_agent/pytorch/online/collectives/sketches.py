"""Sketches of what enters and leaves a collective: a sample of the elements, and sums of all."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from probe_agent.pytorch import devices
from probe_agent.pytorch.online.collectives.checksums import (
    WIDTH,
    Later,
    Reader,
    as_bytes,
    weighted_sums,
)
from probe_agent.pytorch.online.downloads import launch
from probe_proto.collectives import Kind, Part, Sketch, peers_described, sample_positions
from probe_proto.formats import FORMATS
from probe_proto.torch_values import dtype_name

_LINEAR = ("sum", "avg", "premul_sum")
_BUCKETS = 1024
_SAMPLE = 256
_SAMPLE_WITHOUT_SUMS = 2048
_LEAST_SAMPLE, _LEAST_BUCKETS = 32, 4
# A larger group has smaller sketches, so that all its parts together stay small.
_RANKS_AT_FULL_SIZE = 64


def begin_sketches(
    reader: Reader, part: Part, tensors: Sequence[torch.Tensor], pieces: int
) -> Callable[[], list[Sketch]]:
    """Begin a sketch for each of the equal `pieces` of tensors that have one dtype.

    The tensors count as one, so that a sketch does not grow with their number.
    """
    flats = [reader.flat(tensor) for tensor in tensors]
    flats = [torch.view_as_real(flat) if flat.is_complex() else flat for flat in flats]
    lines = [flat.view(pieces, flat.numel() // pieces) for flat in flats]
    matrix = launch(partial(torch.cat, lines, 1)) if lines[1:] else lines[0]
    name, elements = dtype_name(tensors[0].dtype), matrix.shape[1]
    if not elements:
        return lambda: [Sketch(name, 0) for _ in range(pieces)]
    wide = _wide(matrix)
    is_linear = part.reduction in _LINEAR and matrix.dtype is not torch.bool
    wanted = _share(_SAMPLE if is_linear else _SAMPLE_WITHOUT_SUMS, part) if part.reduction else 0
    at = sample_positions(elements, max(wanted, _LEAST_SAMPLE), part.count)
    view = matrix[:, at.start : at.stop : at.step]
    arrays = [reader.fetch(lambda: view.to(wide, memory_format=torch.contiguous_format, copy=True))]
    # A sum of ours could set the overflow flag that the job's scaler reads.
    may_sum = matrix.is_cpu or not devices.saturates(reader.place.type)
    if is_linear and len(at) < elements and may_sum:
        arrays += _begin_sums(reader, matrix, wide, max(_share(_BUCKETS, part), _LEAST_BUCKETS))
    unit = FORMATS[dtype_name(wide)].unit if wide.is_floating_point else 0.0
    return partial(_finish, Sketch(name, elements, unit=unit), arrays)


def _wide(matrix: torch.Tensor) -> torch.dtype:
    if not matrix.is_floating_point():
        return torch.int64
    needs_double = matrix.element_size() > (2 if matrix.is_cpu else 4)  # An NPU has none.
    return torch.float64 if needs_double else torch.float32


def _share(full: int, part: Part) -> int:
    size = part.size
    sketches = peers_described(size) if part.kind == Kind.REDUCE_SCATTER else 1
    return full // sketches // -(-size // _RANKS_AT_FULL_SIZE)


def _begin_sums(
    reader: Reader, matrix: torch.Tensor, wide: torch.dtype, buckets: int
) -> list[Later]:
    """The device sums rows, and the host then sums the rows of each bucket."""
    width = min(-(-matrix.shape[1] // buckets), WIDTH)
    sums = reader.by_rows(matrix, width, lambda rows: weighted_sums(rows.to(wide)))
    arrays: list[Later] = [partial(_merge, sums, buckets, weighted_sums)]
    if wide.is_floating_point:
        norms = reader.by_rows(matrix, width, lambda rows: _norms(rows.to(wide)))
        arrays.append(partial(_merge, norms, buckets, _norms))
    return arrays


def _norms(rows: torch.Tensor) -> torch.Tensor:
    norms: torch.Tensor = torch.linalg.vector_norm(rows, dim=-1)
    return norms


def _merge(
    later: Later, buckets: int, reduce: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    rows = _widest(later())
    if (each := min(-(-rows.shape[1] // buckets), WIDTH)) == 1:
        return rows
    padded = torch.nn.functional.pad(rows, (0, -rows.shape[1] % each))
    return reduce(padded.unflatten(1, (-1, each)))


def _widest(host: torch.Tensor) -> torch.Tensor:
    return host.double() if host.is_floating_point() else host


def _finish(blank: Sketch, arrays: Sequence[Later]) -> list[Sketch]:
    by_piece = zip(*(map(as_bytes, _widest(later())) for later in arrays), strict=True)
    fields: Any = (dict(zip(("sample", "sums", "norms"), each, strict=False)) for each in by_piece)
    return [replace(blank, **each) for each in fields]
