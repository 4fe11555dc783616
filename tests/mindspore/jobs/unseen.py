"""Computing that the wrappers do not see, and some that only looks like it."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import mindspore as ms
from mindspore import amp, mint, nn, ops

import probe_agent
from probe_agent.mindspore import values
from probe_agent.mindspore.hooks.lazy_start import LazyStart

X = ms.Tensor([[0.5, 1.0], [-1.0, 2.0]])


def _doubled(x):
    return x + x


def _in_thread(work):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: work().asnumpy()).result()


def jitted():
    ms.jit(_doubled)(X)


def bytecode():
    ms.jit(_doubled, capture_mode="bytecode")(X)


def graph_mode():
    ms.set_context(mode=ms.GRAPH_MODE)
    try:
        nn.Dense(2, 2)(X)
    finally:
        ms.set_context(mode=ms.PYNATIVE_MODE)


def cell_in_a_thread():
    layer = nn.Dense(2, 2)
    _in_thread(lambda: layer(X))


def product_in_a_thread():
    _in_thread(lambda: ops.matmul(X, X))


def failed_read():
    with mock.patch.object(values.math, "prod", side_effect=RuntimeError("out of memory")):
        mint.neg(X)


def healthy():
    _in_thread(lambda: ops.stack([X, X]) / 2)
    layer = nn.Dense(2, 2)
    gradients = ms.grad(lambda x: layer(x).sum(), None, layer.trainable_params())(X)
    nn.Momentum(layer.trainable_params(), 0.1, 0.9)(amp.StaticLossScaler(2.0).unscale(gradients))


def is_complete(options, name):
    with probe_agent.Agent(**options) as agent:
        mint.abs(X)
        globals()[name]()
    return agent.complete


def first_in_a_thread():
    """Return how often a task began, where only another thread ever computes."""
    began, layer = [], nn.Dense(2, 2)
    LazyStart(lambda: began.append(True), launched=True)
    _in_thread(lambda: layer(layer(X)))
    return len(began)
