"""The accuracy that CANN publishes for its operators, which is far looser than our allowance.

The figures are from CANN's opbase at aa3cd74, in
docs/zh/ops_precision_standard/experimental_standard.md. They change no verdict.
"""

from typing import NamedTuple

import torch

from probe_server.replay import formats
from probe_server.verdict.comparison import Comparison

NOTE = "it is within CANN's published bar, so the kernel may only be less accurate than we allow"


class _Bar(NamedTuple):
    relative: float
    absolute: float
    largest: float  # No error may exceed both this and `_MOST_ULPS`.


_BARS = {
    torch.float16: _Bar(2.0**-9, 2.0**-9, 0.1),
    torch.bfloat16: _Bar(2.0**-6, 2.0**-6, 1.0),
    torch.float32: _Bar(2.0**-10, 2.0**-16, 0.01),
    torch.float8_e4m3fn: _Bar(2.0**-2, 2.0**-4, 1.0),
    torch.float8_e5m2: _Bar(2.0**-1, 2.0**-3, 0.1),
}
_LEAST_SHARE = 0.99
_MOST_ULPS = 32


def is_met(comparison: Comparison) -> bool:
    if (bar := _BARS.get(comparison.dtype)) is None:
        return False
    error, size = comparison.error(), comparison.expected.abs().nan_to_num(0, 0, 0)
    # The bar is made for values near 1. Its absolute part would pass any output that is small,
    # such as a gradient that is all wrong, so the output as a whole must meet the relative part.
    if not error.norm() <= bar.relative * size.norm():
        return False
    ulp = size.log2().floor().exp2() * (2 * formats.number_format(comparison.dtype).unit)
    if (error > (ulp * _MOST_ULPS).clamp(min=bar.largest)).any():
        return False
    return bool((error <= bar.absolute + bar.relative * size).double().mean() >= _LEAST_SHARE)
