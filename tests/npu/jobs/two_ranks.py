"""Scenes on torch_npu's HCCL process group, under torchrun. Each rank runs them checked, then not.

Each rank writes a file: for each scene, both runs' digests and numbers of the host's waits.
One faulty scene also runs under the default coverage, as the job NAME-sampled.
"""

import hashlib
import importlib
import json
import os
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed import _functional_collectives as functionals
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.fsdp import fully_shard

from probe_agent import Agent
from tests.cann import control
from tests.support.processes import end_if_stuck

RANK = int(os.environ.get("RANK", 0))
PEER = 1 - RANK
EXPERTS = 2
TOKENS = [[3, 0, 5, 9], [40, 2, 0, 6]]  # What each rank has for each expert.


def values(*shape, dtype=torch.float32):
    made = torch.randint(-99, 100, shape) if dtype == torch.int8 else torch.randn(shape)
    return made.to(dtype).npu()


def in_place(collective, dtype=torch.float32, **options):
    collective(tensor := values(5000, dtype=dtype), **options)
    return [tensor]


def into(collective, received, sent, *others, dtype=torch.float32):
    collective(result := values(received, 7, dtype=dtype), values(sent, 7, dtype=dtype), *others)
    return [result]


def gathered_list():
    distributed.all_gather(results := [values(9), values(9)], values(9))
    return results


def gathered():
    """torch_npu makes an all-gather of it, below the dispatcher."""
    results = [] if RANK else [values(9), values(9)]
    distributed.gather(values(9), results, dst=0)
    return results


def unevenly(collective, received, sent):
    """These two are torch_npu's own."""
    own = getattr(importlib.import_module("torch_npu").distributed, collective)
    return into(own, received, sent, [3, 5])


def functional():
    summed = functionals.all_reduce(values(9), "sum", distributed.group.WORLD)
    return [summed * 2]


def scattered():
    distributed.scatter(result := values(9), None if RANK else [values(9), values(9)], src=0)
    return [result]


def sent():
    return in_place(distributed.recv, src=0) if RANK else in_place(distributed.send, dst=1)


def exchanged():
    ours, theirs = values(9), values(9)
    both = [(distributed.isend, ours), (distributed.irecv, theirs)]
    for work in distributed.batch_isend_irecv([distributed.P2POp(*each, PEER) for each in both]):
        work.wait()
    return [theirs]


def doubled(waits):
    """The streams stand still, so that the watchdog's polls cannot end the all-reduce early."""
    control.stall()
    work = distributed.all_reduce(tensor := values(9), async_op=True)
    if waits:
        work.wait()
    result = tensor * 2
    torch.npu.current_stream().synchronize()
    work.wait()
    control.stall(False)
    return [result]


def uploaded():
    return [torch.ones(9).pin_memory().npu(non_blocking=True)]


