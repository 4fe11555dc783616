"""Shared folders and spools, as they are while being written, copied or damaged."""

from probe_proto import spool
from probe_proto.spool import Manifest, StreamFolder
from tests.support.processes import wait_for
from tests.support.wire import ending, hello


def stream_folder(root, job, end=None, tally=(), **fields):
    folder = StreamFolder(root / f"rank0-{job}")
    folder.path.mkdir(parents=True)
    folder.write_manifest(Manifest(hello(job=job, **fields), end, dict(tally)))
    return folder


def test_streams_in_every_state_side_by_side(serve, tmp_path, call):
    root, data = tmp_path / "shared", call * 3 + ending(3)
    live = stream_folder(root, "live")
    live.write_segment(0, data[: 2 * len(call)])
    live.write_segment(2 * len(call), data[2 * len(call) :][:9])
    copying = stream_folder(root / "probe-spool-1", "copying", len(data))
    copying.write_segment(0, data)
    segment = copying.path / spool.segment_name(0)
    whole = segment.read_bytes()
    segment.write_bytes(whole[:50])
    stream_folder(root, "full", len(call) + 9, {"taken": 5}).write_segment(0, data[: len(call) + 9])
    stream_folder(root, "holed", len(data)).write_segment(0, call)
    killed = stream_folder(root, "killed")
    killed.write_manifest(Manifest(hello(job="killed"), 0, unfinished=True))  # It lags.
    killed.write_segment(0, data[: 2 * len(call) + 9])
    stream_folder(root, "future", version=99)
    (stream_folder(root, "garbled").path / spool.MANIFEST).write_text("{")

    server = serve("--nfs-path", root, "--rank-seconds", 8, own_flags=True)
    wait_for(lambda: live.checked() == 2 * len(call) and ".bytes is incomplete" in server.output)
    wait_for(lambda: live.segments() == [2 * len(call)])
    live.write_segment(2 * len(call) + 9, data[2 * len(call) + 9 :])
    segment.write_bytes(whole)

    for name in ("live", "copying"):
        wait_for(lambda name=name: server.job(name).summary["gaps"] == [])
        assert len(server.job(name).details()) == 3
    wait_for(lambda: not live.path.exists())
    wait_for(lambda: "its sidecar was killed" in str(server.job("killed").summary["gaps"]))
    assert len(server.job("killed").details()) == 2
    assert segment.read_bytes() == whole
    assert server.job("full").summary["gaps"] == [
        "rank 0: its spool had no room for the last calls",
        "4 calls were lost",
    ]
    assert f"from {len(call)} on are missing" in server.job("holed").summary["gaps"][0]
    for complaint in ("speaks protocol 1", "stream.json is incomplete or damaged"):
        assert server.output.count(complaint) == 1
    server.process.terminate()
    assert server.wait() == 3 and "Traceback" not in server.output
