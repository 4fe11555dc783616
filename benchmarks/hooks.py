"""What a hooked call costs when it is not taken: python -m benchmarks.hooks

A job's first pass has the hooks in, and one call of each signature is taken. Its other calls are
timed, in CPU time, against the same calls just before. Set PROBE_AGENT_NATIVE=0 for the hooks
without their native part.
"""

import os
import time

import torch
from torch import nn

from benchmarks.measuring import interval, serving
from probe_agent import Agent
from probe_agent.pytorch.online import gate_build

PAIRS = 9
SIDECAR_START_SECONDS = 0.6
CALLS = 2000


class Repeated(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self):
        call = self.call
        for _ in range(200):  # The calls that are taken, and then some.
            call()
        if torch._C._len_torch_dispatch_stack():
            time.sleep(SIDECAR_START_SECONDS)  # Its start would compete for the core's caches.
        for _ in range(200):
            call()
        began = time.thread_time()
        for _ in range(CALLS):
            call()
        return (time.thread_time() - began) / CALLS * 1e6


def cases():
    x, weight = torch.ones(8), torch.ones(8, requires_grad=True)
    yield "torch.mul of 8 elements", Repeated(lambda: torch.mul(x, x))
    yield "the same in inference mode", torch.inference_mode()(Repeated(lambda: torch.mul(x, x)))
    yield "the same with a gradient", Repeated(lambda: torch.mul(weight, x))
    yield "a view", Repeated(lambda: x.view(2, 4))


def main():
    torch.set_num_threads(1)
    native = os.environ.get(gate_build.SWITCH) != "0"
    if native and gate_build.find() is None:
        gate_build.build()
    print(f"Added µs {'with' if native else 'without'} the native part, with 95% intervals:")
    with serving() as server:
        for name, run in cases():
            plain, added = [], []
            for _ in range(PAIRS):
                plain.append(run())
                with Agent(server.address, server.tls):
                    added.append(run() - plain[-1])
            print(f"  {name}, which takes {min(plain):.1f}: {interval(added, '', 1)}", flush=True)


if __name__ == "__main__":
    main()
