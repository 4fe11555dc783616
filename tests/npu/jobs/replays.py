"""Captures and replays NPU graphs: bare, under coverage `all`, and twice under the default."""

import ctypes
import json
import math
import random
import sys
from functools import partial
from unittest import mock

import torch
from torch import nn

from probe_agent import Agent
from probe_agent.online.task import current_task
from probe_agent.pytorch import checked_kernel
from probe_agent.pytorch.online.device_graphs import sampling
from tests.cann import control
from tests.npu.jobs.hazards import Updatable
from tests.npu.jobs.training import HEADS, TOKENS, WIDTH, RmsNorm
from tests.support.processes import wait_for


def randn(*shape):
    return torch.randn(*shape).npu()


def total(*tensors):
    return [tensor.detach().cpu().double().sum().item() for tensor in tensors]


def capture(function, *faults):
    """Return the graph, what `function` returned, and the graph's kernels and bytes."""
    graph, kernels = torch.npu.NPUGraph(), control.counters().kernels
    with control.planted(*faults), torch.npu.graph(graph):
        returned = function()
    own = [s for s in torch.npu.memory_snapshot() if s["segment_pool_id"] == graph.pool()]
    blocks = [(block["size"], block["state"]) for s in own for block in s["blocks"]]
    return graph, returned, [control.counters().kernels - kernels, blocks]


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = RmsNorm(), nn.Linear(WIDTH, 3 * WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(-1, (3 * HEADS, -1)).transpose(1, 2)
        mixed = nn.functional.scaled_dot_product_attention(*heads.chunk(3, 1), is_causal=True)
        x = x + mixed.transpose(1, 2).flatten(2)
        return x + self.down(torch.ops.npu.npu_swiglu(self.up(x)))


def _inference(*faults, dtype=torch.float32):
    model = nn.Sequential(Layer(), Layer()).to(dtype).npu()
    x, sums = randn(2, TOKENS, WIDTH).to(dtype), []
    with torch.inference_mode():
        graph, y, made = capture(lambda: model(x), *faults)
        for _ in range(2):
            x.copy_(torch.randn(x.shape))
            waits = control.counters().waits
            graph.replay()
            sums += control.counters().waits - waits, total(y)
    return made, sums


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 8)

    def forward(self, x):
        return self.down(self.up(x).tanh())


def _graphed_training(*faults):
    model, x = Mlp().npu(), randn(4, 16)
    with control.planted(*faults):
        torch.npu.make_graphed_callables(model, (x,), num_warmup_iters=1)
    for _ in range(2):
        model(randn(4, 16)).sum().backward()
    return total(*(parameter.grad for parameter in model.parameters()))


def whole_step():
    model = nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8), nn.Linear(8, 4)).npu()
    x, parameters = randn(6, 16), [*model.parameters()]

    def step():
        model(x).pow(2).mean().backward()
        with torch.no_grad():
            torch._foreach_add_(parameters, [p.grad for p in parameters], alpha=-0.1)

    graph, _, made = capture(step)
    for _ in range(2):
        graph.replay()
    return made, total(*model.state_dict().values())


def _program(seed, values):
    """Random views, in-place calls and frees. The values stay near 1."""
    draw = random.Random(seed)
    for _ in range(14):
        a, b = draw.choice(values), draw.choice(values)
        row = draw.randrange(4)
        match draw.randrange(8):
            case 0:
                values.append(a.t().mul(b).tanh())
            case 1:
                a[row].mul_(0.5)
            case 2:
                a[:, row].copy_(b[row].sin())
            case 3:
                values.append(torch.cat([a[2:], b.t()[:2]]))
            case 4:
                values.append(torch.mm(a, b).view(16).cos().view(4, 4))
            case 5:
                halves = torch.empty_like(a)
                torch.sin(a[:2], out=halves[:2])
                halves[2:] = b[:2]
                values.append(halves.neg())
            case 6:
                a.add_(b.sin()).tanh_()
            case 7:
                values.append(a.max(1, keepdim=True).values.expand(4, 4) - b)
        if len(values) > 4:
            del values[draw.randrange(2, len(values))]
    return values[2:]


def random_programs():
    results = []
    for seed in range(6):
        inputs = [randn(4, 4), randn(4, 4)]
        graph, values, made = capture(partial(_program, seed, [*inputs]))
        graph.replay()
        results.append((made, total(*inputs, *values)))
    return results


def _updated(replays_first, *faults):
    graph, results = Updatable(), []
    for value in (3.0, 5.0):
        factor = torch.full((8,), value).npu()
        before = control.counters()
        with control.planted(*faults):
            if replays_first:
                graph.graph.replay()
                launched = control.counters()
            graph.update(factor)
        after = control.counters()
        if replays_first:
            results.append(after.pinned_allocations - launched.pinned_allocations)
        else:
            graph.graph.replay()
        results += after.waits - before.waits, total(graph.out)
    return results


def _updated_attention(replays_first, *faults):
    """torch_npu's own mode captures it, and `update` gives it the sequences' lengths."""
    query, key, value = (randn(2, *shape, 16).half() for shape in ((4, 1), (2, 32), (2, 32)))
    options = {"num_heads": 4, "num_key_value_heads": 2, "input_layout": "BNSD", "scale": 0.25}
    attend, graph, sums = torch.ops.npu.npu_fused_infer_attention_score, torch.npu.NPUGraph(), []
    with control.planted(*faults):
        with torch.npu.graph(graph, auto_dispatch_capture=True):
            y = attend(query * 2, key, value, actual_seq_lengths_kv=[32, 32], **options)[0].tanh()
        for lengths in [5, 9], [17, 3]:
            steps = graph.replay, partial(graph.update, [{"actual_seq_lengths_kv": lengths}])
            for step in steps if replays_first else reversed(steps):
                step()
            sums += total(y)
    return sums


