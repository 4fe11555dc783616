"""Kernels that differ from the CPU's, or inputs that are hard, must pass. One worst case warns."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from tests.support.recorder import record, rows_of
from tests.support.second_device import second_device

aten = torch.ops.aten
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
N = 1 << 20
TERMS = {
    "mixed": lambda n: torch.randn(n),
    "positive": lambda n: torch.rand(n),
    "equal": lambda n: torch.full((n,), 0.1),
    "sorted": lambda n: torch.randn(n).sort().values,
    "one large": lambda n: torch.cat([torch.ones(1), torch.full((n - 1,), 4e-8)]),
}


def one_by_one(terms):
    return torch.tensor(np.cumsum(terms.numpy(), dtype=np.float32)[-1])


@pytest.mark.parametrize("length", [50, 4096, N])
@pytest.mark.parametrize("terms", TERMS)
def test_a_sum_in_any_order(verdict, terms, length):
    x = TERMS[terms](length)
    lanes = lambda x: sum(map(one_by_one, x[: length // 2 * 2].view(-1, 2).t()))  # noqa: E731
    for kernel in (one_by_one, lambda x: one_by_one(x.flip(0)), lanes):
        assert verdict(aten.sum.default, x, kernel=kernel).status == "pass"
    assert verdict(torch.linalg.vector_norm, x).status == "pass"


@pytest.mark.parametrize("terms", TERMS)
def test_a_long_product_term_by_term(terms):
    left, right = torch.stack([TERMS[terms](4096) for _ in range(8)]), torch.ones(4096, 8)
    (call,) = record(lambda: left @ right, second_device)
    # Sorted terms added one by one are the least favourable order, which is what a warning means.
    assert rows_of(call)[0].status == ("warning" if terms == "sorted" else "pass")


FUNCTIONS = [
    lambda x: x.softmax(-1),
    lambda x: x.log_softmax(-1),
    lambda x: functional.layer_norm(x, x.shape[-1:]),
    lambda x: functional.gelu(x),
    lambda x: functional.silu(x),
    lambda x: functional.softplus(x),
    lambda x: x.tanh() * x.sigmoid(),
    lambda x: x.lerp(x.flip(0), 0.9),
    lambda x: x.add(x.flip(0), alpha=-0.3),
    lambda x: x.var(-1),
    lambda x: x @ x.t(),
    lambda x: x.cumsum(-1),
]


@given(
    function=st.sampled_from(FUNCTIONS),
    dtype=st.sampled_from(DTYPES),
    scale=st.sampled_from([1e-6, 1e-2, 1, 30]),
    shift=st.sampled_from([0, 5]),
    seed=st.integers(0, 1000),
)
def test_another_formula_on_any_input(function, dtype, scale, shift, seed):
    torch.manual_seed(seed)
    x = ((torch.randn(24, 40) + shift) * scale).to(dtype).requires_grad_()

    def forward_and_backward():
        result = function(x)
        result.backward(torch.randn_like(result))

    rows = [row for call in record(forward_and_backward, second_device) for row in rows_of(call)]
    assert [row.message for row in rows if row.status != "pass"] == []


def test_ties_may_break_either_way(verdict):
    x = torch.randint(3, (6, 20)).float()

    def from_the_end(x, k):
        values, indices = x.flip(-1).topk(k)
        return values, 19 - indices

    assert verdict(aten.topk.default, x, 9, kernel=from_the_end).status == "pass"
    last = lambda x, dim: 19 - x.flip(dim).argmax(dim)  # noqa: E731
    assert verdict(aten.argmax.default, x, 1, kernel=last).status == "pass"


def test_a_repeated_index_may_keep_either_value(verdict):
    arguments = torch.zeros(3), [torch.tensor([1, 1, 2])], torch.tensor([4.0, 5.0, 6.0])
    assert (
        verdict(aten.index_put, *arguments, kernel=lambda *a: torch.tensor([0.0, 4, 6])).status
        == "pass"
    )
    assert (
        verdict(aten.index_put, *arguments, kernel=lambda *a: torch.tensor([0.0, 4, 5])).status
        == "error"
    )


def test_singular_vectors_may_change_sign(verdict):
    def flipped(x, *flags):
        left, values, right = torch.linalg.svd(x)
        return -left, values, -right

    assert verdict(aten._linalg_svd.default, torch.randn(5, 5), kernel=flipped).status == "pass"


def test_a_scalar_may_be_rounded_before_a_comparison(verdict):
    assert verdict(torch.eq, torch.tensor([0.1]), 0.1).status == "pass"


@pytest.mark.parametrize("dtype", DTYPES)
def test_masks_and_overflow(verdict, dtype):
    x = torch.randn(2, 2, 8, 8).to(dtype)
    for hidden in (-torch.inf, torch.finfo(dtype).min):
        mask = torch.full((8, 8), hidden, dtype=dtype).triu()
        assert verdict(functional.scaled_dot_product_attention, x, x, x, mask).status == "pass"
        assert verdict(lambda m=mask: (x + m).softmax(-1)).status == "pass"
    assert verdict(lambda: (x * 60).exp() - (x * 50).exp()).status == "pass"


def test_an_overflow_on_the_way_is_a_warning(verdict):
    assert verdict(torch.linalg.vector_norm, torch.full((4,), 1e30)).status == "warning"


def test_shortened_float32_is_allowed_only_where_it_is_switched_on(verdict):
    def tf32(a, b):
        a, b = ((t.view(torch.int32) & -8192).view(torch.float32) for t in (a, b))
        return a @ b

    a, b = torch.randn(64, 512), torch.randn(512, 64)
    assert (
        verdict(aten.mm.default, a, b, kernel=tf32, flags={"matmul_fp32": "tf32"}).status == "pass"
    )
    assert (
        verdict(aten.mm.default, a, b, kernel=tf32, flags={"conv_fp32": "hf32"}).status == "error"
    )


@pytest.mark.parametrize("kind", ["foreach", "fused"])
@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        ("Adam", {"amsgrad": True, "weight_decay": 0.1, "maximize": True}),
        ("AdamW", {"lr": torch.tensor(1e-3)}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        ("SGD", {}),
        ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1}),
    ],
)
def test_optimizers(verdict, kind, optimizer, options):
    if kind == "foreach":
        options = {key: value for key, value in options.items() if key != "lr"}
    weights = [torch.nn.Parameter(torch.randn(size) / 100) for size in (300, 7, 1)]
    stepper = getattr(torch.optim, optimizer)(weights, **options, **{kind: True})
    for _ in range(3):
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        assert verdict(stepper.step).status == "pass"


@pytest.mark.parametrize("step", [1, 2, 3, 5, 40, 1000])
@pytest.mark.parametrize(("factor", "status"), [(1, "pass"), (1.002, "error")])
def test_adam_with_its_bias_corrected_in_float32(verdict, step, factor, status):
    """Weights near 0 are mostly their update, whose `1 - beta2**step` has lost three digits."""

    def kernel(weights, grads, means, squares, _, steps, **options):
        rate, beta1, beta2 = (torch.tensor(options[key]) for key in ("lr", "beta1", "beta2"))
        means[0].lerp_(grads[0], 1 - beta1)
        squares[0].mul_(beta2).add_(grads[0].square() * (1 - beta2))
        spread = (squares[0] / (1 - beta2 ** steps[0])).sqrt() + options["eps"]
        weights[0].sub_(means[0] / spread * (factor * rate / (1 - beta1 ** steps[0])))

    grad, earlier = torch.randn(2, 20_000)
    state = [earlier * (1 - 0.9 ** (step - 1))], [earlier.square() * (1 - 0.999 ** (step - 1))]
    arguments = [torch.randn(20_000) / 1e5], [grad], *state, [], [torch.tensor(float(step))]
    options = {"lr": 5e-5, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.0, "eps": 1e-8}
    options |= {"amsgrad": False, "maximize": False}
    found = verdict(aten._fused_adamw_.default, *arguments, kernel=kernel, **options)
    assert found.status == status


def test_results_that_are_nearly_all_exact_do_not_look_truncated(verdict):
    x, y = torch.randn(16_000).half(), torch.zeros(16_000).half()
    y[:200] = torch.randn(200)
    assert verdict(torch.add, x, y).status == "pass"


def test_a_grouped_product_with_rows_to_spare(verdict):
    x, weights = torch.randn(24, 16, requires_grad=True), torch.randn(3, 16, 8, requires_grad=True)
    ends, grad = torch.tensor([4, 4, 20], dtype=torch.int32), torch.randn(24, 8)
    found = verdict(lambda: torch._grouped_mm(x, weights, ends).backward(grad))
    assert (found.status, found.message.strip()) == ("pass", "")


def left_padded_attention(hidden, dtype):
    mask = torch.zeros(16, 16).masked_fill(torch.ones(16, 16).triu(1) > 0, hidden)
    mask[:, :4] = hidden
    q, k, v, grad = torch.randn(4, 2, 2, 16, 8).to(dtype)
    out, sums = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=mask.to(dtype))
    return (grad, q, k, v, out, sums, 0.0, False), {"attn_mask": mask.to(dtype)}


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("hidden", [-1e9, torch.finfo(torch.bfloat16).min])
def test_left_padding_neither_alarms_nor_blinds(verdict, hidden, dtype):
    forward = aten._scaled_dot_product_flash_attention_for_cpu.default
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    args, mask = left_padded_attention(hidden, dtype)
    assert verdict(backward, *args, **mask).status == "SKIP"
    args[0][:, :, :4] = 0
    for operator, inputs in ((forward, args[1:4]), (backward, args)):
        assert verdict(operator, *inputs, **mask).status == "pass"
        kernel = lambda *a, op=operator, **k: [t * 1.2 for t in op(*a, **k)]  # noqa: E731
        assert {row.status for row in verdict(operator, *inputs, kernel=kernel, **mask).rows} == {
            "error"
        }


def test_an_embedding_gradient_that_is_scaled_by_frequency(verdict):
    grad, indices = torch.randn(200, 16).bfloat16(), torch.arange(200) % 20
    found = verdict(aten.embedding_dense_backward.default, grad, indices, 20, -1, True)
    assert found.status == "pass"


def test_a_factor_that_rounds_to_one_is_no_truncation(verdict):
    x = torch.randn(4096).bfloat16()
    assert verdict(aten.mul.Tensor, x, 1.003, kernel=lambda x, _: x.clone()).status == "pass"


def test_saturation_gives_zero_for_a_nan(verdict):
    x, kernel = torch.tensor([4.0, -1.0]), lambda x: x.sqrt().nan_to_num()
    for flags, status in (({"saturation": "true"}, "pass"), ({}, "error")):
        assert verdict(aten.sqrt.default, x, kernel=kernel, flags=flags).status == status


def test_float16_factors_may_be_subnormal(verdict):
    a, b = torch.randn(32, 64) * 1e-7, torch.randn(64, 32)
    kernel = lambda a, b: a.half().float() @ b.half().float()  # noqa: E731
    for kind, status in (("fp16", "pass"), ("hf32", "error")):
        flags = {"matmul_fp32": kind}
        assert verdict(aten.mm.default, a, b, kernel=kernel, flags=flags).status == status


def test_the_composites_that_an_npu_shows_whole(verdict):
    x, attention = torch.randn(1, 2, 8, 8), aten.scaled_dot_product_attention.default
    with torch.inference_mode():
        assert verdict(attention, x, x, x, is_causal=True).status == "pass"
        assert verdict(attention, x, x, x, kernel=lambda x, *_: x.clone()).status == "error"
        assert verdict(aten.dropout.default, x, 0.5, False).status == "pass"


def test_attention_may_pass_on_a_nan_from_a_masked_key(verdict):
    query, key, value = torch.randn(3, 1, 1, 16, 16)
    mask = torch.zeros(16, 16).index_fill(1, torch.tensor([0]), -torch.inf)
    attend = aten._scaled_dot_product_flash_attention_for_cpu.default
    key[..., 0, :] = torch.nan
    assert attend(query, key, value, attn_mask=mask)[0].isnan().any()
    assert verdict(attend, query, key, value, attn_mask=mask).status == "pass"
    spoilt = lambda *a, **k: tuple(t * torch.nan for t in attend(*a, **k))  # noqa: E731
    key[..., 0, :] = 0
    assert verdict(attend, query, key, value, attn_mask=mask, kernel=spoilt).status == "error"
