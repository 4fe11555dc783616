"""The verdict on a computed floating output. docs/verdict.md states the rule and why it holds."""

from typing import NamedTuple

import torch

from probe_server.replay import formats
from probe_server.verdict import patterns
from probe_server.verdict.comparison import Comparison, Decision
from probe_server.verdict.evidence import Evidence
from probe_server.verdict.outcome import Status

# An element is allowed this many deviations. Honest errors are about 0.4 of one.
_DEVIATIONS_ALLOWED = 3.0
# It is an error, not a warning, at this many times the allowance under the worst order of sums.
_ERROR_FACTOR = 2.0
# The whole output is an error if its root mean square error is this many deviations.
_BULK_LIMIT = 1.25
# From four trials on, no better estimate can undo this much of that limit.
_BULK_BEYOND_DOUBT = 1.75
# Equal elements all round the same way, so statistics need this many different ones.
_BULK_ELEMENTS = 32
# Formulas such as tanh from exp err by a few units of the output's usual size, also near zero.
_USUAL_SIZE_UNITS = 16
_TRIALS = (2, 4, 8, 16, 32)
# Tests of the output as a whole look at this many elements.
_SAMPLE = 1 << 14
_BLOCK = 1 << 16


class _Screening(NamedTuple):
    suspects: torch.Tensor  # The flat indices of the elements beyond the least allowance.
    ratio: float  # The largest error over that allowance, among the others.
    stale: bool  # Whether an element that should have changed has its old value.


def decide(comparison: Comparison, evidence: Evidence, index: int) -> Decision:
    """Judge output `index` of the call that `evidence` is about."""
    screening, sample = _screen(comparison), _sample(comparison.actual.numel())
    found = patterns.lost_write(comparison) if screening.stale else None
    if found is None and (found := patterns.truncation(comparison, sample)):
        # A factor of 1.003 is 1 in bfloat16, and that alone looks like truncation.
        found = None if evidence.from_rounded_scalars(index, comparison).all() else found
    if found:
        return found
    if not len(screening.suspects):
        return Decision(Status.PASS, screening.ratio)

    indices = torch.cat([sample, screening.suspects]).unique()
    part = comparison.part(indices)
    excused, overflowed = evidence.excuses(index, part)
    error = _error(part).masked_fill(excused, 0)
    if (unbounded := error.isinf()).any():
        cause = "NaN or infinity differs from the reference"
        return part.failure(Status.ERROR, torch.inf, cause, unbounded * 2.0)
    decision = _weigh(part, error, torch.isin(indices, sample), evidence, index)
    if decision.status is Status.PASS and overflowed.any():
        cause = "float32 overflows or underflows on the way to this result, on the server too"
        return part.failure(Status.WARNING, torch.inf, cause, overflowed * 2.0)
    return decision


def _sample(count: int) -> torch.Tensor:
    if count <= _SAMPLE:
        return torch.arange(count)
    drawn = torch.randint(count, (_SAMPLE,), generator=torch.Generator().manual_seed(0))
    distinct: torch.Tensor = drawn.unique()
    return distinct


def _least_allowance(comparison: Comparison) -> torch.Tensor:
    """Enough for most outputs: two roundings in 16 bits, or one library function in more."""
    number = formats.number_format(comparison.dtype)
    units = 2 if number.unit > formats.SINGLE_UNIT else 8
    return (
        comparison.expected.abs().nan_to_num_(0, 0, 0).mul_(units * number.unit).add_(number.floor)
    )


def _error(comparison: Comparison) -> torch.Tensor:
    actual, expected = comparison.actual, comparison.expected
    error = (actual - expected).abs()
    if error.sum().isfinite():
        return error
    if not actual.is_complex():  # Rounding may tip a value near the limit over it.
        largest = formats.number_format(comparison.dtype).largest
        overflowed = actual.isinf() & expected.isfinite() & (expected * actual.sign() > largest / 2)
        error = torch.where(overflowed, (largest - expected.abs()).clamp(min=0), error)
    return error.nan_to_num(torch.inf, torch.inf).masked_fill(comparison.right, 0)


