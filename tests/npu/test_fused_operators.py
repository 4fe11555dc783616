"""The simulated kernels and the server's references are independent, so each checks the other."""

import pytest

from tests.npu.jobs import fused


@pytest.fixture(scope="module")
def scenes(play):
    return play(fused)


def without_overloads(operators):
    return {operator.rpartition(".")[0] for operator in operators}


@pytest.mark.parametrize("dtype", fused.DTYPES)
@pytest.mark.parametrize("case", fused.CASES)
def test_an_honest_kernel_passes(scenes, case, dtype):
    scene = scenes[f"{case} {dtype}"]
    assert without_overloads(scene.operators()) & fused.FAULTS.keys()
    assert scene.not_passed == []


@pytest.mark.parametrize("dtype", fused.DTYPES[:2])
@pytest.mark.parametrize("operator", fused.FAULTS)
def test_a_fault_is_blamed_on_its_operator_alone(scenes, operator, dtype):
    scene = scenes[f"{operator} {dtype}"]
    assert without_overloads(scene.operators("error")) == {operator}, scene.not_passed


def test_a_fault_is_tried_in_every_fused_operator_that_runs(scenes):
    seen = without_overloads(set().union(*(scene.operators() for scene in scenes.values())))
    assert {name for name in seen if name.startswith("npu.")} <= fused.FAULTS.keys()
