"""Calls on tables that are too large to send whole, on the real torch_npu."""

import pytest

from tests.npu.jobs import large_tables


@pytest.fixture(scope="module")
def scenes(play):
    return play(large_tables)


def test_no_lookup_write_or_fill_waits_for_the_device(scenes):
    lookups, writes, filled = (scenes[name] for name in ("lookups", "writes", "filled"))
    assert (lookups.returned, lookups.not_passed) == ([True, [0]], [])
    assert (writes.returned, writes.not_passed) == ([True, [0]], [])
    assert {"aten.index_copy_.default", "aten.scatter_.src"} <= writes.operators()
    assert (filled.returned, filled.not_passed) == ([0], [])
    assert [row["Message"].endswith("an even sample") for row in filled.rows] == [True]


def test_only_the_indexed_rows_leave_the_device(scenes):
    scene = scenes["many_rows"]
    assert (scene.returned, scene.not_passed) == (1, [])
    whole = (32 + 8) << 20  # The table and the result of that lookup of many rows.
    assert whole < scene.results.summary["bytes_received"] < whole + (2 << 20)


def test_the_rows_are_those_of_the_moment_and_no_device_memory_is_held(scenes):
    scene = scenes["changed_and_freed"]
    assert (scene.returned, scene.not_passed) == ([0, [0]], [])
    assert "aten.embedding.default" in scene.operators()


def test_a_faulty_kernel_cannot_hide_by_gathering_its_own_rows(scenes):
    scene, names = scenes["faulty"], ("embedding", "index_put_", "index_select")
    assert scene.returned == [0] and scene.operators("SKIP") == set()
    assert scene.operators("error") == {"aten.index.Tensor", *(f"aten.{n}.default" for n in names)}


@pytest.mark.parametrize("name", ["out_of_memory", "after_faulty_gathers"])
def test_rows_that_cannot_be_gathered_are_copied_plainly(scenes, name):
    assert "aten.embedding.default" in scenes[name].operators() and not scenes[name].not_passed


def test_a_faulty_gather_is_a_gap_and_no_error_of_the_call(scenes):
    scene = scenes["faulty_gathers"]
    (_, first, kernel), (_, second, arithmetic) = scene.not_passed
    assert (first, second) == ("SKIP", "SKIP")
    assert "gathers a table's rows" in kernel and "arithmetic" in arithmetic
    assert "WrongGather" in str(scene.results.summary)
