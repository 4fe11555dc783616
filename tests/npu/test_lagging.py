"""Copies from a device that lags, on the real torch_npu."""

import pytest

from tests.npu.jobs import lagging
from tests.support.processes import run


@pytest.fixture(scope="module")
def scenes(play):
    return play(lagging)


def count(scene, operator, status="pass"):
    return sum((row["Operator"], row["Status"]) == (operator, status) for row in scene.rows)


def test_no_call_of_a_training_step_waits_for_the_device(scenes):
    scene = scenes["training"]
    taken, blocked = scene.returned
    assert blocked == [0] and not scene.not_passed
    assert len(scene.rows) >= taken > 40
    assert "npu.npu_swiglu_backward.default" in scene.operators("pass")


def test_an_input_is_read_before_it_is_overwritten_and_an_output_before_it_is_reused(scenes):
    scene = scenes["overwritten_and_freed"]
    assert scene.returned == [1, [0]] and not scene.not_passed
    assert count(scene, "aten.mul_.Tensor") == count(scene, "aten.sin.default") == 10


def test_a_pending_call_holds_no_device_memory(scenes):
    assert scenes["device_memory_held"].returned == 0


def test_any_layout_is_put_in_order_after_it_has_arrived(scenes):
    scene = scenes["layouts"]
    assert scene.returned == [0] and not scene.not_passed
    assert count(scene, "aten.sin.default") >= 9 and count(scene, "aten.mul_.Tensor") == 1


def test_wrong_values_undeclared_writes_and_stray_bytes_are_found(scenes):
    scene = scenes["faults"]
    messages = {operator: message for operator, _, message in scene.not_passed}
    assert scene.returned == [0] and "aten.cos.default" in scene.operators("pass")
    assert scene.operators("error") == messages.keys()
    assert "too large" in messages.pop("aten.sin.default")
    assert "outside" in messages.pop("aten.zero_.default")
    assert list(messages) == ["aten.exp.default"] and "input" in messages["aten.exp.default"]


def test_a_non_blocking_copy_of_a_pinned_tensor_is_skipped(scenes):
    scene = scenes["pinned_tensors"]
    assert scene.returned[0] is True and len(scene.not_passed) == 3
    assert all(status == "SKIP" and "pinned" in why for _, status, why in scene.not_passed)


def test_a_blocking_copy_is_skipped_only_if_its_source_was_being_filled(scenes):
    scene = scenes["blocking_copies_of_pinned_tensors"]
    ((operator, status, why),) = scene.not_passed
    assert (operator, status) == ("aten._to_copy.default", "SKIP") and "pinned" in why
    assert count(scene, "aten.copy_.default") == 2


def test_several_streams_and_threads_copy_at_once(scenes):
    scene = scenes["streams_and_threads"]
    assert scene.returned == [0] and not scene.not_passed
    assert count(scene, "aten.sin.default") == count(scene, "aten.add_.Tensor") == 60


def test_no_thread_queries_an_event_while_a_graph_is_captured(scenes):
    scene = scenes["graph_with_calls_pending"]
    assert scene.returned == 0 and count(scene, "aten.exp.default") == 1


def test_a_sample_leaves_calls_before_the_pool_is_full_and_all_waits_once_it_is(scenes):
    scene = scenes["full_pool"]
    assert scene.returned == [[True, False, False], [0], True] and not scene.not_passed
    assert count(scene, "aten.cos.default") == 8


def test_a_call_that_is_larger_than_the_pool_is_checked(scenes):
    assert count(scenes["larger_than_the_pool"], "aten.neg.default") == 1


def test_a_kernel_that_raises_gives_its_pinned_memory_back(scenes):
    assert scenes["kernels_that_raise"].returned == [0]


def test_the_bytes_to_send_and_the_devices_time_are_charged_in_the_hook(scenes):
    assert scenes["charge"].returned == [3, 2 << 20, round(3 << 20, -3)]


def test_a_forked_child_leaves_pending_calls_to_its_parent(scenes):
    assert scenes["fork"].returned == 0 and count(scenes["fork"], "aten.tanh.default") == 1


def test_calls_that_never_arrive_are_lost(scenes):
    scene = scenes["hang"]
    assert scene.operators() == {"aten._to_copy.default"}
    assert scene.results.summary["counts"]["lost"] == 2


def test_the_last_calls_arrive_though_torch_npu_shuts_down_first(shared_server, with_npu, tmp_path):
    """Its exit handler is registered after the agent's, and so runs before that."""
    job = "import torch, torch_npu; torch.ones(4).npu().sin()"
    flags = "--server", shared_server.address, "--tls-path", shared_server.tls
    flags += "--job-id", tmp_path.name
    environment = {**with_npu, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    process = run("probe-agent", *flags, "--", "python", "-c", job, env=environment)
    assert process.returncode == 0, process.stderr
    rows = shared_server.job(tmp_path.name).details()
    assert ("aten.sin.default", "pass") in [(row["Operator"], row["Status"]) for row in rows]
