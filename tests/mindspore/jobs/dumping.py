"""Jobs under `PrecisionDebugger`. Each takes the path of a config.json, or None to run plain."""

import os
import pickle
import runpy
import sys
import threading
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import mindspore as ms
import models
import numpy as np
from mindspore import mint, nn, ops

from probe_agent import UsageError
from probe_agent.mindspore import PrecisionDebugger, seed_all


@contextmanager
def dumping(config, model=None):
    if config is not None:
        PrecisionDebugger(config).start(model)
    yield
    if config is not None:
        PrecisionDebugger.stop()
        PrecisionDebugger.step()


def trained(config, kind, variant=None, named=True):
    def around(model, step):
        with dumping(config, model if named else None):
            step()

    prepare = {
        "recompute": lambda model: model.blocks[0].recompute(),
        "half": lambda model: model.blocks[0].to_float(ms.float16),
    }.get(variant)
    return models.train(getattr(models, kind), around=around, prepare=prepare)


def sample(folder, output):
    """Run the script that msprobe's own dump comes from, with only its import changed."""
    text = Path(folder, "twin_mindspore.py").read_text()
    script = Path(output, "train.py")
    script.write_text(text.replace("from msprobe.", "from probe_agent."))
    with mock.patch.object(sys, "path", [folder, *sys.path]):
        runpy.run_path(str(script))["main"](f"{output}/dump")


def attributes():
    owners = [ops, mint, mint.nn.functional, ms.Tensor, nn.Cell, nn.Optimizer, ops.MatMul]
    owners += [ops.Primitive, ops.functional_overload, type(ms.common.api._pynative_executor)]
    members = ((owner, *member) for owner in owners for member in vars(owner).items())
    return {(owner.__name__, name): value for owner, name, value in members if callable(value)}


def changed_since(before):
    now = attributes()
    return sorted(".".join(key) for key in {*now, *before} if now.get(key) is not before.get(key))


def replaced(config):
    """Return how many attributes are ours in each of two steps, and after each."""
    before, counts = attributes(), []
    for _ in range(2):
        with dumping(config):
            counts.append(len(changed_since(before)))
        counts.append(len(changed_since(before)))
    return counts


def shared_input(config):
    def loss(x, w):
        return (x * x).sum() + (mint.matmul(x, w) * 3).sum() + ops.var(x)

    with dumping(config):
        ms.grad(loss, (0, 1))(ms.Tensor([[1.0, 2.0]]), ms.Tensor([[5.0], [7.0]]))


def values(config):
    early, add = mint.tanh, mint.add  # As after `from mindspore.mint import tanh, add`.
    x = ms.Tensor([[1.0, 2.0], [3.0, 4.0]])
    with dumping(config):
        ms.Tensor([3.0, -4.0]).astype(ms.bfloat16)
        mint.abs(ms.Tensor([1.0, float("nan"), float("-inf")]))
        mint.neg(x.T)
        ops.zeros((0, 2), ms.float16)
        x[ms.Tensor([1]), ...] = 0.0
        _ = x > 1
        early(x), add(x, x)
        assert pickle.loads(pickle.dumps(ops.relu)) is ops.relu
        thread = threading.Thread(target=lambda: mint.cos(x))
        thread.start()
        thread.join()
        try:
            mint.matmul(x, ms.Tensor([1.0, 2.0, 3.0]))
        except (RuntimeError, ValueError) as error:
            return type(error).__name__


class Scaled(nn.Cell):
    def __init__(self):
        super().__init__()
        self.weight = ms.Parameter(ms.Tensor([2.0, 3.0]), name="weight")

    @ms.jit
    def construct(self, x):
        return mint.add(x * self.weight, x)


def jitted(config):
    model = nn.SequentialCell(Scaled())
    with dumping(config, model):
        kept = ops.relu  # Under the debugger, this is a wrapper.

        @ms.jit
        def square(x):
            return kept(x) * x

        @ms.jit(capture_mode="bytecode")
        def double(x):
            return mint.add(x, x)

        def loss(x):
            return (square(model(x)) + x).sum()

        x = ms.Tensor([1.0, 2.0])
        value, (dx, (dw,)) = ms.value_and_grad(loss, 0, model.trainable_params())(x)
        doubled = double(x) if sys.version_info < (3, 12) else x + x
        mint.sin(x)
    return [tensor.asnumpy().tolist() for tensor in (value, dx, dw, doubled)]


def overflowing(config):
    with dumping(config):
        x = ms.Tensor([0.0, 4.0])
        x.masked_fill(x > 1, float("-inf"))
        ms.grad(lambda x: (mint.sqrt(x * 2) + 1).sum())(x)


def refusal(config, model=None, environment=()):
    try:
        with mock.patch.dict(os.environ, environment), dumping(config, model):
            pass
    except UsageError as error:
        return str(error)


def without_dropout():
    spaces = [ops, mint.nn.functional]
    saved = [(space, dict(vars(space))) for space in spaces]
    layers = [v for space in (nn, mint.nn) for k, v in vars(space).items() if "Dropout" in k]
    constructs = [(cls, cls.construct) for cls in layers]
    seed_all(3, rm_dropout=True)
    x = ms.Tensor(np.ones(64, np.float32))
    results = [ops.dropout(x), mint.nn.functional.dropout(x), nn.Dropout(p=0.5).set_train()(x)]
    for space, members in saved:
        vars(space).update(members)
    for cls, construct in constructs:
        cls.construct = construct
    return [float(result.min()) for result in results]