def _screen(comparison: Comparison) -> _Screening:
    """The one pass over every element, in blocks that stay in the cache."""
    actual, expected, before = comparison.actual, comparison.expected, comparison.before
    before = before.reshape(-1) if before is not None and before.shape == actual.shape else None
    actual, expected = actual.reshape(-1), expected.reshape(-1)
    suspects, ratio, stale = [torch.zeros(0, dtype=torch.long)], 0.0, False
    for start in range(0, len(actual), _BLOCK):
        here = slice(start, start + _BLOCK)
        block = Comparison(actual[here], expected[here], comparison.dtype)
        excess = _error(block).div_(_least_allowance(block))
        if before is not None and not stale:
            stale = bool(((block.actual == before[here]) & (excess > 0.25)).any())
        if (peak := float(excess.max())) > 1:
            suspects.append((excess > 1).nonzero().flatten() + start)
        else:
            ratio = max(ratio, peak)
    return _Screening(torch.cat(suspects), ratio, stale)


def _weigh(
    part: Comparison, error: torch.Tensor, sampled: torch.Tensor, evidence: Evidence, index: int
) -> Decision:
    """Derive each element's allowance, from no more trials than it takes to acquit them all."""
    number, least = formats.number_format(part.dtype), _least_allowance(part)
    if (ratio := float((error / least).max())) <= 1:
        return Decision(Status.PASS, ratio)
    for round_, deviation in enumerate(evidence.deviations(index, part, _TRIALS)):
        allowed = torch.maximum(deviation * _DEVIATIONS_ALLOWED + number.floor, least)
        unknown = deviation.isinf()
        excess = error / allowed
        telling = sampled & (part.expected != 0) & part.expected.isfinite()
        telling &= (deviation > 0) & ~unknown
        bulk = _bulk(part.expected[telling], excess[telling])
        if (ratio := max(bulk, float(excess.max()))) <= 1 and not (error > least)[unknown].any():
            return Decision(Status.PASS, ratio)
        if round_ and bulk > _BULK_BEYOND_DOUBT:
            break
    if ratio <= 1:
        return Decision(Status.SKIP, ratio, "it is so ill-conditioned that no allowance follows")
    if bulk > 1:
        return part.failure(Status.ERROR, ratio, _cause(part, telling), excess, allowed)

    worst_order = evidence.deviation_in_worst_order(index, part, _TRIALS[-1])
    widest = allowed if worst_order is None else allowed.maximum(worst_order * _DEVIATIONS_ALLOWED)
    usual_size = part.expected[sampled].abs().nan_to_num(0, 0, 0).median()
    usual = usual_size * (_USUAL_SIZE_UNITS * min(number.unit, formats.SINGLE_UNIT))
    status, cause = Status.WARNING, "beyond usual rounding, though an honest kernel could be so"
    if (error > _ERROR_FACTOR * widest + usual).any():
        status, cause = Status.ERROR, "beyond what rounding explains"
    return part.failure(status, ratio, cause, excess, allowed)


def _bulk(expected: torch.Tensor, excess: torch.Tensor) -> float:
    """Return the error of the output as a whole, over what is allowed."""
    if not patterns.varied(expected, _BULK_ELEMENTS):
        return 0.0
    # Clipped, so that a few wild elements are left to the test of single elements.
    deviations = excess.clamp(max=1) * _DEVIATIONS_ALLOWED
    return float(deviations.square().mean().sqrt()) / _BULK_LIMIT


def _cause(part: Comparison, telling: torch.Tensor) -> str:
    relative = (part.actual / part.expected - 1)[telling]
    gain = float(relative.real.median())
    if (relative - gain).abs().median() < abs(gain) / 4:
        return f"about {abs(gain):.3%} too {'large' if gain > 0 else 'small'} throughout"
    return "beyond what rounding explains, in much of the output"
