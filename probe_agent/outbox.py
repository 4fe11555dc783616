"""The job's handle on its sidecar, the process that owns the disk, TLS and gRPC."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import probe_proto
from probe_agent import identity, ring
from probe_agent.settings import Settings
from probe_proto import codec, stream
from probe_proto.call import Call

_START = (
    "import sys; sys.path += sys.argv[2:]; "
    "from probe_agent.sidecar.main import main; main(sys.argv[1])"
)


class Outbox:
    """One start of one rank. Methods that write raise `ring.SidecarGone`."""

    def __init__(self, settings: Settings, rank: int, framework: str) -> None:
        self._lock = threading.Lock()  # Backward may run on several threads.
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        ours.settimeout(None)  # The job may have set a default, which would make sends wait.
        memory = ring.new_memory()
        try:
            self.ring = ring.Writer(memory, ours)
            job = identity.find_job(settings.job_id, settings.launch_id)
            hello = {
                "job": job.name,
                "job_is_shared": job.shared,
                "rank": rank,
                "start": identity.new_id(),
                "framework": framework,
            }
            brief = {
                "settings": settings.to_json(),
                "hello": hello,
                "memory": memory,
                "channel": theirs.fileno(),
                "job": os.getpid(),
            }
            roots = [str(Path(file).parents[1]) for file in (__file__, probe_proto.__file__)]
            self._sidecar = subprocess.Popen(
                [sys.executable, "-c", _START, json.dumps(brief), *roots],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=(memory, theirs.fileno()),
                cwd="/",  # Or the job's own files could shadow the modules that it imports.
                start_new_session=True,  # Ctrl-C is for the job; the sidecar then drains.
            )
        finally:
            os.close(memory)
            theirs.close()

    def send(self, call: Call) -> None:
        record = stream.frame(*codec.encode(call))
        with self._lock:
            self.ring.put(record, ring.Flag.CALL)

    def end_step(self, step: int) -> None:
        with self._lock:
            self.ring.put(stream.step_end(step, self.ring.tally()), ring.Flag(0))

    def finish(self, problem: str = "", withdrawn: bool = False) -> None:
        """End the stream. The sidecar goes on delivering while the job does."""
        with self._lock:
            self.ring.control(json.dumps({"problem": problem[:2000], "withdrawn": withdrawn}))

    def kill(self) -> None:
        self._sidecar.kill()

    def drain(self) -> None:
        """Wait for the sidecar, which sets its own limit on the network. Ctrl-C stops waiting."""
        self.ring.close()
        beat = -1
        with contextlib.suppress(KeyboardInterrupt):
            while beat != (beat := self.ring.beat):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._sidecar.wait(ring.STALL_SECONDS / 2)
                    return
            self.kill()
