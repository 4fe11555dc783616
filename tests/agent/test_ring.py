import os
import random
import socket
import threading

import pytest

from probe_agent.online import ring


@pytest.fixture
def ends():
    first, second = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    memory = ring.new_memory()
    with first, second:
        yield ring.Writer(memory, first), ring.Reader(memory, second), second
    os.close(memory)


def test_records_of_any_size_pass_whole_and_in_order(ends):
    writer, reader, _ = ends
    noise = random.Random(0)
    sizes = [1, 4 << 20, 5, ring.CAPACITY + 12345, *(noise.randrange(1, 9 << 20) for _ in range(9))]
    records = [[b"head", noise.randbytes(size), b""] for size in sizes]
    received = []

    def receive():
        for flags, parts in reader.pieces(lambda: True):
            if ring.Flag.FIRST in flags:
                received.append(bytearray())
            received[-1] += b"".join(parts)

    thread = threading.Thread(target=receive)
    thread.start()
    for record in records:
        writer.put(record, ring.Flag.CALL)
    writer.close()
    thread.join()
    assert received == [b"".join(record) for record in records]


def test_a_frozen_sidecar_is_given_up_on(ends, monkeypatch):
    monkeypatch.setattr(ring, "STALL_SECONDS", 0.1)
    with pytest.raises(ring.SidecarGone, match="not moved"):
        ends[0].put([bytes(ring.CAPACITY + 1)], ring.Flag.CALL)


def test_a_dead_sidecar_is_noticed(ends):
    ends[2].close()
    with pytest.raises(ring.SidecarGone, match="died"):
        ends[0].put([b"x"], ring.Flag.CALL)
