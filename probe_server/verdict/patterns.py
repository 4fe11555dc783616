"""Faults that stay within any allowance, but leave a pattern that rounding does not."""

import torch

from probe_server.replay import formats
from probe_server.verdict.comparison import Comparison, Decision
from probe_server.verdict.outcome import Status

# Rounding to nearest agrees with truncation on none of the telling elements. With 32 of them, even
# a kernel whose errors were coin flips would do so by chance once in 10^8.
_TELLING_ELEMENTS = 32
_NEARLY_ALL = 0.98


def varied(values: torch.Tensor, count: int) -> bool:
    """Tell whether `values` hold at least `count` different magnitudes."""
    tries = (values[: 4 * count], values)  # Sorting is slow, and the first few mostly settle it.
    return any(some.abs().unique().numel() >= count for some in tries)


def lost_write(comparison: Comparison) -> Decision | None:
    """A small update is lost within the allowance of the value that it was to change."""
    before, actual = comparison.before, comparison.actual
    if before is None:
        return None
    unchanged = actual == before
    number = formats.number_format(comparison.dtype)
    # An honest kernel can miss a change of up to two roundings: a factor's, and the result's.
    visible = comparison.expected.abs() * (3 * number.unit) + number.floor
    change = ((comparison.expected - before).abs() / visible).nan_to_num(0, 0)
    due = change > 1
    if not due.any() or (unchanged & due).sum() < _NEARLY_ALL * due.sum():
        return None
    if due.sum() < 8 and not unchanged.all():
        return None
    missed = change * unchanged
    cause = "the write was lost, and the old values remain"
    found = comparison.failure(Status.ERROR, float(missed.max()), cause, missed, visible)
    return found._replace(pattern="the output was never written")


def truncation(comparison: Comparison, sample: torch.Tensor) -> Decision | None:
    """Cutting off the low bits errs by less than two roundings, but always towards zero."""
    number = formats.number_format(comparison.dtype)
    if number.unit <= formats.SINGLE_UNIT or comparison.dtype.is_complex:
        return None
    part = comparison.part(sample)
    cut, lost, _ = _truncated(part)
    # A value just short of a representable one may reach it in the kernel's own float32.
    clear = (part.expected.abs() > number.smallest_normal) & (lost < 0.9999)
    telling = clear & (lost > 0.55)  # Rounding to nearest goes the other way.
    matches = (part.actual == cut).double()
    if any(matches[among].mean() < _NEARLY_ALL for among in (clear, telling)):
        return None
    if not varied(part.expected[telling], _TELLING_ELEMENTS):
        return None
    cut, lost, spacing = _truncated(comparison)
    excess = (2 * lost * (comparison.actual == cut)).nan_to_num(0)
    cause = "truncated instead of rounded"
    found = comparison.failure(Status.ERROR, float(excess.max()), cause, excess, spacing / 2)
    return found._replace(pattern=cause)


def _truncated(comparison: Comparison) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the truncated reference, the share of the spacing that it loses, and the spacing."""
    expected, unit = comparison.expected, formats.number_format(comparison.dtype).unit
    spacing = torch.exp2(expected.abs().log2().floor()) * (2 * unit)
    cut = (expected / spacing).trunc() * spacing
    return cut, (expected - cut).abs() / spacing, spacing
