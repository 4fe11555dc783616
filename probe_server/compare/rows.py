"""A row for each element of a pair of entries, with the distance between the two sides.

Elements and statistics give the same figures. Statistics give lower bounds: no maximum, mean or
norm can move further than the elements did.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Literal, NamedTuple

from probe_proto.formats import FLOAT32, FLOAT64, FORMATS
from probe_server.dumps.dump import Dump, Entry
from probe_server.dumps.elements import BadEntry, Element, TensorRecord, walk
from probe_server.dumps.tensor_files import load_tensor
from probe_server.verdict.outcome import Status

if TYPE_CHECKING:
    import torch

# In unit roundoffs: one in the narrow formats. The wide ones also round every term of a sum.
_UNITS = {FLOAT32: 64, FLOAT64: 8192}
_ROUNDOFFS = {
    name: f.unit * _UNITS.get(f, 1) for name, f in FORMATS.items() if "float8" not in name
}
FLOAT32_ROUNDOFF = _ROUNDOFFS["float32"]
_FLOAT8_ROUNDOFF = FORMATS["float8_e5m2"].unit
# Masks are written as -10000, as the dtype's lowest number, or as minus infinity.
MASK, _LOWEST = -9e3, -6e4
_BLOCK = 1 << 20
_COUNTS = ("nan", "posinf", "neginf", "nonzero")

Mode = Literal["statistics", "tensor", "md5"]  # What two dumps are compared by.


class Distance(NamedTuple):
    """How far two tensors are apart, and how large they are."""

    rms: float  # Of the difference. Infinite if NaNs or infinities do not match.
    peak: float
    scale: float  # The relative difference of the norms.
    size: float  # The RMS of the larger side.
    top: float  # The largest magnitude, leaving out a mask.
    slack: float = 0.0  # How far the dump's own figures may be off, relatively.
    # Cosine, Euclidean distance, largest error, largest relative error, and the two shares.
    cells: tuple[float, ...] = ()

    @property
    def same(self) -> bool:
        return not (self.rms or self.peak)


class RowOutcome(Enum):
    """What a row shows of the two runs."""

    AGREES = "agrees"
    DIVERGES = "parts"  # The difference begins here.
    INHERITS = "inherits"
    TIE = "tie"  # Rounding may have turned a choice, which then changes everything after it.
    REMARK = "remark"  # The values agree, but not all that is said about them.
    UNPAIRED = "unpaired"
    UNJUDGED = "unjudged"
    UNINITIALIZED = "uninitialized"
    TOO_NOISY = "drowned"  # Rounding can explain it, but so large a difference could hide a fault.
    DAMAGED = "damaged"

    @property
    def status(self) -> Status:
        if self in (RowOutcome.INHERITS, RowOutcome.TIE, RowOutcome.REMARK, RowOutcome.UNPAIRED):
            return Status.WARNING
        if self is RowOutcome.AGREES:
            return Status.PASS
        return Status.ERROR if self is RowOutcome.DIVERGES else Status.SKIP


class Side(NamedTuple):
    """One run's half of a row."""

    name: str
    role: str  # `input`, `parameter` or `output`.
    value: Element


@dataclass(slots=True)
class RowPair:
    """One argument, parameter or output of a call in the two runs. Either may lack it."""

    target: Side | None
    bench: Side | None
    distance: Distance | None = None
    damage: str = ""  # Why its tensor files could not be used.
    outcome: RowOutcome | None = None
    message: str = ""
    across_frameworks: bool = False  # Whether the two are different implementations of the model.

    @property
    def side(self) -> Side:
        side = self.target or self.bench
        assert side is not None
        return side

    @property
    def records(self) -> tuple[TensorRecord, TensorRecord] | None:
        one, other = self.target and self.target.value, self.bench and self.bench.value
        both = isinstance(one, TensorRecord) and isinstance(other, TensorRecord)
        return (one, other) if both else None  # type: ignore[return-value]

    @property
    def roundoff(self) -> float:
        """That of the coarser side, or 0 unless the row holds floating tensors."""
        return unit_roundoff(*records) if (records := self.records) else 0.0

    @property
    def shapes_agree(self) -> bool:
        assert self.records
        one, other = (plain_shape(r) if self.across_frameworks else r.shape for r in self.records)
        return one == other

    def settle(self, outcome: RowOutcome, message: str = "") -> None:
        self.outcome, self.message = outcome, message


