from tests.npu.jobs import large_tables


def test_only_the_indexed_rows_leave_the_device(play):
    lookups, writes, waits, filled, faulty = play(large_tables).values()
    assert (lookups.returned, lookups.not_passed) == ([True] * 3, [])
    assert (writes.returned, writes.not_passed) == (True, [])
    assert {"aten.index_copy_.default", "aten.scatter_.src"} <= writes.operators()
    assert faulty.operators("error") == {"aten.embedding.default", "aten.index_put_.default"}
    assert (waits.returned, waits.not_passed) == ([[2, 1], [0, 1]], [])
    assert [row["Message"].endswith("an even sample") for row in filled.rows] == [True]
    assert filled.not_passed == []
    whole = (32 + 2) << 20  # The table and the result of the lookup of many rows.
    assert whole < faulty.results.summary["bytes_received"] < whole + (1 << 20)
