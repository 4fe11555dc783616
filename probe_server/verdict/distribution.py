"""The verdict on a random output: is each value possible, and do they follow their law?"""

import torch

from probe_server.replay import formats
from probe_server.replay.rule import Law
from probe_server.verdict.outcome import Status
from probe_server.verdict.output_pair import Decision, OutputPair

# An honest generator fails one quantile's test with probability exp(-32), about 10^-14.
_LOG_ODDS = 32.0
# Beyond about 8 standard deviations of a normal law.
_IMPOSSIBLE = 1e-16


def decide(actual: torch.Tensor, law: Law) -> tuple[OutputPair, Decision]:
    """Return the sorted quantiles of the values beside those expected, and the decision."""
    if actual.is_complex():
        actual = torch.view_as_real(actual)
    values = actual.double()
    unit = formats.number_format(actual.dtype).unit if actual.is_floating_point() else 0.0
    if law.whole:
        # Some values are too large to count exactly.
        slack = values.abs() * (2 * unit) * (values.abs() * unit >= 1)
        low, high = law.cdf(values - slack - 1), law.cdf(values + slack)
        possible = (high > low) & (values == values.round())
        possible |= (values.abs() > 2**52) & (high > 0) & (low < 1)
    else:
        slack = (values.abs() + law.scale) * (4 * unit) + formats.number_format(actual.dtype).floor
        low, high = law.cdf(values - slack), law.cdf(values + slack)
        # Zero is in range wherever a law starts there, though no mass lies that close.
        possible = ((high > _IMPOSSIBLE) | ((values == 0) & (high > 0))) & (low < 1 - _IMPOSSIBLE)
        possible |= values.isinf() & (
            law.cdf(values.clamp(*_range(actual.dtype))) % 1 > _IMPOSSIBLE
        )

    count = values.numel()
    expected = (torch.arange(count, dtype=torch.float64) + 0.5) / count
    bounds = (bound.double().flatten().nan_to_num(0).sort().values for bound in (low, high))
    quantiles = OutputPair(expected.clamp(*bounds), expected, torch.float64)
    if not possible.all():
        flat = int((~possible).flatten().int().argmax())
        index = [int(i) for i in formats.unravel_index(torch.tensor(flat), values.shape)]
        message = (
            f"outside the range of its distribution: {int((~possible).sum()):,} of {count:,} "
            f"elements are off; first at {index}: actual {values.flatten()[flat].item():.9g}"
        )
        return quantiles, Decision(Status.ERROR, torch.inf, message)

    # Bernstein's bound on the share of values below each quantile, plus the generator's rounding.
    variance = quantiles.actual * (1 - quantiles.actual) / count
    allowed = (2 * _LOG_ODDS * variance).sqrt() + (2 * _LOG_ODDS / 3 + 1) / count + 2 * unit
    excess = (quantiles.actual - expected).abs() / allowed
    if (ratio := float(excess.max())) <= 1:
        return quantiles, Decision(Status.PASS, ratio)
    cause = "not distributed as it should be (the figures are quantiles)"
    return quantiles, quantiles.failure(Status.ERROR, ratio, cause, excess, allowed)


def _range(dtype: torch.dtype) -> tuple[float, float]:
    largest = formats.number_format(dtype).largest
    return -largest, largest
