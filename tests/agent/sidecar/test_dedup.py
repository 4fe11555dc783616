import random
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from probe_agent.sidecar.backlog import Backlog
from probe_agent.sidecar.dedup import DedupEncoder
from probe_proto import graph, messages
from probe_proto.call import Call, Tensor
from probe_proto.errors import WireError
from probe_proto.messages import CHUNK_BYTES, message
from probe_server.intake.grpc_service import DedupCache, DedupMiss
from tests.support.wire import framed

SIZES = (0, 9, 4096, 4096, 300_000, CHUNK_BYTES, 2 * CHUNK_BYTES + 5)
CONTENTS = [random.Random(seed).randbytes(size) for seed, size in enumerate(SIZES)]


def record(picks):
    copies = (bytearray(CONTENTS[pick]) for pick in picks)
    return framed(Call("x", args=tuple(Tensor("uint8", (len(c),), (1,), c) for c in copies)))


def carry(encoder, window, stream):
    """Move all that is committed into `stream`, and return how many bytes travelled."""
    travelled = 0
    while data := encoder.next_upload():
        upload, chunk = messages.split_upload(data)
        assert upload.offset == len(stream) and len(chunk) <= CHUNK_BYTES
        stream += b"".join(piece for piece, _ in window.unpack(upload, chunk))
        window.trim(encoder.window)
        travelled += len(chunk)
    return travelled


def add(backlog, data):
    backlog.append(data)
    backlog.commit()
    return data


@given(
    st.lists(
        st.tuples(st.lists(st.integers(0, len(SIZES) - 1), max_size=3), st.booleans()), max_size=5
    ),
    st.sampled_from([0, 5000, CHUNK_BYTES, 3 * CHUNK_BYTES, 1 << 30]),
)
def test_the_stream_arrives_whole_whatever_the_window(calls, reach):
    with tempfile.TemporaryDirectory() as root:
        backlog = Backlog(Path(root, "rank0"), 4 * CHUNK_BYTES, 1 << 30)
        encoder, window, arrived, sent, travelled = (
            DedupEncoder(backlog),
            DedupCache(),
            bytearray(),
            b"",
            0,
        )
        encoder.window = reach
        for picks, at_once in calls:
            sent += add(backlog, record(picks))
            travelled += carry(encoder, window, arrived) if at_once else 0
        travelled += carry(encoder, window, arrived)
        assert arrived == sent
        if reach == 1 << 30:
            distinct = {pick for picks, _ in calls for pick in picks}
            assert travelled <= sum(SIZES[pick] for pick in distinct) + 300 * len(calls)


def test_even_a_small_graph_travels_once(tmp_path):
    backlog = Backlog(tmp_path / "rank0", 4 * CHUNK_BYTES, 0)
    encoder, window, arrived = DedupEncoder(backlog), DedupCache(), bytearray()
    encoder.window = 1 << 30
    held = graph.to_tensor(graph.Graph(tuple(graph.Node(f"x{i}", graph.INPUT) for i in range(50))))
    call = framed(Call("compiled.f", kwargs={graph.KEYWORD: held}))
    sent = b"".join(add(backlog, call) for _ in range(10))
    assert carry(encoder, window, arrived) < len(held.data) + 10 * 100 and arrived == sent


def test_an_acknowledgement_from_an_earlier_connection_moves_it_on(tmp_path):
    backlog = Backlog(tmp_path / "rank0", 64 * CHUNK_BYTES, 0)
    encoder, window = DedupEncoder(backlog), DedupCache()
    encoder.window = 1 << 30
    first, second = add(backlog, record([6])), add(backlog, record([6, 6]))
    list(window.unpack(*messages.split_upload(encoder.next_upload())))
    backlog.release(len(first))
    assert encoder.next_upload() == b""
    arrived = bytearray(first)
    assert carry(encoder, window, arrived) < len(first) + 300 and arrived == first + second


@pytest.mark.parametrize(
    ("repeat", "error"),
    [
        ({"source": 0, "size": 5}, DedupMiss),
        ({"source": 19, "size": 2}, WireError),
        ({"at": 1, "source": 15, "size": 1}, WireError),
    ],
)
def test_a_repeat_of_what_is_not_there_is_refused(repeat, error):
    window = DedupCache()
    for _ in range(2):
        list(window.unpack(message("Upload")(keep=True), bytes(10)))
    window.trim(5)
    with pytest.raises(error):
        list(window.unpack(message("Upload")(repeats=[repeat]), b""))


def test_a_message_cannot_ask_for_repeats_without_end():
    repeats = [{"size": 1}] * messages.MOST_REPEATS
    assert len(
        messages.split_upload(messages.join_upload([b"x"], repeats=repeats))[0].repeats
    ) == len(repeats)
    with pytest.raises(WireError, match="over 1,000 repeats"):
        messages.split_upload(messages.join_upload([b"x"], repeats=[*repeats, {}]))


@given(st.sampled_from([0, 1, 127, 128, 16383, 16384, CHUNK_BYTES]), st.integers(0, 1 << 62))
def test_an_upload_is_what_protobuf_writes(size, offset):
    chunk = CONTENTS[-1][:size]
    data = messages.join_upload([chunk[:1], chunk[1:]], offset=offset)
    assert data == message("Upload")(chunk=chunk, offset=offset).SerializeToString()
    upload, found = messages.split_upload(data)
    assert (upload.offset, found) == (offset, chunk)


@given(st.binary(max_size=12), st.sampled_from([b"", b"\x12"]))
def test_any_bytes_are_read_as_protobuf_reads_them(tail, head):
    try:
        expected = message("Upload").FromString(head + tail).chunk
    except Exception:
        with pytest.raises(WireError):
            messages.split_upload(head + tail)
    else:
        assert messages.split_upload(head + tail)[1] == expected
