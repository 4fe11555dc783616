"""What the agent costs a MindSpore job, as ratios in one run: python benchmarks/mindspore_cost.py

It trains four gated layers (width 256, batch 64, float32) in this process, against a real server
on loopback. Plain and checked steps alternate.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import mint, nn

from probe_agent import Agent
from probe_agent.lifecycle import Lifecycle
from probe_agent.mindspore import tasks
from probe_proto import config
from probe_server.commands import certs

ROUNDS, STEPS, LONG_RUN_SECONDS = 3, 4, 20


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
    return statistics.median(step() for _ in range(STEPS))


def measure(step, address, folder, number):
    plain, figures = typical(step), {}
    for task in ("statistics", "tensor"):
        file = Path(folder, "config.json")
        file.write_text(json.dumps({"task": task, "dump_path": f"{folder}/dump"}))
        tasks.begin(config.load(file), launched=True)
        figures[f"dump, {task}"] = step() / plain
        Lifecycle.current.close()
    with Agent(address, folder, job_id=f"all{number}", coverage="all"):
        step()  # The first starts the sidecar.
        figures["coverage all"] = step() / plain
    return plain, figures


def counting(address, folder):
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
    with Agent(address, folder, job_id="idle", steps=[999]):
        counted = usual()
    return counted - (plain + usual()) / 2


def long_run(step, address, folder):
    """Steps with wrappers are rare, so the time of those without them is the measure."""
    with Agent(address, folder, job_id="sample"):
        for _ in range(12):  # Past the head start.
            step()
        end, times = time.monotonic() + LONG_RUN_SECONDS, []
        while time.monotonic() < end:
            times.append((step(), Lifecycle.current.active))
    resting = [seconds for seconds, sampled in times if not sampled]
    excess = sum(seconds for seconds, _ in times) / len(times) / statistics.mean(resting) - 1
    return f"{len(times) - len(resting)} of {len(times)} steps sampled, which adds {excess:.1%}"


def main():
    ms.Tensor([1.0]) + ms.Tensor([1.0])  # Under NumPy 2, any other first operator may raise.
    ms.runtime.launch_blocking()  # Or the pipeline's spinning threads would count as work.
    step = make_step()
    typical(step)
    with tempfile.TemporaryDirectory() as folder:
        certs.write(Path(folder))
        command = [Path(sys.executable).with_name("probe-server"), "--tls-path", folder]
        command += ["--host", "127.0.0.1", "--port", "0", "-o", folder, "--workers", "1"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                address = server.stdout.readline().split()[-1]
                added = counting(address, folder)
                sampled = long_run(step, address, folder)
                rounds = [measure(step, address, folder, number) for number in range(ROUNDS)]
            finally:
                server.terminate()
                server.communicate()
    print(f"plain step: {statistics.median(plain for plain, _ in rounds):.3f} s")
    for name in rounds[0][1]:
        ratios = sorted(figures[name] for _, figures in rounds)
        print(f"{name}: {statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})")
    print(f"a step that is not sampled: {added * 1000:.2f} ms more")
    print(f"coverage sample: {sampled}")


if __name__ == "__main__":
    main()
