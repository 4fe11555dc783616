"""Gradients against finite differences, from the real capture to the verdict."""

import subprocess
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.nn import functional

from probe_server.verdict.finite_differences import Function, find_witness
from tests.support.recorder import record_apis, record_gradient_checks, rows_of, status_of
from tests.support.wire import deliver, ending, framed

ROOT = Path(__file__).parents[3]


def leaf(*shape, dtype=torch.float32, scale=1.0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)), dtype=dtype)
    return (values * scale).requires_grad_()


def differentiate(function, *inputs):
    def run():
        output = function(*inputs)
        output.backward(torch.randn(output.shape, dtype=output.dtype))

    torch.manual_seed(0)
    return run


def checks(function, *inputs):
    return record_gradient_checks(differentiate(function, *inputs))


def of_sine(calls):
    return next(call for call in calls if call.operator == "Torch.sin" and call.site.backward)


class WrongSlope(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return torch.where(context.saved_tensors[0] > 1, gradient * 0.8, gradient)


@contextmanager
def wrong_derivative(name):
    """Make PyTorch's formula wrong for inputs above 1, in every dtype."""
    honest, library = (
        torch.library.get_kernel(name, "AutogradCPU"),
        torch.library.Library("aten", "IMPL"),
    )

    def kernel(keys, first, *args, **kwargs):
        return honest.call_boxed(keys, WrongSlope.apply(first), *args, **kwargs)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl(name, kernel, "AutogradCPU", with_keyset=True)
    try:
        yield
    finally:
        library._destroy()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("unit", [record_gradient_checks, record_apis])
def test_a_formula_that_the_server_shares_is_refuted(unit, dtype):
    run = differentiate(torch.sin, leaf(16, 16, dtype=dtype))
    assert status_of(of_sine(unit(run))) == "pass"
    with wrong_derivative("aten::sin"):
        (row,) = rows_of(of_sine(unit(run)))
    assert row.status == "error" and not row.may_be_a_kernels
    assert "not the derivative of its forward" in row.message


def test_a_wrong_formula_is_not_put_down_to_a_device(shared_server):
    with wrong_derivative("aten::sin"):
        call = of_sine(checks(torch.sin, leaf(16, 16)))
    deliver(shared_server, framed(call) + ending(1), job="formula")
    (finding,) = shared_server.job("formula").summary["findings"]
    assert finding["blame"] == "kernel" and "blame the formula" in finding["blame_message"]


def test_a_formula_that_only_the_job_has_may_be_a_kernels_fault():
    with wrong_derivative("aten::sin"):
        (call,) = checks(torch.sin, leaf(16, 16))
    (row,) = rows_of(call)
    assert row.status == "error" and row.may_be_a_kernels


@pytest.mark.parametrize("unit", [record_gradient_checks, record_apis])
def test_a_formula_that_only_the_server_has_wrong_is_no_error(unit):
    call = of_sine(unit(differentiate(torch.sin, leaf(16, 16))))
    with wrong_derivative("aten::sin"):
        assert status_of(call) == "SKIP"


def test_a_wrong_slope_is_found_among_kinks():
    x = leaf(32, 32).detach().round().mul(1.5).requires_grad_()
    with wrong_derivative("aten::relu"):
        assert status_of(checks(torch.relu, x)[0]) == "error"


GATES = [leaf(96, 32, scale=0.2)] * 2
ROWS = torch.tensor([0, 0, 0, 3, 3, 5, 1])
LOWEST = torch.finfo(torch.float32).min


def attention(x, hidden=0.0):
    """The first query sees no key, if `hidden` is a mask's value."""
    query, key, value = x[None, None], x.roll(1, 0)[None, None], x.roll(2, 1)[None, None]
    mask = torch.full((32, 32), hidden).triu()
    return functional.scaled_dot_product_attention(query, key, value, mask)


HONEST = {
    "a hidden row": lambda x: attention(x, LOWEST),
    "a row that float32 hides": lambda x: attention(x, -1e9),
    "a hidden row's sum": lambda x: torch.logsumexp(x + torch.full((32, 32), -1e9).triu(), -1),
    "large scores": lambda x: attention(x * 12),
    "outputs that are a mask's": lambda x: torch.log_softmax(x.masked_fill(x < -1, LOWEST), -1),
    "outputs that are large": lambda x: torch.log_softmax(x.masked_fill(x < -1, -1e15), -1),
    "autocast inside a call": torch.autocast("cpu")(lambda x: torch.gru_cell(x, x, *GATES)),
    "a finer autocast": torch.autocast("cpu", torch.float16)(lambda x: x.bfloat16().tanh()),
    "kinks": lambda x: functional.relu(x.round()),
    "kinks at the limits": lambda x: torch.clamp(x.round(), -1, 1),
    "ties": lambda x: torch.amax(x.round(), 1),
    "ties in windows": lambda x: functional.max_pool2d(x.round()[None], 2),
    "ties between inputs": lambda x: torch.maximum(x.round(), x.floor()),
    "ties in an order": lambda x: torch.sort(x.round()).values,
    "ties around a median": lambda x: torch.median(x.round(), 1).values,
    "a change that rounding swallows": lambda x: torch.special.ndtr(x * 0 - 9),
    "the edge of a domain": lambda x: torch.sqrt(x.round().abs()),
    "a norm of zeros": lambda x: torch.linalg.vector_norm(x * 0),
    "masks": lambda x: torch.softmax(x.masked_fill(x < -1, -torch.inf), -1),
    "dropout": lambda x: functional.dropout(x, 0.5),
    "straight through": lambda x: x + (x.round() - x).detach(),
    "fake quantising": lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -8, 7),
    "a cast": lambda x: x.half(),
    "by frequency": lambda x: functional.embedding(ROWS, x, scale_grad_by_freq=True),
    "padding": lambda x: functional.embedding(ROWS, x, padding_idx=3),
    "renormalising": lambda x: functional.embedding(ROWS, x * 1, max_norm=1.0),
    "repeated writes": lambda x: torch.zeros(8, 32).index_copy(0, ROWS, x[:7]),
    "complex": lambda x: torch.fft.rfft(x).conj().exp().abs(),
}


