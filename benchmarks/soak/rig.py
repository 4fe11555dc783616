"""Starts the servers and jobs of a run, and ends them however the run does."""

import subprocess
import sys
from itertools import count
from pathlib import Path

from probe_server.commands import certs
from tests.support.processes import BIN, ENVIRONMENT, Server, children, free_port, wait_for
from tests.support.sidecars import sidecars


class Job:
    def __init__(self, folder, agent_flags, ranks, width):
        self.folder, self.ranks = folder, ranks
        folder.mkdir()
        self.allow(0)
        meeting = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
        torchrun = [BIN / "torchrun", *meeting, "--nproc-per-node", ranks]
        command = [
            *(torchrun if ranks > 1 else [sys.executable]),
            Path(__file__).with_name("job.py"),
        ]
        if agent_flags:
            own = ["--coverage", "all", "--spool", folder / "spool"]
            command = [BIN / "probe-agent", *agent_flags, *own, "--", *command]
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [str(word) for word in (*command, folder, width)],
                stdout=log,
                stderr=log,
                env={**ENVIRONMENT, "GLOO_SOCKET_IFNAME": "lo"},
            )

    @property
    def step(self):
        path = self.folder / "step0"
        return int((path.exists() and path.read_text()) or 0)

    @property
    def notices(self):
        lines = (self.folder / "log").read_text().splitlines()
        return [line for line in lines if line.startswith("probe-agent")]

    @property
    def sidecars(self):
        ranks = [self.process.pid] if self.ranks == 1 else children(self.process.pid)
        return [pid for rank in ranks for pid in sidecars(rank)]

    def allow(self, steps, last=False):
        (self.folder / "draft").write_text(f"{steps} {'last' * last}")
        (self.folder / "draft").replace(self.folder / "allowed")

    def reach(self, step):
        self.allow(step)
        wait_for(lambda: self.step >= step, 600)

    def finish(self, steps):
        """Return each rank's digest of its weights."""
        self.allow(steps, last=True)
        assert self.process.wait(1800) == 0, (self.folder / "log").read_text()
        return [(self.folder / f"weights{rank}").read_text() for rank in range(self.ranks)]

    def stop(self):
        self.process.terminate()
        self.process.wait()


class Rig:
    def __init__(self, folder, stack):
        self.folder, self.stack = folder, stack
        self.tls = folder / "tls"
        self.tls.mkdir(parents=True)
        certs.write(self.tls)
        self._numbers = count()

    def serve(self, *flags, after=None):
        folder = self.folder / f"results{next(self._numbers)}"
        server = after.restarted() if after else Server(folder, self.tls, *flags)
        self.stack.callback(server.kill)
        return server

    def train(self, agent_flags=(), ranks=2, width=64):
        job = Job(self.folder / f"job{next(self._numbers)}", agent_flags, ranks, width)
        self.stack.callback(job.stop)
        return job
