"""A small model whose numbers go wrong where and when a test says."""

import torch
from torch import nn


class _InBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x, change):
        context.change = change
        return x * 1

    @staticmethod
    def backward(context, gradient):
        return context.change(gradient), None


class Block(nn.Module):
    """`in_forward` and `in_backward` change a tensor between its two products, if they are set."""

    in_forward = in_backward = None

    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, width)
        self.down = nn.Linear(width, width)

    def forward(self, x):
        hidden = self.up(self.norm(x)).relu()
        if self.in_forward:
            hidden = self.in_forward(hidden)
        if self.in_backward:
            hidden = _InBackward.apply(hidden, self.in_backward)
        return x + self.down(hidden)


class Network(nn.Module):
    def __init__(self, width=16, depth=3):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Linear(width, width)
        self.layers = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, 1)

    def forward(self, x):
        x = self.stem(x)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def nan(tensor):
    return tensor * float("nan")


def loss_of(model, batch):
    return (model(batch).float() - batch[:, :1]).square().mean()


def train(model, steps, before=lambda step, batch: None, optimizer=None, device="cpu"):
    """`before` may change the batch. Return the losses, as tensors."""
    optimizer, losses = optimizer or torch.optim.SGD(model.parameters(), 0.01), []
    for step in range(steps):
        batch = torch.randn(32, 16)
        before(step, batch)
        loss = loss_of(model, batch.to(device, non_blocking=True))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return losses


def at(step, target, name, change):
    """Return a `before` that sets an attribute for one step."""
    return lambda now, batch: setattr(target, name, change if now == step else None)
