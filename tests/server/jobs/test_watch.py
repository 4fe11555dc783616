"""The watch's records on their way through a real server."""

import math

import grpc
import pytest

from probe_proto import stream
from probe_proto.messages import message
from probe_server.results import load
from tests.server.intake.test_shared_folder import stream_folder
from tests.server.jobs.test_restart import begin
from tests.server.report.ranks import SECOND, anomaly, reading
from tests.support.processes import ENVIRONMENT, script, wait_for
from tests.support.wire import deliver, ending, negation


def watch(**fields):
    return b"".join(stream.frame(message("Record")(watch=fields).SerializeToString(), []))


BEFORE = negation(result=-1.0) + watch(
    anomalies=[anomaly(1, SECOND)], readings=[reading(0), reading(1, math.nan)]
)
AFTER = watch(readings=[reading(2, math.nan)]) + ending(1, steps=3)


def test_each_record_counts_once_across_a_kill_and_by_either_transport(serve, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    first = serve("--nfs-path", shared)
    begin(first, BEFORE, host="node7")
    assert "event: A NaN or infinity began at step 1 on rank 0 (node7)" in first.output
    first.kill()
    second = serve(after=first)
    deliver(second, BEFORE + AFTER, start="s")
    stream_folder(shared, "spooled", len(BEFORE + AFTER)).write_segment(0, BEFORE + AFTER)
    for name in ("job", "spooled"):
        summary = second.job(name).summary
        (event,), read = summary["events"], summary["watch"]["ranks"]["0"]
        assert (event["step"], event["last_step"], event["module"]) == (1, 2, "second")
        assert (read["loss"], read["watched"], read["unwatched"]) == ([1, "nan", "nan"], 3, {})
        assert summary["answer"]["status"] == 0
        assert summary["answer"]["headline"].startswith("A NaN at step 1; no faulty operator")
    (row,) = second.job("job").details()
    assert list(row.items())[-2:] == [("Max Magnitude", "1"), ("Non-finite Count", "0")]
    loaded = load(second.job("job").folder)[["process", "max_magnitude", "non_finite_count"]]
    assert loaded.to_numpy().tolist() == [[1, 1, 0]]


@pytest.mark.parametrize(
    "record",
    [watch(readings=[reading(1 << 60)]), b"".join(stream.frame(b"\x2a\x02\x0a\x7f", []))],
    ids=["absurd", "damaged"],
)
def test_a_bad_record_ends_only_its_own_stream(shared_server, record, request):
    with pytest.raises(grpc.RpcError) as refusal:
        deliver(shared_server, record, job=f"{request.node.callspec.id}-watch")
    assert refusal.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    deliver(shared_server, BEFORE + AFTER, job=(name := f"after-{request.node.callspec.id}-watch"))
    assert wait_for(lambda: shared_server.job(name).summary["events"])


BREAKING = """
import sys

if sys.orig_argv[1].endswith("probe-server"):
    from probe_server.jobs.job import Devices, Events

    Events.add_call = Events.add_watch = Events.end = Devices.explained = lambda *_: 1 / 0
"""


def test_a_failure_of_events_or_blame_is_a_gap_and_stops_no_verdict(serve, tmp_path, monkeypatch):
    script(tmp_path, BREAKING, "sitecustomize.py")
    monkeypatch.setitem(ENVIRONMENT, "PYTHONPATH", str(tmp_path))
    deliver(server := serve(), BEFORE + AFTER)
    summary = server.job("job").summary
    assert (summary["counts"]["pass"], summary["answer"]["status"]) == (1, 3)
    assert sorted(gap.partition(": ZeroDivisionError")[0] for gap in summary["gaps"]) == [
        "the server failed to compare devices",
        "the server failed to trace NaNs and spikes",
    ]
