"""A worker process. It reads records from a socket, and answers each with one line of JSON.

An empty line means that it is ready, or still getting on with a long call.
"""

import contextlib
import json
import socket
import sys
import time
import warnings
from pathlib import Path

import torch

from probe_proto import codec, stream
from probe_proto.errors import WireError
from probe_server.verdict import outcome
from probe_server.verdict.judge import judge

_PROGRESS_SECONDS = 1.0


def main(descriptor: int, threads: int, method: outcome.Method) -> None:
    warnings.simplefilter("ignore")  # Operators' deprecation notices are meant for the job.
    with contextlib.suppress(OSError):  # If memory runs out, lose one call and not the server.
        Path("/proc/self/oom_score_adj").write_text("1000")
    torch.set_num_threads(threads)
    channel = socket.socket(fileno=descriptor)
    channel.setblocking(True)
    source = channel.makefile("rb")
    reported = time.monotonic()

    def report_progress() -> None:
        nonlocal reported
        if time.monotonic() - reported > _PROGRESS_SECONDS:
            reported = time.monotonic()
            channel.sendall(b"\n")

    with contextlib.suppress(ConnectionError):
        channel.sendall(b"\n")
        while prefix := source.read(stream.PREFIX.size):
            header, payload = (source.read(size) for size in stream.PREFIX.unpack(prefix))
            try:
                rows = judge(codec.decode(header, payload), method, report_progress)
            except (WireError, RecursionError) as error:
                rows = outcome.skipped(f"the call cannot be read: {error}")
            del payload
            channel.sendall(outcome.dumps(rows) + b"\n")


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), outcome.Method(**json.loads(sys.argv[3])))
