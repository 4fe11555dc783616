"""The verdict on a computed floating output. docs/verdict.md states the rule and why it holds."""

from collections.abc import Iterator
from typing import Protocol

import torch

from probe_server.replay import formats
from probe_server.verdict import patterns
from probe_server.verdict.comparison import Comparison, Decision
from probe_server.verdict.outcome import Status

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
_TRIALS = (2, 4, 8, 16, 32)


class Evidence(Protocol):
    """What can be found out about a call on demand, at a cost."""

    def deviations(self, trials: tuple[int, ...], suspects: torch.Tensor) -> Iterator[torch.Tensor]:
        """Yield ever better estimates of each element's deviation, at least for `suspects`."""

    def deviation_in_worst_order(self, trials: int) -> torch.Tensor: ...


def decide(comparison: Comparison, excused: torch.Tensor, evidence: Evidence) -> Decision:
    """`excused` marks the elements that are known to be right."""
    number = formats.number_format(comparison.dtype)
    error = _error(comparison, excused, number.largest)
    size = comparison.expected.abs().nan_to_num(0, 0, 0)
    # Enough for most outputs: two roundings in 16 bits, or one library function in more.
    least = size * (number.unit * (2 if number.unit > formats.SINGLE_UNIT else 8)) + number.floor
    if found := patterns.lost_write(comparison) or patterns.truncation(comparison):
        return found
    excess = error / least
    if excess.max() <= 1:
        return Decision(Status.PASS, float(excess.max()))
    if (unbounded := error.isinf()).any():
        cause = "NaN or infinity differs from the reference"
        return Decision(Status.ERROR, torch.inf, comparison.describe(cause, unbounded * 2.0))

    for round_, deviation in enumerate(evidence.deviations(_TRIALS, excess > 1)):
        allowed = torch.maximum(deviation * DEVIATIONS_ALLOWED + number.floor, least)
        excess = error / allowed
        bulk, cause = _bulk(comparison, error, allowed / DEVIATIONS_ALLOWED, deviation)
        if max(bulk, float(excess.max())) <= 1:
            return Decision(Status.PASS, float(excess.max()))
        if round_ and bulk > _BULK_BEYOND_DOUBT:
            break

    status = Status.ERROR
    if bulk <= 1:
        usual = size.median() * (_USUAL_SIZE_UNITS * min(number.unit, formats.SINGLE_UNIT))
        widest = evidence.deviation_in_worst_order(_TRIALS[-1]) * DEVIATIONS_ALLOWED
        cause = "beyond what rounding explains"
        if not (error > ERROR_FACTOR * torch.maximum(widest, allowed) + usual).any():
            status, cause = Status.WARNING, "beyond usual rounding, but within its worst case"
    ratio = max(bulk, float(excess.max()))
    return Decision(status, ratio, comparison.describe(cause, excess, allowed))


def _error(comparison: Comparison, excused: torch.Tensor, largest: float) -> torch.Tensor:
    actual, expected = comparison.actual, comparison.expected
    error = (actual - expected).abs()
    if not error.isfinite().all():
        if not actual.is_complex():  # Rounding may tip a value near the limit over it.
            overflowed = (
                actual.isinf() & expected.isfinite() & (expected * actual.sign() > largest / 2)
            )
            error = torch.where(overflowed, (largest - expected.abs()).clamp(min=0), error)
        error = error.nan_to_num(torch.inf, torch.inf).masked_fill(comparison.right, 0)
    return error.masked_fill(excused, 0)


def _bulk(
    comparison: Comparison, error: torch.Tensor, share: torch.Tensor, deviation: torch.Tensor
) -> tuple[float, str]:
    """Judge the output as a whole. Return its error over what is allowed, and the cause.

    `share` is a deviation that is never below the output's own rounding.
    """
    telling = (comparison.expected != 0) & comparison.expected.isfinite() & (deviation > 0)
    if not patterns.varied(comparison.expected[telling], _BULK_ELEMENTS):
        return 0.0, ""
    # Clipped, so that a few wild elements are left to the test of single elements.
    scaled = (error / share).clamp(max=DEVIATIONS_ALLOWED)
    spread = float(scaled[telling].square().mean().sqrt()) / _BULK_LIMIT
    if spread <= 1 or comparison.actual.is_complex():
        return spread, "less precise throughout than its dtype allows"
    gain = float(
        ((comparison.actual - comparison.expected) / comparison.expected)[telling].median()
    )
    typical = float((error / comparison.expected.abs())[telling].median())
    if abs(gain) > 0.8 * typical:
        return spread, f"about {abs(gain):.3%} too {'large' if gain > 0 else 'small'} throughout"
    return spread, "less precise throughout than its dtype allows"
