"""A `sitecustomize` that plants faults in the doctor's ranks. `FAULTS` has them by rank."""

import json
import os
import random
import signal
import sys
import time
from itertools import count


def spoil(name, change):
    """Replace a kernel of the CPU's, below autograd."""
    honest, calls = torch.library.get_kernel(f"aten::{name}", "CPU"), count(1)

    def kernel(keys, *args, **kwargs):
        result = honest.call_boxed(keys, *args, **kwargs)
        change(result, next(calls))
        return result

    library.impl(name, kernel, "CPU", with_keyset=True)


def flip_last_bit(result, at=0):
    result.view(-1).view(torch.uint8)[at * result.element_size()] ^= 1


def kill_the_rank(result, call):
    os.kill(os.getppid(), signal.SIGKILL)


def spoil_second_product_on_npu():
    from tests.cann import control

    honest, calls = torch.mul, count(1)

    def mul(*args):
        with control.planted(*["aclnnMul:1.0000002"] * (next(calls) == 2)):
            return honest(*args)

    torch.mul = mul


FAULTS = {
    "constant": ("mm", lambda result, call: result.view(-1)[5:6].fill_(2**15)),
    "once": ("exp", lambda result, call: call == 2 and flip_last_bit(result)),
    "once_far": ("exp", lambda result, call: call == 2 and result.view(-1)[:1].add_(100)),
    "unordered": ("bmm", lambda result, call: flip_last_bit(result, random.randrange(8000))),
    "crash": ("silu", lambda result, call: os.kill(os.getpid(), signal.SIGKILL)),
    "hang": ("bmm", lambda result, call: time.sleep(600)),
    "killed": ("bmm", kill_the_rank),
}

if "FAULTS" in os.environ and (faults := json.loads(os.environ["FAULTS"]).get(os.getenv("RANK"))):
    if faults == ["absent"]:
        os._exit(0)
    if faults[0].startswith("aclnn"):
        os.environ["CANN_FAULT"] = ",".join(faults)
    elif "probe_agent.cli.doctor.fleet.process" in sys.orig_argv:
        import torch

        library = torch.library.Library("aten", "IMPL")
        for fault in faults:
            if fault == "once_on_npu":
                spoil_second_product_on_npu()
            else:
                spoil(*FAULTS[fault])
