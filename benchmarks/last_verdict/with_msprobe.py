"""The two sides of the online check of the msprobe 8.1.2 that is on PYTHONPATH.

python -m benchmarks.last_verdict.with_msprobe server CONFIG RESULTS
python -m benchmarks.last_verdict.with_msprobe job CONFIG

It runs as released, but for one race in its client. The CPU stands in for its server's GPUs, of
which there are `WORKERS`. The server listens on loopback alone.
"""

import json
import sys
import time
from functools import partial
from pathlib import Path

import torch

from tests.support.msprobe_files import cpu_as_device

WORKERS = 2
STEP_BEGAN = "the checked step began at "


def adapt_server():
    cpu_as_device.allow_old_releases()
    from msprobe.pytorch.api_accuracy_checker.run_ut import run_ut
    from msprobe.pytorch.api_accuracy_checker.tensor_transport_layer import device_dispatch
    from twisted.internet import endpoints

    move = device_dispatch.move2target_device
    device_dispatch.move2target_device = lambda call, device: move(call, torch.device("cpu"))
    run_ut.current_device = "cpu"
    run_ut.ConsumerDispatcher = partial(run_ut.ConsumerDispatcher, num_workers=WORKERS)
    endpoints.TCP4ServerEndpoint = partial(endpoints.TCP4ServerEndpoint, interface="127.0.0.1")


def adapt_client():
    """It writes from outside Twisted's thread, and can lose that race and stall for good."""
    from msprobe.pytorch.api_accuracy_checker.tensor_transport_layer.client import ClientProtocol
    from twisted.internet import reactor, threads

    send = ClientProtocol.send_large_data

    def send_on_its_thread(*arguments):  # In a list, or this would wait for the transfer's end.
        return threads.blockingCallFromThread(reactor, lambda: [send(*arguments)])[0]

    ClientProtocol.send_large_data = send_on_its_thread


def server(config, results):
    adapt_server()
    sys.argv[1:] = ["-f", "pytorch", "run_ut", "-config", config, "-o", results]
    cpu_as_device.main()


def job(config):
    from benchmarks.online import make_step

    step = make_step()  # msprobe breaks transformers' imports, so the model is built first.
    cpu_as_device.allow_old_releases()
    from msprobe.pytorch import PrecisionDebugger

    adapt_client()
    # Its server ignores a job that has no rank.
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    debugger = PrecisionDebugger(config_path=config)
    (chosen,) = json.loads(Path(config).read_text())["step"]
    for number in range(chosen + 2):  # The step after the chosen one ends the check.
        debugger.start()
        if number == chosen:
            print(f"{STEP_BEGAN}{time.time()}", flush=True)
        if number <= chosen:
            step()
        debugger.stop()
        debugger.step()


if __name__ == "__mp_main__":  # One of its server's workers.
    adapt_server()
elif __name__ == "__main__":
    {"server": server, "job": job}[sys.argv[1]](*sys.argv[2:])
