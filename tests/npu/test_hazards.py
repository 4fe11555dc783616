"""What a hook could break on an NPU, on the real torch_npu."""

import json

import pytest

from tests.support.processes import run

TASKS = ("tensor", "overflow_check", "free_benchmark")
BLOCKED = "a stream is waiting for an event that the job has yet to record"
UPDATING = "the call only updated a task of a device graph"


class Job:
    """Stands for the module, which only a process with torch_npu can import."""

    __name__ = "tests.npu.jobs.hazards"


@pytest.fixture(scope="module")
def scenes(play):
    return play(Job())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("hazards")


@pytest.fixture(scope="module")
def offline(with_npu, folder):
    """The process that runs the scenes bare, and then under each task that has no server."""
    for task in TASKS:
        config = {"task": task, "dump_path": str(folder / task)}
        (folder / f"{task}.json").write_text(json.dumps(config))
    configs = [folder / f"{task}.json" for task in TASKS]
    # A fused kernel is the chip's machine code, which the stand-in cannot run.
    environment = {**with_npu, "TORCH_NPU_LAZY_FUSION": "True enable_ops_only=none"}
    process = run("python", "-m", Job().__name__, *configs, env=environment)
    assert process.returncode == 0, process.stderr
    return process


@pytest.fixture(scope="module")
def bare(offline):
    return json.loads(offline.stdout)["bare"]


def skips(scene):
    assert {status for _, status, _ in scene.not_passed} <= {"SKIP"}, scene.not_passed
    return [(operator, message) for operator, _, message in scene.not_passed]


def test_the_job_gets_the_same_under_every_task(scenes, offline, bare):
    assert {name: scene.returned for name, scene in scenes.items()} == bare
    assert list(json.loads(offline.stdout).values()) == [bare] * (1 + len(TASKS))
    assert "the agent failed" not in offline.stderr


def test_a_format_cast_keeps_its_gradient(scenes):
    scene = scenes["format_cast"]
    assert scene.returned == [29, 512.0] and not scene.not_passed
    assert "npu.npu_format_cast.default" in scene.operators("pass")


def test_an_update_is_neither_read_nor_waited_for(scenes):
    scene = scenes["update_then_replay"]
    assert scene.returned == [0, [-3.0] * 8]
    assert ("aten.mul.out", UPDATING) in skips(scene)
    assert "aten.neg.default" in scene.operators("pass")


@pytest.mark.parametrize(
    ("name", "returned"),
    [
        ("replay_then_update", [[-3.0, 2.72], [-5.0, 2.72]]),
        ("captured_before_the_agent", [3.0, -2.72]),
        ("wait_before_record", -2.72),
    ],
)
def test_nothing_waits_behind_an_event_that_is_still_to_be_recorded(scenes, name, returned):
    scene = scenes[name]
    assert scene.returned == returned
    assert {message for op, message in skips(scene) if op == "aten.exp.default"} == {BLOCKED}
    assert scene.operators("pass") - scene.operators("SKIP") >= {"aten.neg.default"}


def test_swapped_memory_is_never_copied(scenes):
    scene = scenes["swapped_memory"]
    assert scene.returned == [0, [-3.0] * 2 + [-9.0] * 6]
    assert [operator for operator, message in skips(scene) if "swapped memory" in message] == [
        *("aten.fill_.Scalar", "aten.mul_.Tensor", "aten.mul_.Tensor")
    ]
    assert "aten.neg.default" in scene.operators("pass")


def test_a_list_of_outputs_is_written(scenes):
    scene = scenes["fused_update"]
    assert "npu.npu_apply_adam_w.out" in scene.operators("pass") and not scene.not_passed


def test_a_dump_keeps_the_state_that_a_fused_optimizer_reads(offline, folder):
    dump = json.loads((folder / "tensor/step0/rank0/dump.json").read_text())["data"]
    state = dump["NPU.npu_apply_adam_w.0.forward"]["input_kwargs"]["out"]
    assert [tensor["Max"] for tensor in state] == [1.0, 0.5, 0.25]


def test_a_kernel_at_the_autograd_key_is_unseen_as_the_manual_says(scenes):
    assert not any("one_hot" in operator for operator in scenes["unseen_kernel"].operators())


def test_the_user_is_told_of_lazy_fusion_once(offline):
    assert offline.stderr.count("TORCH_NPU_LAZY_FUSION is on") == 1
