"""The replays of NPU graphs, on the real torch_npu."""

import json
import uuid
from collections import defaultdict

import pytest

from tests.support.processes import run

RECORDED = "the call was only recorded into a device graph"
HEALTHY = (
    "inference", "bfloat16", "graphed_training", "whole_step", "random_programs",
    "update_then_replay", "replay_then_update", "attention_updated_first",
    "attention_updated_late", "other_kernels", "launch_through_ctypes", "parameter_subclass",
    "address_of_a_freed_tensor",
)  # fmt: skip


@pytest.fixture(scope="module")
def job(shared_server, with_npu):
    """The job's name, and what its scenes returned."""
    name = uuid.uuid4().hex
    arguments = shared_server.address, shared_server.tls, name
    process = run("python", "-m", "tests.npu.jobs.replays", *arguments, env=with_npu, timeout=600)
    assert process.returncode == 0 and "checking is off" not in process.stderr, process.stderr
    return name, json.loads(process.stdout)


@pytest.fixture(scope="module")
def rows(job, shared_server):
    """By scene and status, the rows of its replays."""
    name, returned = job
    found, scenes = defaultdict(lambda: defaultdict(list)), list(returned["checked"])
    for row in shared_server.job(name).details():
        if row["Operator"].startswith("graph."):
            found[scenes[int(row["Step"])]][row["Status"]].append(row)
        else:
            assert row["Status"] in ("pass", "SKIP"), row
    return found


def places(rows):
    return {(row["Operator"], row["Module"].strip()) for row in rows}


def test_results_kernels_memory_and_waits_are_those_of_the_bare_job(job):
    assert job[1]["checked"] == job[1]["bare"]
    assert job[1]["checked"]["replay_then_update"] == [0, 0, [24.0], 0, 0, [40.0]]


@pytest.mark.parametrize("scene", HEALTHY)
def test_healthy_replays_pass(rows, scene):
    assert rows[scene]["pass"] and not rows[scene]["error"] and not rows[scene]["warning"]


@pytest.mark.parametrize(
    "scene",
    ["inference", "graphed_training", "replay_then_update", "attention_updated_late",
     "parameter_subclass"],
)  # fmt: skip
def test_every_call_is_judged(rows, scene):
    assert not rows[scene]["SKIP"]


def test_a_call_is_only_skipped_if_nothing_depends_on_it(rows):
    reasons = {row["Message"] for row in rows["random_programs"]["SKIP"]}
    assert all("nothing that is judged depends on it" in reason for reason in reasons), reasons


def test_a_python_operator_is_entered_and_a_marked_kernel_is_one_call(rows):
    assert ("graph.abs_add_div", "") in places(rows["other_kernels"]["pass"])
    assert ("graph.custom.double.default", "") in places(rows["other_kernels"]["SKIP"])


@pytest.mark.parametrize(
    ("scene", "operator", "module"),
    [
        ("faulty_inference", "graph.addmm_npu_swiglu", "1"),
        ("faulty_forward", "graph.addmm_tanh", "Mlp"),
        ("faulty_attention", "graph.mul_npu_fused_infer_attention_score", ""),
        ("faulty_update", "graph.aten.mul.out", ""),
    ],
)
def test_a_fault_that_only_a_replay_has_is_found(rows, scene, operator, module):
    assert (operator, module) in places(rows[scene]["error"])


def test_a_backward_graphs_fault_has_the_place_of_its_forward(rows):
    wrong = rows["faulty_backward"]["error"]
    assert wrong and all("tanh_backward" in row["Operator"] for row in wrong)
    assert all(".backward." in r["API Name"] and "replays.py:" in r["Source"] for r in wrong)


@pytest.mark.parametrize(
    ("scene", "status", "module", "words"),
    [
        ("freed_weight", "error", "up", "`weight`, a float32[16, 32] that the job has replaced"),
        ("replaced_bias", "warning", "down", "`bias`, a float32[8] that the job has replaced"),
        ("rebound_input", "error", "", "a float32[8] that the job has freed"),
    ],
)  # fmt: skip
def test_a_stale_buffer_is_told_from_a_wrong_kernel(rows, scene, status, module, words):
    (row,) = rows[scene]["error"] + rows[scene]["warning"]
    assert (row["Operator"], row["Module"].strip()) == ("graph.stale_buffer", module)
    assert row["Status"] == status
    assert words in row["Message"]


def test_the_default_sample_clears_a_healthy_graph_and_finds_a_fault(job, shared_server):
    clean, faulty = (shared_server.job(f"{job[0]}-{name}") for name in ("clean", "faulty"))
    assert clean.summary["answer"]["status"] == 0
    assert 0 < len(clean.steps_of("graph.addmm_tanh")) < 100
    assert faulty.blamed == ["graph.addmm_tanh"]
    assert {row["Message"] for row in clean.details() if row["Status"] != "pass"} <= {RECORDED}


def test_the_reproducer_replays_a_graph(job, shared_server, with_npu):
    results = shared_server.job(f"{job[0]}-faulty")
    script = shared_server.folder / results.summary["findings"][0]["reproducer"]
    for fault, status in ("replayed/aclnnTanh", 1), ("", 0):
        process = run("python", script, env={**with_npu, "CANN_FAULT": fault})
        assert process.returncode == status, process.stdout + process.stderr
