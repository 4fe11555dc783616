"""What the agent costs a MindSpore job, as ratios in one run: python -m benchmarks.mindspore_cost

It trains four gated layers (width 256, batch 64, float32) in this process, against a real server
on loopback. Plain and checked work alternate.
"""

import argparse
import contextlib
import json
import statistics
import time
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import mint, nn

from benchmarks.measuring import mean_interval, serving, spread
from probe_agent import Agent, tasks
from probe_agent.runtime.lifecycle import Lifecycle
from probe_proto import config

PLAIN_STEPS = 4


class Layer(nn.Cell):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm((256,))
        self.gate, self.up, self.down = nn.Dense(256, 688), nn.Dense(256, 688), nn.Dense(688, 256)

    def construct(self, x):
        normal = self.norm(x)
        return x + self.down(mint.nn.functional.relu(self.gate(normal)) * self.up(normal))


def make_step():
    model = nn.SequentialCell([Layer() for _ in range(4)])
    weights = model.trainable_params()
    optimizer = nn.SGD(weights, learning_rate=1e-3)
    differentiate = ms.value_and_grad(lambda x: mint.square(model(x)).mean(), None, weights)
    x = ms.Tensor(np.random.default_rng(0).normal(size=(64, 256)), ms.float32)

    def step():
        """Return the CPU seconds that this process spent."""
        start = time.process_time()
        optimizer(differentiate(x)[1])
        return time.process_time() - start

    return step


def typical(step):
    return statistics.median(step() for _ in range(PLAIN_STEPS))


def one_step_of_each_task(step, server, number):
    plain, figures, folder = typical(step), {}, server.folder.parent
    for task in ("statistics", "tensor"):
        file = Path(folder, "config.json")
        file.write_text(json.dumps({"task": task, "dump_path": f"{folder}/dump"}))
        tasks.begin("mindspore", config.load(file), launched=True)
        figures[f"dump, {task}"] = step() / plain
        Lifecycle.current.close()
    with Agent(server.address, server.tls, job_id=f"all{number}", coverage="all"):
        step()  # The first starts the sidecar.
        figures["coverage all"] = step() / plain
    return plain, figures


def counting(server):
    """Return the seconds that counting adds to a step. A large one would hide them in noise."""
    model = nn.Dense(2, 2)
    optimizer, x = nn.SGD(model.trainable_params()), ms.Tensor([[1.0, 2.0]])
    differentiate = ms.grad(model, None, model.trainable_params())

    def usual():
        times = []
        for _ in range(50):
            start = time.thread_time()
            optimizer(differentiate(x))
            times.append(time.thread_time() - start)
        return statistics.median(times)

    plain = usual()
    with Agent(server.address, server.tls, job_id="idle", steps=[999]):
        counted = usual()
    return counted - (plain + usual()) / 2


def left_on(step, server, steps, rounds):
    """Time whole runs, from before the agent starts until it has its last verdict."""

    def timed(agent):
        began = time.perf_counter()
        with agent:
            for _ in range(steps):
                step()
        return time.perf_counter() - began

    pairs = []
    for number in range(rounds):
        agents = contextlib.nullcontext(), Agent(server.address, server.tls, job_id=f"run{number}")
        seconds = {agent: timed(agent) for agent in (agents if number % 2 else agents[::-1])}
        pairs.append([seconds[agent] for agent in agents])
    (rank,) = server.job(f"run{rounds - 1}").summary["ranks"]
    print(
        f"Coverage sample, in wall time with the head start: {rounds} pairs of {steps:,} steps, "
        f"which take {statistics.mean(a for a, _ in pairs):.1f} s without the agent\n"
        f"  mean and 95% interval: {mean_interval([b / a for a, b in pairs])}, "
        f"or {mean_interval([b - a for a, b in pairs], ' s', 1)} more\n"
        f"  steps sampled in the last run, as ranges: {rank['steps_sampled']}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="of a run under coverage sample")
    parser.add_argument("--pairs", type=int, default=5)
    flags = parser.parse_args()
    ms.Tensor([1.0]) + ms.Tensor([1.0])  # Under NumPy 2, any other first operator may raise.
    ms.runtime.launch_blocking()  # Or the pipeline's spinning threads would count as work.
    step = make_step()
    typical(step)
    began = time.perf_counter()
    typical(step)
    steps = max(round(flags.seconds * PLAIN_STEPS / (time.perf_counter() - began)), 1)
    with serving() as server:
        left_on(step, server, steps, flags.pairs)
        print(f"A step that is not sampled: {counting(server) * 1000:.2f} ms more")
        rounds = [one_step_of_each_task(step, server, number) for number in range(flags.pairs)]
    plain = statistics.median(plain for plain, _ in rounds)
    print(
        f"One step's CPU time over a plain one's {plain:.3f} s; median and range of {flags.pairs}:"
    )
    for name in rounds[0][1]:
        print(f"  {name}: {spread([figures[name] for _, figures in rounds])}")


if __name__ == "__main__":
    main()
