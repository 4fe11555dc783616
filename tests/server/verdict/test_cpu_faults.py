"""A real fault of PyTorch's is an error where the release has it, and nowhere else."""

import pytest

from examples.pytorch_cpu_faults import FAULTS
from tests.support.recorder import record, status_of


@pytest.mark.parametrize("operator", FAULTS)
def test_an_operator_is_blamed_exactly_if_its_value_is_wrong(operator):
    function, right = FAULTS[operator]
    is_wrong = function().item() != pytest.approx(right, abs=0.01, rel=0.01)
    blamed = [call.operator for call in record(function) if status_of(call) == "error"]
    assert [name.split(".")[1] for name in blamed] == ([operator] if is_wrong else [])
