"""A worker process. It reads records from a socket, and answers each with one line of JSON.

Before each record comes a line that says where to keep the call if it fails. An empty line in
answer means that it is ready, or still getting on with a long call.
"""

import contextlib
import ctypes
import json
import math
import resource
import signal
import socket
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from probe_proto import codec, stream
from probe_proto.call import Call, Tensor, leaves
from probe_proto.errors import WireError
from probe_server.inquiry.inquirer import Inquirer
from probe_server.inquiry.keeping import Keeping
from probe_server.verdict import outcome

_PROGRESS_SECONDS = 1.0
_PR_SET_PDEATHSIG = 1
# How PyTorch, C++, NumPy and `judge` say that an allocation failed.
_NO_MEMORY = ("can't allocate memory", "bad_alloc", "Unable to allocate", "ran out of memory")


def main(descriptor: int, threads: int, memory: int, method: outcome.Method) -> None:
    warnings.simplefilter("ignore")  # Operators' deprecation notices are meant for the job.
    torch.set_num_threads(threads)
    _confine(memory)
    channel = socket.socket(fileno=descriptor)
    channel.setblocking(True)
    source = channel.makefile("rb")
    reported = time.monotonic()

    def report_progress() -> None:
        nonlocal reported
        if time.monotonic() - reported > _PROGRESS_SECONDS:
            reported = time.monotonic()
            channel.sendall(b"\n")

    inquirer = Inquirer(method, report_progress)
    with contextlib.suppress(ConnectionError):
        channel.sendall(b"\n")
        while line := source.readline():
            keeping, prefix = Keeping(**json.loads(line)), source.read(stream.PREFIX.size)
            header, payload = (source.read(size) for size in stream.PREFIX.unpack(prefix))
            rows = _answer(header, payload, memory, partial(inquirer.rows, keeping=keeping))
            del payload
            channel.sendall(outcome.dumps(rows) + b"\n")


def _confine(memory: int) -> None:
    """See that a replay can take down only this process, and that it never outlives the server."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    # A service manager signals every process at once, and the server needs its workers to finish.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core would hold a job's tensors.
    with contextlib.suppress(OSError):  # If memory runs out, lose one call and not the server.
        Path("/proc/self/oom_score_adj").write_text("1000")
    # Threads' stacks count as data, so start them first. A factory operator can ask for any size
    # in a few bytes, and this limit refuses it before a page is touched.
    torch.ones(1 << 20).sum()
    in_use = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
    if ceiling == resource.RLIM_INFINITY or in_use + memory < ceiling:
        resource.setrlimit(resource.RLIMIT_DATA, (in_use + memory, ceiling))


def _answer(
    header: bytes,
    payload: bytes,
    memory: int,
    judge: Callable[[Call], list[outcome.Row]],
) -> list[outcome.Row]:
    too_large = f"its replay needs more than the server's limit of {memory >> 20:,} MiB"
    try:
        call = codec.decode(header, payload)
        # A broadcast tensor is a few bytes on the wire, and its whole size in float64.
        tensors = [v for v in leaves([call.inputs, call.result]) if isinstance(v, Tensor)]
        if any(8 * math.prod(tensor.shape) > memory for tensor in tensors):
            return outcome.skipped(too_large)
        rows = judge(call)
    except WireError as error:
        return outcome.skipped(f"the call cannot be read: {error}")
    except MemoryError:
        return outcome.skipped(too_large)
    for row in rows:
        if row.status is outcome.Status.SKIP and any(sign in row.message for sign in _NO_MEMORY):
            row.message = too_large
    return rows


if __name__ == "__main__":
    descriptor, threads, memory = map(int, sys.argv[1:4])
    main(descriptor, threads, memory, outcome.Method(**json.loads(sys.argv[4])))
