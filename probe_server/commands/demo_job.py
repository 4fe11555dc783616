"""The training job of `probe demo`. It knows nothing of the agent, and plants its own fault."""

import torch
from torch import nn

from probe_server.commands import demo_fault


class MlpBlock(nn.Module):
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
        self.blocks = nn.Sequential(MlpBlock(width), MlpBlock(width))
        self.head = nn.Linear(width, classes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(self.blocks(x))
        return logits


def main() -> None:
    _planted = demo_fault.plant()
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
