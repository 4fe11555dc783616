"""What the check of collectives finds, and what it costs.

python -m benchmarks.collectives tables|cost|counting|verdict [--ranks 2 3 4] [--seconds 300]

- `tables` trains in each parallel way under `--coverage all`, and plants each kind of fault in each
  collective, on gloo ranks.
- `cost` is that of `left_on`, for the two ranks of `distributed_job.py`. On fewer than three cores
  the server takes its time from the ranks, so read the added CPU time too, which is rank 0's.
- `counting` times a collective that is only counted, in a group of one.
- `verdict` times the verdict on an all-reduce, for groups of up to 10,000.
"""

import argparse
import dataclasses
import time
from collections import Counter
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks import distributed_job, left_on
from benchmarks.measuring import serving
from probe_agent.pytorch.online import gate_build
from probe_agent.pytorch.online.collectives.launches import launches
from probe_agent.pytorch.online.collectives.transfers import Cut
from probe_proto import codec
from probe_proto.call import Call
from probe_proto.collectives import Kind
from probe_server.verdict.collectives import judge_parts
from tests.collectives import calls, job, simulated


def tables(flags):
    with serving() as server:
        for ranks in flags.ranks:
            outcome = job.play(server, ranks, ["training", "planted"])
            print(f"{ranks} ranks")
            for scene in job.training_suite():
                rows = Counter(row["Status"] for row in outcome.rows[scene])
                alarms = sum(r["Status"] in ("warning", "error") for r in outcome.kernels[scene])
                weights = "DIFFER" if scene in outcome.changed else "equal"
                print(f"  {scene}: {dict(rows)}, {alarms} other alarms, weights {weights}")
            for name, collective in calls.COLLECTIVES.items():
                print(f"  {name}: {planted(outcome, name, job.faults_of(collective))}", flush=True)


def planted(outcome, name, faults):
    def blamed(dtype, fault):
        rows = outcome.rows[f"{name} {dtype} {fault}"]
        return [(row["Rank"], row["Status"]) for row in rows if row["Status"] != "pass"]

    cases = [(dtype, fault) for dtype in job.DTYPES for fault in faults]
    missed = [case for case in cases if blamed(*case) != [(job.VICTIM, "error")]]
    alarms = sum(len(blamed(dtype, "healthy")) for dtype in job.DTYPES)
    found = f"{len(cases) - len(missed)} of {len(cases)} faults found on their rank alone"
    return f"{found}, {alarms} alarms or skips when healthy {missed or ''}"


def cost(flags):
    if gate_build.find() is None:
        gate_build.build()
    with serving() as server, mock.patch.object(left_on, "long_job", distributed_job):
        for name in flags.jobs:
            left_on.cost(server, name, left_on.count_for(name, flags.seconds), flags.pairs, False)


def counting(flags):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    x = torch.ones(8)

    def microseconds():
        began = time.thread_time()
        for _ in range(500):
            dist.all_reduce(x)
        return (time.thread_time() - began) / 500 * 1e6

    alone = min(microseconds() for _ in range(9))
    launches()
    counted = min(microseconds() for _ in range(9))
    way = "in the gate" if gate_build.find() else "in Python"
    print(f"an all-reduce takes {alone:.1f} µs of its thread, and {counted:.1f} when counted {way}")
    dist.destroy_process_group()


def verdict(flags):
    x = torch.randn(1 << 16)
    for size in 4, 64, 1000, 10_000:
        part = simulated.part_of(Kind.ALL_REDUCE, 0, size, Cut(x), Cut(x * size), "sum")
        parts = [dataclasses.replace(part, index=index) for index in range(size)]
        began = time.process_time()
        assert {row.status.value for row in judge_parts(parts)} == {"pass"}
        seconds, sent = time.process_time() - began, codec.encode(Call("", part=part))[0]
        print(f"{size:,} ranks: {seconds * 1e3:.0f} ms, {len(sent):,} bytes from each")


def main():
    measures = {each.__name__: each for each in (tables, cost, counting, verdict)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--ranks", type=int, nargs="+", choices=[2, 3, 4], default=[2, 3, 4])
    jobs = list(distributed_job.JOBS)
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=jobs)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--pairs", type=int, default=3)
    flags = parser.parse_args()
    measures[flags.measure](flags)


if __name__ == "__main__":
    main()
