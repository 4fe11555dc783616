"""The server, driven through its gRPC contract."""

import os
import signal

import grpc
import pytest

from probe_proto import stream
from probe_proto.call import Call, Site, Tensor
from tests.support.processes import children, wait_for
from tests.support.wire import Connection, deliver, ending, framed


def test_a_cut_connection_resumes_with_no_call_twice(serve, call):
    server, data = serve("--rank-list", 0), call * 5 + ending(5)
    with Connection(server, start="same") as first:
        first.send(data[: 2 * len(call) + 9])
        first.await_offset(2 * len(call))
    with Connection(server, start="same") as second:
        assert next(second.acks).offset == 2 * len(call)
        second.send(data[2 * len(call) :], 2 * len(call))
        second.finish(len(data))
    assert server.wait() == 0 and len(server.details()) == 5
    assert server.summary["bytes_received"] == len(data)


def test_lost_calls_are_counted_with_their_reason(serve, call):
    server = serve("--rank-list", 0)
    deliver(server, call + ending(4, spool_full=2))
    assert server.wait() == 3 and server.summary["counts"]["lost"] == 3
    assert sorted(server.summary["reasons"]["lost"].values()) == [1, 2]


def test_one_job_waits_for_all_its_ranks_and_takes_no_other(serve, call):
    server = serve("--rank-list", "0,1")
    deliver(server, call + ending(1), job_is_shared=True)
    with pytest.raises(grpc.RpcError, match="serves only job"):
        deliver(server, call, job="other", job_is_shared=True, rank=1)
    wait_for(lambda: "for rank 1" in server.output)
    server.process.send_signal(signal.SIGINT)
    assert server.wait() == 3 and server.summary["gaps"] == ["rank 1 never connected"]


def test_a_job_id_that_comes_again_gets_its_own_folder(shared_server, call):
    for calls, folder in (1, "again"), (2, "again.2"):
        deliver(shared_server, call * calls + ending(calls), job="again")
        assert shared_server.job(folder).summary["counts"]["pass"] == calls


def test_an_earlier_runs_results_are_kept(serve, call, tmp_path):
    (tmp_path / "results0").mkdir()
    (tmp_path / "results0" / "summary.json").write_text("earlier")
    server = serve("--rank-list", 0)
    deliver(server, call + ending(1))
    assert server.wait() == 0
    assert [path.read_text() for path in server.folder.glob("summary_before_*")] == ["earlier"]


@pytest.mark.parametrize(
    ("options", "data", "code"),
    [
        ({"own": ()}, b"", grpc.StatusCode.UNAVAILABLE),
        ({"version": 99}, b"", grpc.StatusCode.FAILED_PRECONDITION),
        ({"job": "garbled"}, stream.frame(b"\xff\xff")[0], grpc.StatusCode.INVALID_ARGUMENT),
    ],
)
def test_refusals(shared_server, options, data, code):
    with (
        pytest.raises(grpc.RpcError) as refusal,
        Connection(shared_server, **options) as connection,
    ):
        connection.send(data)
        connection.await_offset(1)
    assert refusal.value.code() == code


def test_a_bad_call_or_a_dead_worker_costs_one_skip(serve, call):
    server = serve("--rank-list", 0, "--metrics-port", 0)
    (worker,) = children(server.process.pid)
    os.kill(worker, signal.SIGSTOP)
    misfit = Call("aten.neg.default", Site(), args=(Tensor("float32", (9,), (1,), b"1234"),))
    data = call + framed(misfit) + call + ending(3)
    with Connection(server) as connection:
        connection.send(data)
        wait_for(lambda: server.metrics()["probe_queued_calls"] == 3)
        os.kill(worker, signal.SIGKILL)
        connection.finish(len(data))
    assert server.wait() == 3
    crashed, unread, good = server.details()
    assert "crashed" in crashed["Message"] and "do not fill" in unread["Message"]
    assert [row["Status"] for row in (crashed, unread, good)] == ["SKIP", "SKIP", "pass"]
