"""A quantised decoder with a paged cache, on the real torch_npu."""

import pytest

from tests.npu.jobs import decoder


@pytest.fixture(scope="module")
def scenes(play):
    return play(decoder)


def test_it_generates_the_same_words_with_no_error_and_no_skip(scenes):
    scene = scenes["generation"]
    alone, checked = scene.returned
    assert checked == alone and scene.not_passed == []
    assert scene.operators() >= decoder.KERNELS.keys()


@pytest.mark.parametrize("operator", decoder.KERNELS)
def test_a_fault_in_each_kernel_is_blamed_on_it_alone(scenes, operator):
    scene = scenes[operator]
    assert scene.operators("error") == {operator}, scene.not_passed
    assert scene.operators("error", "warning", "SKIP") == {operator}, scene.not_passed


def test_other_calls_on_a_cache_pass_without_a_wait(scenes):
    scene = scenes["other_forms"]
    assert (scene.returned, scene.not_passed) == ([[0], True], [])
    assert len({name for name in scene.operators() if not name.startswith("aten")}) == 7


def test_only_the_blocks_in_use_travel(scenes):
    """The whole job sends less than one call on whole caches would."""
    assert scenes["generation"].results.summary["bytes_received"] < 2 * decoder.CACHE_BYTES


def test_a_token_in_a_slot_that_is_not_sent_is_found_and_named(scenes):
    scene = scenes["padding_written"]
    assert scene.operators("error") == {"npu.npu_scatter_pa_cache.value"}
    findings = scene.results.summary["findings"]
    (own,) = (finding for finding in findings if "npu_scatter_pa_cache" in finding["operator"])
    assert "it writes to the wrong slot, outside" in own["diagnosis"]
