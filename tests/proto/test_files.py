"""The atomic write."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from probe_proto.files import write_atomically


def test_a_file_is_replaced_whole_and_a_killed_writers_draft_is_cleared(tmp_path):
    (tmp_path / "a").write_text("old")
    (tmp_path / ".a.new").write_text("half")
    write_atomically(tmp_path / "a", b"ne", memoryview(b"w"), mode=0o600, fsync=True)
    assert os.listdir(tmp_path) == ["a"]
    assert (tmp_path / "a").read_text() == "new"
    assert (tmp_path / "a").stat().st_mode & 0o777 == 0o600


def test_a_failed_write_leaves_no_draft(tmp_path):
    (tmp_path / "a").mkdir()
    with pytest.raises(IsADirectoryError):
        write_atomically(tmp_path / "a", b"new")
    assert os.listdir(tmp_path) == ["a"]


def test_concurrent_writers_do_not_mix(tmp_path):
    contents = [bytes([n]) * 100_000 for n in range(40)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda c: write_atomically(tmp_path / "a", c, concurrent=True), contents))
    assert os.listdir(tmp_path) == ["a"]
    assert (tmp_path / "a").read_bytes() in contents
