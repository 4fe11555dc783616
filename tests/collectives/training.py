"""Two steps of healthy training in each of PyTorch's ways to be parallel."""

import hashlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel

from probe_agent.pytorch import compat

WIDTH = 24


def network(dtype):
    torch.manual_seed(0)
    layers = nn.Linear(WIDTH, 2 * WIDTH), nn.Tanh(), nn.Linear(2 * WIDTH, WIDTH)
    return nn.Sequential(*layers).to(dtype)


def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def train(model, dtype, seed=None, step=None):
    """Return a digest of this rank's weights."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(dist.get_rank() if seed is None else seed)
    for _ in range(2):
        batch = torch.randn(8, WIDTH).to(dtype)
        optimizer.zero_grad()
        step(batch) if step else model(batch).square().mean().backward()
        optimizer.step()
    with compat.DisableTorchFunction():
        weights = [compat.local_tensor(each) for each in model.parameters()]
    with compat.hidden():
        data = [each.detach().float().numpy().tobytes() for each in weights]
    return hashlib.sha256(b"".join(data)).hexdigest()


def ddp(dtype):
    model = network(dtype).append(nn.BatchNorm1d(WIDTH, dtype=dtype))
    options = {"bucket_cap_mb": 0.001, "find_unused_parameters": dtype is torch.float32}
    return train(nn.parallel.DistributedDataParallel(model, **options), dtype)


def ddp_with_hook(dtype):
    model = nn.parallel.DistributedDataParallel(network(dtype), gradient_as_bucket_view=True)
    model.register_comm_hook(None, default_hooks.allreduce_hook)
    return train(model, dtype)


def fsdp(dtype):
    model, ranks = network(dtype), mesh()
    for module in model[0], model[2], model:
        fully_shard(module, mesh=ranks)
    return train(model, dtype)


def tensor_parallel(dtype, wrap=lambda model: model):
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    return train(wrap(parallel.parallelize_module(network(dtype), mesh(), plan)), dtype, seed=0)


def compiled_tensor_parallel(dtype):
    """The digest includes the graphs, which the agent must not change."""
    from torch._dynamo.backends.common import aot_autograd

    graphs = []

    def keep(graph, inputs):
        graphs.append(graph.code)
        return torch._functorch.aot_autograd.make_boxed_func(graph.forward)

    torch._dynamo.reset()
    backend = aot_autograd(fw_compiler=keep)
    weights = tensor_parallel(dtype, lambda model: torch.compile(model, backend=backend))
    assert "all_reduce" in "".join(graphs)
    return weights + hashlib.sha256(repr(graphs).encode()).hexdigest()


def pipeline(dtype):
    model, rank, size = network(dtype), dist.get_rank(), dist.get_world_size()
    stage = pipelining.PipelineStage(model, rank, size, torch.device("cpu"))
    schedule = pipelining.Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)

    def step(batch):
        schedule.step(*[batch][: rank == 0], target=batch if rank == size - 1 else None)

    return train(model, dtype, step=step)


STACKS = (ddp, ddp_with_hook, fsdp, tensor_parallel, compiled_tensor_parallel, pipeline)
