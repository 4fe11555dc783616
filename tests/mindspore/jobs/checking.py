"""Jobs under the online check, and jobs whose steps the agent has to count."""

import ctypes
import math
import os
import runpy
from contextlib import redirect_stdout
from io import StringIO
from unittest import mock

import dumping
import mindspore as ms
import models
from mindspore import amp, mint, nn, ops

import probe_agent
from probe_agent import tasks
from probe_agent.mindspore.hooks import step_library
from probe_agent.runtime.lifecycle import Lifecycle
from probe_proto import config


def output_of(script):
    with redirect_stdout(StringIO()) as output:
        runpy.run_path(script)
    return output.getvalue()


def trained(options, kind):
    with probe_agent.Agent(**options) as agent:
        result = models.train(getattr(models, kind))
    return {"result": result, "complete": agent.complete}


class MatMul(ops.Primitive):
    """It is not what the template of that name computes."""

    @ops.prim_attr_register
    def __init__(self):
        pass

    def __call__(self, x, y):
        return x + y


def faulty(options):
    """The forward of the planted `exp` is right, and its gradient is not."""
    exp = mint.exp

    def planted(x):
        return exp(x) + (x - ops.stop_gradient(x)) * 0.1

    x = ms.Tensor([[0.5, 1.0], [-1.0, 2.0]])
    with mock.patch.object(mint, "exp", planted), probe_agent.Agent(**options) as agent:
        ms.grad(lambda x: mint.exp(x).sum())(x)
        agent.step()
        ms.jit(_doubled)(x)
        MatMul()(x, x)
        x.reshape(-1)
    return [finding["operator"] for finding in agent.findings]


def _doubled(x):
    return x + x


def launched(path):
    """Begin as under `probe-agent --config`."""
    tasks.begin("mindspore", config.load(path), launched=True)


def two_optimizers(path):
    launched(path)
    first, second, clip = nn.Dense(2, 2), nn.Dense(2, 2), nn.Identity()
    weights = first.trainable_params() + second.trainable_params()
    optimizers = models.Descent(weights[:2]), models.Descent(weights[2:])
    scaler = amp.StaticLossScaler(2.0)
    for step in range(3):
        gradients = ms.grad(lambda x: second(first(x)).sum(), None, weights)(ops.ones((1, 2)))
        if step != 1:  # As after an overflow.
            optimizers[0](gradients[:2])
            optimizers[1]([clip(gradient) for gradient in gradients[2:]])
        scaler.adjust(step != 1)


def compiled_steps(path):
    launched(path)
    model = nn.Dense(2, 2)
    optimizer = nn.SGD(model.trainable_params())
    differentiate = ms.value_and_grad(model, None, model.trainable_params())

    @ms.jit
    def train_step(x):
        loss, gradients = differentiate(x)
        optimizer(gradients)
        return loss

    for _ in range(3):
        train_step(ms.Tensor([[1.0, 2.0]]))


def wrappers_by_step(path):
    before, counts = dumping.attributes(), []
    launched(path)

    class Counting(models.Vision):
        def construct(self, images):
            counts.append(dumping.changed_since(before))
            return super().construct(images)

    models.train(Counting, steps=3)
    return counts


def with_step_hooks(variables, native, path):
    loading = step_library.HookLoader.from_environment.__func__
    built = mock.Mock(wraps=lambda: loading(step_library.HookLoader, native))
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch.object(step_library.HookLoader, "from_environment", built),
    ):
        result = dumping.trained(path, "Vision")
        Lifecycle.current.close()
    return result


def with_cann(path, library):
    """Return what `library`, which stands in for CANN, was told."""
    cann = ctypes.CDLL(library) if library else None
    with mock.patch.object(ctypes, "CDLL", lambda name, load=ctypes.CDLL: cann or load(name)):
        result = dumping.trained(path, "Vision")
    if cann is None:
        return result, ""
    cann.calls.restype = ctypes.c_char_p
    return result, cann.calls().decode()


def trained_in(variables, path):
    with mock.patch.dict(os.environ, variables):
        return dumping.trained(path, "Vision")


def adjusted(options):
    """All in one step, since there is no optimizer."""
    layer, x, wrapped = nn.Tanh(), ms.Tensor([0.0]), []
    before = dumping.attributes()
    with probe_agent.Agent(**options) as agent:
        for name, coverage in ("neg", "off"), ("abs", "sample"), ("square", "off"):
            getattr(mint, name)(x)
            agent.adjust(coverage=coverage)
            layer(x)
            wrapped.append(len(dumping.changed_since(before)) > 1000)
    return wrapped, dumping.changed_since(before)


def spoilt_batch(options, scaled):
    """Return each step's loss and gradient norm. The batch of step 3 holds a NaN."""
    ms.set_seed(0)
    model, results = nn.Dense(2, 2), []
    optimizer = models.Descent(model.trainable_params())
    scaler = amp.StaticLossScaler(1024.0 if scaled else 1.0)

    def forward(x):
        loss = model(x).square().mean()
        return scaler.scale(loss) if scaled else loss

    differentiate = ms.value_and_grad(forward, None, model.trainable_params())
    with probe_agent.Agent(**options):
        for step in range(5):
            loss, gradients = differentiate(ops.ones((1, 2)) * (math.nan if step == 3 else 1.0))
            gradients = [gradient / scaler.scale_value for gradient in gradients]
            optimizer(gradients)
            norm = math.hypot(*(each for part in gradients for each in part.asnumpy().flat))
            results.append([float(loss / scaler.scale_value), norm])
    return results[:3]
