import inspect
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from probe_agent.pytorch.online.capture import Capture


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(4, 4)

    def forward(self, x):
        return functional.silu(self.up(x)) * x


class Model(nn.Module):
    def __init__(self, call=lambda layer, x: layer(x)):
        super().__init__()
        self.layers = nn.ModuleList([Mlp(), Mlp()])
        self.call = call

    def forward(self, x):
        for layer in self.layers:
            x = self.call(layer, x)
        return x.sum()


SILU_LINE = f"test_labels.py:{inspect.getsourcelines(Mlp.forward)[1] + 1}"


def rows(agent, operator):
    found = [row for row in agent.results.details() if row["Operator"] == operator]
    return [(row["API Name"], row["Module"], row["Source"]) for row in found]


@pytest.mark.parametrize("entry", ["__call__", "forward"])
def test_backward_belongs_to_the_forward_call(checked, entry):
    model, x = Model(), torch.randn(3, 4)
    with checked() as agent:
        getattr(model, entry)(x).backward()
    assert rows(agent, "aten.silu_backward.default") == [
        ("Functional.silu.1.backward.output.0", "layers.1", SILU_LINE),
        ("Functional.silu.0.backward.output.0", "layers.0", SILU_LINE),
    ]
    names = [row["API Name"] for row in agent.results.details()]
    assert len(set(names)) == len(names)
    assert {f"Functional.linear.1.backward.output.{i}" for i in range(3)} <= set(names)
    (result,) = (r for r in agent.results.results() if r["API name"] == "Functional.linear.1")
    assert list(result.values())[1:6] == ["pass", "pass", " ", "0", "layers.1.up"]


@pytest.mark.parametrize("default_device", [False, True])
@pytest.mark.parametrize(("reentrant", "numbers"), [(False, [1, 0]), (True, [2, 3])])
def test_checkpointing(checked, reentrant, numbers, default_device):
    model = Model(partial(checkpoint, use_reentrant=reentrant))
    x = torch.randn(3, 4, requires_grad=True)
    with checked() as agent, torch.device("cpu") if default_device else torch.enable_grad():
        model(x).backward()
    assert rows(agent, "aten.silu.default") == [
        (f"Functional.silu.{n}.forward.output.0", f"layers.{layer}", SILU_LINE)
        for n, layer in enumerate([0, 1, 1, 0])
    ]
    assert rows(agent, "aten.silu_backward.default") == [
        (f"Functional.silu.{n}.backward.output.0", f"layers.{layer}", SILU_LINE)
        for n, layer in zip(numbers, [1, 0], strict=True)
    ]


def test_a_custom_functions_backward_has_its_forwards_place(checked):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(context, grad):
            return grad * context.saved_tensors[0].cos()

    class Wave(nn.Module):
        def forward(self, x):
            return Sine.apply(x)

    model, x = nn.Sequential(nn.Identity(), Wave()), torch.randn(3, requires_grad=True)
    with checked() as agent:
        model(x).sum().backward()
    assert [row[:2] for row in rows(agent, "aten.cos.default")] == [
        ("Aten.cos.0.backward.output.0", "1")
    ]


def test_hooks_that_go_in_inside_a_module_know_which_it_is(checked):
    model, x = Model(), torch.randn(3, 4)
    with checked() as agent:
        capture = Capture.running()
        model(x)
        capture.pause()
        model.layers[1].register_forward_pre_hook(lambda *_: capture.resume())
        model(x).backward()
    assert rows(agent, "aten.silu.default")[-1][1:] == ("layers.1", SILU_LINE)
    assert rows(agent, "aten.silu_backward.default")[0][1:] == ("layers.1", SILU_LINE)


def test_names_are_msprobes(checked):
    x = torch.rand(2, 2)
    with checked() as agent:
        y = x + x
        y += x.add(x)
        y = torch.cat([x @ x, -x, x**2, x / 2, 2 - x])
        y = torch.linalg.norm(functional.conv1d(x[None], x[..., None]))
        torch.ops.aten.mm(x, x)
    assert [row["API name"] for row in agent.results.results()] == [
        "Tensor.__add__.0", "Tensor.add.0", "Tensor.__iadd__.0", "Tensor.__matmul__.0",
        "Tensor.__neg__.0", "Tensor.__pow__.0", "Tensor.__truediv__.0", "Tensor.__rsub__.0",
        "Torch.cat.0", "Functional.conv1d.0", "Torch.linalg.norm.0", "Aten.mm.0",
    ]  # fmt: skip


def test_a_modules_name_stays_text(checked):
    model, x = nn.Sequential(), torch.ones(1)
    model.add_module('=1+1,"\n', nn.Tanh())
    with checked() as agent:
        model(x)
    assert [row["Module"] for row in agent.results.results()] == ["'=1+1,\"\\n"]