def plain_shape(record: TensorRecord) -> tuple[int, ...]:
    """Return the shape without axes of one element, which frameworks keep in different places."""
    return tuple(size for size in record.shape if size != 1)


def sides(name: str, entry: Entry) -> Iterator[tuple[str, Side]]:
    """Yield each element under msprobe's name, after what that name adds to the entry's."""
    gradients = ".parameters_grad" in name
    parts: list[tuple[str, str, Element]] = [
        ("input", ".input", entry.args or []),
        ("input", ".input", entry.kwargs),
    ]
    for key, value in entry.parameters.items():
        if gradients:
            only = value[0] if isinstance(value, list) and len(value) == 1 else value
            parts.append(("output", f".{key}", only))
        else:
            parts.append(("parameter", f".parameters.{key}", value))
    parts.append(("output", ".output", entry.output or []))
    for role, prefix, part in parts:
        for suffix, value in walk(part, prefix):
            yield suffix, Side(name + suffix, role, value)


def measure(row: RowPair, target: Dump, bench: Dump, by_elements: bool) -> None:
    if (records := row.records) is None or not row.shapes_agree:
        return
    one, other = records
    if by_elements and one.size and (one.file or other.file):
        try:
            loaded = load_tensor(target.tensor_folder, one), load_tensor(bench.tensor_folder, other)
            row.distance = _element_distance(*loaded, any_mask=row.across_frameworks)
            return
        except BadEntry as problem:
            row.damage = str(problem)
        except (RuntimeError, TypeError):
            row.damage = f"PyTorch cannot compute with {one.dtype} and {other.dtype}"
    row.distance = statistics_distance(one, other, not (target.is_ours and bench.is_ours))


def unit_roundoff(*records: TensorRecord) -> float:
    """Return the relative rounding of the coarsest floating dtype, or 0 if none is floating."""
    names = [record.plain_dtype for record in records]
    return max(_ROUNDOFFS.get(n, _FLOAT8_ROUNDOFF if "float" in n else 0.0) for n in names)


def statistics_distance(one: TensorRecord, other: TensorRecord, coarse: bool) -> Distance | None:
    """Return a lower bound, if there are figures. `coarse` is for msprobe's sums in the dtype."""
    if not one.size:
        return Distance(0.0, 0.0, 0.0, 0.0, 0.0)
    if one.max is None or one.min is None or other.max is None or other.min is None:
        return None
    counts = [[record.fields.get(key, 0) for key in _COUNTS] for record in (one, other)]
    masked = max(one.min, other.min) <= _LOWEST and math.isinf(min(one.min, other.min))
    miscounted = not coarse and counts[0] != counts[1] and not masked
    if not (roundoff := unit_roundoff(one, other)):
        # Up to 1.2.1 integers went through float32, and then have a mean too.
        pairs = (one.max, other.max), (one.min, other.min), (one.mean, other.mean)
        gap = max(_integer_gap(a, b, at == 2) for at, (a, b) in enumerate(pairs))
        return Distance(gap or float(miscounted), gap, 0.0, 1.0, 1.0)
    highs, lows = (one.max, other.max), (one.min, other.min)
    if miscounted or _kinds_differ(*highs) or (_kinds_differ(*lows) and not masked):
        return Distance(math.inf, math.inf, math.inf, 1.0, 1.0)
    ends = [_finite(*highs) or _finite(one.finite_max, other.finite_max)]
    ends.append(None if masked else _finite(*lows) or _finite(one.finite_min, other.finite_min))
    if ends[0] and ends[1] and max(ends[1]) < min(MASK, -1000 * abs(ends[0][0])):
        ends[1], masked = None, True
    top = max((abs(value) for end in ends if end for value in end), default=0.0)
    peak = max((abs(end[0] - end[1]) for end in ends if end), default=0.0)
    rms, scale, size, root = 0.0, 0.0, top, math.sqrt(one.size)
    norms = _finite(one.norm, other.norm)
    if not masked and norms and min(norms) >= top / 2 > 0:  # A sum of squares can underflow.
        size, scale = max(norms) / root, abs(norms[0] - norms[1]) / max(norms)
        rms = scale * size
    if not masked and (means := _finite(one.mean, other.mean)):
        rms = max(rms, abs(means[0] - means[1]))
    # A long sum in float32 loses its small terms, the more the longer it is.
    slack = (2 * max(roundoff, FLOAT32_ROUNDOFF) if coarse else 0.0) + one.size * 2.0**-33
    if roundoff < FLOAT32_ROUNDOFF and not coarse:
        slack = 0.0
    return Distance(max(rms, peak / root), peak, scale, size, top, slack)


