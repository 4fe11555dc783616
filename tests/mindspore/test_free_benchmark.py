import csv
import json

import numpy
import pytest

MODES = ("improve_precision", "add_noise", "bit_noise", "change_value", "no_change")
STAGES = ("forward", "backward")


def rows(dump):
    with (dump.path / "free_benchmark.csv").open() as file:
        return list(csv.DictReader(file))


def account(dump):
    return json.loads((dump.path / "free_benchmark_rank0.json").read_text())


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(
    ("mode", "fault", "dtype"),
    [
        ("improve_precision", "coarse_in_half", "float16"),
        ("add_noise", "jumpy", "float32"),
        ("bit_noise", "jumpy", "float32"),
        ("change_value", "wrong_at_the_first", "float32"),
        ("no_change", "unrepeatable", "float32"),
    ],
)
def test_each_perturbation_finds_its_fault(worker, dump, mode, fault, dtype, stage):
    config = dump.config("free_benchmark", {"pert_mode": mode, "fuzz_stage": stage})
    worker("benchmarking.planted", config, fault, dtype)
    (row,) = rows(dump)
    assert float(row.pop("max_rel")) > 0
    assert row == {
        "rank": "0",
        "pert_type": mode,
        "stage": stage,
        "step": "0",
        "api_name": f"Mint.exp.0.{stage}",
        "dtype": dtype.title(),
        "shape": "(4, 8)",
        "output_index": "",
    }
    assert account(dump)["counts"]["consistent"] == 2


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("mode", MODES)
def test_honest_training_gets_no_row_and_is_unchanged(worker, plain, dump, mode, stage):
    config = dump.config("free_benchmark", {"pert_mode": mode, "fuzz_stage": stage}, step=[0])
    if mode == "improve_precision":
        arguments = "Language", "half"
        assert worker("dumping.trained", config, *arguments) == worker(
            "dumping.trained", None, *arguments
        )
    else:
        assert {kind: worker("dumping.trained", config, kind) for kind in plain} == plain
    assert rows(dump) == []
    assert account(dump)["counts"]["consistent"] >= 5


def test_fix_hands_the_job_the_better_result_and_its_gradient(worker, dump):
    section = {"handler_type": "fix", "list": ["mindspore.mint.exp"]}
    arguments = "coarse_in_half", "float16"
    fixed = worker("benchmarking.planted", dump.config("free_benchmark", section), *arguments)
    faulty = worker("benchmarking.planted", None, *arguments)
    right = worker("benchmarking.planted", None, "coarse_in_half", "float32")
    assert fixed[0] == "Float16"
    assert numpy.allclose(fixed[2], right[2], atol=0.02)
    assert not numpy.allclose(faulty[2], right[2], atol=0.02)
    assert account(dump)["counts"]["fixed"] == 1


@pytest.mark.parametrize("handler", ["check", "fix"])
def test_a_call_that_writes_a_parameter_does_so_once(worker, dump, handler):
    config = dump.config("free_benchmark", {"handler_type": handler})
    assert worker("benchmarking.stateful", config) == [2, 3]
    assert account(dump)["counts"]["consistent" if handler == "check" else "not_checked"] == 1


def test_a_perturbation_that_only_pytorch_has_is_refused(worker, dump):
    config = dump.config("free_benchmark", {"pert_mode": "to_cpu"})
    assert "change_value" in worker("dumping.refusal", config)


def test_the_mean_that_a_norm_keeps_for_backward_is_not_judged(worker, dump):
    config = dump.config("free_benchmark", {"pert_mode": "add_noise"})
    worker("benchmarking.normalised_twice", config)
    assert (rows(dump), account(dump)["counts"]["consistent"]) == ([], 1)
