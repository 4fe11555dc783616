"""The table of habits, the reproducers and the listed schemas, against the real torch_npu."""

import json

import pytest
import torch

from tests.npu.jobs import habits
from tests.server.replay.calls import schemas
from tests.support.processes import run


@pytest.fixture(scope="module", params=["910B", "950"])
def chip(request):
    return request.param


@pytest.fixture(scope="module")
def outcomes(chip, npu_environment, tmp_path_factory):
    folder = tmp_path_factory.mktemp("habits")
    process = run("python", "-m", habits.__name__, folder, env=npu_environment(chip))
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def test_the_table_the_reproducers_and_the_schemas(chip, outcomes):
    """One test for each chip, so that its process runs once however the tests are shared out."""
    warned = ["aten.gelu.default", "aten.gelu_backward.default"] if chip == "910B" else []
    assert outcomes["healthy"] == dict.fromkeys(warned, "warning")
    # A fault is blamed on its operator alone. The reproducer fails with it, and passes without.
    assert outcomes["faulty"] == {operator: [[operator], [1, 0]] for operator in habits.FAULTS}
    listed = (text for text in schemas("2.13.0").values() if text.startswith("npu::"))
    assert set(outcomes["schemas"]) == {str(torch._C.parse_schema(text)) for text in listed}
