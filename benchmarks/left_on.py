"""What the default budget costs a whole run, and how late it finds a fault that starts late.

python -m benchmarks.left_on [--only cost|delay] [options]

The job is `tests/support/decoder_job.py`, unedited, against a warm server on this machine. Its cost
is the wall time from the command's start to its exit, so the agent's start, its head start and the
wait for the last verdict are all included. Runs with and without the agent alternate.
"""

import argparse
import json
import os
import statistics
import sys
import time
import uuid
from typing import NamedTuple

from benchmarks.measuring import mean_interval, serving
from tests.support import decoder_job
from tests.support.faulty_kernels import FAULTS
from tests.support.processes import BIN, run

LATE_FAULT = "too_small"


class Run(NamedTuple):
    wall: float
    steps: list  # The seconds of each, by the job's own clock.
    weights: str
    summary: dict | None


def train(size, steps, *flags, server=None):
    job = [decoder_job.__file__, "--size", size, "--steps", steps, *flags]
    name, began = uuid.uuid4().hex, time.perf_counter()
    if server:
        process = server.launch("--job-id", name, "--", BIN / "python", *job, timeout=None)
    else:
        process = run("python", *job, timeout=None)
    wall = time.perf_counter() - began
    if process.returncode:
        sys.exit(process.stderr)
    outcome = json.loads(process.stdout)
    return Run(wall, outcome["seconds"], outcome["weights"], server and server.job(name).summary)


def sampled_steps(summary):
    (rank,) = summary["ranks"]
    return [step for first, last in rank["steps_sampled"] for step in range(first, last + 1)]


def cost(server, size, steps, rounds):
    pairs = []
    for number in range(rounds):
        order = (None, server) if number % 2 else (server, None)
        runs = {each: train(size, steps, server=each) for each in order}
        plain, checked = runs[None], runs[server]
        assert plain.weights == checked.weights and not checked.summary["findings"]
        pairs.append((plain, checked))
    plain, checked = pairs[-1]
    own = [checked.summary["coverage"]["agent_seconds"] for _, checked in pairs]
    print(
        f"{size}, {steps:,} steps of {statistics.median(plain.steps):.3f} s, {rounds} pairs; "
        f"a run without the agent takes {statistics.mean(a.wall for a, _ in pairs):.1f} s\n"
        f"  whole run: {mean_interval([b.wall / a.wall for a, b in pairs])}, "
        f"or {mean_interval([b.wall - a.wall for a, b in pairs], ' s', 1)} more\n"
        f"  its steps alone, the first included: "
        f"{mean_interval([sum(b.steps) / sum(a.steps) for a, b in pairs])}\n"
        f"  the agent's own account: {mean_interval(own, ' s', 1)}\n"
        f"  steps sampled in the last run: {sampled_steps(checked.summary)}",
        flush=True,
    )


def delay(server, size, steps, starts):
    operator = str(FAULTS[LATE_FAULT].operator)
    print(f"{size}, {steps:,} steps, one run each, in which {operator} turns slightly wrong:")
    for start in starts:
        checked = train(size, steps, "--fault", LATE_FAULT, "--fault-step", start, server=server)
        found = {f["operator"]: f["first_step"] for f in checked.summary["findings"]}
        assert found.keys() <= {operator}, found
        end = found.get(operator, steps)
        outcome = f"found in step {end:,}" if found else "not found by the end"
        print(
            f"  from step {start:,}: {outcome}, {end - start:,} steps "
            f"and {sum(checked.steps[start:end]):.1f} s later",
            flush=True,
        )


def sized_job(text):
    size, _, steps = text.partition(":")
    if size not in decoder_job.SIZES:
        raise ValueError(size)
    return size, int(steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    job = {"type": sized_job, "metavar": "SIZE:STEPS"}
    parser.add_argument("--only", choices=["cost", "delay"])
    parser.add_argument("--jobs", nargs="+", default=[("medium", 100), ("tiny", 5000)], **job)
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--late-job", default=("tiny", 6000), **job)
    parser.add_argument(
        "--fault-steps", nargs="+", type=int, default=[10, 100, 300, 1100, 2500, 4200]
    )
    flags = parser.parse_args()
    cores = len(os.sched_getaffinity(0))
    print(f"The job, on one thread, shares {cores} cores with its sidecar and a one-worker server.")
    print("Each figure is a mean, with its 95% confidence interval.", flush=True)
    with serving() as server:
        train("tiny", 2, server=server)  # Fills the file cache, and warms the worker.
        if flags.only != "delay":
            for size, steps in flags.jobs:
                cost(server, size, steps, flags.pairs)
        if flags.only != "cost":
            delay(server, *flags.late_job, flags.fault_steps)


if __name__ == "__main__":
    main()
