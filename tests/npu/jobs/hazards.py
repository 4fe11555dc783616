"""What a hook could break on an NPU: gradients, graph updates and swapped memory.

With a server's arguments it runs under the online check, and with config.json files under
each one's task.
"""

import json
import sys

import torch
import torch_npu

from probe_agent.pytorch import PrecisionDebugger
from probe_agent.runtime.lifecycle import Lifecycle
from tests.cann import control
from tests.npu.jobs import inner_calls
from tests.npu.jobs.stage import perform

FRACTAL_NZ = 29


def format_cast():
    torch.npu.config.allow_internal_format = True
    x = torch.ones(16, 16, dtype=torch.float16).npu().requires_grad_()
    cast = torch_npu.npu_format_cast(x * 2, FRACTAL_NZ)
    cast.backward(torch.ones(16, 16, dtype=torch.float16).npu())
    torch.npu.config.allow_internal_format = False
    return torch_npu.get_npu_format(cast), x.grad is not None and x.grad.cpu().sum().item()


def wrappers():
    """These go through torch_npu's own autograd fallback and its autocast."""
    names = ("anywhere", "einsum")
    return inner_calls.observe_all({name: inner_calls.CALLS[name] for name in names}, "npu")


class Updatable:
    """A graph whose one product waits for its update, as vLLM's attention does."""

    def __init__(self):
        self.x, self.out = torch.ones(8).npu(), torch.zeros(8).npu()
        self.graph, self.event = torch.npu.NPUGraph(), torch.npu.ExternalEvent()
        self.side = torch.npu.Stream()
        with torch.npu.graph(self.graph):
            stream = torch.npu.current_stream()
            self.event.wait(stream)
            self.event.reset(stream)
            torch.npu.graph_task_group_begin(stream)
            torch.mul(self.x, self.x, out=self.out)
            self.handle = torch.npu.graph_task_group_end(stream)

    def update(self, factor):
        with torch.npu.stream(self.side):
            torch.npu.graph_task_update_begin(self.side, self.handle)
            torch.mul(self.x, factor, out=self.out)
            torch.npu.graph_task_update_end(self.side)
            self.event.record(self.side)


def update_then_replay():
    graph, factor = Updatable(), torch.full((8,), 3.0).npu()
    waits = control.counters().waits
    graph.update(factor)
    waits = control.counters().waits - waits
    graph.graph.replay()
    return waits, graph.out.neg().tolist()


def replay_then_update():
    graph, results = Updatable(), []
    for value in (3.0, 5.0):
        factor = torch.full((8,), value).npu()
        graph.graph.replay()
        early = graph.x.exp()  # Waiting for this would never end.
        graph.update(factor)
        results.append((graph.out.neg().tolist()[0], round(early.tolist()[0], 2)))
    return results


def captured_before_the_agent():
    factor = torch.full((8,), 3.0).npu()
    EARLY.graph.replay()
    early = EARLY.x.exp()
    EARLY.update(factor)
    return EARLY.out.tolist()[0], round(early.neg().tolist()[0], 2)


def wait_before_record():
    x, event, side = torch.ones(8).npu(), torch.npu.ExternalEvent(), torch.npu.Stream()
    event.wait()
    early = x.exp()
    event.record(side)
    return round(early.neg().tolist()[0], 2)


def swapped_memory():
    swapped = torch_npu.empty_with_swapped_memory([8], dtype=torch.float32, device="npu")
    plain = torch.ones(1024).npu()[:8]
    downloads = control.counters().downloads
    swapped.fill_(3.0)
    swapped[2:].mul_(swapped[2:])
    downloads = control.counters().downloads - downloads
    return downloads, plain.mul_(swapped).neg().tolist()


def fused_update():
    """Its moments come as `out`, and are read as well as written."""
    state = [torch.full((8,), value).npu() for value in (1.0, 0.5, 0.25)]
    scalars = 0.9, 0.99, 0.1, 0.0, 0.9, 0.99, 1e-8
    torch_npu.npu_apply_adam_w(*scalars, torch.ones(8).npu(), None, False, False, out=state)
    return [tensor.tolist()[0] for tensor in state]


def unseen_kernel():
    """torch_npu launches this one from the autograd key."""
    return torch.nn.functional.one_hot(torch.arange(2).npu(), 2).tolist()


SCENES = {
    scene.__name__: scene
    for scene in (
        *(format_cast, wrappers, update_then_replay, replay_then_update),
        *(captured_before_the_agent, wait_before_record, swapped_memory),
        *(fused_update, unseen_kernel),
    )
}


def _without_server(configs):
    returned = {"bare": {name: scene() for name, scene in SCENES.items()}}
    for config in configs:
        PrecisionDebugger(config).start()
        returned[config] = {name: scene() for name, scene in SCENES.items()}
        Lifecycle.current.close()
        PrecisionDebugger._instance = None
    print(json.dumps(returned))


if __name__ == "__main__":
    EARLY = Updatable()
    if sys.argv[1].endswith(".json"):
        _without_server(sys.argv[1:])
    else:
        perform(SCENES)
