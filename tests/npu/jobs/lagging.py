"""Calls on a device that lags, so that the agent's copies arrive long after its hooks returned."""

import contextlib
import os
import threading
from unittest import mock

import torch

from probe_agent.online import scrutiny, sidecar_client
from probe_agent.online.task import current_task
from probe_agent.pytorch.online import pinned_pool
from probe_agent.pytorch.online.downloads import downloader
from tests.cann import control
from tests.npu.jobs.stage import perform
from tests.npu.jobs.ways import FRACTAL_NZ, Model, options, outside_the_agent, randn

POOL_BYTES = 16 << 20
SCENES = {}


def scene(function):
    SCENES[function.__name__] = function
    return function


def blocking_calls():
    """Return how often the host has called the runtime's entry points that can block."""
    counters = control.counters()
    return counters.waits + counters.blocking_copies + counters.pinned_allocations


@contextlib.contextmanager
def stalled():
    """No task runs in this block, unless the host waits. Yield a list for how often it did."""
    deliver()
    blocked, before = [], blocking_calls()
    control.stall()
    try:
        yield blocked
    finally:
        blocked.append(blocking_calls() - before)
        control.stall(False)


def deliver():
    torch.npu.synchronize()
    assert not current_task().sidecar.poll(waits_for_ring=True)


@scene
def first_copies():
    """These allocate the pool, and measure the rate of copies."""
    x = randn(1 << 18)
    x.sin().cos()
    deliver()


@scene
def training():
    model, x = Model().npu(), randn(3, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=True)
    with stalled() as blocked:
        taken = current_task().sidecar.tally()["taken"]
        for _ in range(3):
            model(x, lambda layer, x: layer(x)).backward()
            optimizer.step()
        taken = current_task().sidecar.tally()["taken"] - taken
    return taken, blocked


@scene
def overwritten_and_freed():
    x, addresses = randn(300), set()
    with stalled() as blocked:
        for _ in range(10):
            y = x.mul_(1.5).sin()
            addresses.add(y.data_ptr())
            del y
    return len(addresses), blocked


@scene
def device_memory_held():
    before = torch.npu.memory_allocated()
    x = randn(40, 40)
    with stalled():
        x[3:9, 2:5].mul_(2).exp()
        with contextlib.suppress(RuntimeError):
            torch.add(x[1:], x[:7], out=x[2:])
        del x
        return torch.npu.memory_allocated() - before


@scene
def layouts():
    x, wide = randn(30, 40), randn(300, 2000)
    with options(ALLOW_INTERNAL_FORMAT="enable"):
        tiled = torch.ops.npu.npu_format_cast(x.half(), FRACTAL_NZ)
        views = [x.T, x[:, 7], x[::4, 1:9:2], x[5, 3].expand(4, 4), x[0].unfold(0, 5, 2), x[:0]]
        with stalled() as blocked:
            for view in (*views, wide[:, 3], tiled, tiled.T, tiled[:1].expand(3, 40)):
                view.sin()
            x[2:9, 1::3].mul_(3)
    return blocked


@scene
def faults():
    x, y, z = randn(64), randn(64), randn(12)
    faults = "aclnnSin", "aclnnExp:clobber", "aclnnInplaceZero:stray"
    with stalled() as blocked, control.planted(*faults):
        x.sin().cos()
        y.exp()
        z[2:7].zero_()
    return blocked


@scene
def pinned_tensors():
    x, pinned = randn(64), torch.zeros(128, pin_memory=True)
    with stalled() as blocked:
        pinned[:64].copy_(x, non_blocking=True)
        x.to("cpu", non_blocking=True)
        with outside_the_agent():  # As one that was not sampled.
            pinned[64:].copy_(x, non_blocking=True)
        back = pinned.to("npu", non_blocking=True)
    return torch.equal(back.cpu(), x.cpu().repeat(2)), blocked


@scene
def blocking_copies_of_pinned_tensors():
    x, pinned = randn(64), torch.zeros(64, pin_memory=True)
    with outside_the_agent():
        pinned.copy_(x, non_blocking=True)
    pinned.to("npu")  # Its source is still being filled.
    x.copy_(pinned)
    pinned.copy_(x + 1)


@scene
def streams_and_threads():
    def work(x):
        torch.npu.set_device(0)
        with torch.npu.stream(torch.npu.Stream()):
            for _ in range(20):
                x = x.sin().add_(1)

    inputs = [randn(100) for _ in range(3)]
    with stalled() as blocked:
        threads = [threading.Thread(target=work, args=(x,)) for x in inputs[1:]]
        for thread in threads:
            thread.start()
        work(inputs[0])
        for thread in threads:
            thread.join()
    deliver()  # The inputs must outlive their use on other streams.
    return blocked


@scene
def graph_with_calls_pending():
    x, graph, side = randn(4), torch.npu.NPUGraph(), torch.npu.Stream()
    with stalled():
        x.exp()
        queries = control.counters().queries
        with torch.npu.stream(side):
            graph.capture_begin()
            x.neg()
            thread = threading.Thread(target=current_task().sidecar.poll)
            thread.start()
            thread.join()
            graph.capture_end()
        return control.counters().queries - queries


@scene
def full_pool():
    """Return whether `sample` would take a call, as more and more are pending."""
    x, sidecar = randn(POOL_BYTES // 64), current_task().sidecar
    with stalled() as early:
        rooms = [(x.sin(), sidecar.has_room())[1] for _ in range(3)]
    with stalled() as late:
        for _ in range(8):
            x.cos()
    return rooms, early, late[0] > 0


@scene
def larger_than_the_pool():
    randn(POOL_BYTES // 4 + 1).neg()


@scene
def kernels_that_raise():
    x = randn(POOL_BYTES // 64)
    for _ in range(40):
        with contextlib.suppress(RuntimeError):
            x + x[:7]
        deliver()
    with stalled() as blocked:
        x.sin()
    return blocked


@scene
def charge():
    x, task = randn(1 << 18), current_task()
    note_sent, spend = mock.patch.object(task, "note_sent"), mock.patch.object(task, "spend")
    rates = mock.patch.object(downloader(), "rates", [1.0])  # So that the hooks' time is nothing.
    measured = len(downloader().rates)
    with stalled(), note_sent as noted, spend as spent, rates:
        x.sin()
    return measured, *noted.call_args.args, round(sum(c.args[0] for c in spent.call_args_list), -3)


@scene
def fork():
    x = randn(4)
    with stalled():
        x.tanh()
        if not (child := os.fork()):
            os._exit(current_task() is not None)
        return os.waitpid(child, 0)[1]


@scene
def hang():
    x = randn(4)
    deliver()
    control.stall()
    x.sin().cos()


if __name__ == "__main__":
    pinned_pool.BLOCK_BYTES = (POOL_BYTES,)
    sidecar_client.DEVICE_SECONDS = 0.5
    scrutiny.MOST_CALLS = 0  # Or the planted faults would add reruns to the later scenes.
    perform(SCENES)
