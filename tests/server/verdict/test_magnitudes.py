"""Each row's largest magnitude and count of non-finite values, and those of a call's inputs."""

import pytest
import torch

from probe_server.verdict.outcome import Status
from tests.support.recorder import record, rows_of

DTYPES = ["float16", "bfloat16", "float32", "float64", "complex64", "float8_e5m2"]


@pytest.mark.parametrize("dtype", [getattr(torch, name) for name in DTYPES if hasattr(torch, name)])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("bad", [(), (torch.nan, torch.nan, torch.inf, -torch.inf)])
def test_an_output_and_an_input_are_measured_alike(dtype, sign, bad):
    values = torch.randn(3000)
    values[1700], values[600 : 600 + len(bad)] = sign * 64, torch.tensor(bad)
    (call,) = record(values.to(dtype).clone)
    (row,) = rows_of(call)
    (read,) = row.values.inputs
    assert (row.status, row.largest, row.non_finite) == (Status.PASS, 64, len(bad))
    assert (read.largest, read.nans, read.above, read.below) == (
        64,
        *((2, 1, 1) if bad else [0] * 3),
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda: torch.arange(-9, 3),
        lambda: torch.empty(500).normal_(0, 100),
        lambda: torch.tensor([3.0, -7.0, 5.0]).sort().indices,
        lambda: torch.arange(5e6).neg(),
    ],
    ids=["integers", "random", "indices", "in blocks"],
)
def test_the_figure_is_of_the_output_itself_however_that_is_judged(function):
    results = []
    call = record(lambda: results.append(function()))[-1]
    row = rows_of(call)[-1]
    assert (row.largest, row.non_finite) == (results[0].abs().max().item(), 0)
