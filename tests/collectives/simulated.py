"""The agent's parts for tensors that no process group has seen, and honest sums to go with them."""

import functools
import random

import torch

from probe_agent.pytorch.online.collectives.checksums import Reader, own_arithmetic
from probe_agent.pytorch.online.collectives.parts import PartReader
from probe_agent.pytorch.online.collectives.transfers import Cut, Transfer
from probe_proto.collectives import Kind, Part


def part_of(kind, index, size, sent, received, reduction="", count=0, **more):
    """`sent` and `received` are each a `Cut`, or None."""
    transfer = Transfer(kind, *([[cut]] if cut else [] for cut in (sent, received)))
    part = Part("group", count, (range(size),), index, kind.value, reduction, **more)
    reader = PartReader(part, transfer, Reader(torch.device("cpu"), None))
    reader.read_inputs(transfer)
    reader.read_result(transfer)
    with own_arithmetic():
        finished = reader.finish()
    finished.before = ()  # It was read from the result.
    return finished


def reduced(inputs, result, reduction="sum", **more):
    """Return the parts of a reduction to rank 0."""
    size = len(inputs)
    return [
        part_of(Kind.REDUCE, at, size, Cut(x), None if at else Cut(result), reduction, **more)
        for at, x in enumerate(inputs)
    ]


def all_reduced(inputs, results, reduction="sum", **more):
    return [
        part_of(Kind.ALL_REDUCE, at, len(inputs), Cut(x), Cut(y), reduction, **more)
        for at, (x, y) in enumerate(zip(inputs, results, strict=True))
    ]


def in_sequence(inputs):
    return functools.reduce(torch.add, inputs)


def in_a_tree(inputs):
    half = len(inputs) // 2
    return in_a_tree(inputs[:half]) + in_a_tree(inputs[half:]) if half else inputs[0]


def in_a_ring(inputs):
    chunks = zip(*(x.tensor_split(len(inputs)) for x in inputs), strict=True)
    return torch.cat([in_sequence(each[at:] + each[:at]) for at, each in enumerate(chunks)])


def in_any_order(inputs):
    rest, draw = list(inputs), random.Random(0)
    while len(rest) > 1:
        rest.append(rest.pop(draw.randrange(len(rest))) + rest.pop(draw.randrange(len(rest))))
    return rest[0]


def largest_first(inputs):
    return in_sequence(torch.stack(inputs).sort(0, descending=True).values)


def in_float64(inputs):
    return torch.stack(inputs).double().sum(0).to(inputs[0].dtype)


ORDERS = (in_sequence, in_a_tree, in_a_ring, in_any_order, largest_first, in_float64)
# Each takes the ranks and the elements, and gives a line for each rank.
DATA = {
    "normal": lambda n, m: torch.randn(n, m),
    "positive": lambda n, m: torch.rand(n, m) + 1,
    "alike": lambda n, m: torch.randn(m).expand(n, m),
    "much alike": lambda n, m: torch.randn(m) + 0.1 * torch.randn(n, m),
    "constant": lambda n, m: torch.rand(n, 1).expand(n, m),
    "nearly constant": lambda n, m: 1.01 + 0.01 * torch.randn(n, m),
    "heavy tails": lambda n, m: torch.randn(n, m) * (2 * torch.randn(n, m)).exp(),
    "one large rank": lambda n, m: torch.rand(n, m) * torch.tensor([[1.0], *[[3e-3]] * (n - 1)]),
    "sparse": lambda n, m: torch.randn(n, m) * (torch.rand(n, m) < 0.05),
    "cancelling": lambda n, m: (x := torch.randn(n, m)) - x.mean(0),
    "tiny": lambda n, m: torch.randn(n, m) * 1e-30,
    "subnormal in float16": lambda n, m: torch.randn(n, m) * 1e-6,
    "near float16's limit": lambda n, m: torch.randn(n, m) * 2e4,
    "huge": lambda n, m: torch.randn(n, m) * 1e30,
}


def inputs_of(data, ranks, elements, dtype):
    torch.manual_seed(ranks)
    return list(DATA[data](ranks, elements).to(dtype))
