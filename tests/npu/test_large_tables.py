from tests.npu.jobs import large_tables


def test_only_the_indexed_rows_leave_the_device(play):
    lookups, writes, faulty = play(large_tables).values()
    assert (lookups.returned, lookups.not_passed) == ([True] * 3, [])
    assert (writes.returned, writes.not_passed) == (True, [])
    assert {"aten.index_copy_.default", "aten.scatter_.src"} <= writes.operators()
    assert faulty.operators("error") == {"aten.embedding.default", "aten.index_put_.default"}
    assert faulty.results.summary["bytes_received"] < 1 << 20
