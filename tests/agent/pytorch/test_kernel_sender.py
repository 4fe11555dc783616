import gc
import itertools
import sys
import threading

import numpy as np
import torch

from probe_agent.online.task import current_task
from probe_agent.pytorch import operators
from probe_agent.pytorch.hooks.modes import unseen
from probe_agent.pytorch.online.kernel_sender import KernelSender
from probe_proto.call import Site

NEG = operators.describe(torch.ops.aten.neg.default)


def take(sender, name, values, overwrites=False):
    """Have it take a kernel that no hook sees."""
    with unseen():
        after = sender.begin(NEG, [torch.from_numpy(values)], {}, Site(api=name), "cpu")
        result = torch.from_numpy(-values)
        if overwrites:
            values[-1] += 1
        after(result)


def test_threads_and_finalizers_take_calls_in_the_middle_of_each_others(checked):
    numbers, interrupting = itertools.count(), itertools.count()

    def work(seed):
        values = np.empty(40_000, np.float32)
        for turn in range(40):
            values[:] = np.random.default_rng([seed, turn // 2]).random(len(values))
            take(sender, f"Tensor.neg.{next(numbers)}", values, overwrites=turn == 30)

    def finalizer(phase, _):
        if phase == "stop" and next(interrupting) < 100:
            take(sender, f"Tensor.neg.{next(numbers)}", np.arange(9.0))

    thresholds, interval = gc.get_threshold(), sys.getswitchinterval()
    with checked() as agent:
        torch.ones(1).exp()
        sender = KernelSender(current_task())
        take(sender, "Tensor.first.0", np.arange(9.0))
        threads = [threading.Thread(target=work, args=(seed,)) for seed in range(3)]
        gc.callbacks.append(finalizer)
        gc.set_threshold(7, 10**6, 10**6)
        sys.setswitchinterval(1e-5)
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        finally:
            gc.callbacks.remove(finalizer)
            gc.set_threshold(*thresholds)
            sys.setswitchinterval(interval)
    rows = [row for row in agent.results.details() if row["API Name"].startswith("Tensor.neg.")]
    failed = [row["Message"] for row in rows if row["Status"] != "pass"]
    assert len(failed) == 3 and all("overwritten: 1 of" in message for message in failed)
    assert len(rows) - 3 == next(numbers) > 150
    assert agent.results.summary["counts"]["lost"] == 0