def _model_that(change):
    model, x = Mlp().npu(), randn(4, 16)
    with torch.no_grad():
        graph, _, _ = capture(lambda: model(x))
    kept = change(model)
    graph.replay()
    torch.npu.synchronize()
    return bool(kept)


def _free_weight(model):
    model.up.weight.data = randn(32, 16)


def _replace_bias(model):
    old, model.down.bias = model.down.bias, nn.Parameter(randn(8))
    return [old]


def rebound_input():
    x = randn(8)
    graph, _, _ = capture(x.exp)
    x = randn(8)
    graph.replay()
    torch.npu.synchronize()


@checked_kernel(writes="x")
def double(x):
    x.mul_(2)


_library = torch.library.Library("replays", "DEF")
_library.define("softsign(Tensor x) -> Tensor")
_library.impl("softsign", lambda x: x / (x.abs() + 1), "PrivateUse1")


def launch_through_ctypes():
    x = randn(8)

    def run():
        address, size = ctypes.c_void_p((y := x.exp()).data_ptr()), ctypes.c_size_t(8)
        stream = ctypes.c_void_p(torch.npu.current_stream().npu_stream)  # It drains the queue.
        ctypes.CDLL("libascendcl.so").aclrtMemsetAsync(address, size, 0, size, stream)
        return y, y.sin().cos(), y.neg()

    graph, outputs, _ = capture(run)
    graph.replay()
    return total(*outputs)


def other_kernels():
    x = randn(8)

    def run():
        double(y := x.sin())
        return y, torch.ops.replays.softsign(y)

    graph, outputs, _ = capture(run)
    graph.replay()
    return total(*outputs)


class Weight(nn.Parameter):
    """A subclass that only carries attributes, as vLLM's parameters do."""


def parameter_subclass():
    model, x = Mlp().npu(), randn(4, 16)
    model.up.bias = Weight(model.up.bias.data, requires_grad=False)
    with torch.no_grad():
        graph, y, made = capture(partial(model, x))
    graph.replay()
    return made, total(y)


def address_of_a_freed_tensor():
    x, others = randn(8), [randn(8)]
    graph, (y, _), _ = capture(lambda: (x.exp().sin(), others[0].data_ptr()))
    others.clear()
    graph.replay()
    return total(y)


SCENES = {
    "inference": _inference,
    "bfloat16": partial(_inference, dtype=torch.bfloat16),
    "graphed_training": _graphed_training,
    "whole_step": whole_step,
    "random_programs": random_programs,
    "update_then_replay": partial(_updated, False),
    "replay_then_update": partial(_updated, True),
    "attention_updated_first": partial(_updated_attention, False),
    "attention_updated_late": partial(_updated_attention, True),
    "other_kernels": other_kernels,
    "launch_through_ctypes": launch_through_ctypes,
    "parameter_subclass": parameter_subclass,
    "address_of_a_freed_tensor": address_of_a_freed_tensor,
    "faulty_inference": partial(_inference, "replayed/aclnnSwiGlu"),
    "faulty_forward": partial(_graphed_training, "replayed/aclnnTanh"),
    "faulty_backward": partial(_graphed_training, "replayed/aclnnTanhBackward"),
    "faulty_update": partial(_updated, True, "replayed/aclnnMul"),
    "faulty_attention": partial(_updated_attention, True, "replayed/aclnnFusedInferAttentionScore"),
    "freed_weight": partial(_model_that, _free_weight),
    "replaced_bias": partial(_model_that, _replace_bias),
    "rebound_input": rebound_input,
}


def _play(after_each=lambda: None):
    returned = {}
    for name, scene in SCENES.items():
        torch.manual_seed(0)
        returned[name] = scene()
        after_each()
    return returned


def serve(*faults):
    """As a server of models: a graph for each size of batch. The second comes between windows."""
    model, sums = Mlp().npu(), []
    for batch, planted, replays in (4, (), 200), (2, faults, 2):
        x = randn(batch, 16)
        with torch.no_grad(), control.planted(*planted):
            model(x)
            graph, y, _ = capture(partial(model, x), *planted)
        for _ in range(replays):
            graph.replay()
        sums += total(y)
    return sums


def main(server, tls, job):
    returned = {"bare": _play()}
    with Agent(server, tls, job_id=job, coverage="all") as agent:

        def next_scene():
            """A graph is cut otherwise until the server has said which references it has."""
            wait_for(lambda: current_task().sidecar.findings.capabilities)
            agent.step()

        returned["checked"] = _play(next_scene)
    for name, faults in ("clean", ()), ("faulty", ["replayed/aclnnTanh"]):
        # A busy machine could use up the time for first replays on the first graph.
        unhurried = mock.patch.object(sampling, "_EARLY_SECONDS", math.inf)
        with unhurried, Agent(server, tls, job_id=f"{job}-{name}"):
            returned[name] = serve(*faults)
    print(json.dumps(returned))


if __name__ == "__main__":
    main(*sys.argv[1:])
