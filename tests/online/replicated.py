"""Four ranks train in many ways, each for five steps. Usage: replicated.py SERVER TLS JOB CASE...

They are forked after the imports, which would otherwise take most of the time.
Where a case has replicas, one bit of `norm.weight` flips on rank 1 before its last update.
"""

import contextlib
import copy
import importlib
import os
import sys
import tempfile

import torch
from torch import distributed, nn
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import parallel
from torch.nn.parallel import DistributedDataParallel

from probe_agent import Agent
from tests.support.processes import end_if_stuck

STEPS = 5


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down, self.norm = nn.Linear(8, 16), nn.Linear(16, 8), nn.BatchNorm1d(8)
        torch.manual_seed(distributed.get_rank())

    def forward(self, x):
        return self.norm(self.down(self.up(x).relu()))


def loss_of(model):
    return (model(x := torch.randn(4, 8)) - x).square().mean()


def flip(network, step):
    if (step, distributed.get_rank()) == (STEPS - 1, 1):
        weight = network.norm.weight
        getattr(weight, "_local_tensor", weight).detach().view(torch.uint8).numpy()[0] ^= 1


def train(model, flips=None, optimizer=None, around=contextlib.nullcontext, reduce=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1, foreach=False)
    for step in range(STEPS):
        with around():
            loss_of(model).backward()
        if reduce:
            reduce(step)
        if flips:
            flip(flips, step)
        optimizer.step()
        optimizer.zero_grad()


def all_reduce(parameters):
    for parameter in parameters:
        distributed.all_reduce(parameter.grad)


def ddp_that_accumulates():
    model = DistributedDataParallel(network := Network(), broadcast_buffers=False)

    @contextlib.contextmanager
    def after_a_local_pass():
        with model.no_sync():
            loss_of(model).backward()
        yield

    train(model, network, around=after_a_local_pass)


def ddp_in_a_new_world():
    """The new group has the name of the old one, and counts from 0."""
    store = distributed.PrefixStore("again", distributed.distributed_c10d._get_default_store())
    rank = distributed.get_rank()
    distributed.barrier()
    distributed.destroy_process_group()
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=4)
    train(DistributedDataParallel(network := Network()), network)


def ddp_that_ignores():
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
        network := Network(), ["up.weight", "up.bias"]
    )
    train(DistributedDataParallel(network), network)


def sharded_optimizer():
    model = DistributedDataParallel(network := Network())
    train(model, network, ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1))


def hybrid_shards():
    mesh = distributed.init_device_mesh("cpu", (4, 1), mesh_dim_names=("replicate", "shard"))
    train(fully_shard(network := Network(), mesh=mesh), network)


def tensor_parallel():
    plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
    mesh = distributed.init_device_mesh("cpu", (4,))
    parallel.parallelize_module(network := Network(), mesh, plan)
    torch.manual_seed(1)
    train(network, network)


def by_hand():
    network = Network()
    train(network, network, reduce=lambda step: all_reduce(network.parameters()))


def by_hand_with_experts():
    """`up` begins the same everywhere, and is each rank's own. As much else is all-reduced."""
    network = Network()

    def reduce(step):
        all_reduce([*network.down.parameters(), *network.norm.parameters()])
        distributed.all_reduce(torch.ones(1000))

    train(network, network, reduce=reduce)


def by_hand_with_a_late_gather():
    network = Network()
    owned = list(network.parameters())

    @contextlib.contextmanager
    def after_the_gather():
        for number, parameter in enumerate(owned):
            distributed.broadcast(parameter.data, number % 4)
        yield

    class Sharded(torch.optim.Optimizer):
        def step(self):
            for parameter in owned[distributed.get_rank() :: 4]:
                parameter.data.sub_(parameter.grad, alpha=0.1)

    train(network, network, Sharded(owned, {}), after_the_gather, lambda step: all_reduce(owned))


def shards():
    train(fully_shard(Network()))


def hybrid_shards_of_two():
    mesh = distributed.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    train(fully_shard(Network(), mesh=mesh))


def steps_without_sync():
    train(model := DistributedDataParallel(Network()), around=model.no_sync)


def local_sgd():
    model, (subgroup, _) = DistributedDataParallel(Network()), distributed.new_subgroups(2)
    state = post_localSGD_hook.PostLocalSGDState(None, subgroup, start_localSGD_iter=2)
    model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    train(model)


def local_sgd_by_hand():
    network = Network()
    train(network, reduce=lambda step: all_reduce(network.parameters() if step != 2 else ()))


def models_of_their_own():
    """As pipeline stages are, they are alike at first, and only figures are all-reduced."""
    train(Network(), reduce=lambda step: distributed.all_reduce(torch.ones(1000)))


def uneven_inputs():
    """It must come last, since the ranks' steps then differ."""
    model = DistributedDataParallel(Network())
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for _ in range(2):
        with model.join():
            for _ in range(1 + distributed.get_rank() % 2):
                loss_of(model).backward()
                optimizer.step()
                optimizer.zero_grad()


def deepspeed_stage(stage):
    import deepspeed

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # It would compile one.
    network = Network()
    groups = [{"params": each.parameters()} for each in network.children()]
    config = {"train_micro_batch_size_per_gpu": 4, "zero_allow_untested_optimizer": True}
    config["zero_optimization"] = {"stage": stage, "reduce_bucket_size": 1000}
    engine, *_ = deepspeed.initialize(
        model=network, optimizer=torch.optim.SGD(groups, 0.1), config=config
    )
    for step in range(STEPS):
        engine.backward(loss_of(engine))
        if stage < 3:
            flip(network, step)
        engine.step()


def zero_1():
    deepspeed_stage(1)


def zero_2():
    deepspeed_stage(2)


def zero_3():
    deepspeed_stage(3)


def megatron():
    """Its own optimizers need a GPU. This one holds copies, as they do."""
    from megatron.core import distributed as wrappers
    from megatron.core import parallel_state, transformer

    torch.cuda.current_device = lambda: "cpu"
    parallel_state.initialize_model_parallel(expert_model_parallel_size=2)
    network = Network()
    network.up.weight.allreduce = network.up.bias.allreduce = False
    config = transformer.TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1)
    model = wrappers.DistributedDataParallel(
        config, wrappers.DistributedDataParallelConfig(), network
    )
    pairs = [(each, copy.deepcopy(each.data)) for each in network.parameters()]
    optimizer = torch.optim.SGD([main for _, main in pairs], 0.1)
    for step in range(STEPS):
        model.zero_grad_buffer()
        loss_of(model).backward()
        model.finish_grad_sync()
        flip(network, step)
        for parameter, main in pairs:
            main.grad = parameter.main_grad
        optimizer.step()
        for parameter, main in pairs:
            parameter.data.copy_(main)


def run_rank(rank, store, server, tls, job, *cases):
    end_if_stuck()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="4")
    with Agent(server, tls, job_id=job):
        distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=4)
        for name in cases:
            globals()[name]()
        distributed.barrier()
    distributed.destroy_process_group()


def main():
    os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo")
    for name in ("deepspeed", "megatron.core.distributed") if "megatron" in sys.argv else ():
        importlib.import_module(name)
    with tempfile.TemporaryDirectory() as folder:
        arguments = f"{folder}/store", *sys.argv[1:]
        torch.multiprocessing.start_processes(run_rank, arguments, 4, start_method="fork")


if __name__ == "__main__":
    main()
