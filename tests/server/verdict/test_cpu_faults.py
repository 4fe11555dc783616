"""A real fault of PyTorch's is an error where the release has it, and nowhere else."""

import pytest
import torch

from examples.pytorch_cpu_faults import FAULTS
from tests.support.recorder import record, status_of


@pytest.mark.parametrize("operator", FAULTS)
def test_an_operator_is_blamed_exactly_if_its_value_is_wrong(operator):
    function, right = FAULTS[operator]
    is_wrong = function().item() != pytest.approx(right, abs=0.01, rel=0.01)
    blamed = [call.operator for call in record(function) if status_of(call) == "error"]
    assert [name.split(".")[1] for name in blamed] == ([operator] if is_wrong else [])


@pytest.mark.parametrize("x", [-2.0, -2.5, 0.0, 3.0])
def test_trigamma_is_blamed_if_it_is_finite_at_a_pole(x):
    results, point = [], torch.tensor([x])
    (call,) = record(lambda: results.append(torch.polygamma(1, point)))
    is_wrong = x in (-2, 0) and results[0].isfinite().item()
    assert status_of(call) == ("error" if is_wrong else "pass")
