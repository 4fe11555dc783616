"""Three small models in MindSpore. `ports.py` has the same in PyTorch, under other names.

python -m tests.server.mindspore.models FOLDER    dumps them
"""

import sys
from pathlib import Path

import mindspore as ms
from mindspore import mint, nn, ops

from probe_agent.dump import settings
from probe_agent.mindspore.dump.capture import DumpCapture
from probe_proto.config import Section
from tests.server.mindspore import data


class Block(nn.Cell):
    def __init__(self):
        super().__init__()
        self.up, self.relu, self.down = nn.Dense(8, 16), nn.ReLU(), nn.Dense(16, 8)

    def construct(self, x):
        return mint.add(x, self.down(self.relu(self.up(x))))


class Backbone(nn.Cell):
    def __init__(self):
        super().__init__()
        self.stem = nn.Dense(6, 8)
        self.blocks = nn.CellList([Block(), Block()])
        self.squash = nn.Tanh()

    def construct(self, x):
        x = self.squash(self.stem(x))
        for block in self.blocks:
            x = block(x)
        return self.squash(x)


class Perceptron(nn.Cell):
    def __init__(self):
        super().__init__()
        self.backbone, self.classifier = Backbone(), nn.Dense(8, 2)

    def construct(self, x, target):
        return mint.mean(mint.square(mint.sub(self.classifier(self.backbone(x)), target)))


class Attention(nn.Cell):
    def __init__(self):
        super().__init__()
        self.wq, self.wk, self.wv, self.wo = (nn.Dense(16, 16) for _ in range(4))

    def construct(self, x):
        heads = (
            w(x).reshape(4, 6, 2, 8).transpose(0, 2, 1, 3) for w in (self.wq, self.wk, self.wv)
        )
        query, key, value = heads
        scores = ops.matmul(query, key.swapaxes(-1, -2)) / 8**0.5
        scores = scores.masked_fill(ops.triu(ops.ones((6, 6)), 1).bool(), -1e9)
        mixed = ops.matmul(ops.softmax(scores, axis=-1), value)
        return self.wo(mixed.transpose(0, 2, 1, 3).reshape(4, 6, 16))


class Layer(nn.Cell):
    def __init__(self):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm((16,), epsilon=1e-5), Attention()
        self.mlp = nn.SequentialCell(nn.Dense(16, 32), nn.GELU(False), nn.Dense(32, 16))

    def construct(self, x):
        x = x + self.attention(self.norm(x))
        return x + 0.5 * self.mlp(x)


class Transformer(nn.Cell):
    def __init__(self):
        super().__init__()
        self.embedding, self.layers = nn.Embedding(11, 16), nn.CellList([Layer(), Layer()])
        self.head, self.loss = nn.Dense(16, 11), nn.CrossEntropyLoss()

    def construct(self, x, target):
        x = self.embedding(x)
        for layer in self.layers:
            x = layer(x)
        return self.loss(self.head(x).reshape(-1, 11), target)


class Convolutional(nn.Cell):
    def __init__(self):
        super().__init__()
        self.features = nn.SequentialCell(
            nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2, 2),
            nn.Conv2d(4, 6, 3, pad_mode="valid", has_bias=True), nn.AvgPool2d(2, 2), nn.Flatten(),
        )  # fmt: skip
        self.head = nn.Dense(6, 5)

    def construct(self, x, target):
        return ops.cross_entropy(self.head(self.features(x)), target)


def dump(folder, model, task, changed=""):
    net = model().set_train()
    for number, (name, weight) in enumerate(
        pair for pair in net.parameters_and_names() if pair[1].requires_grad
    ):
        weight.set_data(ms.Tensor(data.weight(number, weight.shape, name == changed)))
    batch = list(map(ms.Tensor, data.BATCHES[model.__name__]))
    values = {"task": task, "dump_path": str(folder), "level": "mix"}
    chosen = settings.read(Section(Path("config.json"), "", values))
    capture = DumpCapture(chosen, launched=False, manual=True)
    try:
        capture.name_modules(net)
        capture.resume()
        ms.value_and_grad(net, None, net.trainable_params())(*batch)
    finally:
        capture.close()


def main(folder):
    for model in (Perceptron, Transformer, Convolutional):
        place = Path(folder, model.__name__)
        dump(place / "same", model, "tensor")
        dump(place / "changed", model, "tensor", data.CHANGED[model.__name__])
    dump(Path(folder, "statistics"), Convolutional, "statistics")


if __name__ == "__main__":
    main(sys.argv[1])
