"""The free benchmark on the stand-in: a fresh task for each case, in one process."""

import csv
import importlib
import json
import sys
from functools import cache
from pathlib import Path

from probe_agent.pytorch.free_benchmark import task
from probe_proto.config import Section
from tests.cann import control
from tests.npu.jobs import training

CASES = {
    "to_cpu": ("to_cpu", "forward", ""),
    "to_cpu, backward": ("to_cpu", "backward", ""),
    "improve_precision": ("improve_precision", "forward", ""),
    "faulty": ("to_cpu", "forward", "aclnnGelu"),
    "faulty, backward": ("to_cpu", "backward", "aclnnGeluBackward"),
}


def train(fault):
    with control.planted(fault):
        return training.train("convnet", "bfloat16", "npu", steps=1)


unperturbed = cache(train)


def benchmark(folder, mode, stage, fault):
    plain = unperturbed(fault)
    values = {"dump_path": str(folder), "free_benchmark": {"pert_mode": mode, "fuzz_stage": stage}}
    session = task.begin(Section(Path("config.json"), "", values), False, True)
    session.resume()
    unchanged = train(fault) == plain
    session.close()
    rows = csv.DictReader((folder / "free_benchmark.csv").read_text().splitlines())
    counts = json.loads((folder / "free_benchmark_rank0.json").read_text())
    return {**counts, "unchanged": unchanged, "names": [row["api_name"] for row in rows]}


if __name__ == "__main__":
    importlib.import_module("torch_npu")
    print(json.dumps({key: benchmark(Path(sys.argv[1], key), *CASES[key]) for key in CASES}))
