"""Trains small models, and prints a digest of each one's weights. It needs only torch 2.1."""

import argparse
import hashlib
import importlib
import json

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

npu = torch.ops.npu
VOCABULARY, WIDTH, HEADS, KEY_HEADS, TOKENS = 96, 32, 4, 2, 16


class RmsNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        return npu.npu_rms_norm(x, self.weight)[0]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.size = WIDTH // HEADS
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KEY_HEADS) * self.size, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        angles = torch.arange(TOKENS)[:, None] * 100 ** -torch.linspace(0, 1, self.size // 2)
        self.register_buffer("angles", angles.repeat(1, 2)[None, None])

    def forward(self, x):
        heads = self.qkv(x).unflatten(-1, (-1, self.size)).transpose(1, 2)
        query, key, value = heads.split([HEADS, KEY_HEADS, KEY_HEADS], 1)
        turn = self.angles.cos().to(query.dtype), self.angles.sin().to(query.dtype)
        query, key = npu.npu_rotary_mul(query, *turn), npu.npu_rotary_mul(key, *turn)
        mixed = functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, enable_gqa=True
        )
        return self.out(npu.npu_confusion_transpose(mixed, [0, 2, 1, 3], x.shape, True))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first_norm, self.attention, self.second_norm = RmsNorm(), Attention(), RmsNorm()
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        x = x + self.attention(self.first_norm(x))
        return x + self.down(npu.npu_swiglu(self.up(self.second_norm(x))))


class Llama(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.Sequential(Layer(), Layer())
        self.norm, self.head = RmsNorm(), nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, device, dtype):
        ids = torch.randint(VOCABULARY, (2, TOKENS + 1)).to(device)
        logits = self.head(self.norm(self.layers(self.embedding(ids[:, :-1]))))
        return npu.npu_cross_entropy_loss(logits.flatten(0, 1), ids[:, 1:].flatten())[0]


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 2 * WIDTH, dropout, "gelu", batch_first=True)
            for dropout in (0.0, 0.1)
        )
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, device, dtype):
        ids = torch.randint(VOCABULARY, (2, TOKENS + 1)).to(device)
        x = self.layers[0](self.embedding(ids[:, :-1]))
        x = checkpoint(self.layers[1], x, use_reentrant=False)
        return functional.cross_entropy(self.head(x).flatten(0, 1), ids[:, 1:].flatten())


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(8, 16, 3), nn.GELU(), nn.Dropout(0.2), nn.AdaptiveAvgPool2d(2)),
            *(nn.Flatten(), nn.Linear(64, 10)),
        )

    def forward(self, device, dtype):
        images, labels = torch.randn(4, 3, 32, 32).to(device, dtype), torch.randint(10, (4,))
        return functional.cross_entropy(self.layers(images), labels.to(device))


class Block(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.residual = nn.Sequential(
            *(nn.Conv2d(inputs, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)),
            nn.ReLU(inplace=True),
            *(nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)),
        )
        self.shortcut = nn.Identity()
        if stride > 1:
            shrink = nn.Conv2d(inputs, width, 1, stride, bias=False)
            self.shortcut = nn.Sequential(shrink, nn.BatchNorm2d(width))

    def forward(self, x):
        return (self.residual(x) + self.shortcut(x)).relu_()


class ResNet(ConvNet):
    def __init__(self):
        nn.Module.__init__(self)
        self.layers = nn.Sequential(
            *(nn.Conv2d(3, 8, 7, 2, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True)),
            *(nn.MaxPool2d(3, 2, 1), Block(8, 8, 1), Block(8, 16, 2)),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)),
        )


class FusedAdamW(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.steps = 0

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        scalars = 0.9**self.steps, 0.99**self.steps, group["lr"], 0.1, 0.9, 0.99, 1e-8
        for weight in group["params"]:
            if not (moments := self.state[weight]):
                moments.update(m=torch.zeros_like(weight), v=torch.zeros_like(weight))
            state = [weight, moments["m"], moments["v"]]
            npu.npu_apply_adam_w(*scalars, weight.grad, None, False, False, out=state)
        self.steps += 1


MODELS = {"llama": Llama, "transformer": Transformer, "convnet": ConvNet, "resnet": ResNet}


def train(name, precision, device, steps):
    torch.manual_seed(0)
    mixed = {"autocast": torch.bfloat16, "scaled": torch.float16}.get(precision)
    dtype = torch.float32 if mixed else getattr(torch, precision)
    scaler = torch.amp.GradScaler("npu", 2.0**16) if precision == "scaled" else None
    model = MODELS[name]().to(device, dtype)
    optimizer = (FusedAdamW if name == "llama" else torch.optim.AdamW)(model.parameters(), lr=1e-2)
    for _ in range(steps):
        with torch.autocast(device, mixed or torch.bfloat16, enabled=bool(mixed)):
            loss = model(device, dtype)
        if scaler:  # Its first step overflows.
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        else:
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        optimizer.zero_grad()
    weights = torch.cat([t.cpu().float().flatten() for t in model.state_dict().values()])
    assert weights.isfinite().all()
    return hashlib.sha256(weights.numpy().tobytes()).hexdigest()


def spoil_the_cpus_gelu():
    """Return the library that holds the fault. `out=` still reaches the honest kernel."""

    def too_large(x, approximate="none"):
        out = torch.empty_like(x)
        return torch.ops.aten.gelu.out(x, approximate=approximate, out=out).mul_(1.001)

    library = torch.library.Library("aten", "IMPL")
    library.impl("gelu", too_large, "CPU")
    return library


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", metavar="MODEL:float32|bfloat16|autocast|scaled")
    parser.add_argument("--device", default="npu", help="cuda is the NPU, by transfer_to_npu")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--cpu-fault", action="store_true")
    options = parser.parse_args()
    if options.device != "cpu":
        importlib.import_module("torch_npu")
    if options.device == "cuda":
        importlib.import_module("torch_npu.contrib.transfer_to_npu")
    fault = options.cpu_fault and spoil_the_cpus_gelu()
    runs = {run: train(*run.split(":"), options.device, options.steps) for run in options.runs}
    print(json.dumps(runs))
