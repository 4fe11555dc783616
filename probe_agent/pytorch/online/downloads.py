"""Copies a call's tensors from a device to pinned memory, in stream order and without a wait.

Each copy is queued on the stream that runs the kernel. So it sees just what the kernel read or
wrote, and is over before the allocator's next user of that memory begins. No tensor is kept.
"""

import atexit
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import cache, partial
from typing import Any, TypeVar

import torch

from probe_agent.online.ring import SidecarGone
from probe_agent.online.task import current_task
from probe_agent.pytorch import devices, graph_captures
from probe_agent.pytorch.hooks.modes import unseen
from probe_agent.pytorch.online.pinned_pool import Lease, PinnedPool
from probe_agent.runtime.job_errors import on_the_jobs_behalf, pass_on_if_the_jobs
from probe_proto import torch_values
from probe_proto.call import Buffer

DEVICE_TYPES = ("cuda", "npu")
# A stream's time for a copy is a fixed part, and a rate that the first few large copies measure.
_SECONDS_PER_COPY = 5e-6
_FIRST_GUESS_SECONDS_PER_BYTE = 1e-10
_TIMED_COPIES = 3
_LEAST_TIMED_BYTES = 1 << 20
_LOCK_SECONDS = 5.0
_Result = TypeVar("_Result")


class NoRoom(Exception):
    """The pool has no room for a tensor."""


class _Thread(threading.local):
    has_device = False
    reserving = False


class Downloader:
    """What all downloads of the process share.

    It lives as long as the process, since freeing an event or pinned memory calls the device's
    runtime. That is not safe in a forked child, nor during the capture of a graph.
    """

    def __init__(self) -> None:
        self.pool = PinnedPool()
        self.held: dict[object, _Held] = {}  # By a weak reference to the download.
        self.abandoned: deque[object] = deque()  # Those keys. The copies may still be under way.
        self.untimed = _TIMED_COPIES
        self.rates: list[float] = []  # Seconds per byte.
        self.thread = _Thread()
        self._events: list[Any] = []
        self._idle_events: dict[torch.device, list[Any]] = {}
        self._exits = False
        # The last to register runs first, and torch_npu's own handler shuts the runtime down.
        atexit.register(self._before_exit)

    def reserve(self, size: int) -> Lease:
        """Raises NoRoom, also for a finalizer or a signal handler that interrupts this."""
        thread, lease = self.thread, None
        if not thread.reserving and graph_captures.lock.acquire(timeout=_LOCK_SECONDS):
            try:
                thread.reserving = thread.has_device = True
                if not (self._exits or graph_captures.under_way()):
                    lease = self.pool.reserve(size)
            finally:
                thread.reserving = False
                graph_captures.lock.release()
        if lease is None:
            raise NoRoom
        return lease

    def record_event(self, place: torch.device, timed: bool = False) -> Any:
        module = getattr(torch, place.type)
        try:
            event = ([] if timed else self._idle_events[place]).pop()
        except LookupError:
            self._events.append(event := module.Event(enable_timing=timed))
        launch(partial(event.record, module.current_stream(place)))
        return event

    def reuse_event(self, place: torch.device, event: Any) -> None:
        self._idle_events.setdefault(place, []).append(event)

    def note_timing(self, start: Any, end: Any, size: int) -> None:
        self.rates.append(start.elapsed_time(end) / 1000 / size)

    def reclaim(self) -> None:
        """Free the memory of calls that will not be sent, once their copies are over."""
        for _ in range(len(self.abandoned)):
            try:
                key = self.abandoned.popleft()
            except IndexError:  # Another thread was quicker.
                return
            if (held := self.held.get(key)) is None:
                continue
            if not held.has_arrived():
                self.abandoned.appendleft(key)
                return
            held.release()

    def _before_exit(self) -> None:
        """Leave nothing pending, and have later calls wait for their copies."""
        self._exits = True
        if (task := current_task()) is not None and task.sidecar is not None:
            with suppress(SidecarGone):  # The task will find that too.
                task.sidecar.settle()


@cache
def downloader() -> Downloader:
    return Downloader()


class _Held:
    """The pinned memory and events of a `Download`, which outlast it if it is never released."""

    def __init__(self, shared: Downloader) -> None:
        self.timings: list[tuple[Any, Any, int]] = []
        self._shared = shared
        self._owner: object = None
        self._leases: list[Lease] = []
        self._unmarked: set[torch.device] = set()
        self._events: list[tuple[torch.device, Any]] = []

    def add(self, owner: object, place: torch.device, leases: list[Lease]) -> None:
        if not self._leases:
            # A finalizer in Python would swallow what a signal handler of the job's raises.
            self._owner = weakref.ref(owner, self._shared.abandoned.append)
            self._shared.held[self._owner] = self
        self._unmarked.add(place)
        self._leases += leases

    def mark(self) -> None:
        """Put an event after the copies so far. Call it before the job launches anything more."""
        for place in list(self._unmarked):
            self._events.append((place, self._shared.record_event(place)))
            self._unmarked.discard(place)

    def has_arrived(self) -> bool:
        """Never waits. What it raises is the failure of an earlier kernel, and so the job's."""
        if not graph_captures.lock.acquire(blocking=False):
            return False
        try:
            while self._events and not graph_captures.under_way():
                place, event = self._events[-1]
                if not self._is_reached(place, event):
                    break
                self._shared.reuse_event(*self._events.pop())
            if self._events:
                return False
            while self.timings:
                start, end, size = self.timings.pop()
                try:
                    launch(partial(self._shared.note_timing, start, end, size))
                except RuntimeError as error:  # The guess will do.
                    pass_on_if_the_jobs(error)
            return True
        finally:
            graph_captures.lock.release()

    def release(self) -> None:
        if not self._unmarked:  # Or nothing tells when the device has done with them.
            for lease in self._leases:
                lease.free = True
        self._leases = []
        self._shared.held.pop(self._owner, None)
        self._owner = None

    def _is_reached(self, place: torch.device, event: Any) -> bool:
        module, answer = getattr(torch, place.type), list[bool]()
        # The runtime would set up the thread's current device, which the job may not use.
        is_current = self._shared.thread.has_device and module.current_device() == place.index
        with nullcontext() if is_current else module.device(place.index):
            if not devices.is_recording_graph(place.type):
                on_the_jobs_behalf(lambda: answer.append(event.query()))
        return any(answer)


