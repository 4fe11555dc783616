"""The step of `twin_pytorch.py`, in MindSpore: python twin_mindspore.py DUMP_FOLDER"""

import sys

import mindspore as ms
import twin_weights
from mindspore import mint, nn
from msprobe.mindspore import PrecisionDebugger


class Stage(nn.Cell):
    def __init__(self):
        super().__init__()
        self.widen, self.relu, self.narrow = nn.Dense(6, 10), nn.ReLU(), nn.Dense(10, 6)

    def construct(self, x):
        return mint.add(self.narrow(self.relu(self.widen(x))), x)


class Trunk(nn.Cell):
    def __init__(self):
        super().__init__()
        self.entry, self.gate = nn.Dense(3, 6), nn.Tanh()
        self.stages = nn.CellList([Stage() for _ in range(2)])

    def construct(self, x):
        first, second = self.stages
        return second(self.gate(first(self.gate(self.entry(x)))))


class Regressor(nn.Cell):
    def __init__(self):
        super().__init__()
        self.trunk, self.readout = Trunk(), nn.Dense(6, 4)

    def construct(self, x):
        return self.readout(self.trunk(x))


def main(folder):
    def loss(x, target):
        return mint.sum(mint.square(mint.sub(model(x), target)))

    debugger = PrecisionDebugger(task="statistics", level="mix", dump_path=folder)
    model = Regressor()
    weights = model.trainable_params()
    *values, x, target = map(ms.Tensor, twin_weights.draw(w.shape for w in weights))
    for weight, value in zip(weights, values, strict=True):
        weight.set_data(value)
    debugger.start(model=model)
    ms.value_and_grad(loss, 0, weights)(x, target)
    debugger.stop()
    debugger.step()


if __name__ == "__main__":
    ms.Tensor([1.0]) + ms.Tensor([1.0])  # Under NumPy 2, any other first operator may raise.
    norm = ms.ops.norm
    mint.norm = lambda x: norm(x)  # msprobe's statistics call it, and it has no CPU kernel.
    main(sys.argv[1])
