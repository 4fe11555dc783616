"""Small models, from the APIs that have kernels on a CPU, and ways to train them."""

import hashlib

import mindspore as ms
import numpy as np
from mindspore import mint, nn, ops

from probe_agent.mindspore import seed_all

ms.Tensor([1.0]) + ms.Tensor([1.0])  # Under NumPy 2, any other first operator may raise.


class Attention(nn.Cell):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm((8,))
        self.qkv = nn.Dense(8, 24)
        self.out = mint.nn.Linear(8, 8)
        self.drop = nn.Dropout(p=0.25)

    def construct(self, x):
        q, k, v = ops.split(self.qkv(self.norm(x)), 8, axis=-1)
        scores = mint.matmul(q, k.swapaxes(1, 2)) / 8**0.5
        hidden = ms.Tensor(np.triu(np.ones((5, 5), bool), 1))
        weights = mint.nn.functional.softmax(scores.masked_fill(hidden, -1e9), -1)
        # The input has four uses, so any other order of adding its gradients would show.
        return x + self.drop(self.out(weights @ v)) * ops.sigmoid(x) + 0.1 * x


class Language(nn.Cell):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 8)
        self.blocks = nn.CellList([Attention(), Attention()])
        self.head = nn.Dense(8, 11)

    def construct(self, tokens):
        x = first = self.embed(tokens)
        for block in self.blocks:
            x = block(x) + 0.3 * first
        logits = self.head(ops.dropout(mint.nn.functional.silu(x), 0.1))
        truths = ms.Tensor(np.eye(11, dtype=np.float32))[tokens[:, 1:]]
        # Not cross entropy, whose last bit varies from run to run on a CPU.
        return ((logits[:, :-1] - truths) ** 2).mean()

    @staticmethod
    def batch():
        return ms.Tensor(np.random.randint(0, 11, (3, 5)), ms.int32)


class Vision(nn.Cell):
    def __init__(self):
        super().__init__()
        self.layers = nn.SequentialCell(
            nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2, 2), nn.Flatten()
        )
        self.head = nn.Dense(36, 3)

    def construct(self, images):
        return mint.mean(mint.square(self.head(self.layers(images)) - 1))

    @staticmethod
    def batch():
        return ms.Tensor(np.random.randn(2, 2, 6, 6), ms.float32)


class Descent(ms.experimental.optim.Optimizer):
    """MindSpore's own optimizers are compiled, which takes seconds."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.1})

    def construct(self, gradients):
        for weight, gradient in zip(self.parameters, gradients, strict=True):
            ops.assign_sub(weight, gradient * 0.1)


def train(kind, steps=2, around=None, prepare=None):
    """Return the losses and a digest of all state. `around(model, step)` runs each step."""
    seed_all(7)
    model = kind().set_train()
    if prepare:
        prepare(model)
    optimizer = Descent(model.trainable_params())
    differentiate = ms.value_and_grad(model, None, model.trainable_params())
    losses = []

    def step():
        loss, gradients = differentiate(model.batch())
        optimizer(gradients)
        losses.append(float(loss))

    for _ in range(steps):
        around(model, step) if around else step()
    state = b"".join(weight.get_bytes() for weight in model.get_parameters())
    return {"losses": losses, "weights": hashlib.sha256(state).hexdigest()}
