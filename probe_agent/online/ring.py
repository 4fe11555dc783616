"""Shared memory from the job to its sidecar.

The job copies a record in, piece by piece, and announces each piece on a socket. The socket orders
the two processes' views of memory on every architecture, and tells each when the other has gone.
A piece may also name copies in the tensor store, which follows the ring in the same memory.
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
import weakref
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from probe_agent.online import tensor_store
from probe_agent.online.tensor_store import TensorStore
from probe_agent.runtime.job_errors import pass_on_if_the_jobs
from probe_agent.settings import RING_BYTES, Coverage
from probe_proto import host
from probe_proto.call import Buffer, Fate, Gauge

CAPACITY = RING_BYTES
# How long the job waits for a sidecar that shows no sign of life.
STALL_SECONDS = 20.0

_POPULATE_READ = 22  # An advice to madvise, since Linux 5.14.
_PIECE = 4 << 20
_HEADER = mmap.PAGESIZE
_STORE = _HEADER + CAPACITY
_SIZE = _STORE + tensor_store.CAPACITY
# How far the sidecar has read the ring, and the stream, which has the store's bytes too.
_TAIL, _READ, _BEAT, _GAVE_UP, _PENDING, _COVERAGE = range(6)
_KEYS: tuple[Fate | Gauge, ...] = (*Fate, *Gauge)
_SLOTS = {key: 8 + index for index, key in enumerate(_KEYS)}
_WITHOUT_WAITING = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
# Waking the sidecar costs the job more than a small call does, so it naps while calls are coming.
_NAP_SECONDS = 0.002
# A job that has to wait lets the sidecar get well ahead, since each waking costs it too.
_LEAST_PAUSE_MILLISECONDS, _MOST_PAUSE_MILLISECONDS = 4, 32
# Flags, and the ring's and the stream's position after the piece. Its parts follow, each as an
# offset and a size.
_NOTICE = struct.Struct("=QQQ")
_MOST_NUMBERS = 2048  # In a notice.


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
        os.ftruncate(descriptor, _SIZE)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


class _End:
    def __init__(self, memory: int, channel: socket.socket) -> None:
        self._map = mmap.mmap(memory, _SIZE, mmap.MAP_SHARED)
        self._bytes = memoryview(self._map)
        self._words = self._bytes[:_HEADER].cast("Q")
        self._channel, self._descriptor = channel, channel.fileno()

    def count(self, fate: Fate, calls: int = 1) -> None:
        self._words[_SLOTS[fate]] += calls

    def tally(self) -> dict[str, int]:
        return {key.value: self._words[slot] for key, slot in _SLOTS.items()}

    @property
    def coverage(self) -> Coverage:
        """The coverage that was last asked for, by either side."""
        return Coverage.unpacked(self._words[_COVERAGE])

    @coverage.setter
    def coverage(self, coverage: Coverage) -> None:
        self._words[_COVERAGE] = coverage.packed()

    def _is_readable(self, milliseconds: int) -> bool:
        """The job's end is readable only once the sidecar has gone."""
        poll = select.poll()  # Two threads cannot wait on one.
        poll.register(self._descriptor, select.POLLIN)
        return bool(poll.poll(milliseconds))

    def _populate(self, start: int, size: int) -> None:
        """Many pages at once cost far less than a fault for each."""
        try:
            self._map.madvise(_POPULATE_READ, start, size)
        except OSError as error:
            pass_on_if_the_jobs(error)


class StoreLoan:
    """The tensor store, for one call. If that is never sent, the next borrower takes it back.

    It has no finalizer, since that would swallow what a signal handler of the job's raises.
    """

    def __init__(
        self, store: TensorStore, take_back: "Callable[[weakref.ref[StoreLoan]], None]"
    ) -> None:
        self.store = store
        self._take_back = take_back

    def end(self) -> None:
        self._take_back(weakref.ref(self))


