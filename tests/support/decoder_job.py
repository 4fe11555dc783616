"""A job that trains a Llama-style decoder with AdamW, alone or under torchrun.

It knows nothing of npu-probe. Its last line is JSON: a digest of the weights, and each step's loss
and seconds. Run it as `python -m tests.support.decoder_job`.
"""

import argparse
import contextlib
import hashlib
import json
import os
import time
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.support.faulty_kernels import FAULTS, planted

WORDS, HEADS = 1000, 4


class Size(NamedTuple):
    width: int
    layers: int
    batch: int
    tokens: int


SIZES = {"tiny": Size(64, 2, 2, 32), "small": Size(256, 4, 2, 128), "medium": Size(512, 4, 4, 256)}


class RmsNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.query, self.key, self.value, self.out = (
            nn.Linear(width, width, bias=False) for _ in range(4)
        )

    def forward(self, x, cos, sin):
        def heads(layer):
            return layer(x).unflatten(-1, (HEADS, -1)).transpose(1, 2)

        def rotated(head):
            first, second = head.chunk(2, -1)
            return head * cos + torch.cat([-second, first], -1) * sin

        query, key, value = rotated(heads(self.query)), rotated(heads(self.key)), heads(self.value)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up = nn.Linear(width, 6 * width, bias=False)
        self.down = nn.Linear(3 * width, width, bias=False)

    def forward(self, x):
        gate, value = self.up(x).chunk(2, -1)
        return self.down(functional.silu(gate) * value)


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first_norm, self.attention = RmsNorm(width), Attention(width)
        self.second_norm, self.mlp = RmsNorm(width), Mlp(width)

    def forward(self, x, cos, sin):
        x = x + self.attention(self.first_norm(x), cos, sin)
        return x + self.mlp(self.second_norm(x))


class Decoder(nn.Module):
    def __init__(self, size, recomputes):
        super().__init__()
        self.recomputes = recomputes
        self.embedding = nn.Embedding(WORDS, size.width)
        self.layers = nn.ModuleList(Layer(size.width) for _ in range(size.layers))
        self.norm, self.head = RmsNorm(size.width), nn.Linear(size.width, WORDS)
        frequencies = torch.logspace(0, -4, size.width // HEADS // 2).repeat(2)
        self.angles = torch.arange(size.tokens)[:, None] * frequencies

    def forward(self, ids):
        x, turn = self.embedding(ids[:, :-1]), (self.angles.cos(), self.angles.sin())
        for layer in self.layers:
            if self.recomputes:
                x = checkpoint(layer, x, *turn, use_reentrant=False)
            else:
                x = layer(x, *turn)
        logits = self.head(self.norm(x))
        return functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())


def train(steps, size="tiny", recomputes=False, fault=None, fault_step=0):
    shape, grouped = SIZES[size], torch.distributed.is_initialized()
    torch.manual_seed(torch.distributed.get_rank() if grouped else 0)
    model = Decoder(shape, recomputes)
    if grouped:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    losses, seconds = [], []
    with contextlib.ExitStack() as stack:
        for step in range(steps):
            if fault and step == fault_step:
                stack.enter_context(planted(fault))
            began = time.perf_counter()
            # Few words are used, so that each batch repeats some.
            loss = model(torch.randint(WORDS // 10, (shape.batch, shape.tokens + 1)))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(round(loss.item(), 4))
            seconds.append(time.perf_counter() - began)
    weights = b"".join(weight.detach().numpy().tobytes() for weight in model.parameters())
    return {"weights": hashlib.sha256(weights).hexdigest(), "losses": losses, "seconds": seconds}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="tiny")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--recompute", action="store_true", help="the layers, in backward")
    parser.add_argument("--fault", choices=FAULTS)
    parser.add_argument("--fault-rank", type=int, default=0)
    parser.add_argument("--fault-step", type=int, default=0, help="the first that has it")
    flags = parser.parse_args()
    if grouped := "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank() if grouped else 0
    fault = flags.fault if rank == flags.fault_rank else None
    outcome = train(flags.steps, flags.size, flags.recompute, fault, flags.fault_step)
    if grouped:
        torch.distributed.destroy_process_group()
    if rank == 0:
        print(json.dumps(outcome))


if __name__ == "__main__":
    main()
