"""Runs scenes on several gloo ranks, each as one step, and reads back their collectives' rows.

As a program it is one rank: job.py SERVER TLS JOB FOLDER SUITE...
"""

import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
import uuid
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from probe_agent import Agent
from tests.collectives import calls, counting, scenes, training
from tests.support.processes import ENVIRONMENT, end_if_stuck

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
VICTIM = 1


def faults_of(collective):
    return {**calls.FAULTS, **(calls.FAULTS_OF_SUMS if collective.sums else {})}


def call(collective, dtype, fault, seed):
    rank, x = dist.get_rank(), calls.values(dist.get_rank(), dtype, seed)
    planting = calls.planted(collective.operator, fault, calls.values(0, dtype, seed))
    with planting if fault and rank == VICTIM else contextlib.nullcontext():
        collective.run(x, rank, dist.get_world_size())


def planted_suite():
    seeds = itertools.count()
    return {
        f"{name} {dtype} {fault}": partial(call, collective, DTYPES[dtype], damage, next(seeds))
        for name, collective in calls.COLLECTIVES.items()
        for dtype in DTYPES
        for fault, damage in {"healthy": None, **faults_of(collective)}.items()
    }


def training_suite():
    stacks = training.STACKS
    return {f"{s.__name__} {name}": partial(s, DTYPES[name]) for s in stacks for name in DTYPES}


SUITES = {
    "planted": planted_suite,
    "training": training_suite,
    "scenes": lambda: {scene.__name__: scene for scene in (*scenes.HEALTHY, *scenes.OTHERS)},
}


class Outcome(NamedTuple):
    summary: dict
    rows: dict  # By scene, the rows of its collectives, each with its "Rank".
    kernels: dict  # Likewise, of its other calls.
    changed: list  # The scenes whose weights differ from those without the agent.
    name: str


def play(server, ranks, suites, env=()):
    name = uuid.uuid4().hex
    with tempfile.TemporaryDirectory() as folder:
        arguments = server.address, server.tls, name, folder, *suites
        command = [sys.executable, "-m", __name__, *map(str, arguments)]
        shared = {**ENVIRONMENT, "WORLD_SIZE": str(ranks), "GLOO_SOCKET_IFNAME": "lo", **dict(env)}
        processes = [subprocess.Popen(command, env=shared | {"RANK": str(r)}) for r in range(ranks)]
        try:
            assert not any(process.wait(1800) for process in processes)
        finally:
            for process in processes:
                process.kill()
        told = [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(ranks)]
    results, rows, kernels = server.job(name), defaultdict(list), defaultdict(list)
    for row in rows_of(results, ranks):
        table = rows if "c10d" in row["Operator"] else kernels
        table[told[0]["scenes"][int(row["Step"])]].append(row)
    changed = [scene for each in told for scene in each["changed"]]
    return Outcome(results.summary, rows, kernels, changed, name)


def rows_of(results, ranks):
    return [{**row, "Rank": rank} for rank in range(ranks) for row in results.details(rank)]


@contextlib.contextmanager
def process_group(store):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
    yield
    dist.barrier()
    dist.destroy_process_group()


def main(server, tls, job, folder, *suites):
    """The suite "counting" runs as jobs of its own, whose names end in those of its scenes."""
    end_if_stuck()
    warnings.simplefilter("ignore")
    chosen = {n: scene for suite in suites for n, scene in SUITES.get(suite, dict)().items()}
    with process_group(f"{folder}/unchecked"):
        unchecked = {name: scene() for name, scene in training_suite().items() if name in chosen}
        for scene in counting.SCENES if "counting" in suites else ():
            scene(partial(Agent, server, tls, job_id=f"{job}-{scene.__name__}"))
    checked = {}
    with Agent(server, tls, job_id=job, coverage="all") as agent:
        agent.step()  # So that no optimizer counts steps.
        with process_group(f"{folder}/checked"):
            for name, scene in chosen.items():
                end_if_stuck()
                checked[name] = scene()
                agent.step()
    changed = [name for name, weights in unchecked.items() if weights != checked[name]]
    told = {"scenes": ["start", *chosen, "end"], "changed": changed}
    Path(folder, f"{os.environ['RANK']}.json").write_text(json.dumps(told))


if __name__ == "__main__":
    main(*sys.argv[1:])
