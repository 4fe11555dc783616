import json
import random
import tempfile
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from probe_agent.sidecar.backlog import Backlog
from probe_proto.messages import CHUNK_BYTES

DATA = random.Random(0).randbytes(3 * CHUNK_BYTES)
amounts = st.integers(0, len(DATA)) | st.sampled_from([CHUNK_BYTES, 1, CHUNK_BYTES - 1])


@given(st.lists(st.tuples(st.sampled_from(["keep", "abort", "ack"]), amounts), max_size=8))
def test_what_is_pending_reads_back_from_memory_and_from_disk(actions):
    with tempfile.TemporaryDirectory() as root:
        backlog, model = Backlog(Path(root, "spool", "rank0"), memory=CHUNK_BYTES), b""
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
        read = b""
        while chunk := backlog.read(backlog.acknowledged + len(read), timeout=0):
            assert len(chunk) <= CHUNK_BYTES
            read += chunk
        assert read == model[backlog.acknowledged :]
        backlog.discard()
        assert not list(Path(root).iterdir())


def test_the_spool_has_a_cap(tmp_path):
    backlog = Backlog(tmp_path / "rank0", memory=CHUNK_BYTES, spool=2 * CHUNK_BYTES)
    assert backlog.has_room(100 * CHUNK_BYTES)
    backlog.append(DATA)
    backlog.commit()
    assert not backlog.has_room(CHUNK_BYTES)
    backlog.release(2 * CHUNK_BYTES)
    assert backlog.has_room(CHUNK_BYTES)


def test_a_spool_that_is_left_is_whole_and_private(tmp_path):
    backlog = Backlog(tmp_path / "rank0")
    backlog.append(DATA[:-5])
    backlog.commit()
    backlog.release(CHUNK_BYTES + 7)
    backlog.leave({"rank": 0})
    manifest = json.loads((backlog.folder / "stream.json").read_text())
    assert manifest == {
        "format": 1,
        "first": CHUNK_BYTES + 7,
        "end": len(DATA) - 5,
        "hello": {"rank": 0},
    }
    blocks = sorted(backlog.folder.glob("*.bytes"))
    assert b"".join(block.read_bytes() for block in blocks) == DATA[CHUNK_BYTES:-5]
    assert all(path.stat().st_mode & 0o077 == 0 for path in (backlog.folder, *blocks))
