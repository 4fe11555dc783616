"""The steps that quantisers share: the scales of rows and of blocks, and the values under them.

A kernel's quantised values are judged under the scales that it returned, so that an honest error in
a scale moves no tie. `with_returned` keeps those in a replay's arguments.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from probe_server.replay import codes
from probe_server.replay.codes import Code, Quantised
from probe_server.replay.scaled import ascend
from probe_server.replay.scaled.product import spread
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged
from probe_server.replay.tiling.plan import Axis, Tiling, Tilings


def with_returned(*scales: int) -> Callable[[Arguments, list[Any]], Arguments]:
    """Return a rule's `prepare`, which adds `returned`: the outputs at these positions."""

    def prepare(a: Arguments, observed: list[Any]) -> Arguments:
        returned = [_numbers(observed[at]) for at in scales if at < len(observed)]
        return a.mapped(ascend.numbered).replaced(returned=returned)

    return prepare


def _numbers(scale: Tensor | None) -> Tensor | None:
    return codes.E8M0.decode(scale) if scale is not None and scale.element_size() == 1 else scale


def followed(a: Arguments, place: int, own: Tensor) -> Tensor:
    """Return that of the scales in `a.returned`, shaped like the reference's own."""
    given = a.returned[place] if place < len(a.returned) else None
    return own if given is None or given.numel() != own.numel() else given.reshape(own.shape)


def by_rows(a: Arguments, x: Tensor, largest: float, place: int = 0) -> tuple[Tensor, Tensor]:
    """Return the values and the scales, for rows whose greatest magnitude is to be `largest`."""
    scale = x.abs().amax(-1) / largest
    return x / followed(a, place, scale)[..., None], scale


def block_maxima(x: Tensor, dim: int, block: int) -> Tensor:
    """Return the greatest magnitude in each `block` positions along `dim`, or in those left."""
    sizes = torch.nn.functional.pad(x.abs().movedim(dim, -1), (0, -x.shape[dim] % block))
    return torch.unflatten(sizes, -1, (-1, block)).amax(-1).movedim(-1, dim)


class Mx:
    """A choice of the power of two that is a block's scale, by one of CANN's algorithms.

    The first takes the exponent of the greatest magnitude, less that of the code's largest number.
    The others take the least scale under which that magnitude fits.
    """

    def __init__(
        self,
        code: Code,
        algorithm: int | None = 0,
        largest: float | None = 0,
        rounding: str = "rint",
    ) -> None:
        if algorithm not in (None, 0, 1, 2) or "float" not in code.name or code is codes.HIFLOAT8:
            raise NotJudged("the reference does not know its way to choose a block's scale")
        fits = algorithm == (2 if code.bits == 4 else 1)
        top = 2.0 ** (int(code.largest).bit_length() - 1)
        self._divisor = (code.bits == 4 and largest) or code.largest if fits else top
        self.values = Quantised(code, rounding)
        self.scales = Quantised(codes.E8M0, "ceil" if fits else "floor")

    def unrounded(self, maxima: Tensor) -> Tensor:
        return maxima / self._divisor

    def along(
        self, a: Arguments, x: Tensor, maxima: Tensor, dim: int, block: int, place: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Return the values and the scales, given the `maxima` of the blocks along `dim`."""
        dim, scales = dim % x.dim(), self.unrounded(maxima)
        scales = paired(scales, dim)
        used = self.rounded(a, place, scales).movedim(-1, dim + 1).flatten(dim, dim + 1)
        return x / spread(used, dim, x.shape[dim], block), scales

    def rounded(self, a: Arguments, place: int, scales: Tensor) -> Tensor:
        used = followed(a, place, scales)
        return self.scales.nearest(scales.double()).to(scales) if used is scales else used


def paired(scales: Tensor, dim: int) -> Tensor:
    """Put the scales of each two blocks along `dim` side by side, in a last dimension."""
    padding = [0, 0] * (scales.dim() - 1 - dim) + [0, scales.shape[dim] % 2]
    even = torch.nn.functional.pad(scales, padding, value=torch.nan)
    return torch.unflatten(even, dim, (-1, 2)).movedim(dim + 1, -1)


def in_rows(names: str, together: Callable[[Arguments], int] = lambda a: 1) -> Tilings:
    """Split the first dimension of the arguments `names`, and of every output that has one.

    `together` says how many rows share a scale, or 0 if the call cannot be split.
    """

    def tilings(a: Arguments, observed: list[Any]) -> Sequence[Tiling]:
        x = a[names.split()[0]]
        if x.dim() < 2 or not (rows := together(a)) or len(x) % rows:
            return ()
        outputs = {at: 0 for at, y in enumerate(observed) if y is not None and y.dim() and len(y)}
        axis = Axis(len(x) // rows, dict.fromkeys(names.split(), 0), outputs, grouped=True)
        return [Tiling([axis])]

    return tilings
