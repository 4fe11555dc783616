"""FSDP2's copies into and out of the buffers of its collectives, on any device."""

from typing import Any

import torch
from torch import Tensor

from probe_server.replay.rule import OperatorSpec, Rule, always, takes
from probe_server.replay.schemas import Arguments


def _own_shard(a: Arguments, buffer: Tensor) -> Tensor:
    return buffer.narrow(0, a.rank * a.all_gather_input_numel, a.all_gather_input_numel)


def _buffer_dtype(a: Arguments) -> Any:
    """In older releases the operator allocates the buffer itself."""
    return a.dtype if a.all_gather_output is None else a.all_gather_output.dtype


def _all_gather_copy_in(a: Arguments) -> tuple[Tensor, Tensor]:
    shard = torch.cat([tensor.flatten() for tensor in a.all_gather_inputs])
    ranks = a.world_size or a.all_gather_output.numel() // max(shard.numel(), 1)
    return shard, shard.repeat(ranks)


def _written(a: Arguments, outputs: list[Any]) -> list[Any]:
    """The other ranks' shards hold old memory until the all-gather has run."""
    shard, buffer = outputs
    return [shard, _own_shard(a, buffer)]


def _split_with_sizes_copy(a: Arguments) -> None:
    parts = a.all_gather_output.split(a.all_gather_input_split_sizes, a.dim)
    for out, part in zip(a.out, parts, strict=True):
        out.copy_(part)


def _chunk_cat(a: Arguments) -> None:
    """Each tensor is padded with zeros until it divides into the chunks."""
    chunked = []
    for tensor in a["tensors"]:
        dim = a.dim % tensor.dim()
        lead, size, rest = tensor.shape[:dim], tensor.shape[dim], tensor.shape[dim + 1 :]
        padded = torch.cat([tensor, tensor.new_zeros(*lead, -size % a.num_chunks, *rest)], dim)
        chunked.append(padded.flatten(dim).unflatten(dim, (a.num_chunks, -1)))
    a.out.copy_(torch.cat(chunked, -1))


def _copy(a: Arguments) -> None:
    a.tensor.copy_(a.data)


def _writing(parameters: dict[str, Any], reference: Any) -> OperatorSpec:
    return OperatorSpec(parameters, None, Rule(reference=reference, exact=always))


_COPY_IN = takes(
    "all_gather_inputs inp_split_sizes all_gather_input_numel rank",
    all_gather_output=None,
    world_size=None,
    dtype=None,
    device=None,
    group_name=None,
    allocate_memory_from_process_group=False,
)

SPECS = {
    "fsdp.all_gather_copy_in": OperatorSpec(
        _COPY_IN,
        (_buffer_dtype, _buffer_dtype),
        Rule(
            reference=_all_gather_copy_in,
            exact=always,
            invariant=_written,
            scratch=("all_gather_output",),
        ),
    ),
    "fsdp.split_with_sizes_copy": _writing(
        takes("all_gather_output all_gather_input_split_sizes out", dim=0), _split_with_sizes_copy
    ),
    "fsdp.chunk_cat": _writing(takes("tensors dim num_chunks out"), _chunk_cat),
    "fsdp.copy_": _writing(takes("tensor data"), _copy),
}
