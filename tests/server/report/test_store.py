import contextlib
import os
import random
import shutil

import pytest

from probe_proto.errors import UsageError
from probe_server.report import store as store_module
from probe_server.report.folder import DirectWriter
from probe_server.report.store import JobStore, Store


@contextlib.contextmanager
def opened(path):
    with contextlib.closing(Store(path)) as store:
        yield store, JobStore(store, "job")


def test_a_write_that_is_cut_anywhere_is_completed(tmp_path, monkeypatch):
    noise, expected, draft = random.Random(0), b"", b""
    real = os.pwrite

    def dying(descriptor, data, offset):
        real(descriptor, data[: noise.randrange(len(data))], offset)
        raise KeyboardInterrupt

    for number in range(30):
        with opened(tmp_path) as (store, job):
            assert job.repair()
            if number:
                assert (job.path / "t.csv").read_bytes() == expected + draft
                assert job.load("n") == {"": number - 1}
            rows, draft = noise.randbytes(noise.randrange(1, 600)), b"draft" * noise.randrange(3)
            expected += rows
            job.append("t.csv", rows, draft)
            job.put("n", "", number)
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(store_module.os, "pwrite", dying)
                store.write(store.take())


@pytest.mark.parametrize("edit", [os.unlink, lambda path: path.write_bytes(b"saved by Excel")])
def test_a_file_that_was_edited_is_left_alone(tmp_path, edit):
    with opened(tmp_path) as (store, job):
        for rows in b"first", b"second":
            job.append("t.csv", rows)
            store.write(store.take())
        edit(job.path / "t.csv")
        before = [path.read_bytes() for path in job.path.iterdir()]
        assert not job.repair()
        assert [path.read_bytes() for path in job.path.iterdir()] == before


def test_one_server_has_the_folder(tmp_path):
    with opened(tmp_path), pytest.raises(UsageError, match="another server is writing"):
        Store(tmp_path)
    assert (tmp_path / store_module.STATE).stat().st_mode & 0o077 == 0


def test_a_damaged_state_is_named(tmp_path):
    (tmp_path / store_module.STATE).write_bytes(b"not a database" * 99)
    with pytest.raises(UsageError, match=r"probe-state.*choose another -o"):
        Store(tmp_path)


def commit(store, *writes):
    for job, rows in writes:
        job.append("t.csv", rows)
    store.write(store.take())


def save_by_rename(path, content):
    path.with_suffix(".tmp").write_bytes(content)
    path.with_suffix(".tmp").replace(path)


def overwrite_in_place(path):
    before = path.stat().st_ctime_ns
    while path.stat().st_ctime_ns == before:  # The clock of files moves in ticks.
        path.write_bytes(b"head\n1\nX\n")


EDITS = {
    "shortened": lambda path: path.write_bytes(b"head\n2\n"),
    "lengthened": lambda path: path.write_bytes(b"head\n1 note\n2\n"),
    "same length": overwrite_in_place,
    "cut in a row": lambda path: os.truncate(path, 6),
    "emptied": lambda path: path.write_bytes(b""),
    "saved by rename": lambda path: save_by_rename(path, b"head\n2\n1\n"),
    "file deleted": os.unlink,
    "folder deleted": lambda path: shutil.rmtree(path.parent),
}


@pytest.mark.parametrize("moment", ["between batches", "within a batch"])
@pytest.mark.parametrize("edit", EDITS)
def test_a_live_file_that_is_damaged_begins_again(tmp_path, monkeypatch, edit, moment):
    with opened(tmp_path) as (store, job):
        other, path, left = JobStore(store, "other"), job.path / "t.csv", []
        commit(store, (job, b"head\n1\n2\n"), (other, b"head\n1\n"))

        def damage():
            EDITS[edit](path)
            left.extend(file.read_bytes() for file in job.path.glob("*"))

        def commit_and_damage(*arguments):
            monkeypatch.undo()
            store._commit(*arguments)
            damage()

        if moment == "between batches":
            damage()
        else:
            monkeypatch.setattr(store, "_commit", commit_and_damage)
        commit(store, (job, b"3\n"), (other, b"2\n"))
        commit(store, (job, b"4\n"))
        assert path.read_bytes() == b"head\n3\n4\n"
        assert [copy.read_bytes() for copy in job.path.glob("edited1_t.csv")] == left
        assert ((other.path / "t.csv").read_bytes(), other.gaps) == (b"head\n1\n2\n", [])
        (gap,) = job.gaps
        assert gap.startswith("t.csv was removed" if "deleted" in edit else "t.csv was edited")
    with opened(tmp_path) as (store, job):
        assert job.repair() and job.gaps == [gap]


def test_a_file_that_is_saved_unchanged_goes_on(tmp_path):
    with opened(tmp_path) as (store, job):
        commit(store, (job, b"head\n1\n"))
        save_by_rename(job.path / "t.csv", b"head\n1\n")
        commit(store, (job, b"2\n"))
        assert ((job.path / "t.csv").read_bytes(), job.gaps) == (b"head\n1\n2\n", [])


def test_a_folder_that_cannot_be_written_concerns_only_its_job(tmp_path):
    with opened(tmp_path) as (store, job):
        other = JobStore(store, "other")
        job.path.touch()
        job.replace("summary.json", b"{}")
        commit(store, (job, b"head\n1\n"), (other, b"head\n1\n"))
        job.path.unlink()
        commit(store, (job, b"2\n"))
        assert (job.path / "t.csv").read_bytes() == b"head\n2\n"
        assert (other.path / "t.csv").read_bytes() == b"head\n1\n"
        assert job.gaps[0].startswith("summary.json and 1 more were not writable")


def test_the_state_is_saved_again_if_all_was_deleted(tmp_path):
    with opened(tmp_path) as (store, job):
        job.put("n", "", 1)
        commit(store, (job, b"head\n1\n"))
        shutil.rmtree(tmp_path)
        commit(store, (job, b"2\n"))
    with opened(tmp_path) as (store, job):
        assert job.repair() and job.load("n") == {"": 1} and "removed" in job.gaps[0]


@pytest.mark.parametrize("edit", ["cut in a row", "file deleted"])
def test_a_dumps_check_stops_at_a_damaged_file(tmp_path, edit):
    job = DirectWriter(tmp_path)
    job.append("t.csv", b"head\n1\n2\n")
    EDITS[edit](tmp_path / "t.csv")
    with pytest.raises(UsageError, match=r"t\.csv was removed or edited"):
        job.append("t.csv", b"3\n")
