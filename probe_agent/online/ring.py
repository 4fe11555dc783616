"""Shared memory from the job to its sidecar.

The job copies a record in, piece by piece, and announces each piece on a socket. The socket orders
the two processes' views of memory on every architecture, and tells each when the other has gone.
The tally lives here too, so that the sidecar can report it for a job that was killed.
"""

import contextlib
import enum
import mmap
import os
import select
import socket
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from probe_agent.runtime.job_errors import pass_on_if_the_jobs
from probe_agent.settings import RING_BYTES, Coverage
from probe_proto import host
from probe_proto.call import Buffer, Fate, Gauge

CAPACITY = RING_BYTES
# How long the job waits for a sidecar that shows no sign of life.
STALL_SECONDS = 20.0

_POPULATE = getattr(mmap, "MAP_POPULATE", 0)
_PIECE = 4 << 20
_HEADER = mmap.PAGESIZE
_TAIL, _BEAT, _GAVE_UP, _PENDING, _COVERAGE = range(5)
_KEYS: tuple[Fate | Gauge, ...] = (*Fate, *Gauge)
_SLOTS = {key: 8 + index for index, key in enumerate(_KEYS)}
_WITHOUT_WAITING = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
# Waking the sidecar costs the job more than a small call does, so it naps while calls are coming.
_NAP_SECONDS = 0.002
_NOTICE = struct.Struct("<BQI")  # flags, position, length


class Flag(enum.IntFlag):
    """What a notice says of its piece."""

    FIRST = 1
    LAST = 2
    CALL = 4  # The record counts as lost if there is no room for it.
    CONTROL = 8  # No piece: a message follows the notice.
    GAP = 16  # The record is small, and is kept even if there is no room for it.


_FIRST, _LAST = int(Flag.FIRST), int(Flag.LAST)


class SidecarGone(Exception):
    """The sidecar has died, or has stopped taking records."""


def new_memory() -> int:
    """Return the descriptor of a ring's memory."""
    descriptor = host.nameless_file()
    try:
        os.ftruncate(descriptor, _HEADER + CAPACITY)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


class _End:
    def __init__(self, memory: int, channel: socket.socket) -> None:
        # All pages at once cost far less than a fault for each.
        shared = memoryview(mmap.mmap(memory, _HEADER + CAPACITY, mmap.MAP_SHARED | _POPULATE))
        self._words = shared[:_HEADER].cast("Q")
        self._bytes = shared[_HEADER:]
        self._channel = channel
        self._poll = select.poll()  # The job's end is readable only once the sidecar has gone.
        self._poll.register(channel, select.POLLIN)

    def count(self, fate: Fate) -> None:
        self._words[_SLOTS[fate]] += 1

    def tally(self) -> dict[str, int]:
        return {key.value: self._words[slot] for key, slot in _SLOTS.items()}

    @property
    def coverage(self) -> Coverage:
        """The coverage that was last asked for, by either side."""
        return Coverage.unpacked(self._words[_COVERAGE])

    @coverage.setter
    def coverage(self, coverage: Coverage) -> None:
        self._words[_COVERAGE] = coverage.packed()


