"""How far an honest sum may be from the true one, whatever order it is taken in.

Each figure is a deviation: the size that the error would have if every rounding erred by a whole
unit. Real roundings err by about 0.4 of one. docs/verdict.md gives the reasoning.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from probe_proto.call import leaves
from probe_proto.formats import FLOAT16, SHORTENED
from probe_server.replay import formats
from probe_server.replay.rule import Sum
from probe_server.replay.schemas import Arguments

# Below this length the worst case is small enough to allow outright.
_SHORT_SUM = 64
# No kernel adds more terms than this in one chain. One that did would lose whole per cents.
LONGEST_CHAIN = 2**20
# Matrix units add in blocks, so the drift of equal terms stops growing.
_LONGEST_DRIFT = 2**14
# Partial sums of ordered data can be sqrt(n)/2 times those of shuffled data.
_MOST_ORDERED = 16.0
# So few terms may be added in the working precision, as a chain of `add` calls would.
_FEW_TERMS = 8
# And so few, where they are scattered into the output one at a time.
_FEW_SCATTERED = 32
_COEFFICIENTS = ("alpha", "beta")

# NumPy's calls cost a fraction of torch's, which matters to the many small outputs.
Array = NDArray[Any]


@dataclass(frozen=True)
class Arithmetic:
    """The precisions that an honest kernel may use for one call."""

    working_dtype: torch.dtype
    flags: Mapping[str, str]
    ordered: bool = False  # Whether to assume the least favourable order of terms.

    @property
    def working(self) -> float:
        return formats.number_format(self.working_dtype).unit

    @property
    def accumulator(self) -> float:
        """Sums must be kept in float32 or better. A float64 replay errs as much as the device."""
        return formats.SINGLE_UNIT if self.working >= formats.SINGLE_UNIT else 2 * self.working


def of_reduction(terms: torch.Tensor, arithmetic: Arithmetic) -> torch.Tensor:
    """Return the deviation of `terms.sum(-1)`."""
    if terms.is_complex():
        return of_reduction(terms.real, arithmetic) + of_reduction(terms.imag, arithmetic)
    length, unit = terms.shape[-1], arithmetic.accumulator
    if length > _SHORT_SUM and unit >= formats.SINGLE_UNIT:
        return of_chains(terms.split(LONGEST_CHAIN, dim=-1), unit)
    terms = terms.nan_to_num(0, 0, 0)
    partial_sum = torch.hypot(terms.square().sum(-1).sqrt(), terms.sum(-1))
    deviation = terms.abs().sum(-1) * (unit * max(math.sqrt(length), min(length / 4, 16)))
    chained = max(length - 2, 0) if length <= _FEW_TERMS else 0
    return deviation + partial_sum * (arithmetic.working * math.sqrt(chained / 2))


def of_chains(chains: Iterable[torch.Tensor], unit: float) -> torch.Tensor:
    """Return the deviation of a long float32 sum, whose terms come `LONGEST_CHAIN` at a time."""
    length, parts = 0, []
    for chain in chains:
        terms, length = chain.nan_to_num(0, 0, 0), length + chain.shape[-1]
        drift = torch.maximum(_drift(terms), _drift(terms.flip(-1)))
        parts.append(torch.stack([terms.square().sum(-1), terms.sum(-1), drift]))
    squares, total, drift = torch.stack(parts).sum(0).unbind()
    return torch.hypot(squares.sqrt(), total) * (unit * math.sqrt(length)) + drift


def _drift(terms: torch.Tensor) -> torch.Tensor:
    """Take the sum term by term in float32, and return the worst error on the way.

    That catches what statistics do not: equal terms, sorted terms, and small ones lost behind a
    large one.
    """
    exact = terms.detach().numpy()
    with np.errstate(all="ignore"):
        error = np.abs(np.cumsum(exact, axis=-1, dtype=np.float32) - np.cumsum(exact, axis=-1))
    return torch.from_numpy(error).nan_to_num_(0, 0).amax(-1)


@dataclass(frozen=True)
class Terms:
    """The terms that a linear operator added up. All tensors broadcast to the result's shape."""

    result: torch.Tensor
    squares: torch.Tensor
    length: torch.Tensor
    from_coordinates: torch.Tensor | None
    kind: Sum
    arithmetic: Arithmetic

    def deviation(self, indices: torch.Tensor | None = None, rounding: float = 0) -> torch.Tensor:
        """Return the deviation of the elements at flat `indices`, or of all.

        `rounding` is the unit to which the sums are then rounded.
        """

        def picked(values: torch.Tensor) -> Array:
            sizes = formats.converted(values).numpy(force=True)
            if indices is not None and sizes.ndim:
                sizes = np.broadcast_to(sizes, self.result.shape).reshape(-1).take(indices.numpy())
            return np.atleast_1d(np.abs(sizes, dtype=None if values.is_complex() else np.float64))

        with np.errstate(all="ignore"):
            size, norm = _finite(picked(self.result)), np.sqrt(picked(self.squares))
            length = np.maximum(picked(self.length), 1)
            deviation = _accumulated(size, norm, length, self.kind, self.arithmetic)
            if self.from_coordinates is not None:
                deviation += picked(self.from_coordinates)
            if rounding:
                deviation = _hypot(deviation, size * rounding, self.arithmetic)
        return torch.from_numpy(deviation.reshape(self.result.shape if indices is None else -1))


