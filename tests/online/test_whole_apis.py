"""`--unit api` finds what is wrong around kernels that are right."""

from pathlib import Path

import pytest

from tests.support.processes import run

TESTS = Path(__file__).parents[1]
TRAINING = TESTS / "npu" / "jobs" / "training.py"
WRAPPER_FAULTS = TRAINING.with_name("wrapper_faults.py")
WHOLE = ("--coverage", "all", "--unit", "api")


def test_an_npu_is_clean_and_unchanged(shared_server, with_npu):
    runs = ["llama:float32", "llama:autocast", "convnet:float32", "resnet:float32", "--steps", 2]
    process, results = shared_server.check(TRAINING, *WHOLE, arguments=runs, env=with_npu)
    assert process.stdout == run("python", TRAINING, *runs, env=with_npu).stdout
    not_passed = {(r["Operator"], r["Status"]) for r in results.details() if r["Status"] != "pass"}
    assert not_passed == {("Functional.gelu", "warning")}  # The 910B's is the tanh form.


@pytest.mark.parametrize(
    ("fault", "blamed", "direction"),
    [
        ("inverted_mask", "Functional.scaled_dot_product_attention", "forward"),
        ("derivative:npu::npu_rms_norm", "NPU.npu_rms_norm", "backward"),
        ("derivative:aten::matmul", "Functional.linear", "backward"),
    ],
)
def test_a_fault_that_no_kernel_shows(shared_server, with_npu, fault, blamed, direction):
    options = {"arguments": [fault, TRAINING, "llama:float32", "--steps", 1], "env": with_npu}
    # Beside the kernels, only the gradients of PyTorch's own APIs are checked.
    by_gradient = [] if blamed.startswith("NPU.") else [blamed]
    assert shared_server.check(WRAPPER_FAULTS, **options)[1].blamed == by_gradient
    _, results = shared_server.check(WRAPPER_FAULTS, "--unit", "api", **options)
    assert results.blamed == [blamed]
    first = next(row for row in results.details() if row["Status"] == "error")
    assert f".{direction}." in first["API Name"]