class Writer(_End):
    """The job's end. One thread at a time may `put`."""

    def __init__(self, memory: int, channel: socket.socket) -> None:
        super().__init__(memory, channel)
        self._head = 0
        self._stuck_at = -1

    def measure(self, gauge: Gauge, value: int) -> None:
        self._words[_SLOTS[gauge]] = value

    @property
    def written(self) -> int:
        return self._head

    @property
    def in_flight(self) -> int:
        """The bytes that have no acknowledgement yet."""
        return self._head - self._words[_TAIL] + self._words[_PENDING]

    def has_room(self, patience: float = 0.0) -> bool:
        """Whether half of the ring is free, or the sidecar is only just starting.

        Wait up to `patience` seconds for that, though not twice for a sidecar that is stuck.
        """
        deadline = time.monotonic() + patience
        while (tail := self._words[_TAIL]) and self._head - tail > CAPACITY // 2:
            if not patience or tail == self._stuck_at:
                return False
            if time.monotonic() > deadline or self._poll.poll(1):
                self._stuck_at = tail
                return False
        return True

    @property
    def beat(self) -> int:
        """A number that changes whenever delivery gets on."""
        return self._words[_BEAT]

    @property
    def gave_up(self) -> bool:
        """Whether the sidecar is exiting on purpose, and has logged its own reason."""
        return bool(self._words[_GAVE_UP])

    def put(self, record: Sequence[Buffer], flags: Flag) -> None:
        """Copy one record in. If this is interrupted, the sidecar discards the part that came."""
        bits, start = int(flags) | _FIRST, self._head  # An enum's arithmetic is slow.
        for buffer in record:
            rest = memoryview(buffer)
            while rest:
                if self._head - start == _PIECE:
                    self._announce(bits, start)
                    bits, start = bits & ~_FIRST, self._head
                at = self._head % CAPACITY
                size = min(len(rest), CAPACITY - at, start + _PIECE - self._head)
                if not self._fits(size):
                    self._wait_until(partial(self._fits, size))
                self._bytes[at : at + size] = rest[:size]
                self._head += size
                rest = rest[size:]
        self._announce(bits | _LAST, start)

    def control(self, text: str) -> None:
        self._send(_NOTICE.pack(Flag.CONTROL, 0, 0) + text.encode())

    def hang_up(self) -> None:
        """Tell the sidecar that the job is waiting for it, whoever else holds the socket."""
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)
        self.close()

    def close(self) -> None:
        self._channel.close()

    def _announce(self, bits: int, start: int) -> None:
        self._send(_NOTICE.pack(bits, start, self._head - start))

    def _send(self, notice: bytes) -> None:
        if not self._sent(notice):
            self._wait_until(partial(self._sent, notice))

    def _sent(self, notice: bytes) -> bool:
        try:
            self._channel.send(notice, _WITHOUT_WAITING)
        except BlockingIOError:
            return False
        except OSError as error:
            pass_on_if_the_jobs(error)  # An alarm's TimeoutError is an OSError.
            raise SidecarGone(f"the sidecar process has died{host.suspected_limits()}") from None
        return True

    def _fits(self, size: int) -> bool:
        return self._head + size - self._words[_TAIL] <= CAPACITY

    def _wait_until(self, done: Callable[[], bool]) -> None:
        waited = 0.0
        while waited < STALL_SECONDS:
            began = time.monotonic()
            if self._poll.poll(1):
                raise SidecarGone(f"the sidecar process has died{host.suspected_limits()}")
            waited += min(time.monotonic() - began, 1.0)  # Longer, and the job was suspended too.
            if done():
                return
        raise SidecarGone(f"the sidecar process has not moved for {STALL_SECONDS:.0f} s")


class Reader(_End):
    """The sidecar's end. One thread reads its `pieces`."""

    def pieces(self, job_runs: Callable[[], bool]) -> Iterator[tuple[Flag, list[Buffer]]]:
        """Yield pieces until the job lets go. Each is valid until the next is asked for."""
        while True:
            if not self._poll.poll(0):
                time.sleep(_NAP_SECONDS)
            if not self._poll.poll(500):
                # A child of the job may still hold the socket open.
                if not job_runs() and not self._poll.poll(0):
                    return
                continue
            if not (notice := self._channel.recv(1 << 16)):
                return
            bits, start, size = _NOTICE.unpack_from(notice)
            flags = Flag(bits)
            if Flag.CONTROL in flags:
                yield flags, [notice[_NOTICE.size :]]
                continue
            at = start % CAPACITY
            yield flags, [self._bytes[at : at + size], self._bytes[: max(at + size - CAPACITY, 0)]]
            self._words[_TAIL] = start + size

    def report_pending(self, size: int) -> None:
        self._words[_PENDING] = size

    def beat(self) -> None:
        self._words[_BEAT] += 1

    def give_up(self) -> None:
        self._words[_GAVE_UP] = 1

    def refuse_more(self) -> None:
        """Give up, and let a job that writes or waits for room know at once."""
        self.give_up()
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)
