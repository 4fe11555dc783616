"""Compiled graphs on the real torch_npu, whose device lags."""

import pytest

from tests.npu.jobs import compiled

KERNEL = "compiled.triton_poi_fused_convolution_sin_0"


@pytest.fixture(scope="module")
def scenes(play):
    return play(compiled)


def test_a_triton_kernel_is_judged_without_a_wait(scenes):
    clean, wrong = scenes["launches"], scenes["wrong_launches"]
    assert clean.returned == wrong.returned == [0] and not clean.not_passed
    assert [row["Source"] for row in clean.rows if row["Operator"] == KERNEL] == ["model.py:8"] * 2
    assert wrong.operators("error") == {KERNEL}


def test_a_whole_graph_is_judged_without_a_wait(scenes):
    clean, wrong = scenes["training"], scenes["wrong_training"]
    assert clean.returned == wrong.returned == [0] and not clean.not_passed
    assert sum(name.startswith("compiled.graph") for name in clean.operators()) == 2
    assert [name.rpartition(".")[2] for name in wrong.operators("error")] == ["backward"]


def test_a_packed_dropout_mask_is_the_only_gap(scenes):
    scene = scenes["packed_mask"]
    assert {status for _, status, _ in scene.not_passed} == {"SKIP"}
    assert ["saves no plain mask" in gap for gap in scene.results.summary["gaps"]] == [True]


def test_a_decoders_graph_is_judged_on_the_blocks_that_it_uses(scenes):
    clean, wrong = scenes["decoding"], scenes["wrong_slot"]
    assert clean.returned < 0.25 and len(clean.rows) == 3 and not clean.not_passed
    assert [name.startswith("compiled.graph") for name in wrong.operators("error")] == [True]
