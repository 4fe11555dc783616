import random
import tempfile
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from probe_agent.sidecar import backlog as backlog_module
from probe_agent.sidecar.backlog import Backlog
from probe_proto.messages import CHUNK_BYTES
from probe_proto.spool import Manifest, StreamFolder

DATA = random.Random(0).randbytes(3 * CHUNK_BYTES)
amounts = st.integers(0, len(DATA)) | st.sampled_from([CHUNK_BYTES, 1, CHUNK_BYTES - 1])


@given(st.lists(st.tuples(st.sampled_from(["keep", "abort", "ack"]), amounts), max_size=8))
def test_what_is_pending_reads_back_from_memory_and_from_disk(actions):
    with tempfile.TemporaryDirectory() as root:
        backlog, model = Backlog(Path(root, "spool", "rank0"), CHUNK_BYTES, 1 << 30), b""
        for action, amount in actions:
            if action == "ack":
                backlog.release(backlog.acknowledged + amount)
                continue
            backlog.append(DATA[:amount])
            if action == "keep":
                backlog.commit()
                model += DATA[:amount]
            else:
                backlog.roll_back()
            if list(Path(root).glob("spool/rank0/*.bytes")):  # As a kill would leave it.
                manifest = StreamFolder(path := Path(root, "spool", "rank0")).manifest()
                first, end = manifest.hello["offset"], manifest.end
                assert manifest.unfinished and first <= backlog.acknowledged
                assert spooled(path)[: end - first] == model[first:end] and end <= len(model)
        read = b""
        while chunk := backlog.read(backlog.acknowledged + len(read), timeout=0)[1]:
            assert len(chunk) <= CHUNK_BYTES
            read += chunk
        assert read == model[backlog.acknowledged :]
        backlog.discard()
        assert not list(Path(root).iterdir())


def filled(folder, data, memory=8, spool=8, **about):
    backlog = Backlog(folder, memory * CHUNK_BYTES, spool * CHUNK_BYTES, **about)
    backlog.append(data)
    backlog.commit()
    return backlog


def spooled(path):
    folder, data = StreamFolder(path), b""
    first = folder.manifest().hello["offset"]
    while piece := folder.read(first + len(data)):
        data += piece
    return data


def test_a_reader_that_acknowledgements_have_overtaken_goes_on_from_them(tmp_path):
    backlog = filled(tmp_path / "rank0", DATA)
    backlog.release(CHUNK_BYTES + 7)
    assert backlog.read(5, timeout=0) == (CHUNK_BYTES + 7, DATA[CHUNK_BYTES + 7 : 2 * CHUNK_BYTES])


def test_the_spool_has_a_cap(tmp_path):
    assert not filled(tmp_path / "empty", b"", memory=1, spool=4).has_room(100 * CHUNK_BYTES)
    backlog = filled(tmp_path / "rank0", DATA, memory=1, spool=4)
    assert not backlog.has_room(CHUNK_BYTES)
    backlog.release(2 * CHUNK_BYTES)
    assert backlog.has_room(CHUNK_BYTES)


def test_nothing_goes_into_the_disks_reserve(tmp_path, monkeypatch):
    monkeypatch.setattr(backlog_module, "disk_room", lambda path: -1)
    assert not filled(tmp_path / "empty", b"", memory=1).has_room(2 * CHUNK_BYTES)
    assert filled(tmp_path / "rank0", DATA).leave() == len(DATA)
    assert not list(tmp_path.iterdir())


def test_a_spool_that_is_left_is_whole_and_private(tmp_path):
    path = tmp_path / "spool" / "rank0"
    backlog = filled(path, DATA[:-5], hello={"rank": 0}, tally=lambda: {"taken": 3})
    backlog.release(CHUNK_BYTES + 7)
    assert backlog.leave() == 0
    backlog.release(len(DATA))  # An answer that comes too late takes nothing away.
    hello = {"rank": 0, "offset": CHUNK_BYTES + 7}
    assert StreamFolder(path).manifest() == Manifest(hello, len(DATA) - 5, {"taken": 3})
    assert spooled(path) == DATA[CHUNK_BYTES + 7 : -5]
    assert all(made.stat().st_mode & 0o077 == 0 for made in tmp_path.rglob("*"))


def test_a_spool_that_is_too_small_keeps_the_beginning(tmp_path):
    backlog = filled(tmp_path / "rank0", DATA, memory=1, spool=2)
    assert backlog.leave() == CHUNK_BYTES
    assert StreamFolder(tmp_path / "rank0").manifest().end == 2 * CHUNK_BYTES
    assert spooled(tmp_path / "rank0") == DATA[: 2 * CHUNK_BYTES]
