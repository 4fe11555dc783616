import ctypes
import os
import random
import socket
import threading
import time

import pytest
import xxhash

from probe_agent.online import ring, tensor_store
from probe_agent.settings import Coverage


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


@pytest.mark.parametrize("calls", ["all", "sample"])
def test_stored_copies_arrive_as_they_were_when_they_were_kept(ends, calls):
    """The same few originals come again and again, changed or not, and the reader is slow."""
    writer, reader, _ = ends
    writer.coverage, noise = Coverage(calls, 1.0), random.Random(1)
    sizes = [1, 70, 5000, 1 << 20, 3 << 20, 5 << 20, 9 << 20, tensor_store.CAPACITY + 1]
    originals = [bytearray(noise.randbytes(size)) for size in sizes]
    sent, received, stored = [], [], 0

    def receive():
        for flags, parts in reader.pieces(lambda: True):
            time.sleep(0.002)
            if ring.Flag.FIRST in flags:
                received.append(xxhash.xxh3_64())
            for part in parts:
                received[-1].update(part)

    thread = threading.Thread(target=receive)
    thread.start()
    for _ in range(120):
        loan, record, digest = writer.borrow_store(), [b"head"], xxhash.xxh3_64(b"head")
        assert writer.borrow_store() is None
        for original in noise.choices(originals, [4] * 7 + [1], k=noise.randrange(5)):
            address = ctypes.addressof(ctypes.c_char.from_buffer(original))
            copy = loan.store.keep(address, len(original))
            stored += copy is not None
            record.append(copy or bytes(original))
            digest.update(original)
            if changes := noise.random() < 0.5:
                original[noise.choice([0, -1])] ^= noise.randrange(1, 256)
            assert loan.store.is_unchanged(record[-1], address) == bool(copy and not changes)
        if noise.random() < 0.9:  # Or its kernel has raised.
            writer.put(record, ring.Flag.CALL)
            sent.append(digest.digest())
        del loan
    writer.close()
    thread.join()
    assert [digest.digest() for digest in received] == sent
    assert stored > 50 and writer.in_flight == 0


def test_a_record_may_have_more_parts_than_a_notice(ends):
    writer, reader, _ = ends
    record = [bytes([number % 256]) for number in range(5000)]
    writer.put(record, ring.Flag.CALL)
    writer.close()
    pieces = [b"".join(parts) for _, parts in reader.pieces(lambda: True)]
    assert len(pieces) > 1 and b"".join(pieces) == b"".join(record)
