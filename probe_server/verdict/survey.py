"""The one pass over every element of an output: in C++ where it can be, and plainly elsewhere."""

from typing import NamedTuple

import numpy as np
import torch

from probe_server.replay import formats
from probe_server.verdict import metrics, native
from probe_server.verdict.comparison import Comparison
from probe_server.verdict.metrics import Totals

_BLOCK = 1 << 16
# An element that kept its old value is stale if that is off by this share of the least allowance.
_STALE_EXCESS = 0.25


class Survey(NamedTuple):
    totals: Totals
    ratio: float  # The largest error over the least allowance.
    stale: bool  # Whether an element that should have changed has its old value.
    marks: bytes | memoryview = b""  # A bit for each element, set if it is beyond that allowance.

    def suspects(self, size: int) -> torch.Tensor:
        bits = np.unpackbits(np.frombuffer(self.marks, np.uint8), count=size, bitorder="little")
        return torch.from_numpy(bits.view(np.bool_))


def survey(comparison: Comparison) -> Survey:
    library, (actual, before) = native.library(), comparison.given
    fits = comparison.dtype in native.KINDS and native.accepts(actual, comparison.expected, before)
    return native_survey(comparison, library) if library and fits else plain_survey(comparison)


def native_limits(comparison: Comparison) -> tuple[float, ...]:
    dtype = comparison.dtype
    return (*metrics.limits_of(dtype), *formats.number_format(dtype), comparison.least_share)


def native_survey(comparison: Comparison, library: native.Library) -> Survey:
    (actual, before), limits = comparison.given, native_limits(comparison)
    (*totals, ratio, stale), marks = library.compare(actual, comparison.expected, before, limits)
    return Survey(Totals(*totals), ratio, bool(stale), marks.data)


def plain_survey(comparison: Comparison) -> Survey:
    """Whole numbers have no allowance, and get only their totals."""
    (actual, before), expected, dtype = comparison.given, comparison.expected, comparison.dtype
    if not formats.is_inexact(dtype):
        equal = torch.equal(actual.cpu(), expected.cpu())
        totals = Totals(actual.numel()) if equal else metrics.plain_totals(actual, expected, dtype)
        return Survey(totals, 0.0, False)
    actual, expected = actual.reshape(-1), expected.reshape(-1)
    before = None if before is None else before.reshape(-1)
    totals, marks, ratio, stale = Totals(), bytearray(), 0.0, False
    for start in range(0, len(actual), _BLOCK):
        here = slice(start, start + _BLOCK)
        block = Comparison(actual[here].cpu(), expected[here].cpu(), dtype)
        totals = totals.joined(metrics.plain_totals(block.actual, block.expected, dtype))
        excess = block.error().div_(block.least_allowance())
        if before is not None and not stale:
            unchanged = block.actual == formats.converted(before[here].cpu())
            stale = bool((unchanged & (excess > _STALE_EXCESS)).any())
        ratio = max(ratio, float(excess.max()))
        marks += np.packbits(excess.numpy() > 1, bitorder="little").data
    return Survey(totals, ratio, stale, memoryview(marks))
