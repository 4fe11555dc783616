"""The models of `models.py` as a PyTorch user would write them."""

from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

from probe_agent.dump import settings
from probe_agent.pytorch.dump.capture import DumpCapture
from probe_proto.config import Section
from tests.server.mindspore import data

MAPPINGS = {
    "Perceptron": """
        TopLayer: {backbone: encoder, classifier: head}
        Backbone: {stem: embed, blocks: layers}
        Block: {up: fc1, relu: act, down: fc2}
    """,
    "Transformer": """
        Layer: {attention: attn, mlp.0: fc1, mlp.2: fc2}
        Attention: {wq: q_proj, wk: k_proj, wv: v_proj, wo: [out_proj, o_proj]}
    """,
    "Convolutional": "Cell: {head: fc}",
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.act, self.fc2 = nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8)

    def forward(self, x):
        return torch.add(x, self.fc2(self.act(self.fc1(x))))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(6, 8)
        self.layers = nn.ModuleList([Block(), Block()])
        self.squash = nn.Tanh()

    def forward(self, x):
        x = self.squash(self.embed(x))
        for layer in self.layers:
            x = layer(x)
        return self.squash(x)


class Perceptron(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = Encoder(), nn.Linear(8, 2)

    def forward(self, x, target):
        return torch.mean(torch.square(torch.sub(self.head(self.encoder(x)), target)))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(16, 16) for _ in range(4))

    def forward(self, x):
        projections = self.v_proj, self.k_proj, self.q_proj
        value, key, query = (w(x).view(4, 6, 2, 8).transpose(1, 2) for w in projections)
        scores = (query * 8**-0.5) @ key.mT + torch.full((6, 6), -torch.inf).triu(1)
        return self.o_proj((scores.softmax(3) @ value).transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attn = nn.LayerNorm(16), Attention()
        self.fc1, self.fc2 = nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        x = self.attn(self.norm(x)) + x
        return self.fc2(functional.gelu(self.fc1(x))) * 0.5 + x


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.layers = nn.Embedding(11, 16), nn.ModuleList([Layer(), Layer()])
        self.head, self.loss = nn.Linear(16, 11), nn.CrossEntropyLoss()

    def forward(self, x, target):
        x = self.embedding(x)
        for layer in self.layers:
            x = layer(x)
        return self.loss(self.head(x).view(-1, 11), target)


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(),
            nn.MaxPool2d(2), nn.Conv2d(4, 6, 3), nn.AvgPool2d(2), nn.Flatten(),
        )  # fmt: skip
        self.fc = nn.Linear(6, 5)

    def forward(self, x, target):
        return functional.cross_entropy(self.fc(self.features(x)), target)


def dump(folder, model, task):
    net = globals()[model]()
    for number, weight in enumerate(net.parameters()):
        weight.data = torch.tensor(data.weight(number, weight.shape))
    batch = [
        t if t.is_floating_point() else t.long() for t in map(torch.tensor, data.BATCHES[model])
    ]
    values = {"task": task, "dump_path": str(folder), "level": "mix"}
    chosen = settings.read(Section(Path("config.json"), "", values))
    capture = DumpCapture.begin(chosen, launched=False, manual=True)
    try:
        capture.name_modules(net)
        capture.resume()
        net(*batch).backward()
    finally:
        capture.close()
    return folder
