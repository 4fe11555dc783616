"""The orders in which PyTorch's kernels keep a packed int4 weight, by PyTorch's int4mm sources.

Each function rearranges the groups of 4 bits, from the order of memory to [columns, terms] or back.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from probe_server.replay import codes


class CpuLayout(NamedTuple):
    """Each block of columns lies term by term. A last, shorter block is never `in_halves`."""

    block: int
    in_halves: bool  # Whether a byte holds columns half a block apart, and not neighbours.

    def unpack(self, stored: Tensor) -> Tensor:
        blocks = codes.nibbles(stored).split(self.block)
        return torch.cat([self._columns(block) for block in blocks])

    def pack(self, weight: Tensor) -> Tensor:
        blocks = [block.T for block in weight.to(torch.uint8).split(self.block)]
        order = [b.unflatten(1, (2, -1)).mT if self._is_halved(b) else b for b in blocks]
        return codes.packed(torch.cat([block.flatten() for block in order])).view(len(weight), -1)

    def _columns(self, block: Tensor) -> Tensor:
        by_term = block.view(-1, len(block))
        if self._is_halved(by_term):
            by_term = by_term.unflatten(1, (-1, 2)).mT.flatten(1)
        return by_term.T

    def _is_halved(self, by_term: Tensor) -> bool:
        return self.in_halves and by_term.shape[1] == self.block


# A block is four of the CPU's vectors.
_VECTORISED = {"AVX512": CpuLayout(64, True), "AVX2": CpuLayout(32, True)}
_PLAIN = [CpuLayout(32, False), CpuLayout(16, False), CpuLayout(64, False)]


def on_cpu(capability: str) -> list[CpuLayout]:
    """Return the layouts that a job's CPU may have. An older agent does not name its capability."""
    if capability in _VECTORISED:
        return [_VECTORISED[capability]]
    return _PLAIN if capability else [*_VECTORISED.values(), *_PLAIN]


class TensorCoreLayout(NamedTuple):
    """[tiles of columns, stretches of terms, lanes, pairs of tiles of 16 terms], in int32.

    A lane has four terms of each tile. The lower half of an int32 has the even terms.
    """

    is_amd: bool

    def unpack(self, stored: Tensor) -> Tensor:
        columns, stretches, _, pairs = stored.shape
        sizes = self._sizes(stretches, pairs)
        split = codes.nibbles(stored).view(-1, *(sizes[name] for name in self._in_memory))
        return torch.einsum(f"t{self._in_memory}->t{self._logical}", split).reshape(8 * columns, -1)

    def pack(self, weight: Tensor, inner_tiles: int) -> Tensor:
        stretches, pairs = weight.shape[1] // (16 * inner_tiles), inner_tiles // 2
        sizes = self._sizes(stretches, pairs)
        split = weight.view(-1, *(sizes[name] for name in self._logical))
        ordered = torch.einsum(f"t{self._logical}->t{self._in_memory}", split)
        return codes.packed(ordered.flatten()).view(torch.int32).view(-1, stretches, 32, pairs)

    def _sizes(self, stretches: int, pairs: int) -> dict[str, int]:
        """The column, stretch, pair, tile of the pair, byte of the lane, lane, and odd term."""
        return dict(
            zip("csphblo", (16 if self.is_amd else 8, stretches, pairs, 2, 2, 4, 2), strict=True)
        )

    @property
    def _in_memory(self) -> str:
        return "slcpohb" if self.is_amd else "sclpohb"

    @property
    def _logical(self) -> str:
        return "csphlbo" if self.is_amd else "csphblo"


ON_GPU = [TensorCoreLayout(is_amd=False), TensorCoreLayout(is_amd=True)]
