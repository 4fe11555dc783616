"""The kernels inside a library's operator that is written in Python are checked."""

import pytest
import torch
from torch.nn import functional

from probe_agent.pytorch import fallback

library = torch.library.Library("entered", "DEF")
library.define("plain(Tensor x, Tensor weight) -> Tensor")
library.impl("plain", functional.linear, "CPU")
library.define("composite(Tensor x, Tensor weight) -> Tensor")
library.impl("composite", functional.linear, "CompositeImplicitAutograd")
library.define("nested(Tensor x, Tensor weight) -> Tensor")
library.impl("nested", torch.ops.entered.plain, "CompositeExplicitAutograd")


@torch.library.custom_op("entered::custom", mutates_args=())
def custom(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return functional.linear(x, weight)


custom.register_autograd(lambda context, gradient: (gradient * 2, None))
NAMES = ["plain", "composite", "nested", "custom"]
X = torch.rand(4, 4)


@pytest.fixture
def wrong_products():
    spoiled = torch.library.Library("aten", "IMPL")
    spoiled.impl("mm", lambda a, b: torch.mm(a, b, out=a.new_empty(0)) * 1.1, "CPU")
    yield
    spoiled._destroy()


@pytest.mark.filterwarnings("ignore:Warning only once")
def test_the_product_inside_is_blamed(checked, wrong_products):
    with checked() as agent:
        for mode in (torch.inference_mode, torch.no_grad):
            with mode():
                for name in NAMES:
                    getattr(torch.ops.entered, name)(X, X)
    assert [(f["operator"], f["count"]) for f in agent.findings] == [("aten.mm.default", 8)]


@pytest.mark.filterwarnings("ignore:.*autograd kernel was not registered")
@pytest.mark.parametrize("name", NAMES)
def test_values_gradients_and_autocast_are_the_jobs_own(checked, name):
    def run():
        x = X.clone().requires_grad_()
        with torch.autocast("cpu", torch.bfloat16):
            out = getattr(torch.ops.entered, name)(x, X)
        out.sum().backward()
        return out, x.grad

    expected = run()
    with checked() as agent:
        actual = run()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert agent.results.steps_of("aten.mm.default") and not agent.findings


@pytest.mark.filterwarnings("ignore:Warning only once")
@pytest.mark.parametrize("coverage", ["all", "off"])
def test_a_fallback_holds_inside(checked, coverage):
    library = torch.library.Library("aten", "IMPL")
    library.impl(
        "mm", lambda a, b: torch.mm(a, b, out=a.new_empty(0)) * (1 + (a.itemsize < 8)), "CPU"
    )
    try:
        with checked(coverage), fallback.replacing(["aten.mm"]), torch.inference_mode():
            results = [getattr(torch.ops.entered, name)(X, X) for name in NAMES]
    finally:
        library._destroy()
    torch.testing.assert_close(results, [X @ X.T] * len(NAMES))


def test_a_transform_inside_or_around_it_works(checked):
    library.define("mapped(Tensor x) -> Tensor")
    library.impl("mapped", torch.func.vmap(lambda row: row.t().contiguous().sin()), "CPU")
    x = torch.rand(2, 3, 4)
    expected = torch.ops.entered.mapped(x), torch.func.vmap(custom, (0, None))(x, X)
    with checked() as agent:
        actual = torch.ops.entered.mapped(x), torch.func.vmap(custom, (0, None))(x, X)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert agent.complete and agent.results.steps_of("aten.sin.default")


def test_casts_and_copies_that_pass_for_views_are_checked_in_inference_mode(checked):
    with checked() as agent, torch.inference_mode():
        X.to(torch.bfloat16), X.t().contiguous(), X.t().reshape(-1), X.reshape(-1), X.to(X)
    operators = [row["Operator"] for row in agent.results.details()]
    assert operators == ["aten._to_copy.default", "aten.clone.default", "aten.clone.default"]