class Download:
    """The copies of one call. `read` them, `mark` their end, and `complete` once they have arrived.

    What `read` returns has its contents from then until `release`.
    """

    def __init__(self, send_arrived: Callable[[], object]) -> None:
        """`send_arrived` sends the earlier calls that have arrived, to make room in the pool."""
        self._shared = downloader()
        self._held = held = _Held(self._shared)
        self.mark, self.has_arrived, self.release = held.mark, held.has_arrived, held.release
        self._send_arrived = send_arrived
        self._unordered: list[Callable[[], None]] = []
        self.size = 0
        self._copies = 0

    @property
    def device_seconds(self) -> float:
        """For how long the copies keep their streams from the job's kernels."""
        # A timing is too long if the device was idle, and had to wait for the launch.
        rate = min(self._shared.rates, default=_FIRST_GUESS_SECONDS_PER_BYTE)
        return self._copies * _SECONDS_PER_COPY + self.size * rate

    def read(self, tensor: torch.Tensor) -> Buffer:
        """Return what will be a device's tensor as it is now, as `Tensor.data` stores it.

        Only if the pool has no room does this wait for the stream. Raises CannotWait.
        """
        if not tensor.numel() or tensor._is_zerotensor():
            return torch_values.read_elements(tensor)
        with suppress(NoRoom):
            return self.start(tensor)
        for awaited in [], [tensor.device]:
            devices.wait_for(awaited)
            self._send_arrived()
            self._shared.reclaim()
            with suppress(NoRoom):
                return self.start(tensor)
        data = torch_values.read_elements(tensor)
        self.size += len(data)
        return data

    def compute(self, task: Callable[[], torch.Tensor], kernels: int = 1) -> torch.Tensor:
        """Launch the small kernels that make a tensor to be read. `task` may be run twice."""
        made = launch(task)
        self._copies += kernels
        return made

    def complete(self) -> None:
        if self._unordered:
            with unseen():
                while self._unordered:
                    self._unordered.pop()()

    def start(self, tensor: torch.Tensor) -> Buffer:
        """Reserve all that the tensor needs, and only then launch its copies. Raises NoRoom."""
        parts, leases = list(torch_values.parts_of(tensor, whole=True)), list[Lease]()
        try:
            for part in parts:
                leases.append(self._shared.reserve(part.source.nbytes))
        except BaseException:
            for lease in leases:
                lease.free = True
            raise
        self._held.add(self, tensor.device, leases)
        hosts = [self._copy(part.source, lease) for part, lease in zip(parts, leases, strict=True)]
        if len(parts) == 1 and parts[0].in_order:
            return leases[0].data
        data = bytearray(torch_values.stored_bytes(tensor))
        pieces = [(part.arrange, host) for part, host in zip(parts, hosts, strict=True)]
        self._unordered.append(partial(torch_values.put_in_order, pieces, data))
        return data

    def _copy(self, source: torch.Tensor, lease: Lease) -> torch.Tensor:
        shared, size, start = self._shared, len(lease.data), None
        host = lease.tensor.view(source.dtype).view(source.shape)
        if shared.untimed > 0 and size >= _LEAST_TIMED_BYTES:
            shared.untimed -= 1
            start = shared.record_event(source.device, timed=True)
        launch(partial(host.copy_, source, non_blocking=True))
        if start is not None:
            end = shared.record_event(source.device, timed=True)
            self._held.timings.append((start, end, size))
        self.size += size
        self._copies += 1
        return host


def launch(task: Callable[[], _Result]) -> _Result:
    """Queue a task of ours, and tell its failure from that of the job's earlier kernels.

    torch_npu's queue raises theirs just once, at whichever launch comes next. So an error that does
    not come again is the job's. CUDA's come again, and so reach the job by themselves.
    """
    try:
        return task()
    except RuntimeError as error:
        pass_on_if_the_jobs(error)
        if isinstance(error, torch.cuda.OutOfMemoryError) and "asynchronously" not in str(error):
            raise
        task()
        on_the_jobs_behalf(partial(_raise, error))
        raise  # Not reached.


def _raise(error: Exception) -> None:
    raise error
