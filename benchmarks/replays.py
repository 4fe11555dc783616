"""What device graphs cost the host, on the stand-in: python -m benchmarks.replays

The figures are the CPU time of the job's thread, bare and under the default settings. The stand-in
cannot show what the copies of a checked replay cost a device.
"""

import statistics
import sys
import time
from importlib import import_module

import torch
from torch import nn

from benchmarks.measuring import serving
from probe_agent import Agent
from tests.cann import build
from tests.support.processes import run

LAYERS, REPLAYS = 100, 1000


def microseconds(action):
    began = time.thread_time()
    action()
    return (time.thread_time() - began) * 1e6


def captured(function):
    """Return the graph, its output, and the time of its capture."""
    graph, outputs = torch.npu.NPUGraph(), []
    with torch.no_grad(), torch.npu.graph(graph):
        spent = microseconds(lambda: outputs.append(function()))
    return graph, outputs, spent


def measure(label):
    model = nn.Sequential(*(m for _ in range(LAYERS) for m in (nn.Linear(8, 8), nn.Tanh()))).npu()
    x = torch.randn(4, 8).npu()
    small, _kept, _ = captured(x.exp)
    replay = statistics.median(microseconds(small.replay) for _ in range(REPLAYS))
    torch.npu.synchronize()
    large, _also_kept, capture = captured(lambda: model(x))
    first = microseconds(large.replay)
    torch.npu.synchronize()
    print(
        f"{label}: {replay:.1f} µs a replay between windows, {capture / 2 / LAYERS:.0f} µs a call "
        f"in a capture, {first / 1000:.1f} ms for the first replay of {2 * LAYERS} calls"
    )


def job(server, tls):
    import_module("torch_npu")
    measure("warm-up")
    measure("bare")
    with Agent(server, tls):
        measure("agent")


def main():
    with serving() as server:
        arguments = "-m", "benchmarks.replays", server.address, server.tls
        process = run("python", *arguments, env=build.environment(build.TORCH_NPU))
    print(process.stdout.partition("\n")[2] if process.returncode == 0 else process.stderr, end="")


if __name__ == "__main__":
    job(*sys.argv[1:]) if sys.argv[1:] else main()
