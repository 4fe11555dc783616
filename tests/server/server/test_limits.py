"""What a sender cannot make the server do."""

import asyncio
import os
import signal

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from probe_proto.call import Call, Tensor
from probe_server.limits import ByteSemaphore
from probe_server.replay.skip_reasons import failed
from tests.support.processes import children, wait_for
from tests.support.wire import Connection, channel, deliver, ending, framed, negation


def test_a_few_bytes_cannot_ask_for_much_memory_or_time(serve, call):
    server = serve("--rank-list", 0, "--replay-mib", 256, "--replay-seconds", 5)
    one = Tensor("float32", (1,), (1,), bytes(4))
    broadcast = Tensor("float32", (1 << 40,), (0,), bytes(4))
    data = [
        framed(Call("aten.sum.default", args=(broadcast,), result=one)),
        framed(Call("aten.ones.default", args=([1 << 27],), result=one)),
        negation(size=17 << 20),
        call,
    ]
    with Connection(server) as connection:
        connection.send(b"".join(data))
        connection.await_offset(sent := sum(map(len, data)))
        os.kill(children(server.process.pid)[0], signal.SIGSTOP)
        connection.send(rest := call * 2 + ending(6), sent)
        connection.finish(sent + len(rest))
    assert server.wait() == 3  # It could not judge them.
    assert [
        row["Message"] if row["Status"] == "SKIP" else row["Status"] for row in server.details()
    ] == [
        *[failed("its replay needs more than the server's limit of 256 MiB")] * 2,
        failed("it is over this server's limit of 128 MiB a call"),
        "pass",
        failed("the replay made no progress for 5 s"),
        "pass",
    ]


def test_streams_health_and_metrics(serve, call):
    server = serve("--max-streams", 1, "--health-port", 0, "--metrics-port", 0)
    plain = server.output.partition("health on ")[2].split()[0]
    for way in channel(server), grpc.insecure_channel(plain, [("grpc.enable_http_proxy", 0)]):
        with way:
            health, ask = health_pb2_grpc.HealthStub(way), health_pb2.HealthCheckRequest
            answer = health.Check(ask())
            assert answer.status == next(health.Watch(ask())).status == answer.SERVING
            assert next(health.Watch(ask(service="other"))).status == answer.SERVICE_UNKNOWN
            with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
                health.Check(ask(service="other"))
    with Connection(server) as first:
        next(first.acks)
        with pytest.raises(grpc.RpcError, match="raise --max-streams") as refusal:
            deliver(server, call)
        assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        first.send(data := call + negation(result=2.0) + ending(5))
        first.finish(len(data))
    expected = {
        'probe_verdicts_total{status="pass"}': 1,
        'probe_verdicts_total{status="error"}': 1,
        "probe_received_bytes_total": len(data),
        "probe_refused_streams_total": 1,
        "probe_lost_calls": 3,
        "probe_queued_calls": 0,
        "probe_queued_bytes": 0,
        "probe_open_streams": 0,
    }
    wait_for(lambda: expected.items() <= server.metrics().items(), 30)

    with Connection(server, job="cut") as cut:  # Half a record gives its memory back.
        cut.send(call[:40])
        wait_for(lambda: server.metrics()["probe_queued_bytes"])
    wait_for(lambda: not server.metrics()["probe_queued_bytes"])


def test_progress_is_a_streams_own_and_chunks_may_skip_only_what_was_taken(shared_server, call):
    with Connection(shared_server, job="own") as connection:
        before = next(connection.acks).progress
        deliver(shared_server, call * 9 + ending(9), job="another")
        connection.send(call * 2)
        assert connection.await_offset(2 * len(call)).progress == before + 1
        connection.send(call[:9])  # Sent again, and overtaken by its acknowledgement.
        connection.send(call, 2 * len(call))
        connection.await_offset(3 * len(call))
        connection.send(call, 4 * len(call))
        with pytest.raises(grpc.RpcError, match="are missing"):
            connection.await_offset(5 * len(call))


def test_memory_is_granted_in_order_and_a_sender_that_leaves_takes_none():
    async def scenario():
        memory = ByteSemaphore(10)
        await memory.acquire(6)
        large, gone, small = (asyncio.ensure_future(memory.acquire(size)) for size in (99, 5, 1))
        await asyncio.sleep(0)
        gone.cancel()
        await asyncio.sleep(0)
        assert memory.held == 6
        memory.release(6)
        await large
        assert (memory.held, small.done()) == (99, False)
        memory.release(99)
        await small
        assert memory.held == 1

    asyncio.run(scenario())
