"""Training on a device that lags, whose numbers go wrong in backward.

Usage: watched.py SERVER TLS JOB
"""

import json
import sys

import torch

from probe_agent import Agent
from tests.cann import control
from tests.npu.jobs.lagging import blocking_calls
from tests.support.poisoned import Network, at, loss_of, nan

STEPS, SPOILT = 8, 5


def train(dtype):
    """Return the losses, and how often the host waited while the device stood still."""
    model = Network().npu().to(dtype)
    batches = [torch.randn(32, 16).npu().to(dtype) for _ in range(STEPS)]
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.01), []
    for step, batch in enumerate(batches):
        if step == 2:
            torch.npu.synchronize()
            before = blocking_calls()
            control.stall()
        at(SPOILT, model.layers[1], "in_backward", nan)(step, batch)
        losses.append(loss_of(model, batch))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    waits = blocking_calls() - before
    control.stall(False)
    return {"losses": [loss.item() for loss in losses[: SPOILT + 1]], "waits": waits}


def main():
    server, tls, job = sys.argv[1:]
    outcomes = {}
    for name in ("float32", "bfloat16", "float16"):
        plain = train(getattr(torch, name))
        with Agent(server, tls, job_id=f"{job}-{name}", steps="0,99"):
            outcomes[name] = plain, train(getattr(torch, name))
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main()