def trained(wrap, dtype):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(16, 31), nn.SiLU(), nn.Linear(31, 16)).to("npu", dtype))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(RANK)
    for _ in range(3):
        model(values(4, 16, dtype=dtype)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [w.to_local() if hasattr(w, "to_local") else w for w in model.parameters()]


def with_a_hook(model):
    wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    wrapped.register_comm_hook(None, default_hooks.fp16_compress_hook)
    return wrapped


def communicator():
    backend = distributed.group.WORLD._get_backend(torch.device("npu"))
    return backend.get_hccl_comm_name(RANK)


def fused(name, *sizes, dtype=torch.bfloat16, **options):
    """An option that is a tuple is the shape of a tensor."""
    options = {
        key: values(*value, dtype=torch.float32 if "scale" in key else dtype)
        if isinstance(value, tuple)
        else value
        for key, value in options.items()
    }
    x, weight = values(70, 256, dtype=dtype), values(48, 256, dtype=dtype).T
    return getattr(torch.ops.npu, name)(x, weight, communicator(), *sizes, **options)


def through_experts():
    ours = TOKENS[RANK]
    theirs = [count for row in TOKENS for count in row[RANK * EXPERTS : (RANK + 1) * EXPERTS]]
    half = partial(values, dtype=torch.float16)
    weights, group = half(EXPERTS, 64, 24), (communicator(), 2)
    shared = {"mm_x": half(6, 64), "mm_weight": half(64, 24)}
    hidden, *others = torch.ops.npu.npu_alltoallv_gmm(
        half(sum(ours), 64), weights, *group, ours, theirs, permute_out_flag=True, **shared
    )
    back = torch.ops.npu.npu_gmm_alltoallv(
        hidden, weights, *group, theirs, ours, trans_gmm_weight=True
    )
    return [*others, back[0]]


_UNEVEN = [[2, 6], [6, 2]][RANK]
_QUANTISED = {"dtype": torch.int8, "x1_scale": (70, 1), "x2_scale": (1, 48), "comm_mode": "aiv"}
HEALTHY = {
    "all_reduce": partial(in_place, distributed.all_reduce),
    "average": partial(
        in_place, distributed.all_reduce, torch.bfloat16, op=distributed.ReduceOp.AVG
    ),
    "maximum": partial(in_place, distributed.all_reduce, torch.int8, op=distributed.ReduceOp.MAX),
    "reduce": partial(in_place, distributed.reduce, dst=1),
    "broadcast": partial(in_place, distributed.broadcast, src=0),
    "all_gather": partial(into, distributed.all_gather_into_tensor, 8, 4, dtype=torch.bfloat16),
    "all_gather_list": gathered_list,
    "reduce_scatter": partial(into, distributed.reduce_scatter_tensor, 4, 8),
    "all_to_all": partial(into, distributed.all_to_all_single, 8, 8, _UNEVEN, _UNEVEN),
    "gather_unevenly": partial(unevenly, "all_gather_into_tensor_uneven", 8, 3 + 2 * RANK),
    "scatter_unevenly": partial(unevenly, "reduce_scatter_tensor_uneven", 3 + 2 * RANK, 8),
    "functional": functional,
    "gather": gathered,
    "scatter": scattered,
    "send": sent,
    "batch": exchanged,
    "wait": partial(doubled, True),
    "ddp": partial(trained, nn.parallel.DistributedDataParallel, torch.float32),
    "ddp_hook": partial(trained, with_a_hook, torch.float32),
    "ddp_bfloat16": partial(trained, nn.parallel.DistributedDataParallel, torch.bfloat16),
    "fsdp": partial(trained, fully_shard, torch.float32),
    "all_gather_mm": partial(fused, "npu_all_gather_base_mm", 2),
    "all_gather_mm_alone": partial(fused, "npu_all_gather_base_mm", 2, gather_output=False),
    "all_gather_mm_int8": partial(fused, "npu_all_gather_base_mm", 2, **_QUANTISED),
    "mm_reduce_scatter": partial(fused, "npu_mm_reduce_scatter_base", 2),
    "mm_reduce_scatter_int8": partial(fused, "npu_mm_reduce_scatter_base", 2, **_QUANTISED),
    "mm_all_reduce": partial(
        fused, "npu_mm_all_reduce_base", dtype=torch.float16, bias=(48,), x3=(70, 48)
    ),
    "experts": through_experts,
}
# A scene, the fault that rank 1 has in it, and the operator that is to blame.
FAULTS = [
    ("all_reduce", "HcclAllReduce:1.0001", "c10d.allreduce_"),
    ("reduce", "HcclReduce", "c10d.reduce_"),
    ("broadcast", "HcclBroadcast:1.0000002", "c10d.broadcast_"),
    ("all_gather", "HcclAllGather", "c10d._allgather_base_"),
    ("reduce_scatter", "HcclReduceScatter", "c10d._reduce_scatter_base_"),
    ("all_to_all", "HcclAlltoAllV", "c10d.alltoall_base_"),
    ("send", "HcclRecv", "c10d.recv_"),
    ("batch", "HcclRecv", "c10d.recv_"),
    ("all_gather_mm", "aclnnAllGatherMatmul@1", "npu.npu_all_gather_base_mm"),
    ("all_gather_mm_alone", "aclnnAllGatherMatmul", "npu.npu_all_gather_base_mm"),
    ("mm_reduce_scatter", "aclnnMatmulReduceScatter", "npu.npu_mm_reduce_scatter_base"),
    ("mm_all_reduce", "aclnnMatmulAllReduce", "npu.npu_mm_all_reduce_base"),
    ("experts", "aclnnAlltoAllvGroupedMatMul", "npu.npu_alltoallv_gmm"),
    ("experts", "aclnnGroupedMatMulAlltoAllv", "npu.npu_gmm_alltoallv"),
    ("ddp", "HcclAllReduce", "c10d.allreduce_"),
]


def faulty(scene, fault):
    with control.planted(fault) if RANK else nullcontext():
        return HEALTHY[scene]()


SCENES = {
    **HEALTHY,
    "upload": uploaded,
    "missing_wait": partial(doubled, False),
    **{f"{scene} {fault}": partial(faulty, scene, fault) for scene, fault, _ in FAULTS},
}


def observe(scene):
    end_if_stuck()
    torch.manual_seed(RANK)
    before = control.counters().waits
    results = scene()
    waits = control.counters().waits - before
    tensors = [results] if torch.is_tensor(results) else results
    data = b"".join(each.detach().cpu().float().numpy().tobytes() for each in tensors)
    return {"digest": hashlib.sha256(data).hexdigest(), "waits": waits}


def main(server, tls, job, folder):
    importlib.import_module("torch_npu")
    torch.npu.set_device(RANK)
    checked = {}
    with Agent(server, tls, job_id=job, coverage="all") as agent:
        distributed.init_process_group("hccl")
        for name, scene in SCENES.items():
            checked[name] = observe(scene)
            agent.step()
    with Agent(server, tls, job_id=f"{job}-sampled"):
        observe(partial(faulty, "mm_all_reduce", "aclnnMatmulAllReduce"))
    runs = {name: [checked[name], observe(scene)] for name, scene in SCENES.items()}
    Path(folder, f"{RANK}.json").write_text(json.dumps(runs))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
