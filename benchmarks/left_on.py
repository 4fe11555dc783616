"""What the default budget costs a whole run, and how soon it finds a fault that starts late.

python -m benchmarks.left_on cost|side-by-side|delay [--jobs JOB...] [--seconds 300] [--pairs 3]

The jobs are those of `long_job.py`, on one thread, against a warm server on this machine. A run is
timed from the command's start to its exit, so the agent's start, its head start and the wait for
the last verdict are all included.

- `cost` alternates runs with and without the agent. Under `taskset` with one core, the sidecar and
  the server share that with the job.
- `side-by-side` runs the two at once, on a core each, which cancels the drift of a shared machine.
  The sidecar and the server are confined to the checked job's core, so all their work counts, and
  each one's part is given. The cores are swapped for each pair. With `--server-apart` the server
  changes cores every two seconds. It then slows both alike, as if it were on another machine.
- `delay` starts a fault at a random time, and waits for it to be in the job's log.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import subprocess
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from benchmarks import long_job
from benchmarks.measuring import cpu_seconds, mean_interval, serving, spread
from probe_agent.pytorch.online import gate_build
from tests.support.processes import BIN, ENVIRONMENT, children
from tests.support.sidecars import sidecars

LONGEST_DELAY_SECONDS = 90


class Run(NamedTuple):
    wall: float
    outcome: dict
    sidecar: float  # CPU seconds, up to the last look.
    server: float
    summary: dict | None


def start(server, name, *arguments, core=None):
    agent = [BIN / "probe-agent", *server.agent_flags(), "--job-id", name, "--"] if server else []
    pinning = [] if core is None else ["taskset", "--cpu-list", core]
    command = [*pinning, *agent, BIN / "python", "-m", long_job.__name__, *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(list(map(str, command)), env=ENVIRONMENT, **pipes)


def family(pid):
    return [pid, *(each for child in children(pid) for each in family(child))]


def confine(pids, core):
    for pid in pids:
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), {core})


def run(job, count, server=None, core=None, servers_cores=()):
    name, sidecar, found = uuid.uuid4().hex, 0.0, []
    servers = family(server.process.pid) if server else []
    turns = itertools.cycle(servers_cores or [core])
    before, began = sum(map(cpu_seconds, servers)), time.perf_counter()
    with start(server, name, job, count, core=core) as process:
        while True:
            confine(servers if core is not None else (), next(turns))
            try:
                output = process.communicate(timeout=2)[0]
                break
            except subprocess.TimeoutExpired:
                found = found or (sidecars(process.pid) if server else [])
                if found and os.path.exists(f"/proc/{found[0]}"):
                    sidecar = cpu_seconds(found[0])
    wall = time.perf_counter() - began
    assert not process.returncode, output
    outcome = json.loads(next(line for line in output.splitlines() if '"digest"' in line))
    summary = server and server.job(name).summary
    return Run(wall, outcome, sidecar, sum(map(cpu_seconds, servers)) - before, summary)


def count_for(job, seconds):
    """Return how many steps or requests take a little over that long."""
    count = 2
    while True:
        outcome = run(job, count).outcome
        if (took := outcome["ended"] - outcome["began"]) > 4:
            return round(1.05 * count * seconds / took)
        count = round(count * min(6 / took, 30))


def cost(server, job, count, rounds, at_once, apart=False):
    pairs, cores = [], sorted(os.sched_getaffinity(0))[:2]
    for number in range(rounds):
        order = (None, server) if number % 2 else (server, None)
        with ThreadPoolExecutor(2 if at_once else 1) as pool:
            runs = {
                each: pool.submit(run, job, count, each, core if at_once else None, cores * apart)
                for each, core in zip(order, (cores[0], cores[-1]), strict=True)
            }
        plain, checked = runs[None].result(), runs[server].result()
        assert plain.outcome["digest"] == checked.outcome["digest"]
        assert checked.summary["answer"]["status"] == 0, checked.summary["answer"]
        pairs.append((plain, checked))
        print(f"  {job}: {plain.wall:.1f} s, and {checked.wall:.1f} s with the agent", flush=True)

    def percent(seconds):
        return mean_interval([100 * seconds(a, b) / a.wall for a, b in pairs], "%", 2)

    print(
        f"{job}, {count:,} steps or requests, {rounds} pairs\n"
        f"  whole run: {mean_interval([b.wall / a.wall for a, b in pairs])}\n"
        f"  added to its CPU time: {percent(lambda a, b: b.outcome['cpu'] - a.outcome['cpu'])}\n"
        f"  its own account: {percent(lambda a, b: b.summary['coverage']['agent_seconds'])}\n"
        f"  the sidecar's CPU time: {percent(lambda a, b: b.sidecar)}\n"
        f"  the server's CPU time: {percent(lambda a, b: b.server)}\n"
        f"  calls checked: {spread([b.summary['counts']['pass'] for _, b in pairs], '', 0)}",
        flush=True,
    )
    if (at_once and not apart) or len(cores) == 1:
        ratios = [(b.wall - b.server) / a.wall for a, b in pairs]
        print(f"  whole run, less the server's CPU time: {mean_interval(ratios)}", flush=True)


def delay(server, job, seconds):
    """Return how long after its start the fault is in the job's log."""
    operator, began = long_job.blamed_for(job), None
    with (
        start(server, uuid.uuid4().hex, job, 10**9, seconds) as process,
        ThreadPoolExecutor(1) as pool,
    ):

        def read():
            nonlocal began
            for line in process.stdout:
                if line.startswith('{"fault"'):
                    began = json.loads(line)["fault"]
                elif operator in line:
                    return time.time() - began

        try:
            return pool.submit(read).result(seconds + LONGEST_DELAY_SECONDS)
        except TimeoutError:
            return float("inf")
        finally:
            process.kill()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("measure", choices=["cost", "side-by-side", "delay"])
    parser.add_argument("--jobs", nargs="+", choices=long_job.JOBS, default=list(long_job.JOBS))
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--server-apart", action="store_true")
    parser.add_argument("--starts", type=int, default=10)
    parser.add_argument("--between", type=float, nargs=2, default=[20, 60], metavar="SECONDS")
    flags = parser.parse_args()
    if os.environ.get(gate_build.SWITCH) != "0" and gate_build.find() is None:
        gate_build.build()
    print("A mean comes with its 95% confidence interval.", flush=True)
    with serving() as server:
        run("train-tiny", 2, server)  # Fills the file cache, and warms the worker.
        for job in flags.jobs:
            if flags.measure != "delay":
                count = count_for(job, flags.seconds)
                cost(
                    server,
                    job,
                    count,
                    flags.pairs,
                    flags.measure == "side-by-side",
                    flags.server_apart,
                )
                continue
            draw = random.Random(job)
            starts = [draw.uniform(*flags.between) for _ in range(flags.starts)]
            delays = sorted(delay(server, job, seconds) for seconds in starts)
            print(f"{job}: found after {', '.join(f'{d:.0f}' for d in delays)} s", flush=True)


if __name__ == "__main__":
    main()
