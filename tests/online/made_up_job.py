"""A job that is put together from a recipe, whose `mm` is 30% too large unless it is healthy."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

STEPS = 4
GUARDS = {
    "none": contextlib.nullcontext,
    "inference": torch.inference_mode,
    "no_grad": torch.no_grad,
    "default_device": lambda: torch.device("cpu"),
    "own_mode": lambda: PassThrough(),
}
ENDINGS = {
    "returns": lambda: None,
    "raises": lambda: 1 / 0,
    "interrupted": lambda: signal.raise_signal(signal.SIGINT),
    "terminated": lambda: signal.raise_signal(signal.SIGTERM),
    "exits_at_once": lambda: os._exit(0),
}


class PassThrough(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def spoil_mm():
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl("mm", lambda a, b: torch.mm(a, b, out=a.new_empty(0)) * 1.3, "CPU")
    return library


def work(recipe):
    """Train, or serve where the guard forbids gradients."""
    library = None if recipe["healthy"] else spoil_mm()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16, bias=False), nn.Tanh())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(STEPS):
        with GUARDS[recipe["guard"]]():
            loss = model(torch.randn(8, 16)).square().mean()
        if loss.requires_grad:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    print(loss.item().hex(), flush=True)
    return library


def in_thread(recipe):
    (thread := threading.Thread(target=work, args=[recipe])).start()
    thread.join()


def in_thread_pool(recipe):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(work, recipe).result()


def in_child(method):
    def run(recipe):
        (
            child := torch.multiprocessing.get_context(method).Process(target=work, args=[recipe])
        ).start()
        child.join()

    return run


def reap_children():
    if os.fork() == 0:
        os._exit(0)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()


PLACES = {
    "main": work,
    "thread": in_thread,
    "thread_pool": in_thread_pool,
    "forked": in_child("fork"),
    "spawned": in_child("spawn"),
}
CHILDREN = {
    "none": lambda: None,
    "reaped": reap_children,
    "loader": lambda: list(torch.utils.data.DataLoader(torch.ones(4, 2), num_workers=1)),
    "shell": lambda: subprocess.run("true", shell=True, check=True),
}

if __name__ == "__main__":
    recipe = json.loads(sys.argv[1])
    torch.ones(3).exp()  # Something honest, so that the answer does not rest on an empty check.
    CHILDREN[recipe["children"]]()
    PLACES[recipe["place"]](recipe)
    ENDINGS[recipe["ending"]]()
