"""The server's references against the stand-in's kernels, through the real torch_npu.

The two are separate code, written from the same manuals. So these tests find a slip in either, and
a wrong binding of torch_npu's arguments. They cannot find a misreading that both share: only an NPU
can confirm the assumptions that the manual lists as unverified.
"""

import pytest

from probe_server.replay.npu import registry
from tests.npu.jobs import fused_operators as fused

CHIPS = ("910B", "950")
each_dtype = pytest.mark.parametrize("dtype", fused.DTYPES)
# A 950's wrapper gives the forward kernel no sink, which is a true fault.
LOSES_THE_SINK = [("950", "attention_sink"), ("950", "attention_packed_sink")]
DROPS_SCORES = [(chip, "attention_dropout") for chip in CHIPS]
HONEST = [
    (chip, case, dtype)
    for chip in CHIPS
    for case, dtype in fused.cases(chip)
    if (chip, case) not in LOSES_THE_SINK + DROPS_SCORES
]


@pytest.fixture(scope="module")
def on_910b(play):
    return play(fused, "910B", FUSED_CHIP="910B")


@pytest.fixture(scope="module")
def on_950(play):
    return play(fused, "950", FUSED_CHIP="950")


@pytest.fixture
def scenes(request, chip):
    return request.getfixturevalue(f"on_{chip.lower()}")


def without_overloads(operators):
    return {operator.rpartition(".")[0] for operator in operators}


@pytest.mark.parametrize(("chip", "case", "dtype"), HONEST)
def test_an_honest_kernel_passes(scenes, case, dtype):
    scene = scenes[f"{case} {dtype}"]
    assert without_overloads(scene.operators()) & {f.operator for f in fused.FAULTS.values()}
    assert scene.not_passed == []


@pytest.mark.parametrize(
    ("chip", "fault", "dtype"), [(chip, *fault) for chip in CHIPS for fault in fused.faults(chip)]
)
def test_a_fault_in_any_output_is_blamed_on_its_operator_alone(scenes, fault, dtype):
    scene, guilty = scenes[f"{fault} {dtype}"], {fused.FAULTS[fault].operator}
    assert without_overloads(scene.operators("error")) == guilty, scene.not_passed
    assert without_overloads(scene.operators("error", "warning", "SKIP")) == guilty


@each_dtype
@pytest.mark.parametrize(("chip", "case"), LOSES_THE_SINK)
def test_the_sink_that_a_wrapper_loses_is_found(scenes, case, dtype):
    scene = scenes[f"{case} {dtype}"]
    assert scene.operators("error") == {"npu.npu_fusion_attention.default"}


@each_dtype
@pytest.mark.parametrize(("chip", "case"), DROPS_SCORES)
def test_attention_with_dropout_is_skipped_with_its_reason(scenes, case, dtype):
    outcomes = scenes[f"{case} {dtype}"].not_passed
    assert {(status, "dropout mask" in why) for _, status, why in outcomes} == {("SKIP", True)}


def test_a_fault_is_tried_in_every_fused_operator_that_has_a_reference():
    untried = registry().keys() - {fault.operator for fault in fused.FAULTS.values()}
    # Format casts belong to the tests of private formats.
    assert {name for name in untried if "format_cast" not in name} == fused.TRIED_ELSEWHERE
