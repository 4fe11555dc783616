"""Whole jobs on the simulated device, under the launcher."""

import json

import pytest

from tests.npu.jobs import training
from tests.processes import run

RUNS = {
    "llama:float32": "npu.npu_fusion_attention_grad.default",
    "llama:bfloat16": "npu.npu_apply_adam_w.out",
    "llama:autocast": "aten.matmul_backward.default",
    "convnet:float32": "npu.npu_dropout_backward.default",
}


@pytest.fixture(scope="module")
def unchecked_weights(with_npu):
    return json.loads(run("python", training.__file__, *RUNS, env=with_npu).stdout)


@pytest.mark.parametrize("name", RUNS)
def test_training_is_clean_and_unchanged(
    shared_server, with_npu, unchecked_weights, name, record_property
):
    process, results = shared_server.check(
        training.__file__, "--coverage", "all", arguments=[name], env=with_npu
    )
    assert json.loads(process.stdout) == {name: unchecked_weights[name]}
    counts = results.summary["counts"]
    record_property("counts", counts)
    assert (results.blamed, counts["lost"]) == ([], 0)
    assert counts["skip"] < 0.02 * counts["pass"], results.summary["reasons"]
    assert set(results.steps_of(RUNS[name])) == {0, 1, 2}


def test_a_fault_in_backward_is_found_with_its_place(shared_server, with_npu):
    env = {**with_npu, "SIMULATED_NPU_FAULT": "npu.npu_swiglu_backward"}
    _, results = shared_server.check(training.__file__, arguments=["llama:autocast"], env=env)
    (finding,) = (f for f in results.summary["findings"] if f["status"] == "error")
    assert finding["operator"] == "npu.npu_swiglu_backward.default"
    assert finding["module"] == "layers.1" and finding["source"].startswith("training.py:")
