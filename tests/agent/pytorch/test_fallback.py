import pytest
import torch
from torch.nn import functional

from probe_agent import UsageError
from probe_agent.cli import operator_names
from probe_agent.pytorch import fallback

aten = torch.ops.aten


@pytest.fixture
def spoil():
    """Return a function that replaces a CPU kernel for the length of the test."""
    library = torch.library.Library("aten", "IMPL")
    yield lambda name, kernel: library.impl(name, kernel, "CPU")
    library._destroy()


@pytest.mark.filterwarnings("ignore:Warning only once")
def test_a_faulty_kernel_is_gone_round(spoil, capfd):
    x, a, b = torch.rand(3, 40) + 1
    expected = x + a / b * 0.1
    spoil("addcdiv_", lambda x, a, b, value=1: x)
    with fallback.replacing(["aten.addcdiv_", "aten.tan"]):
        assert x.addcdiv_(a, b, value=0.1) is x
    torch.testing.assert_close(x, expected)
    said = capfd.readouterr().err
    assert "runs aten.addcdiv_.default on the CPU in float64" in said
    assert "aten.tan changed nothing" in said


def everything(x, weight):
    mean, variance = torch.zeros(6), torch.ones(6)
    normal = functional.batch_norm(x.float(), mean, variance, training=True)
    values, indices = (x.t() * 2).max(0)
    out = torch.mm(x.detach(), weight, out=x.new_empty(0))
    torch._foreach_mul_([out], 2)
    (normal.square().sum() + values.sum()).backward()
    return [normal, mean, values, indices, x.t().exp(), out, x.nonzero(), x.grad]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_results_keep_their_dtypes_and_strides(dtype):
    names = "native_batch_norm native_batch_norm_backward mul max mm _foreach_mul_ exp nonzero sum"
    torch.manual_seed(0)
    x, weight = torch.randn(8, 6).to(dtype), torch.randn(6, 4).to(dtype)
    expected = everything(x.clone().requires_grad_(), weight)
    with fallback.replacing(operator_names.parse(names, "fallback")):
        actual = everything(x.clone().requires_grad_(), weight)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=2e-2)
    assert [t.stride() for t in actual[:6]] == [t.stride() for t in expected[:6]]


def test_the_jobs_own_mistake_is_raised_as_usual():
    with fallback.replacing(["aten.mm"]), pytest.raises(RuntimeError, match="cannot be multiplied"):
        torch.ones(2, 3) @ torch.ones(2, 3)


def test_names_as_people_type_them():
    typed = ["addcdiv_, aten::mm", "torch.ops.aten.silu.default", "npu_swiglu"]
    assert operator_names.parse(typed, "--fallback") == (
        "aten.addcdiv_", "aten.mm", "aten.silu.default", "npu.npu_swiglu",
    )  # fmt: skip
    with pytest.raises(UsageError, match="name a kernel"):
        operator_names.parse("Functional.linear", "--fallback")
    with pytest.raises(UsageError, match=r"no kernel aten\.adcdiv_.*aten\.addcdiv_"):
        operator_names.require_known_elsewhere(["aten.adcdiv_"], "--fallback")


def test_what_backward_and_aliases_depend_on():
    def run():
        torch.manual_seed(0)
        x, weight = torch.randn(2, 2, 8, 8, requires_grad=True), torch.ones(4)
        functional.scaled_dot_product_attention(x, x, x).square().sum().backward()
        torch.nn.LayerNorm(8).bfloat16()(x.bfloat16()).sum().backward()
        odd = torch.tensor([torch.inf, 0.1])
        return x.grad, weight.add_(weight, alpha=-0.1), odd.nan_to_num(), odd == 0.1

    names = "_scaled_dot_product_flash_attention_for_cpu native_layer_norm add_ nan_to_num eq"
    with fallback.replacing(operator_names.parse(names, "fallback")):
        actual = run()
    torch.testing.assert_close(actual, run(), atol=0.02, rtol=0.02)


def test_it_holds_in_inference_mode(capfd):
    x = torch.ones(2, 2)
    with fallback.replacing(["aten.addmm"]), torch.inference_mode():
        assert functional.linear(x, x, x[0]).tolist() == [[3, 3]] * 2
    assert "runs aten.addmm.default" in capfd.readouterr().err