@pytest.mark.parametrize("name", HONEST)
def test_kinks_ties_randomness_and_surrogates_are_no_error(name):
    statuses = [status_of(call) for call in checks(HONEST[name], leaf(32, 32))]
    assert set(statuses) <= {"pass", "SKIP"}
    assert statuses or name == "dropout"
    if name.startswith(("kinks", "ties", "by ", "padding", "masks", "complex")):
        assert set(statuses) == {"pass"}


def test_a_write_through_data_is_no_error():
    def rounded_on_the_way(x):
        y = torch.tanh(x)
        y.data.round_()
        return y

    ((row,),) = map(rows_of, checks(rounded_on_the_way, leaf(8, 8)))
    assert row.status == "SKIP" and ".data" in row.message


def test_a_gradient_that_is_a_wrapper_is_left_alone():
    def awaited(x):
        y = torch.sin(x)
        y.register_hook(AsyncCollectiveTensor)
        return y

    assert not checks(awaited, leaf(8, 8))


def test_two_aliases_of_which_one_gets_a_gradient_are_not_sent():
    x = leaf(8)
    assert not record_gradient_checks(
        lambda: torch.autograd.grad(x * x.detach().requires_grad_(), x, x)
    )


COMPILED_AUTOGRAD = """
import torch
from torch._dynamo import compiled_autograd, utils
from tests.support.recorder import record_gradient_checks

def train():
    for _ in range(5):
        x = torch.ones(4, requires_grad=True)
        loss = x.sin().sum()
        with compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
            loss.backward()
        assert torch.equal(x.grad, torch.ones(4).cos())

assert not record_gradient_checks(train)
assert utils.counters["compiled_autograd"]["captures"] == 2
"""


def test_compiled_autograd_has_no_graph_break_and_compiles_only_once_more():
    subprocess.run([sys.executable, "-c", COMPILED_AUTOGRAD], check=True, cwd=ROOT, timeout=600)


def test_attention_with_too_many_scores_is_not_sent():
    x = leaf(1, 1, 4096, 2)
    assert not checks(functional.scaled_dot_product_attention, x, x, x)


def test_an_overflow_inside_the_forward_is_named():
    (row,) = rows_of(checks(torch.linalg.vector_norm, leaf(64, scale=1e20))[0])
    assert row.status == "error" and "overflows inside" in row.message
    assert not row.may_be_a_kernels


def test_each_kind_of_call_is_taken_ever_more_seldom():
    x = leaf(4)
    assert len(record_gradient_checks(lambda: [x.sin().backward(x) for _ in range(20)])) == 3


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(1, 300), st.integers(0, 299), st.floats(1.05, 3), st.integers(-6, 6))
def test_the_witness_is_the_element_that_is_wrong(size, place, factor, exponent):
    x = (torch.arange(size, dtype=torch.float64) % 7 + 1) * 10.0**exponent

    def wrong(x):
        return 2 * x * torch.where(torch.arange(size) == place % size, factor, 1.0)

    function = Function(lambda x: [x * x], [torch.ones_like(x)], wrong)
    assert find_witness(function, x, 2 * x) is None
    witness = find_witness(function, x, wrong(x))
    assert witness.position == place % size
    assert witness.derivative == pytest.approx(2 * float(x[witness.position]))
