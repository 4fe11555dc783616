"""`--unit api` on a device that lags, on the real torch_npu."""

import pytest

from tests.npu.jobs import lagging_apis


@pytest.fixture(scope="module")
def scenes(play):
    return play(lagging_apis)


def calls(scene, status):
    rows = (row for row in scene.rows if row["Status"] == status)
    return {(row["Operator"], row["API Name"].split(".")[-3]) for row in rows}


def test_no_whole_call_of_a_training_step_waits_for_the_device(scenes):
    scene = scenes["training"]
    assert scene.returned[1] == [0] and not scene.not_passed
    assert {("Functional.linear", "backward"), ("NPU.npu_swiglu", "backward")} <= calls(
        scene, "pass"
    )


def test_forwards_inputs_outlast_their_pinned_memory(scenes):
    scene = scenes["backward_after_the_pool_was_reused"]
    assert scene.returned == [0] and not scene.not_passed
    assert ("Functional.silu", "backward") in calls(scene, "pass")


def test_faults_are_found_in_both_directions(scenes):
    scene = scenes["faults"]
    assert scene.returned == [0]
    assert calls(scene, "error") == {("Torch.sin", "forward"), ("Functional.silu", "backward")}
