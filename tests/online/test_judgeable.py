"""What travels of large tables, and of calls that the server cannot judge."""

import json

import grpc
import pytest

from probe_proto import stream
from probe_proto.call import Call
from probe_proto.capabilities import NO_REFERENCE
from probe_proto.messages import message
from probe_server.replay.skip_reasons import failed
from tests.support import processes
from tests.support.wire import Connection, deliver, ending, framed, negation

MIB = 1 << 20
WRAPS_AROUND = """
    import torch

    right = torch.library.get_kernel(torch.ops.aten.embedding.default, "CPU")

    def wraps_around(keys, weight, indices, *rest):
        return right.call_boxed(keys, weight, indices % (1 << 14), *rest)

    library = torch.library.Library("aten", "IMPL")
    library.impl("embedding", wraps_around, "CPU", with_keyset=True)
"""
LOOKUPS = """
    import prepare, torch

    table = torch.nn.Embedding(1 << 15, 1 << 10)
    table(torch.arange(8) * 2000)
    table(torch.arange(8) * 4000)
"""
UNJUDGED = """
    import json, time, torch
    from probe_agent.online.task import current_task
    from probe_agent.pytorch import checked_kernel

    @checked_kernel
    def paged(query, cache):
        return query + cache[0]

    @checked_kernel(writes="out")
    def spills(cache, out):
        out.as_strided([9], [1]).fill_(1)

    query, cache, large = torch.ones(8), torch.empty(1 << 20, 8), torch.empty(40 << 20)
    paged(query, cache)
    sidecar = current_task().sidecar
    while sidecar.findings.capabilities is None:
        time.sleep(0.01)
    before = sidecar.written
    paged(query, cache)
    large.max()
    spills(cache, torch.zeros(64)[:8])
    print(json.dumps(sidecar.written - before))
"""


def test_lookups_in_a_large_table_send_their_rows_and_are_judged(shared_server, tmp_path):
    fault = processes.script(tmp_path, WRAPS_AROUND, "prepare.py")
    _, results = shared_server.check(processes.script(tmp_path, LOOKUPS), "--coverage", "all")
    summary = results.summary
    assert summary["bytes_received"] < MIB and summary["gaps"] == []
    rows = [(r["Operator"], r["Shape"], r["Status"]) for r in results.details()]
    assert [row for row in rows if "(8,)" not in row] == [
        ("aten.normal_.default", "(32768, 1024)", "pass"),
        ("aten.embedding.default", "(8, 1024)", "pass"),
        ("aten.embedding.default", "(8, 1024)", "error"),
    ]
    (finding,) = summary["findings"]
    assert finding["cases"][0]["shapes"] == "[32768, 1024], [8]"
    script = shared_server.folder / finding["reproducer"]
    assert processes.run("python", script).returncode == 0
    fault.rename(script.with_name("prepare.py"))
    assert processes.run("python", script).returncode == 1


def test_what_cannot_be_judged_does_not_travel_and_once_known_is_not_read(serve, tmp_path):
    server = serve("--replay-mib", 256)
    process, results = server.check(processes.script(tmp_path, UNJUDGED), "--coverage", "all")
    assert json.loads(process.stdout) < 1 << 14 and results.summary["bytes_received"] < 1 << 14
    rows = [(r["Operator"], r["Status"], r["Message"]) for r in results.details()]
    stray = "wrote outside its output: 2 bytes beside the view changed"
    assert [row for row in rows if row[1] != "pass"] == [
        *[("custom.paged.default", "SKIP", NO_REFERENCE)] * 2,
        ("aten.max.default", "SKIP", failed("it is over this server's limit of 128 MiB a call")),
        ("custom.spills.default", "error", f"{stray}; {NO_REFERENCE}"),
    ]
    assert len(results.summary["gaps"]) == 1


def test_a_call_left_unread_for_an_earlier_server_is_a_gap_if_it_has_a_reference(shared_server):
    names = "npu.npu_rms_norm.default", "mine.other.default"
    calls = [framed(Call(name, unreadable=NO_REFERENCE)) for name in names]
    deliver(shared_server, b"".join(calls) + ending(2), job="other-plugins")
    assert [row["Message"] for row in shared_server.job("other-plugins").details()] == [
        failed("its values were left out, because an earlier server had no reference"),
        NO_REFERENCE,
    ]


@pytest.mark.parametrize(("cut", "withheld"), [(-8, 7), (-9, 8), (5, 8)])
def test_a_withheld_payload_must_be_that_of_its_head(shared_server, cut, withheld):
    record = negation()
    assert stream.PREFIX.unpack_from(record)[1] == 8
    with Connection(shared_server, job="withheld", wants_capabilities=True) as connection:
        assert "npu.npu_rms_norm" in next(connection.acks).capabilities.references
        connection.upload(message("Upload")(chunk=record[:cut], withheld=withheld))
        with pytest.raises(grpc.RpcError, match="does not follow the head of its record"):
            list(connection.acks)
