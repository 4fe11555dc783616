"""A rank's byte stream: records back to back, the same in the ring, the spool and on the wire."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from probe_proto.call import Buffer
from probe_proto.errors import WireError
from probe_proto.messages import message

# The sizes of a record's header and payload.
PREFIX = struct.Struct("<IQ")
# A foreach call over 100,000 tensors needs a third of this.
MAX_HEADER_BYTES = 64 << 20


def frame(header: bytes, buffers: Sequence[Buffer] = ()) -> list[Buffer]:
    """Return one record, in pieces so that no tensor is copied."""
    return [PREFIX.pack(len(header), sum(map(len, buffers))) + header, *buffers]


def record_size(start: Buffer) -> int:
    """Return the size of the record that begins with `start`."""
    return PREFIX.size + int(sum(PREFIX.unpack_from(start)))


def step_end(step: int, tally: Mapping[str, int]) -> list[Buffer]:
    mark = message("StepEnd")(step=step, tally=tally)
    return frame(message("Record")(step_end=mark).SerializeToString())


def gap(reason: str) -> list[Buffer]:
    return frame(message("Record")(gap=message("Gap")(reason=reason)).SerializeToString())


def end(
    tally: Mapping[str, int],
    problem: str = "",
    withdrawn: bool = False,
    may_return: bool = False,
    command_goes_on: bool = False,
) -> list[Buffer]:
    mark = message("End")(tally=tally, problem=problem, withdrawn=withdrawn, may_return=may_return)
    mark.command_goes_on = command_goes_on
    return frame(message("Record")(end=mark).SerializeToString())


@dataclass
class Record:
    """One record of a stream, not yet parsed."""

    header: bytearray
    payload: bytearray | None  # None if it was over the reader's limit.
    payload_size: int
    end: int  # The stream's offset after this record.
    repeated: int = 0  # Its bytes that did not have to travel.

    @property
    def size(self) -> int:
        return PREFIX.size + len(self.header) + self.payload_size


class Reader:
    """Cuts a stream into records, however it arrives. Memory grows only as bytes really come."""

    def __init__(self, offset: int = 0, payload_limit: int = 1 << 63) -> None:
        self.offset = offset
        self._payload_limit = payload_limit
        self._parts = [bytearray(), bytearray(), bytearray()]  # prefix, header, payload
        self._sizes = [PREFIX.size, 0, 0]
        self._part = 0
        self._missing = PREFIX.size

    @property
    def upcoming(self) -> int:
        """The memory that the record under way will take. 0 until its sizes are known."""
        if self._part == 0:
            return 0
        _, header, payload = self._sizes
        return PREFIX.size + header + (payload if payload <= self._payload_limit else 0)

    def feed(self, chunk: Buffer) -> Iterator[Record]:
        """Yield the records that `chunk` completes."""
        rest = memoryview(chunk)
        while rest or not self._missing:
            piece, rest = rest[: self._missing], rest[self._missing :]
            self._missing -= len(piece)
            self.offset += len(piece)
            if self._part < 2 or self._sizes[2] <= self._payload_limit:
                self._parts[self._part] += piece
            if not self._missing and (record := self._next_part()):
                yield record

    def _next_part(self) -> Record | None:
        record = None
        if self._part == 0:
            self._sizes[1:] = PREFIX.unpack(self._parts[0])
            if self._sizes[1] > MAX_HEADER_BYTES:
                raise WireError(f"a record's header is over {MAX_HEADER_BYTES >> 20} MiB")
        elif self._part == 2:
            _, header, payload = self._parts
            kept = self._sizes[2] <= self._payload_limit
            record = Record(header, payload if kept else None, self._sizes[2], self.offset)
            self._parts = [bytearray(), bytearray(), bytearray()]
        self._part = (self._part + 1) % 3
        self._missing = self._sizes[self._part]
        return record
