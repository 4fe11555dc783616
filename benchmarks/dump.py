"""What a dump costs: CPU time of a dumped training step, over that of a plain one.

    python benchmarks/dump.py [--msprobe DIR]    # DIR: pip install --target DIR mindstudio-probe
    python benchmarks/dump.py --calls            # time and memory, by the number of calls

Each tool has a process of its own, since msprobe patches torch for good.
"""

import argparse
import importlib
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time

import torch
from torch import nn
from torch.nn import functional

TASKS = ("statistics", "tensor")
WIDTH, HEADS, LAYERS, WORDS, BATCH, TOKENS = 128, 4, 2, 512, 4, 64


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.first(x)).view(BATCH, TOKENS, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        scores = torch.matmul(q, k.transpose(-1, -2)) * (WIDTH // HEADS) ** -0.5
        future = torch.ones(TOKENS, TOKENS, dtype=torch.bool).triu(1)
        weights = functional.softmax(scores.masked_fill(future, float("-inf")), dim=-1)
        x = x + self.out(torch.matmul(weights, v).transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.second(x))))


def seconds(action, repeats):
    """The median, after one run to warm up."""
    times = []
    for _ in range(repeats + 1):
        began = time.process_time()
        action()
        times.append(time.process_time() - began)
    return statistics.median(times[1:])


def measure_step(package, task, level, folder):
    blocks = [Block() for _ in range(LAYERS)]
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), *blocks, nn.Linear(WIDTH, WORDS))
    words = torch.randint(WORDS, (BATCH, TOKENS))

    def step():
        model.zero_grad()
        functional.cross_entropy(model(words).flatten(0, 1), words.flatten()).backward()

    def dumped():
        debugger.start(model)
        step()
        debugger.stop()
        debugger.step()

    plain = seconds(step, 9)
    interface = importlib.import_module(f"{package}.pytorch")
    debugger = interface.PrecisionDebugger(task=task, dump_path=folder, level=level)
    return {"plain": plain, "dumped": seconds(dumped, 5)}


def measure_calls(folder):
    from probe_agent.pytorch import PrecisionDebugger

    debugger, x = PrecisionDebugger(dump_path=folder), torch.ones(8)
    for calls in (1_000, 10_000, 100_000):
        began = time.process_time()
        debugger.start()
        for _ in range(calls):
            x.sin()
        debugger.stop()
        debugger.step()
        each = (time.process_time() - began) / calls
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"{calls:>7} calls: {each * 1e6:.0f} us each, peak memory {peak:.0f} MiB")


def in_process(package, task, level, path=""):
    paths = os.pathsep.join(filter(None, [path, os.environ.get("PYTHONPATH")]))
    command = [sys.executable, __file__, "--worker", package, task, level]
    done = subprocess.run(
        command, env={**os.environ, "PYTHONPATH": paths}, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(next(line for line in done.stdout.splitlines() if line.startswith("{")))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--msprobe", metavar="DIR", help="where msprobe is installed")
    parser.add_argument("--task", choices=TASKS, help="default: both")
    parser.add_argument("--level", default="L1", choices=("L0", "L1", "mix"))
    parser.add_argument("--calls", action="store_true", help="dump up to 100,000 small calls")
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.worker or options.calls:
        with tempfile.TemporaryDirectory() as folder:
            if options.calls:
                measure_calls(folder)
            else:
                print(json.dumps(measure_step(*options.worker, folder)))
        return
    for task in [options.task] if options.task else TASKS:
        ours = in_process("probe_agent", task, options.level)
        ratio = ours["dumped"] / ours["plain"]
        line = f"{task}: {ratio:.1f}x a plain step of {ours['plain'] * 1000:.0f} ms"
        if options.msprobe:
            theirs = in_process("msprobe", task, options.level, options.msprobe)
            other = theirs["dumped"] / theirs["plain"]
            line += f"; msprobe {other:.1f}x, of which that is {ratio / other:.2f}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