class Writer(_End):
    """The job's end. One thread at a time may `put`."""

    def __init__(self, memory: int, channel: socket.socket) -> None:
        super().__init__(memory, channel)
        self.written = 0  # Of the stream.
        self._head = self._populated = 0
        self._store_is_populated = False
        self._stuck_at = -1
        self._store = TensorStore(self._bytes[_STORE:], self._is_read)
        self._idle_store = [self._store]
        self._loans: list[weakref.ref[StoreLoan]] = []  # At most one.

    def measure(self, gauge: Gauge, value: int) -> None:
        self._words[_SLOTS[gauge]] = value

    def borrow_store(self) -> "StoreLoan | None":
        """Return None while another call has it."""
        for known in self._loans:
            if known() is None:
                self._take_back(known)
        try:
            store = self._idle_store.pop()
        except IndexError:
            return None
        loan = StoreLoan(store, self._take_back)
        self._loans.append(weakref.ref(loan))
        if not self._store_is_populated:
            self._store_is_populated = True
            self._populate(_STORE, tensor_store.CAPACITY)
        return loan

    def lent(self, loan: StoreLoan) -> bool:
        return loan.store is self._store

    @property
    def in_flight(self) -> int:
        """The bytes that have no acknowledgement yet."""
        return self.written - self._words[_READ] + self._words[_PENDING]

    def has_room(self, patience: float = 0.0) -> bool:
        """Whether half of the ring is free, or the sidecar is only just starting.

        Wait up to `patience` seconds for that, though not twice for a sidecar that is stuck.
        """
        deadline = time.monotonic() + patience
        while (tail := self._words[_TAIL]) and self._head - tail > CAPACITY // 2:
            if not patience or tail == self._stuck_at:
                return False
            if time.monotonic() > deadline or self._is_readable(1):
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

    def put(self, record: Sequence[Buffer], flags: Flag, rest: Sequence[int] = ()) -> None:
        """Copy one record in. If this is interrupted, the sidecar discards the part that came.

        Its `rest` is in the store, at a few offsets and sizes that alternate.
        """
        notice = array("Q", (int(flags) | _FIRST, 0, 0))  # An enum's arithmetic is slow.
        stored, start = self._store.offsets, self._head
        for buffer in record:
            if len(notice) >= _MOST_NUMBERS:
                start = self._announce(notice)
            if (at := stored.get(id(buffer))) is not None:
                notice.extend((_STORE + at, len(buffer)))
                continue
            left = memoryview(buffer)
            while left:
                if self._head - start == _PIECE:
                    start = self._announce(notice)
                at = self._head % CAPACITY
                size = min(len(left), CAPACITY - at, start + _PIECE - self._head)
                if not self._fits(size):
                    self._wait_until(partial(self._fits, size))
                if at + size > self._populated:
                    self._populate(_HEADER + self._populated, _PIECE)
                    self._populated += _PIECE
                at += _HEADER
                self._bytes[at : at + size] = left[:size]
                self._head += size
                left = left[size:]
                notice.extend((at, size))
        for index in range(0, len(rest), 2):
            notice.extend((_STORE + rest[index], rest[index + 1]))
        notice[0] |= _LAST
        self._announce(notice)

    def control(self, text: str) -> None:
        self._send(_NOTICE.pack(Flag.CONTROL, 0, 0) + text.encode())

    def hang_up(self) -> None:
        """Tell the sidecar that the job is waiting for it, whoever else holds the socket."""
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)
        self.close()

    def close(self) -> None:
        self._channel.close()

    def _announce(self, notice: "array[int]") -> int:
        """Send it, and leave it ready for the record's next piece. Return where that begins."""
        self.written += sum(notice[4::2])
        notice[1], notice[2] = self._head, self.written
        self._send(notice.tobytes())
        notice[0] &= ~_FIRST
        del notice[3:]
        return self._head

    def _take_back(self, loan: "weakref.ref[StoreLoan]") -> None:
        try:
            self._loans.remove(loan)
        except ValueError:  # It is back already.
            return
        self._store.close(self.written)
        self._idle_store.append(self._store)

    def _is_read(self, position: int) -> bool:
        """Only `all` waits. A sample's call goes through the ring then, which has room for it."""
        if self._words[_READ] < position and self.coverage.calls == "all":
            self._wait_until(lambda: self._words[_READ] >= position)
        return self._words[_READ] >= position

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
        waited, pause = 0.0, _LEAST_PAUSE_MILLISECONDS
        while waited < STALL_SECONDS:
            began = time.monotonic()
            if self._is_readable(pause):
                raise SidecarGone(f"the sidecar process has died{host.suspected_limits()}")
            waited += min(time.monotonic() - began, 1.0)  # Longer, and the job was suspended too.
            if done():
                return
            pause = min(2 * pause, _MOST_PAUSE_MILLISECONDS)
        raise SidecarGone(f"the sidecar process has not moved for {STALL_SECONDS:.0f} s")


class Reader(_End):
    """The sidecar's end. One thread reads its `pieces`."""

    def pieces(self, job_runs: Callable[[], bool]) -> Iterator[tuple[Flag, list[Buffer]]]:
        """Yield pieces until the job lets go. Each is valid until the next is asked for."""
        self._populate(0, _SIZE)  # So that the job need not clear the pages.
        while True:
            if not self._is_readable(0):
                time.sleep(_NAP_SECONDS)
            if not self._is_readable(500):
                # A child of the job may still hold the socket open.
                if not job_runs() and not self._is_readable(0):
                    return
                continue
            if not (notice := self._channel.recv(1 << 16)):
                return
            bits, tail, read = _NOTICE.unpack_from(notice)
            flags = Flag(bits)
            if Flag.CONTROL in flags:
                yield flags, [notice[_NOTICE.size :]]
                continue
            numbers = array("Q", notice[_NOTICE.size :])
            parts = zip(numbers[::2], numbers[1::2], strict=True)
            yield flags, [self._bytes[at : at + size] for at, size in parts]
            self._words[_TAIL], self._words[_READ] = tail, read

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
