import functools

import pytest
import torch
from torch.nn import functional

from probe_agent.pytorch.hooks import api_names
from probe_proto import torch_apis


def test_no_operator_goes_under_the_name_of_an_alias():
    for name in dir(torch._C._VariableFunctions):
        if not name.startswith("_") and callable(function := vars(torch).get(name)):
            given = api_names.api_name(function, None).rpartition(".")[2]
            assert given.lstrip("_") == function.__name__.lstrip("_"), name


def test_the_name_that_earlier_releases_gave_mm_is_replayed():
    assert torch_apis.resolve("Torch.spmm") is torch.mm


@pytest.mark.parametrize("unit", ["kernel", "api"])
def test_a_replaced_api_runs_once_and_keeps_its_name(checked, monkeypatch, unit):
    calls = []

    def replace(owner, name, wraps=False):
        original = getattr(owner, name)

        def wrapper(*args, **kwargs):
            calls.append(name)
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, functools.wraps(original)(wrapper) if wraps else wrapper)

    def job():
        calls.clear()
        functional.linear(x, x), functional.softmax(x, -1), functional.silu(x)
        functional.max_pool2d(x[None], 2), torch.mm(x, x), torch.linalg.vector_norm(x)
        x.add(x), x + x, x.norm()
        return list(calls)

    x = torch.rand(4, 4)
    for name in ("linear", "softmax", "max_pool2d"):
        replace(functional, name)
    replace(functional, "silu", wraps=True)
    replace(torch, "mm"), replace(torch.linalg, "vector_norm")
    replace(torch.Tensor, "add"), replace(torch.Tensor, "norm")
    api_names._public_functions.cache_clear()
    api_names._name.cache_clear()
    alone = job()
    with checked(unit=unit) as agent:
        assert job() == alone
    monkeypatch.undo()
    api_names._public_functions.cache_clear()
    expected = [
        "Functional.linear", "Functional.softmax", "Functional.silu", "Functional.max_pool2d",
        "Torch.mm", "Torch.linalg.vector_norm", "Tensor.add", "Tensor.__add__", "Tensor.norm",
    ]  # fmt: skip
    assert [row["API name"] for row in agent.results.results()] == [f"{n}.0" for n in expected]
    assert agent.complete and not agent.findings
    if unit == "api":
        twice = [name for name in expected for _ in range(1 if name == "Tensor.__add__" else 2)]
        assert [row["Operator"] for row in agent.results.details()] == twice