def _element_distance(one: torch.Tensor, other: torch.Tensor, any_mask: bool = False) -> Distance:
    """Measure two tensors. `any_mask` is for two implementations, which write masks differently."""
    import torch

    if one.is_complex() or other.is_complex():
        one, other = (torch.view_as_real(side.to(torch.complex128)) for side in (one, other))
    exact = not (one.is_floating_point() or other.is_floating_point())
    sums, peaks = torch.zeros(6, dtype=torch.float64), torch.zeros(3, dtype=torch.float64)
    broken, count = False, one.numel()
    for start in range(0, count, _BLOCK):
        x, y = (side.reshape(-1)[start : start + _BLOCK] for side in (one, other))
        a, b = x.double(), y.double()
        size = torch.maximum(a.abs(), b.abs())
        if not exact and not size.max() < -MASK:
            alike = (a.isnan() & b.isnan()) | ((a == b) & (a.isinf() | (a < MASK)))
            deepest = _LOWEST if torch.float16 in (one.dtype, other.dtype) else -1e30
            deepest = MASK if any_mask else deepest
            alike |= (a < deepest) & (b < deepest)
            broken = broken or bool((~size.isfinite() & ~alike).any())
            a, b, size = (side.masked_fill(alike | ~size.isfinite(), 0) for side in (a, b, size))
        error = (a - b).abs()
        if exact:  # float64 does not tell large integers apart.
            error = torch.maximum(error, (x != y).double())
        relative = error / (b.abs() + (b == 0) * 2.0**-52)
        shares = [(relative < limit).sum() for limit in (1e-3, 5e-3)]
        sums += torch.stack([a @ b, a @ a, b @ b, error @ error, *shares])
        peaks = torch.maximum(peaks, torch.stack([error.max(), relative.max(), size.max()]))
    product, *squares, thousandth, five_thousandths = sums.tolist()
    first, second, apart = map(math.sqrt, squares)
    peak, relative_peak, top = peaks.tolist()
    cosine = min(1.0, product / first / second) if first and second else float(first == second)
    shares_of_all = [thousandth / count, five_thousandths / count] if count else [1.0, 1.0]
    if broken:
        cells = (math.nan, math.inf, math.inf, math.inf, *shares_of_all)
        return Distance(math.inf, math.inf, math.inf, 1.0, 1.0, cells=cells)
    cells = (cosine, apart, peak, relative_peak, *shares_of_all)
    root, norm = math.sqrt(count or 1), max(first, second)
    if not 0 < norm < math.inf:  # The squares of float64 can leave its range.
        return Distance(peak / root, peak, 0.0, top, top, cells=cells)
    return Distance(apart / root, peak, abs(first - second) / norm, norm / root, top, cells=cells)


def _finite(one: float | None, other: float | None) -> tuple[float, float] | None:
    if one is None or other is None or not (math.isfinite(one) and math.isfinite(other)):
        return None
    return one, other


def _kinds_differ(one: float, other: float) -> bool:
    return not (_finite(one, other) or one == other or (math.isnan(one) and math.isnan(other)))


def _integer_gap(one: float | None, other: float | None, summed: bool) -> float:
    if not (pair := _finite(one, other)):
        return 0.0
    rounded = isinstance(one, float) or isinstance(other, float)
    tolerance = FLOAT32_ROUNDOFF if summed else 2 * FLOAT32.unit * rounded
    gap = abs(pair[0] - pair[1])
    return float(gap) if gap > tolerance * abs(pair[1]) else 0.0
