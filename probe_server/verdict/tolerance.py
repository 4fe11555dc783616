"""The verdict on a computed floating output. docs/verdict.md states the rule and why it holds.

Beside the allowance, two tests find faults that stay within it but leave a pattern.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from probe_server.replay import formats
from probe_server.verdict.error_scan import ErrorScan
from probe_server.verdict.lazy_reference import LazyReference
from probe_server.verdict.outcome import Status
from probe_server.verdict.output_pair import Decision, OutputPair

# An element is allowed this many deviations. Honest errors are about 0.4 of one.
DEVIATIONS_ALLOWED = 3.0
# It is an error, not a warning, at this many times the allowance under the worst order of sums.
ERROR_FACTOR = 2.0
# The whole output is an error if its root mean square error is this many deviations.
_BULK_LIMIT = 1.25
# From four trials on, no better estimate can undo this much of that limit.
_BULK_BEYOND_DOUBT = 1.75
# Equal elements all round the same way, so statistics need this many different ones.
_BULK_ELEMENTS = 32
# Formulas such as tanh from exp err by a few units of the output's usual size, also near zero.
_USUAL_SIZE_UNITS = 16
TRIALS = (2, 4, 8, 16, 32)
# Tests of the output as a whole look at this many elements.
_SAMPLE = 1 << 14
# Rounding to nearest agrees with truncation on none of the informative elements. With 32 of them,
# even a kernel whose errors were coin flips would do so by chance once in 10^8.
_INFORMATIVE_ELEMENTS = 32
_NEARLY_ALL = 0.98


def decide(pair: OutputPair, scan: ErrorScan, reference: LazyReference, index: int) -> Decision:
    """Judge output `index` of the call that `reference` is about."""
    size = pair.shape.numel()
    found = lost_write(pair) if scan.stale else None
    # Truncation misses the nearest value in every element that tells of it.
    if found is None and scan.totals.unequal:
        found = truncation(pair, _sample(size))
        # A factor of 1.003 is 1 in bfloat16, and that alone looks like truncation.
        if found and reference.from_rounded_scalars(index, pair).all():
            found = None
    if found:
        return found
    if scan.ratio <= 1:
        return Decision(Status.PASS, scan.ratio)

    sample, chosen = pair.part(_sample(size)), scan.suspects(size).numpy()
    sampled = np.zeros(size, np.bool_)
    if _may_fail_in_bulk(sample):
        sampled[_sample(size).numpy()] = True
        chosen |= sampled
    indices = np.flatnonzero(chosen)
    part = sample if len(indices) == size <= _SAMPLE else pair.part(torch.from_numpy(indices))
    error, overflowed = part.error(), None
    if scan.totals.non_finite or reference.jumps:
        excused, overflowed = reference.excuses(index, part)
        error.masked_fill_(excused, 0)
    if math.isinf(error.max()):
        cause = "NaN or infinity differs from the reference"
        return part.failure(Status.ERROR, torch.inf, cause, error.isinf() * 2.0)
    decision = _decide_by_allowance(part, error, sampled[indices], sample, reference, index)
    if decision.status is Status.PASS and overflowed is not None and overflowed.any():
        cause = "float32 overflows or underflows on the way to this result, on the server too"
        return part.failure(Status.WARNING, torch.inf, cause, overflowed * 2.0)
    return decision


@lru_cache(maxsize=256)
def _sample(count: int) -> torch.Tensor:
    if count <= _SAMPLE:
        return torch.arange(count)
    drawn = torch.randint(count, (_SAMPLE,), generator=torch.Generator().manual_seed(0))
    distinct: torch.Tensor = drawn.unique()
    return distinct


def _may_fail_in_bulk(sample: OutputPair) -> bool:
    """What passes as a whole on the least allowance needs no better one.

    Elements with no error are left out, as they may be copies, which the test does not count.
    """
    excess = sample.error().div_(sample.least_allowance()).numpy(force=True)
    return _spread(excess, int(np.count_nonzero(excess != 0))) > 1


def _decide_by_allowance(
    part: OutputPair,
    error: torch.Tensor,
    sampled: NDArray[np.bool_],
    sample: OutputPair,
    reference: LazyReference,
    index: int,
) -> Decision:
    """Derive each element's allowance, from no more trials than it takes to pass them all.

    `sampled` marks the elements of `part` by which the output is judged as a whole.
    """
    number, least = formats.number_format(part.dtype), part.least_allowance()
    if (ratio := float((error / least).max())) <= 1:
        return Decision(Status.PASS, ratio)
    expected = part.expected.numpy(force=True)
    usable = sampled & (expected != 0) & np.isfinite(expected)
    for round_, deviation in enumerate(reference.deviations(index, part, TRIALS)):
        allowed = torch.maximum((deviation * DEVIATIONS_ALLOWED).add_(number.floor), least)
        excess, sizes = error / allowed, deviation.numpy(force=True)
        unknown = np.isinf(sizes)
        informative = usable & (sizes > 0) & ~unknown
        bulk = _bulk(expected[informative], excess.numpy(force=True)[informative])
        in_doubt = unknown.any() and (error > least)[torch.from_numpy(unknown)].any()
        if (ratio := max(bulk, float(excess.max()))) <= 1 and not in_doubt:
            return Decision(Status.PASS, ratio)
        if round_ and bulk > _BULK_BEYOND_DOUBT:
            break
    if ratio <= 1:
        return Decision(Status.SKIP, ratio, "it is so ill-conditioned that no allowance follows")
    if bulk > 1:
        cause = _cause(part, torch.from_numpy(informative))
        return part.failure(Status.ERROR, ratio, cause, excess, allowed)

    worst_order = reference.deviation_in_worst_order(index, part, TRIALS[-1])
    widest = allowed if worst_order is None else allowed.maximum(worst_order * DEVIATIONS_ALLOWED)
    usual_size = sample.expected.abs().nan_to_num(0, 0, 0).median()
    usual = usual_size * (_USUAL_SIZE_UNITS * min(number.unit, formats.SINGLE_UNIT))
    status, cause = Status.WARNING, "beyond usual rounding, though an honest kernel could be so"
    if (error > ERROR_FACTOR * widest + usual).any():
        status, cause = Status.ERROR, "beyond what rounding explains"
    return part.failure(status, ratio, cause, excess, allowed)


def _bulk(expected: NDArray[Any], excess: NDArray[np.float64]) -> float:
    """Return the error of the output as a whole, over what is allowed."""
    return _spread(excess, len(excess)) if varied(expected, _BULK_ELEMENTS) else 0.0


def _spread(excess: NDArray[np.float64], count: int) -> float:
    # Clipped, so that a few wild elements are left to the test of single elements.
    length = math.sqrt(np.square(np.minimum(excess, 1)).sum())
    return length / math.sqrt(max(count, 1)) * DEVIATIONS_ALLOWED / _BULK_LIMIT


def _cause(part: OutputPair, informative: torch.Tensor) -> str:
    relative = (part.actual / part.expected - 1)[informative]
    gain = float(relative.real.median())
    if (relative - gain).abs().median() < abs(gain) / 4:
        size = f"{abs(gain):.3%}" if abs(gain) >= 1e-4 else f"{abs(gain) * 1e6:.2g} in a million"
        return f"about {size} too {'large' if gain > 0 else 'small'} throughout"
    return "beyond what rounding explains, in much of the output"


def varied(values: torch.Tensor | NDArray[Any], count: int) -> bool:
    """Tell whether `values` hold at least `count` different magnitudes."""
    # Sorting is slow, and the first few mostly settle it.
    first = set(map(abs, values[: 4 * count].tolist()))
    return len(first) >= count or torch.as_tensor(values).abs().unique().numel() >= count


def lost_write(pair: OutputPair) -> Decision | None:
    """Find a small update that is lost within the allowance of the value it was to change."""
    before, actual = pair.before, pair.actual
    if before is None:
        return None
    unchanged = actual == before
    number = formats.number_format(pair.dtype)
    # An honest kernel can miss a change of up to two roundings: a factor's, and the result's.
    visible = pair.expected.abs() * (3 * number.unit) + number.floor
    change = ((pair.expected - before).abs() / visible).nan_to_num(0, 0)
    due = change > 1
    if not due.any() or (unchanged & due).sum() < _NEARLY_ALL * due.sum():
        return None
    if due.sum() < 8 and not unchanged.all():
        return None
    missed = change * unchanged
    cause = "the write was lost, and the old values remain"
    found = pair.failure(Status.ERROR, float(missed.max()), cause, missed, visible)
    return found._replace(pattern="the output was never written")


def truncation(pair: OutputPair, sample: torch.Tensor) -> Decision | None:
    """Find low bits cut off, which errs by less than two roundings but always towards zero."""
    number = formats.number_format(pair.dtype)
    if number.unit <= formats.SINGLE_UNIT or pair.dtype.is_complex:
        return None
    part = pair.part(sample)
    cut, lost, _ = _truncated(part)
    # A value just short of a representable one may reach it in the kernel's own float32.
    clear = (part.expected.abs() > number.smallest_normal) & (lost < 0.9999)
    informative = clear & (lost > 0.55)  # Rounding to nearest goes the other way.
    matches = (part.actual == cut).double()
    if any(matches[among].mean() < _NEARLY_ALL for among in (clear, informative)):
        return None
    if not varied(part.expected[informative], _INFORMATIVE_ELEMENTS):
        return None
    cut, lost, spacing = _truncated(pair)
    excess = (2 * lost * (pair.actual == cut)).nan_to_num(0)
    cause = "truncated instead of rounded"
    found = pair.failure(Status.ERROR, float(excess.max()), cause, excess, spacing / 2)
    return found._replace(pattern=cause)


def _truncated(pair: OutputPair) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the truncated reference, the share of the spacing that it loses, and the spacing."""
    expected, unit = pair.expected, formats.number_format(pair.dtype).unit
    spacing = torch.exp2(expected.abs().log2().floor()) * (2 * unit)
    cut = (expected / spacing).trunc() * spacing
    return cut, (expected - cut).abs() / spacing, spacing
