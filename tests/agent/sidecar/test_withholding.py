import tempfile
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from probe_agent.online.findings_log import FindingsLog
from probe_agent.sidecar.backlog import Backlog
from probe_agent.sidecar.progress import FeedbackRelay, Progress
from probe_agent.sidecar.withholding import WithholdingEncoder
from probe_proto import messages
from probe_proto.call import MINDSPORE, Call, Tensor
from probe_proto.capabilities import Capabilities
from probe_proto.messages import CHUNK_BYTES
from probe_server.intake.grpc_service import DedupCache
from tests.support.wire import framed

SERVER = Capabilities(frozenset({"aten", "mine.known", "mine.partly.out"}), 2 * CHUNK_BYTES, "no")
# An operator, the call's other fields, its size, and whether that is withheld.
KINDS = [
    ("aten.neg.default", {}, 9, False),
    ("aten.neg.default", {}, 2 * CHUNK_BYTES, False),
    ("aten.neg.default", {}, 2 * CHUNK_BYTES + 1, True),
    ("mine.known.default", {}, 50_000, False),
    ("mine.partly.out", {}, 50_000, False),
    ("mine.partly.default", {}, 50_000, True),
    ("mine.other.default", {}, CHUNK_BYTES, True),
    ("mine.other.default", {"stray_bytes": 4}, 50_000, False),
    ("Mint.tanh", {"framework": MINDSPORE}, 50_000, False),
]


@given(st.lists(st.tuples(st.sampled_from(KINDS), st.booleans()), max_size=6), st.booleans())
def test_only_what_this_server_cannot_judge_is_withheld(calls, has_said):
    with tempfile.TemporaryDirectory() as root:
        backlog = Backlog(Path(root, "rank0"), 4 * CHUNK_BYTES, 1 << 30)
        encoder, cache = WithholdingEncoder(backlog), DedupCache()
        encoder.capabilities, encoder.dedup.window = SERVER if has_said else None, 1 << 30
        arrived, expected = bytearray(), b""

        def carry():
            while data := encoder.next_upload():
                upload, chunk = messages.split_upload(data)
                assert upload.offset == len(arrived)
                arrived.extend(b"".join(piece for piece, _ in cache.unpack(upload, chunk)))
                arrived.extend(bytes(upload.withheld))

        for (operator, fields, size, withheld), at_once in calls:
            tensor = Tensor("uint8", (size,), (1,), b"x" * size)
            backlog.append(record := framed(Call(operator, args=(tensor,), **fields)))
            backlog.commit()
            expected += record[:-size] + bytes(size) if withheld and has_said else record
            if at_once:
                carry()
        carry()
        assert arrived == expected


def test_the_job_knows_the_capabilities_only_while_their_server_is_connected(monkeypatch):
    monkeypatch.setattr("probe_agent.online.findings_log._POLL_SECONDS", -1)
    log, progress = FindingsLog(), Progress()
    relay = FeedbackRelay(log.descriptor, 0)
    for said in (None, SERVER, SERVER, None, Capabilities(frozenset(), 1, "")):
        progress.capabilities = said
        relay.pass_on(progress)
        assert (log.capabilities, log.read().findings) == (said, {})
