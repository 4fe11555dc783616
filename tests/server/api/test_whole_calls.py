"""Whole APIs, from the real capture to the verdict."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from probe_agent.pytorch.online import api_capture
from probe_proto import torch_apis
from probe_proto.call import Call, Tensor, map_leaves
from probe_proto.torch_values import read_elements, to_torch
from tests.support.recorder import record_apis, rows_of, status_of


def weights(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).requires_grad_()


def through(function, *inputs):
    """Record forward and backward. What starts backward is made outside the recording."""
    torch.manual_seed(1)
    with torch.no_grad():
        grad = torch.randn_like(function(*inputs))
    return record_apis(lambda: function(*inputs).backward(grad))


def named(calls):
    return [(call.operator, call.site.direction) for call in calls if call.operator[0].isupper()]


def changed(call, change):
    def apply(leaf):
        if not isinstance(leaf, Tensor):
            return leaf
        values = change(to_torch(leaf)).contiguous()
        return replace(leaf, data=read_elements(values), strides=values.stride())

    return replace(call, result=map_leaves(apply, call.result))


COMPOSITES = {
    "Functional.linear": (functional.linear, (2, 24, 32), (48, 32), (48,)),
    "Functional.scaled_dot_product_attention": (
        lambda *qkv: functional.scaled_dot_product_attention(*qkv, is_causal=True),
        *[(2, 2, 16, 8)] * 3,
    ),
    "Functional.rms_norm": (lambda x, w: functional.rms_norm(x / 1, [64], w), (8, 64), (64,)),
    "Functional.normalize": (functional.normalize, (16, 32)),
    "Functional.max_pool2d": (lambda x: functional.max_pool2d(x, 2), (1, 2, 16, 16)),
    "Torch.einsum": (lambda a, b: torch.einsum("bij,bkj->bik", a, b), (2, 8, 9), (2, 7, 9)),
    "Tensor.__mul__": (lambda x: x * x, (16, 16)),
    "Tensor.__getitem__": (lambda x: x[..., 1:, [0, 2, 2]], (16, 16, 4)),
    "Torch.linalg.norm": (lambda x: torch.linalg.norm(x, dim=0), (16, 64)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", COMPOSITES)
def test_forward_and_backward_pass_until_they_are_wrong(name, dtype):
    function, *shapes = COMPOSITES[name]
    calls = through(function, *(weights(*shape, dtype=dtype) for shape in shapes))
    calls = [call for call in calls if call.operator == name]
    assert named(calls) == [(name, "forward"), (name, "backward")]
    factor = 1.001 if dtype == torch.float32 else 1.1
    for call in calls:
        assert status_of(call) == "pass"
        assert status_of(changed(call, lambda t: t * factor)) == "error"


def test_a_weight_that_autocast_shares_between_two_calls():
    x, weight = torch.randn(16, 32), weights(32, 32)

    def twice():
        with torch.autocast("cpu", torch.bfloat16):
            return functional.linear(functional.linear(x, weight), weight)

    calls = [call for call in through(twice) if call.operator == "Functional.linear"]
    assert [call.site.backward for call in calls] == [False, False, True, True]
    assert {status_of(call) for call in calls} == {"pass"}


def test_writes_in_place_and_their_gradients():
    def function(x, y):
        z = x.exp().clone()
        z.mul_(y)
        z[1] = y[0]
        return z

    calls = through(function, weights(8, 8), weights(8, 8))
    assert {("Tensor.mul_", "backward"), ("Tensor.__setitem__", "backward")} <= set(named(calls))
    assert {status_of(call) for call in calls} == {"pass"}
    written = next(call for call in calls if call.operator == "Tensor.mul_")
    assert status_of(replace(written, writes={})) == "error"


def test_a_tie_may_send_the_gradient_either_way():
    x = torch.ones(4, 6, requires_grad=True)
    _, backward = through(lambda x: x.max(1).values, x)
    assert status_of(changed(backward, lambda gradient: gradient.flip(1))) == "pass"
    assert status_of(changed(backward, lambda gradient: gradient * 2)) == "error"


def test_only_the_first_pass_through_a_graph_goes_as_a_whole():
    x = weights(8)

    def second_derivative():
        (slope,) = torch.autograd.grad(x.tanh(), x, x.detach(), create_graph=True)
        slope.backward(x.detach())

    calls = record_apis(second_derivative)
    assert named(calls) == [("Tensor.tanh", "forward"), ("Tensor.tanh", "backward")]
    assert len(calls) > 4 and {status_of(call) for call in calls} == {"pass"}


def test_what_cannot_go_as_a_whole_goes_as_kernels(monkeypatch):
    x = weights(2, 2, 8, 8)
    for function in (
        functional.dropout,
        lambda x: functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
    ):
        calls = through(function, x)
        assert named(calls) == [] and {status_of(call) for call in calls} == {"pass"}
    monkeypatch.setattr(api_capture, "_MOST_HELD_BYTES", 100)
    operators = [call.operator for call in through(functional.silu, weights(64))]
    assert operators == ["Functional.silu", "aten.silu_backward.default"]


def test_a_graph_that_is_dropped_is_freed_at_once():
    x, left = weights(8), []
    gc.disable()
    try:
        record_apis(lambda: left.append(weakref.ref((x.sin()).untyped_storage())))
        record_apis(lambda: left.append(weakref.ref((kept := x.sin(), kept.exp())[0])))
    finally:
        gc.enable()
    assert [reference() for reference in left] == [None, None]


@pytest.mark.parametrize(
    "name",
    [
        "Torch.load", "Torch.save", "Torch.from_file", "Torch.manual_seed", "Torch.compile",
        "Torch.set_default_dtype", "Torch.hub", "Torch.linalg.__loader__", "Tensor.__setstate__",
        "Tensor.share_memory_", "Tensor.set_", "Tensor.backward", "Tensor.new_empty",
        "Functional.importlib", "Functional.torch", "Functional.handle_torch_function",
        "Functional.Tensor", "VF.load", "Tensor.linalg.norm",
    ],
)  # fmt: skip
def test_only_computing_functions_can_be_named(name):
    assert torch_apis.resolve(name) is None
    (row,) = rows_of(Call(name, args=("weights.pt",)))
    assert row.message == "it is not an API that the server replays"


def under_lossy_hooks(x):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.bfloat16, lambda t: t.float()):
        return x.sin()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x - x.detach()).exp() * (x * x.detach()),
        lambda x: ((z := torch.complex(x, x.flip(0))) * z.conj()).real,
        lambda x: torch.nn.LSTM(8, 8, 2, dropout=0.5)(x)[0],
        under_lossy_hooks,
    ],
)
def test_unusual_graphs_raise_no_alarm(function):
    assert {status_of(call) for call in through(function, weights(8, 8))} == {"pass"}


def test_gradients_that_cannot_be_read_leave_the_check_on():
    x = weights(4, 4)
    for job in (
        lambda: torch.autograd.functional.jacobian(torch.tanh, x, vectorize=True),
        lambda: functional.embedding(torch.tensor([1]), x * 2, sparse=True).sum().backward(),
    ):
        assert "error" not in {status_of(call) for call in record_apis(job)}
