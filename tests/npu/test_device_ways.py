import inspect

import pytest
import torch

from probe_agent.pytorch import operators
from probe_proto.torch_precision import precision_flags
from probe_proto.torch_values import STAGING_BYTES
from tests.npu.jobs import saturating, ways

LAYER_LINE = f"ways.py:{inspect.getsourcelines(ways.Mlp.forward)[1] + 1}"


@pytest.fixture(scope="module")
def scenes(play):
    return play(ways)


def labels(scene, operator):
    rows = (row for row in scene.rows if row["Operator"] == operator)
    return [(row["API Name"].partition(".output")[0], row["Module"], row["Source"]) for row in rows]


@pytest.mark.parametrize(
    ("name", "returned", "checked"),
    [
        ("private_format", {"right": True, "tiled": True, "restrided": False}, "aten.mul_.Tensor"),
        ("lagging", [[2, False], [0, True]], "aten.exp.default"),
        ("another_stream_is_not_waited_for", 1, "aten.cos.default"),
        ("waiting_is_forbidden", None, "aten.cos.default"),
        ("float64", ["torch.float32", "torch.float64"], "aten._to_copy.default"),
        ("random_state", True, "aten.native_dropout.default"),
        ("transfer_to_npu", [True, "npu"], "aten.convolution.default"),
    ],
)
def test_the_job_is_unchanged_and_every_call_passes(scenes, name, returned, checked):
    scene = scenes[name]
    assert (scene.returned, scene.not_passed) == (returned, [])
    assert checked in scene.operators()
    assert all(row["Source"].startswith("ways.py:") for row in scene.rows)


def test_the_first_910_saturates_and_multiplies_in_float16(play):
    scenes = play(saturating, "910")
    assert {name: (scene.returned, scene.not_passed) for name, scene in scenes.items()} == {
        "products": (["fp16", "fp16"], []),
        "overflow": ([65504, True, False], []),
        "scaler": ([1.0, 2.0**15], []),
        "watched": (False, []),
    }
    assert "aten.gt.Scalar" in scenes["overflow"].operators()


def test_reading_runs_no_kernel_and_reuses_one_pinned_buffer(scenes):
    seen = scenes["reading"].returned
    assert seen["right"] == [True] * 9
    assert (seen["kernels"], seen["pinned"], seen["buffers"]) == (0, True, 1)
    assert STAGING_BYTES / 2 < seen["longest"] <= STAGING_BYTES


def test_a_stray_write_is_seen_on_the_device(scenes):
    ((operator, status, message),) = scenes["stray_write"].not_passed
    assert (operator, status) == ("aten.zero_.default", "error") and "outside" in message


@pytest.mark.parametrize(
    "where", ["of_a_checked_kernel", "of_an_earlier_kernel", "in_our_query", "in_our_launch"]
)
def test_a_kernels_failure_reaches_the_job_and_checking_goes_on(scenes, where):
    scene = scenes[f"failure_{where}"]
    (heard,) = scene.returned
    assert "507015" in heard
    assert "aten.tanh.default" in scene.operators("pass")


@pytest.mark.parametrize(
    ("name", "returned", "reason"),
    [
        ("failure_of_our_copy", [], "out of memory"),
        ("graph", [-6] * 4, "device graph"),
    ],
)
def test_what_cannot_be_read_is_skipped_and_the_job_goes_on(scenes, name, returned, reason):
    scene = scenes[name]
    assert scene.returned == returned and scene.not_passed
    assert all(status == "SKIP" and reason in message for _, status, message in scene.not_passed)


def test_a_failed_copy_is_a_gap_and_a_replayed_graph_and_the_backward_thread_are_none(scenes):
    gaps = "\n".join(scenes["graph"].results.summary["gaps"])
    assert "device graph" not in gaps and "failed to read" in gaps
    assert "another thread" not in gaps


@pytest.mark.parametrize("name", ways.PRECISIONS)
def test_the_precision_options_are_folded_into_two_flags(scenes, name):
    scene = scenes[f"precision {name}"]
    assert (tuple(scene.returned), scene.not_passed) == (ways.PRECISIONS[name][1:], [])


def test_hf32_is_a_fault_where_no_flag_allows_it(scenes):
    assert scenes["hf32_against_the_flag"].operators("error") == {"aten.matmul.default"}


@pytest.mark.parametrize(
    ("name", "numbers"), [("plain", [1, 0]), ("non_reentrant", [1, 0]), ("reentrant", [2, 3])]
)
def test_labels_on_the_backward_thread(scenes, name, numbers):
    scene = scenes[f"labels {name}"]
    assert scene.returned is True
    for api, operator in ("NPU.npu_swiglu", "npu.npu_swiglu"), ("Tensor.tanh", "aten.tanh"):
        assert labels(scene, f"{operator}_backward.default") == [
            (f"{api}.{number}.backward", f"layers.{layer}", LAYER_LINE)
            for number, layer in zip(numbers, [1, 0], strict=True)
        ]


def test_labels_on_the_backward_thread_without_the_api_hook(scenes):
    assert labels(scenes["labels_without_the_api_hook"], "aten.tanh_backward.default") == [
        ("Aten.tanh.0.backward", "layers.1", LAYER_LINE),
        ("Aten.tanh.1.backward", "layers.0", LAYER_LINE),
    ]


def test_a_second_derivative_is_not_given_to_another_call(scenes):
    _, (second, _, _) = labels(scenes["second_derivative"], "aten.sin.default")
    assert second in ("Tensor.sin.0.backward", "Aten.sin.0.backward")


def test_cudas_flags_are_read_without_a_gpu():
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    flags = precision_flags("cuda")
    matmul.fp32_precision = before
    assert (flags["matmul_fp32"], flags["conv_fp32"], flags["rnn_fp32"]) == ("tf32",) * 3
    assert (flags["float16_partial_sums"], flags["float16_accumulation"]) == ("true", "false")


@pytest.mark.parametrize(
    ("schema", "collective"),
    [
        ("npu_mm_all_reduce_base(Tensor x1, Tensor x2, str hcom) -> Tensor", True),
        ("npu_group_norm_swish(Tensor input, int group) -> Tensor", False),
    ],
)
def test_an_operator_that_names_a_communicator_is_a_collective(schema, collective):
    with torch.library._scoped_library("npu", "FRAGMENT") as library:
        overload = getattr(torch.ops.npu, library.define(schema)).default
        assert operators.describe(overload).collective == collective
