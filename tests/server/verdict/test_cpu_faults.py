"""The real faults that docs/scorecard.md lists are there, and are found."""

import re
from pathlib import Path

import pytest

from benchmarks.scorecard.recorder import record, status_of

OTHERS = {
    "fused_sgd": ("_fused_sgd_", 0.5),
    "fused_adam": ("_fused_adam_", 0),
    "attention": ("_scaled_dot_product_flash_attention_for_cpu", 1),
    "narrow_copy": ("narrow_copy", 1),
    "matrix_exp": ("linalg_matrix_exp", 0),
}


@pytest.fixture(scope="module")
def listing():
    text = (Path(__file__).parents[3] / "docs" / "scorecard.md").read_text()
    names = {}
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], names)
    return names


def check(function, operator, right):
    assert function().item() != pytest.approx(right, abs=0.01, rel=0.01)
    blamed = [call.operator for call in record(function) if status_of(call) == "error"]
    assert [name.split(".")[1] for name in blamed] == [operator]


def test_stalled_sums(listing):
    for operator, function in listing["STALLED_SUMS"].items():
        check(function, operator, 4096)


@pytest.mark.parametrize("name", OTHERS)
def test_others(listing, name):
    check(listing[name], *OTHERS[name])
