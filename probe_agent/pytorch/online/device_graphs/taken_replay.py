"""One replay that is checked: its copies before and after, and the calls that it is sent as.

The copies are queued on the stream of the replay. While that waits for an event which the job has
yet to record, they neither wait nor allocate.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from probe_agent.online.gaps import ReadFailed
from probe_agent.online.task import OnlineTask
from probe_agent.pytorch import devices
from probe_agent.pytorch.online.device_graphs.memory import Origin
from probe_agent.pytorch.online.device_graphs.piece_calls import call_of
from probe_agent.pytorch.online.device_graphs.pieces import Piece, Read
from probe_agent.pytorch.online.device_graphs.recorded_call import RecordedCall
from probe_agent.pytorch.online.device_graphs.recording import Recording
from probe_agent.pytorch.online.downloads import NoRoom, downloader
from probe_agent.pytorch.online.guard_band import same_bytes
from probe_agent.pytorch.online.pending_calls import new_download, send_later
from probe_proto.call import Buffer, Call, Site, Tensor
from probe_proto.torch_values import dtype_name, has_plain_memory, stored_bytes

# While a graph waits, other streams may fill its inputs. Those up to this size are read twice.
_MOST_REREAD_BYTES = 1 << 20
_NO_ROOM = "its copies would have had to wait, between a replay and its update"
_CHANGED = "one of its inputs changed while the graph waited for an event"
_STALE = "it uses memory that the job has freed"
_MOVED = "an update gave it other tensors after the replay had begun"


class TakenPiece:
    """The copies of one piece, from before the replay until they are sent."""

    def __init__(self, task: OnlineTask, piece: Piece, site: Site) -> None:
        self.piece = piece
        self.problem = ""  # Why it goes without its values.
        self._task = task
        self._site = site
        self._download = new_download(task)
        self._copies: dict[Read, Tensor] = {}
        self._repeats: list[tuple[Buffer, Buffer]] = []

    def copy(self, reads: Iterable[Read], may_wait: bool) -> None:
        """Queue copies on the current stream. A second copy of a `Read` must equal the first."""
        if self.problem:
            return
        seconds = self._download.device_seconds
        try:
            try:
                for read in reads:
                    if not read.view.buffer.was_freed:
                        self._copy(read, may_wait)
            finally:
                self._download.mark()
        except (NoRoom, devices.CannotWait) as error:
            self.problem = str(error) or _NO_ROOM
        except (MemoryError, RuntimeError) as error:
            self.problem = self._note_failure(error)
        self._task.spend(self._download.device_seconds - seconds)

    def lacks(self, read: Read) -> bool:
        return read not in self._copies

    def send(self, piece: Piece | None, calls: Sequence[RecordedCall]) -> None:
        """Send it as `piece`, which is what it is under the updates that the replay has had."""
        site = replace(self._site, step=self._task.step)
        missing = [read for read in piece.reads if self.lacks(read)] if piece else []
        if not self.problem and (missing or piece is None or piece.reason):
            self.problem = _STALE if any(r.view.buffer.was_freed for r in missing) else _MOVED
        if piece is None or self.problem:
            self._task.send(Call(self.piece.operator, site, unreadable=self.problem[:500]))
        else:
            build = partial(self._arrived_call, piece, calls, site)
            send_later(self._task, self._download, build, None)

    def _copy(self, read: Read, may_wait: bool) -> None:
        view = read.view
        if may_wait:
            data = self._download.read(view.alias)
        elif has_plain_memory(view.alias):
            data = self._download.start(view.alias)
        elif read in self._copies:
            return
        else:  # Reading it allocates on the device.
            raise NoRoom
        if read in self._copies:
            self._repeats.append((self._copies[read].data, data))
            return
        layout = dtype_name(view.dtype), view.shape, view.strides
        number, device = len(self._copies), str(view.alias.device)
        self._copies[read] = Tensor(*layout, data, number, view.offset, device)

    def _arrived_call(self, piece: Piece, calls: Sequence[RecordedCall], site: Site) -> Call:
        try:
            self._download.complete()
        except (MemoryError, RuntimeError) as error:
            return Call(piece.operator, site, unreadable=self._note_failure(error))
        if not all(same_bytes(first, second) for first, second in self._repeats):
            return Call(piece.operator, site, unreadable=_CHANGED)
        return call_of(piece, calls, self._copies, site)

    def _note_failure(self, error: Exception) -> str:
        """Raises `error` if it is the job's."""
        self._task.note_unreadable(failure := ReadFailed(error))
        return str(failure)


class TakenReplay:
    """The pieces that are taken of one replay, which may still await its updates."""

    def __init__(self, recording: Recording, has_waits: bool, waits: bool) -> None:
        """The graph `has_waits` for events, and this replay `waits` for some not yet recorded."""
        self.recording = recording
        self.pieces: list[TakenPiece] = []
        self.waits = waits
        self._has_waits = has_waits
        self._module = getattr(torch, recording.device_type)
        self._stream = self._module.current_stream()

    def add(self, taken: TakenPiece) -> None:
        self.pieces.append(taken)
        taken.copy((read for read in taken.piece.reads if not read.after), may_wait=True)

    def late_reads(self, piece: Piece) -> list[Read]:
        """Return the copies that are queued after the replay."""
        again = piece.unchanged if self._has_waits else ()
        small = [read for read in again if stored_bytes(read.view.alias) <= _MOST_REREAD_BYTES]
        return [*(read for read in piece.reads if read.after), *small]

    def make_room(self) -> None:
        """Grow the pool for the copies behind a replay that is going to wait."""
        leases = []
        with suppress(NoRoom):
            for taken in self.pieces if self.waits else ():
                for read in self.late_reads(taken.piece):
                    leases.append(downloader().reserve(len(read.view.span)))
        for lease in leases:
            lease.free = True

    def copy_outputs(self, taken: TakenPiece) -> None:
        self._copy(taken, self.late_reads(taken.piece))

    def note_update(self, indices: range) -> None:
        """Copy the tensors that an update has brought, on its stream and behind the replay.

        The kernel reads them in between, so they are known if the two copies agree.
        """
        calls = self.recording.calls
        for taken in self.pieces:
            views = [
                view for at in indices if at in taken.piece.sources for view in calls[at].reads
            ]
            reads = [
                Read(view, False)
                for view in views
                if view.buffer.origin is not Origin.MADE
                and taken.lacks(Read(view, False))
                and taken.lacks(Read(view, True))
            ]
            if reads and self._module.current_stream() != self._stream:
                self._copy(taken, reads)
                with self._module.stream(self._stream):
                    self._copy(taken, reads)

    def _copy(self, taken: TakenPiece, reads: list[Read]) -> None:
        pool = downloader().pool
        pool.may_grow = not self.waits
        try:
            taken.copy(reads, may_wait=not self.waits)
        finally:
            pool.may_grow = True