def of_linear(
    run: Any, arguments: Arguments, results: list[Any], kind: Sum, arithmetic: Arithmetic
) -> list[Terms | None]:
    """Return the terms of each of `results`, which `run(arguments)` gave.

    The operator is linear in each floating input, so running it on their squares gives the sum of
    the squared terms.
    """

    def on(change: Any, coefficient: Any) -> list[Any]:
        scalars = {key: coefficient(arguments[key]) for key in _COEFFICIENTS if key in arguments}
        return list(leaves(run(arguments.mapped_floats(change).replaced(**scalars))))

    # A factor that is cut to one of float16's subnormals errs as much as its smallest normal.
    least = FLOAT16.smallest_normal if arithmetic.flags.get(f"{kind.unit}_fp32") == "fp16" else 0.0

    def squared(tensor: torch.Tensor) -> torch.Tensor:
        size = tensor.abs() if least or tensor.is_complex() else tensor
        size = size.clamp(min=least) * (tensor != 0) if least else size
        return size.square().nan_to_num_(0, 0, 0).to(tensor.dtype)

    squares = on(squared, lambda c: abs(c) ** 2)
    lengths: list[Any]
    if kind.length:
        lengths = [torch.as_tensor(kind.length(arguments), dtype=torch.float64)] * len(results)
    else:
        lengths = on(lambda t: (t != 0).to(t.dtype), lambda c: 1)
    found: list[Terms | None] = []
    for result, square, length in zip(results, squares, lengths, strict=True):
        if not formats.holds_fractions(result):
            found.append(None)
            continue
        coordinates = None
        if kind.interpolates and result.numel():
            coordinates = _from_coordinates(arguments.tensors()[0], result, arithmetic)
        found.append(Terms(result, square, length, coordinates, kind, arithmetic))
    return found


def _accumulated(
    size: Array, norm: Array, length: Array, kind: Sum, arithmetic: Arithmetic
) -> Array:
    """`size` is the magnitude of the sum, and `norm` the root of the sum of the squared terms."""
    unit, roundings = arithmetic.accumulator, kind.term_roundings
    dtype = str(arithmetic.working_dtype).removeprefix("torch.")
    if kind.unit == "matmul" and arithmetic.flags.get(f"{dtype}_accumulation") == "true":
        unit = arithmetic.working
    if kind.unit == "matmul" and arithmetic.flags.get(f"{dtype}_partial_sums") == "true":
        roundings += 4
    root = np.sqrt(length)
    wandering = norm * (root / 2).clip(1, _MOST_ORDERED) if arithmetic.ordered else norm
    deviation = _hypot(wandering, size, arithmetic)
    deviation *= 2 * unit * root
    # Equal terms all round the same way. `alike` is 1 for those, and near 0 for mixed signs.
    alike = np.minimum(_finite(size / (norm * root)), 1)
    alike *= alike
    alike *= alike
    alike *= size
    alike *= np.minimum(length, _LONGEST_DRIFT) * (unit / 8)
    deviation += alike
    floor = formats.number_format(arithmetic.working_dtype).floor
    deviation += norm * (arithmetic.working * roundings**0.5)
    deviation += np.minimum(root, 4) * (floor / 2 * roundings**0.5)
    if kind.unit != "matmul":
        few = _FEW_TERMS if kind.unit else _FEW_SCATTERED
        partial_sums = np.sqrt(np.maximum(length - 2, 0)) * (length <= few)
        deviation += (np.maximum(norm, size) * arithmetic.working + floor) * partial_sums
    shortened = SHORTENED.get(arithmetic.flags.get(f"{kind.unit}_fp32", ""))
    if shortened and arithmetic.working == formats.SINGLE_UNIT:
        deviation += (norm + size) * (2 * shortened.unit)  # Some hardware truncates.
    return deviation


def _hypot(first: Array, second: Array, arithmetic: Arithmetic) -> Array:
    """The plain formula is many times faster, and cannot overflow on what float32 holds."""
    total: Array = first * first + second * second
    if arithmetic.working < formats.SINGLE_UNIT or not total.max(initial=0) < math.inf:
        return np.hypot(first, second, out=total)
    return np.sqrt(total, out=total)


def _finite(values: Array) -> Array:
    """Put zeros in place of NaNs and infinities."""
    torch.from_numpy(values).nan_to_num_(0, 0, 0)
    return values


def _from_coordinates(source: torch.Tensor, result: torch.Tensor, arithmetic: Arithmetic) -> Any:
    """A coordinate that is off by its rounding shifts weight between neighbouring samples."""
    extent = max(*source.shape[2:], *result.shape[2:])
    gathered = max(source.numel() / result.numel(), 1.0)
    peak = source.abs().nan_to_num(0, 0, 0).flatten(2).amax(-1)
    return peak.reshape(*peak.shape, *[1] * (result.dim() - 2)) * (
        2 * arithmetic.accumulator * extent * gathered
    )
