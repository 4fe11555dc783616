"""Random faults in the server, its worker and the link, while two ranks train."""

import contextlib
import os
import random
import re
import signal
import time
from collections import Counter

from tests.support.processes import children, wait_for
from tests.support.relay import Relay

RANKS = (0, 1)
VERDICTS = ("pass", "warning", "error", "skip")
# Longer than the agent's keepalive needs to give a connection up.
LONG_FREEZE_SECONDS = 25
# The first steps and the last have calls of their own. All the others make the same calls.
CALM_STEPS = 5
JOINED = ("Distributed.", "Replica.")
CRASHED = "crashed the server's worker"


class Faults:
    def __init__(self, rig, server, relay, noise):
        self.rig, self.server, self.relay, self.noise = rig, server, relay, noise
        self.long_freezes = 0

    def server_killed(self):
        self.server.kill()
        self.server = self.rig.serve(after=self.server)

    def server_restarted(self):
        self.server.process.terminate()
        assert self.server.wait() == 3, self.server.output
        self.server = self.rig.serve(after=self.server)

    def server_frozen(self):
        self._freeze([self.server.process.pid])

    def worker_killed(self):
        _signal(children(self.server.process.pid), signal.SIGKILL)

    def worker_frozen(self):
        self._freeze(children(self.server.process.pid))

    def link_cut(self):
        self.relay.cut()

    def link_frozen(self):
        self.relay.flowing.clear()
        self._pause()
        if self.noise.random() < 0.5:  # With acknowledgements on their way.
            self.relay.cut()
        self.relay.flowing.set()

    def link_restarted(self):
        self.relay.up = False
        self.relay.cut()
        self._pause()
        self.relay.up = True

    def _freeze(self, processes):
        _signal(processes, signal.SIGSTOP)
        self._pause()
        _signal(processes, signal.SIGCONT)

    def _pause(self):
        long = self.noise.random() < 0.03
        self.long_freezes += long
        time.sleep(LONG_FREEZE_SECONDS if long else self.noise.uniform(0.1, 1))


def run(rig, number, seed, shared_folder):
    noise, began = random.Random(seed), time.monotonic()
    kinds = [name for name in vars(Faults) if not name.startswith("_")]
    shared = rig.folder / "shared"
    shared.mkdir()
    # The job waits for this script, which may be waiting out several long freezes in a row.
    server = rig.serve("--rank-list", "0,1", "--rank-seconds", 600, "--nfs-path", shared)
    relay = Relay(server.address)
    rig.stack.callback(relay.close)
    if shared_folder:
        kinds, flags = [k for k in kinds if not k.startswith("link")], ["--nfs-path", shared]
    else:
        flags = ["--server", relay.address, "--tls-path", rig.tls]
    job, faults = rig.train(flags), Faults(rig, server, relay, noise)
    job.reach(steps := 1)
    planted = Counter()
    for _ in range(number):
        # So that each fault strikes while calls are on their way, and verdicts are being written.
        before = _written(faults.server)
        job.allow(steps := steps + 3)
        wait_for(lambda size=before: _written(faults.server) != size, 300)
        time.sleep(noise.uniform(0, 0.1))
        kind = noise.choice(kinds)
        getattr(faults, kind)()
        planted[kind] += 1
    weights, server = job.finish(steps), faults.server
    status = server.process.wait(1800)
    seconds = time.monotonic() - began

    assert weights == rig.train().finish(steps), "the weights differ from a plain run's"
    calm = rig.serve("--rank-list", "0,1")
    rig.train(calm.agent_flags()).finish(CALM_STEPS)
    assert calm.wait() == 0
    calls, joined, crashed = audit(server, calm, steps)
    assert status == (3 if crashed else 0), server.output
    assert not list(shared.iterdir()) and not list(job.folder.glob("spool/*"))
    print(
        f"{number} faults in {seconds:.0f} s, {faults.long_freezes} of them long: {dict(planted)}"
    )
    print(f"{steps} steps; the weights equal a plain run's")
    print(f"{calls:,} calls, each with one verdict; {crashed} are the SKIP of a killed worker")
    print(f"{joined:,} of them are parts of collectives, or comparisons of replicas")


def audit(server, calm, steps):
    """Hold the CSVs, row by row, against those of a short run without faults.

    A join's rows come when all its ranks' parts have, so only those may be in another order.
    """
    models = [*(min(step, CALM_STEPS - 2) for step in range(steps - 1)), CALM_STEPS - 1]
    for rank in RANKS:
        for table, columns in ("details", ("API Name", "Operator")), ("results", ("API name",)):
            ours, theirs = (
                [(int(row["Step"]), *map(row.get, columns)) for row in getattr(s, table)(rank)]
                for s in (server, calm)
            )
            expected = [
                (step, *row[1:])
                for step, model in enumerate(models)
                for row in theirs
                if row[0] == model
            ]
            assert _in_order(ours) == _in_order(expected), f"rank {rank}'s {table}"
            assert len(set(ours)) == len(ours), f"rank {rank}'s {table}"
    rows = [row for rank in RANKS for row in server.details(rank)]
    joined = [row for row in rows if row["API Name"].startswith(JOINED)]
    assert len(joined) >= 2 * len(RANKS) * steps  # An all-reduce and the replicas.
    assert all(row["Status"] == "pass" or CRASHED in row["Message"] for row in joined)
    counts = server.summary["counts"]
    assert sum(counts[status] for status in VERDICTS) == len(rows)
    assert counts["lost"] == 0
    assert all(CRASHED in gap for gap in server.summary["gaps"])
    return len(rows), len(joined), sum(CRASHED in row["Message"] for row in rows)


def _in_order(rows):
    """A collective's name has a number that runs on through the job, which is left out."""
    joined = sorted(
        (step, re.sub(r"\d+", "", name), *rest)
        for step, name, *rest in rows
        if name.startswith(JOINED)
    )
    return joined, [row for row in rows if not row[1].startswith(JOINED)]


def _written(server):
    return sum(path.stat().st_size for path in server.folder.glob("*_details_*"))


def _signal(processes, number):
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, number)
