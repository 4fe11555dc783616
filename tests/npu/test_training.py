"""Whole jobs on the real torch_npu, under the launcher."""

import json

import pytest

from tests.npu.jobs import faulty_training, training
from tests.support.processes import run

# Each run, and an operator that it has in each step.
RUNS = {
    "llama:bfloat16": "npu.npu_apply_adam_w.out",
    "llama:float32": "npu.npu_rms_norm_backward.default",
    "llama:autocast": "aten.matmul_backward.default",
    "llama:scaled": "aten._amp_foreach_non_finite_check_and_unscale_.default",
    "resnet:float32": "aten.max_pool2d_with_indices_backward.default",
    "convnet:float32": "aten.gelu_backward.default",
}
TANH_GELU = {"aten.gelu.default", "aten.gelu_backward.default"}


@pytest.mark.parametrize(
    ("chip", "device", "habits"),
    [("910B", "npu", TANH_GELU), ("910B", "cuda", TANH_GELU), ("950", "npu", set())],
)
def test_training_is_clean_and_unchanged(shared_server, npu_environment, chip, device, habits):
    arguments, env = [*RUNS, "--device", device], npu_environment(chip)
    process, results = shared_server.check(
        training.__file__, "--coverage", "all", arguments=arguments, env=env
    )
    unchecked = run("python", training.__file__, *arguments, env=env)
    assert json.loads(process.stdout) == json.loads(unchecked.stdout)
    summary = results.summary
    print(summary["counts"])
    assert {(f["operator"], f["status"]) for f in summary["findings"]} == {
        (operator, "warning") for operator in habits
    }
    # Attention's backward, in the one step that overflows.
    assert (summary["counts"]["skip"], summary["gaps"]) == (2, []), summary["reasons"]
    assert all(len(set(results.steps_of(operator))) >= 3 for operator in RUNS.values())


@pytest.fixture(scope="module")
def faulty(play):
    return play(faulty_training)


def test_each_fault_is_blamed_on_its_operator_alone(faulty):
    blamed = {
        operator: {name.rpartition(".")[0] for name in scene.operators("error", "warning", "SKIP")}
        for operator, scene in faulty.items()
    }
    assert blamed == {operator: {operator} for operator in faulty_training.FAULTS}


def test_a_fault_in_backward_has_its_place(faulty):
    findings = faulty["npu.npu_swiglu_backward"].results.summary["findings"]
    (finding,) = (f for f in findings if f["operator"] == "npu.npu_swiglu_backward.default")
    assert finding["module"] == "layers.1" and finding["source"].startswith("training.py:")


def test_each_reproducer_fails_on_the_faulty_device_alone(faulty, with_npu):
    folder = next(iter(faulty.values())).results.folder
    process = run("python", "-m", faulty_training.__name__, "reproduce", folder, env=with_npu)
    expected = {operator: [1, 0] for operator in faulty_training.FAULTS}
    assert json.loads(process.stdout) == expected, process.stderr
