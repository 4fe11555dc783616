"""Servers and ranks that end too early, and start again."""

import resource

import grpc
import pytest

from probe_proto import stream
from tests.support.processes import children, is_running, run, wait_for
from tests.support.wire import Connection, deliver, ending, negation, step_end

FORWARD = negation("Torch.neg.0") + negation("Torch.neg.1", result=5.0)
REST = negation("Torch.neg.0", backward=True) + negation("Torch.neg.1") + step_end(0, 4) + ending(4)


def begin(server, data=FORWARD, **hello):
    with Connection(server, **{"start": "s", **hello}) as connection:
        connection.send(data)
        connection.await_offset(len(data))


@pytest.mark.parametrize(("ending_by", "flags"), [("kill", ()), ("terminate", ("--rank-list", 0))])
def test_a_restarted_server_carries_on_in_the_middle_of_a_step(serve, ending_by, flags):
    first = serve(*flags)
    begin(first)
    workers = children(first.process.pid)
    getattr(first.process, ending_by)()
    first.wait()
    wait_for(lambda: not any(map(is_running, workers)))
    if flags:
        assert len(first.results()) == 2 and "stopped before" in first.summary["gaps"][0]
    (details,) = first.folder.rglob("*_details_*")
    with details.open("ab") as file:
        file.truncate(file.tell() - 20)  # As a kill in the middle of a write leaves it.

    second = serve(after=first)
    with Connection(second, start="s") as connection:
        ack = next(connection.acks)
        assert (ack.offset, ack.counts["error"], list(ack.findings)) == (
            len(FORWARD),
            1,
            ["aten.neg.default"],
        )
        connection.send(FORWARD + REST)  # A sender may repeat what it is unsure of.
        connection.finish(len(FORWARD + REST))
    results = second.job("" if flags else "job")
    assert results.summary["findings"][0]["checked"] == 4
    assert [
        (row["API Name"][10:], row["Status"], row["Operator"]) for row in results.details()
    ] == [
        (name, status, "aten.neg.default")
        for name, status in [
            ("0.forward.output.0", "pass"),
            ("1.forward.output.0", "error"),
            ("0.backward.output.0", "pass"),
            ("1.forward.output.1", "pass"),
        ]
    ]
    assert [list(row.values())[:3] for row in results.results()] == [
        ["Torch.neg.0", "pass", "pass"],
        ["Torch.neg.1", "error", " "],
    ]
    summary = results.summary
    assert (summary["counts"]["pass"], summary["gaps"], summary["findings"][0]["count"]) == (
        3,
        [],
        1,
    )
    assert summary["bytes_received"] == len(FORWARD + REST)


def test_a_new_run_does_not_mix_with_one_that_was_cut_short(serve, call):
    first = serve("--rank-list", 0)
    begin(first)
    first.kill()
    other_way = run(
        "probe-server",
        "--insecure",
        "--port",
        0,
        "--workers",
        1,
        "--rank-list",
        0,
        "-o",
        first.folder,
        "--three-way",
    )
    assert other_way.returncode == 2 and "give the same to carry on" in other_way.stderr
    second = serve(after=first)
    deliver(second, call + ending(1), job="next")
    assert (second.wait(), second.summary["job"], second.summary["counts"]["pass"]) == (
        0,
        "next",
        1,
    )
    tables = [
        path.read_text("utf-8-sig").splitlines() for path in sorted(second.folder.glob("*.csv"))
    ]
    assert [len(lines) for lines in tables] == [3, 2, 3, 2]


def test_an_ended_stream_that_comes_again_is_only_acknowledged(shared_server, call):
    deliver(shared_server, call + ending(1), job="twice", start="twice")
    results = shared_server.job("twice")
    deliver(shared_server, call + ending(1), job="barrier")  # By now the first is put away.
    deliver(shared_server, call + ending(1), job="twice", start="twice")
    assert len(results.details()) == 1 and not (shared_server.folder / "twice.2").exists()


def test_a_failed_rank_joins_again_and_one_that_vanishes_ends_the_wait(serve, call):
    server = serve("--rank-list", "0,1", "--rank-seconds", 5)
    deliver(server, call + ending(1), rank=1)
    wait_for(lambda: "25 s for rank 0" in server.output)
    deliver(server, call + b"".join(stream.end({"taken": 1}, may_return=True)))
    wait_for(lambda: "for rank 0 to be started again" in server.output)
    begin(server, call)
    assert server.wait() == 3 and len(server.details()) == len(server.results()) == 2
    assert server.summary["gaps"] == ["rank 0: its connection broke, and nothing more came for 5 s"]


def test_a_disk_that_takes_no_more_is_an_error_with_nothing_acknowledged(serve):
    first = serve("--rank-list", 0)
    begin(first)
    resource.prlimit(first.process.pid, resource.RLIMIT_FSIZE, (4096, 4096))
    offsets = []
    with Connection(first, start="s") as connection:
        connection.send(REST, len(FORWARD))
        with pytest.raises(grpc.RpcError):
            offsets.extend(ack.offset for ack in connection.acks)
    assert first.wait() == 2 and "start again on the same -o" in first.output
    assert set(offsets) == {len(FORWARD)} and "Traceback" not in first.output
    second = serve(after=first)
    deliver(second, FORWARD + REST, start="s")
    assert second.wait() == 1 and len(second.details()) == 4


def test_the_processes_of_a_rank_keep_their_names_apart_across_a_restart(serve):
    one, two = negation("Torch.neg.0"), negation("Torch.neg.0") + negation("Tensor.neg.0")
    first = serve()
    begin(first, one)
    begin(first, two, start="t")
    first.kill()
    second = serve(after=first)
    deliver(second, negation("Tensor.neg.0") + ending(1), start="u")
    for start, data, calls in ("t", two, 3), ("s", one, 2):
        deliver(second, data + negation("Torch.neg.0", backward=True) + ending(calls), start=start)
    results = second.job("job")
    assert [[*list(row.values())[:3], row["Process"]] for row in results.results()] == [
        ["Tensor.neg.3000000000", "pass", " ", "3"],
        ["Torch.neg.2000000000", "pass", "pass", "2"],
        ["Tensor.neg.0", "pass", " ", "2"],
        ["Torch.neg.0", "pass", "pass", "1"],
    ]
    assert len({row["API Name"] for row in results.details()}) == 6
    assert [row["Process"] for row in results.details()] == list("122321")
