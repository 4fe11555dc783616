"""Trains with each of the stacks that are named, and prints a digest of the weights after each."""

import hashlib
import json
import sys

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        return x + self.down(functional.silu(self.up(self.norm(x))))


def build():
    torch.manual_seed(0)
    return nn.Sequential(Block(), nn.Dropout(0.1), Block())


def train(model, forward=None, optimizers=None, parts=1):
    optimizers = optimizers or [torch.optim.AdamW(model.parameters())]
    for _ in range(3):
        for _ in range(parts):
            (forward or model)(torch.randn(4, 16, requires_grad=True)).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return list(model.parameters())


def reentrant_checkpointing(reentrant=True):
    model = build()
    return train(model, lambda x: checkpoint(model, x, use_reentrant=reentrant))


def checkpointing():
    return reentrant_checkpointing(False)


def scaled_autocast():
    """The first updates overflow, and are skipped. The first block's weights are cast once."""
    model, scaler = build(), torch.amp.GradScaler("cpu", init_scale=2.0**22, backoff_factor=1 / 8)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(4):
        with torch.autocast("cpu", torch.float16):
            loss = model[0](model(torch.randn(4, 16))).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert 2.0**10 < scaler.get_scale() < 2.0**22
    return list(model.parameters())


def accumulation():
    return train(build(), parts=3)


def two_optimizers():
    model = build()
    first = torch.optim.SGD(model[0].parameters(), 0.1, momentum=0.9, foreach=True)
    return train(model, optimizers=[first, torch.optim.Adam(model[2].parameters(), fused=True)])


def inference():
    model = build().eval()
    with torch.inference_mode():
        return [model(torch.randn(4, 16))]


def fake_and_meta():
    with torch._subclasses.FakeTensorMode():
        nn.Linear(16, 16)(torch.randn(4, 16)).sum().backward()
    with torch.device("meta"):
        model = Block()
        model(torch.randn(4, 16)).sum().backward()
    torch.manual_seed(0)
    model.zero_grad()
    for weight in model.to_empty(device="cpu").parameters():
        nn.init.normal_(weight, std=0.1)
    return train(model)


def vmap():
    model = build().eval()

    def loss(weights, x):
        return torch.func.functional_call(model, weights, x).square().mean()

    each = torch.func.vmap(torch.func.grad(loss), (None, 0))
    return list(each(dict(model.named_parameters()), torch.randn(4, 16)).values())


def second_derivative():
    model = build()

    def penalty(x):
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0] + model(x)

    return train(model, penalty)


def compiled():
    from torch._inductor import metrics

    model = build().eval()
    weights = train(model, torch.compile(model, fullgraph=True))
    assert metrics.generated_kernel_count or torch._dynamo.utils.counters["inductor"]
    return weights


def ddp():
    model = nn.parallel.DistributedDataParallel(build())
    torch.manual_seed(torch.distributed.get_rank())
    return train(model)


def mesh():
    return torch.distributed.init_device_mesh("cpu", (2,))


def fsdp():
    from torch.distributed.fsdp import fully_shard

    model = build()
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh())
    torch.manual_seed(torch.distributed.get_rank())
    return [weight.full_tensor() for weight in train(model)]


def dtensor():
    from torch.distributed.tensor import parallel

    model = build()
    plan = {"0.up": parallel.ColwiseParallel(), "0.down": parallel.RowwiseParallel()}
    weights = train(parallel.parallelize_module(model, mesh(), plan))
    return [w.full_tensor() if hasattr(w, "full_tensor") else w for w in weights]


if __name__ == "__main__":
    distributed = "ddp" in sys.argv
    if distributed:
        torch.distributed.init_process_group("gloo")
    digests = {}
    for name in sys.argv[1:]:
        data = b"".join(tensor.detach().numpy().tobytes() for tensor in globals()[name]())
        digests[name] = hashlib.sha256(data).hexdigest()
    if not distributed or torch.distributed.get_rank() == 0:
        print(json.dumps(digests))
    if distributed:
        torch.distributed.destroy_process_group()
