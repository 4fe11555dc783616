"""A worker process. It replays the calls that come on a socket, on the CPU or a GPU."""

import contextlib
import gc
import json
import math
import mmap
import resource
import socket
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from io import BufferedReader
from itertools import count
from pathlib import Path

import numpy
import torch

from probe_proto import codec, host
from probe_proto.call import Buffer, Call, Tensor, leaves
from probe_proto.errors import WireError
from probe_server.diagnosis.diagnose import Diagnoser
from probe_server.diagnosis.reproducer import ArtifactWriter
from probe_server.replay.failure import OUT_OF_MEMORY, CpuFallback, failed
from probe_server.verdict import outcome
from probe_server.workers.process import bind_to_parent
from probe_server.workers.protocol import HEAD, WITHDRAWN, Mark, Setup

# CUDA's libraries load their kernels into the host's memory when each is first used.
HOST_BYTES = 2 << 30
# Other workers may share the GPU, and PyTorch gives back nothing by itself.
_MOST_IDLE_BYTES = 1 << 30


class Gpu:
    """Make it before the process's memory is limited, since a context maps several GiB."""

    def __init__(self, name: str) -> None:
        self._device = torch.device(name)
        self._api = getattr(torch, self._device.type)
        self._api.set_device(self._device)  # Or it takes memory on the first GPU too.
        # With TF32, the float32 replay of `--three-way` would excuse errors in the tenth bit.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        self._exercise()

    def conclude(self, fallbacks: list[CpuFallback]) -> Mark:
        """Return the mark for the call that was just replayed."""
        failed = CpuFallback.NO_KERNEL in fallbacks or CpuFallback.DID_NOT_FIT in fallbacks
        try:
            self._api.synchronize(self._device)
            if failed:
                self._exercise()
        except torch.cuda.OutOfMemoryError:
            pass
        except RuntimeError:  # After a device-side assert, every later call would fail.
            return Mark.DEVICE_BROKE
        with suppress(AttributeError):  # Not every kind of device has a cache.
            if failed or self._api.memory_reserved(self._device) > _MOST_IDLE_BYTES:
                self._api.empty_cache()
        if CpuFallback.DID_NOT_FIT in fallbacks:
            return Mark.DID_NOT_FIT
        return Mark.NO_KERNEL if fallbacks else Mark.ROWS

    def _exercise(self) -> None:
        square = torch.ones(2, 2, dtype=torch.float64, device=self._device)
        square.mm(square).cpu()


_PROGRESS_SECONDS = 1.0


class _KeptElsewhere(ArtifactWriter):
    """On another machine than the server's, nothing of a job is written to disk."""

    def write_reproducer(self, *_: object, **__: object) -> None:
        pass

    write_error_data = write_reproducer


def main(setup: Setup, descriptor: int, tray_descriptor: int | None = None) -> None:
    warnings.simplefilter("ignore")  # Operators' deprecation notices are meant for the job.
    torch.set_num_threads(setup.threads)
    torch.ones(1).numpy()  # It fails beside a NumPy that torch was not built for.
    host.reuse_freed_memory(setup.memory)
    bind_to_parent()
    channel = socket.socket(fileno=descriptor)
    channel.setblocking(True)
    try:
        gpu = None if setup.method.device == "cpu" else Gpu(setup.method.device)
    except Exception as error:
        cause = f"{setup.method.device}: {str(error).strip()}".splitlines()[0][:200]
        channel.sendall(Mark.LOST.line(cause.encode(errors="replace")))
        return
    _confine(setup.memory + (HOST_BYTES if gpu else 0))
    gc.freeze()  # Or every full collection walks all that torch has imported.
    shared = bytes(WITHDRAWN.size) if tray_descriptor is None else mmap.mmap(tray_descriptor, 0)
    source, tray = channel.makefile("rb"), memoryview(shared)
    reported = time.monotonic()

    def report_progress() -> None:
        nonlocal reported
        if time.monotonic() - reported > _PROGRESS_SECONDS:
            reported = time.monotonic()
            channel.sendall(Mark.PROGRESS.line())

    inquirer = Diagnoser(setup.method, report_progress)

    def answer(number: int) -> bytes:
        place, header, payload = _next_order(source, tray)
        keeping = (ArtifactWriter if setup.keeps else _KeptElsewhere)(**json.loads(place))
        if number < WITHDRAWN.unpack_from(tray)[0]:
            return Mark.WITHDRAWN.line()
        rows = _rows(header, payload, setup.memory, partial(inquirer.rows, keeping=keeping))
        mark = gpu.conclude(rows[0].cpu_fallbacks) if gpu else Mark.ROWS
        return mark.line(outcome.dumps(rows))

    with contextlib.suppress(ConnectionError):
        channel.sendall(Mark.PROGRESS.line())
        for number in count():
            channel.sendall(answer(number))


def _next_order(source: BufferedReader, tray: memoryview) -> tuple[bytes, bytes, Buffer]:
    if len(head := source.read(HEAD.size)) < HEAD.size:
        raise ConnectionError
    *sizes, size, place = HEAD.unpack(head)
    keeping, header = map(source.read, sizes)
    payload = tray[place : place + size]
    if size and not place:  # NumPy asks for huge pages, and does not clear them.
        payload = numpy.empty(size, numpy.uint8).data
        if source.readinto(payload) < size:
            raise ConnectionError
    return keeping, header, payload


def _confine(memory: int) -> None:
    """See that a replay can take down only this process."""
    with contextlib.suppress(OSError):  # If memory runs out, lose one call and not the server.
        Path("/proc/self/oom_score_adj").write_text("1000")
    # Threads' stacks count as data, so start them first. A factory operator can ask for any size
    # in a few bytes, and this limit refuses it before a page is touched.
    torch.ones(1 << 20).sum()
    in_use = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
    if ceiling == resource.RLIM_INFINITY or in_use + memory < ceiling:
        resource.setrlimit(resource.RLIMIT_DATA, (in_use + memory, ceiling))


def _rows(
    header: bytes,
    payload: Buffer,
    memory: int,
    judge: Callable[[Call], list[outcome.Row]],
) -> list[outcome.Row]:
    too_large = failed(f"its replay needs more than the server's limit of {memory >> 20:,} MiB")
    try:
        call = codec.decode(header, payload)
        # A broadcast tensor is a few bytes on the wire, and its whole size in float64. A dense
        # one is within the limit of a call, and its blocks may fit.
        tensors = [v for v in leaves([call.inputs, call.result]) if isinstance(v, Tensor)]
        if any(math.prod(t.shape) > max(memory // 8, len(t.data)) for t in tensors):
            return outcome.skipped(too_large)
        rows = judge(call)
    except WireError as error:
        return outcome.skipped(failed(f"the call cannot be read: {error}"))
    except MemoryError:
        return outcome.skipped(too_large)
    for row in rows:
        row.message = row.message.replace(OUT_OF_MEMORY, too_large)
    return rows


if __name__ == "__main__":
    main(Setup.loads(sys.argv[1]), *map(int, sys.argv[2:]))
