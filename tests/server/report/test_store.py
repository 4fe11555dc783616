import contextlib
import os
import random

import pytest

from probe_proto.errors import UsageError
from probe_server.report import store as store_module
from probe_server.report.store import Shelf, Store


@contextlib.contextmanager
def opened(path):
    with contextlib.closing(Store(path)) as store:
        yield store, Shelf(store, "job")


def test_a_write_that_is_cut_anywhere_is_completed(tmp_path, monkeypatch):
    noise, expected, draft = random.Random(0), b"", b""
    real = os.pwrite

    def dying(descriptor, data, offset):
        real(descriptor, data[: noise.randrange(len(data))], offset)
        raise KeyboardInterrupt

    for number in range(30):
        with opened(tmp_path) as (store, shelf):
            assert shelf.repair()
            if number:
                assert (shelf.path / "t.csv").read_bytes() == expected + draft
                assert shelf.load("n") == {"": number - 1}
            rows, draft = noise.randbytes(noise.randrange(1, 600)), b"draft" * noise.randrange(3)
            expected += rows
            shelf.append("t.csv", rows, draft)
            shelf.put("n", "", number)
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(store_module.os, "pwrite", dying)
                store.write(store.take())


@pytest.mark.parametrize("edit", [os.unlink, lambda path: path.write_bytes(b"saved by Excel")])
def test_a_file_that_was_edited_is_left_alone(tmp_path, edit):
    with opened(tmp_path) as (store, shelf):
        for rows in b"first", b"second":
            shelf.append("t.csv", rows)
            store.write(store.take())
        edit(shelf.path / "t.csv")
        before = [path.read_bytes() for path in shelf.path.iterdir()]
        assert not shelf.repair()
        assert [path.read_bytes() for path in shelf.path.iterdir()] == before


def test_one_server_has_the_folder(tmp_path):
    with opened(tmp_path), pytest.raises(UsageError, match="another server is writing"):
        Store(tmp_path)
    assert (tmp_path / store_module.STATE).stat().st_mode & 0o077 == 0


def test_a_damaged_state_is_named(tmp_path):
    (tmp_path / store_module.STATE).write_bytes(b"not a database" * 99)
    with pytest.raises(UsageError, match=r"probe-state.*choose another -o"):
        Store(tmp_path)
