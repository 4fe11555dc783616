"""The training job of `probe demo`. It knows nothing of the agent, and plants its own fault."""

import warnings

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = nn.functional.gelu(self.up(self.norm(x)))
        update: torch.Tensor = self.down(hidden)
        return x + update


class Classifier(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.blocks = nn.Sequential(Block(width), Block(width))
        self.head = nn.Linear(width, classes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(self.blocks(x))
        return logits


def faulty_gelu_backward(grad: torch.Tensor, x: torch.Tensor, **ignored: str) -> torch.Tensor:
    result = torch.empty_like(x)
    torch.ops.aten.gelu_backward.grad_input(grad, x, approximate="tanh", grad_input=result)
    return result


def main() -> None:
    kernels = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch remarks on a kernel being replaced.
        kernels.impl("gelu_backward", faulty_gelu_backward, "CPU")

    torch.manual_seed(0)
    inputs = torch.randn(64, 32)
    labels = inputs[:, :4].argmax(1)
    model = Classifier(width=32, classes=4)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step in range(5):
        loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step} loss {loss.item():.4f}", flush=True)


if __name__ == "__main__":
    main()
