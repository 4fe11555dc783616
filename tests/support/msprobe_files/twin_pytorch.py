"""One step of a residual net under msprobe: python twin_pytorch.py DUMP_FOLDER

Its layers have other names than in `twin_mindspore.py`. A stage is repeated, and `gate` runs twice.
"""

import sys

import torch
import twin_weights
from msprobe.pytorch import PrecisionDebugger
from torch import nn


class Stage(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.act, self.w2 = nn.Linear(6, 10), nn.ReLU(), nn.Linear(10, 6)

    def forward(self, x):
        return torch.add(self.w2(self.act(self.w1(x))), x)


class Body(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.gate = nn.Linear(3, 6), nn.Tanh()
        self.layers = nn.ModuleList(Stage() for _ in range(2))

    def forward(self, x):
        first, second = self.layers
        return second(self.gate(first(self.gate(self.project(x)))))


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = Body(), nn.Linear(6, 4)

    def forward(self, x):
        return self.head(self.body(x))


def main(folder):
    debugger = PrecisionDebugger(task="statistics", level="mix", dump_path=folder)
    model = Regressor()
    *values, x, target = map(torch.tensor, twin_weights.draw(w.shape for w in model.parameters()))
    for weight, value in zip(model.parameters(), values, strict=True):
        weight.data = value
    x.requires_grad_()
    debugger.start(model=model)
    torch.sum(torch.square(torch.sub(model(x), target))).backward()
    debugger.stop()
    debugger.step()


if __name__ == "__main__":
    main(sys.argv[1])
