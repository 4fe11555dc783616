"""Each kind of fault is an error, with a message that locates it."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from tests.support import models, planted_faults
from tests.support.recorder import record, status_of

aten = torch.ops.aten
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
OPERATORS = [
    (aten.silu.default, 1, ()),
    (aten.sigmoid.default, 1, ()),
    (aten.silu_backward.default, 2, ()),
    (aten.exp.default, 1, ()),
    (aten.mm.default, 2, ()),
    (aten.add.Tensor, 2, ()),
    (aten._softmax.default, 1, (-1, False)),
    (aten.gelu_backward.default, 2, ()),
    (aten.sum.dim_IntList, 1, ([0],)),
]


@given(st.sampled_from(OPERATORS), st.sampled_from(DTYPES), st.integers(0, 1000))
def test_a_small_scale_error(verdict, case, dtype, seed):
    torch.manual_seed(seed)
    operator, count, rest = case
    spread = 1 + seed % 2  # A wide one must not widen the allowance of the small elements.
    args = [*((torch.randn(96, 96) * spread).to(dtype) for _ in range(count)), *rest]
    factor = {torch.float32: 1.0001, torch.float16: 1.005, torch.bfloat16: 1.03}[dtype]
    assert verdict(operator, *args).status == "pass"
    assert verdict(operator, *args, kernel=lambda *a: operator(*a) * factor).status == "error"


@pytest.mark.parametrize("size", [50, 300_000])
def test_the_message_locates_one_element_among_huge_ones(verdict, size):
    x = torch.randn(size, 2) * 20
    x[17, 1] = 0

    def kernel(x):
        result = x.exp()
        result[17, 1] = 1.25
        return result

    found = verdict(aten.exp.default, x, kernel=kernel)
    assert found.status == "error" and found.rows[0].error_to_allowed > 1000
    assert (
        f"1 of {2 * size:,} elements are off; worst at [17, 1]: actual 1.25, expected 1, allowed"
        in found.message
    )
    assert verdict(aten.exp.default, x, kernel=kernel).rows == found.rows


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("terms", [torch.randn, torch.rand])
def test_accumulation_in_16_bits(verdict, dtype, terms):
    x = terms(256, 64).to(dtype)
    assert (
        verdict(aten.sum.dim_IntList, x, [0], kernel=lambda x, dim: sum(x.unbind())).status
        == "error"
    )


@pytest.mark.parametrize("operator", [aten.mul.Tensor, aten.mm.default])
def test_truncation(verdict, operator):
    def kernel(a, b):
        return (
            (operator(a.float(), b.float()).view(torch.int32) & -65536)
            .view(torch.float32)
            .bfloat16()
        )

    found = verdict(operator, *torch.randn(2, 24, 24).bfloat16(), kernel=kernel)
    assert found.status == "error" and "truncated" in found.message


def test_a_lost_update_of_a_few_roundings(verdict):
    found = verdict(aten.mul_.Tensor, torch.randn(100), 1 - 4e-7, kernel=lambda x, factor: x)
    assert found.status == "error" and "write was lost" in found.message


def test_a_result_that_never_reaches_out(verdict):
    kernel = lambda x, out: x.sin()  # noqa: E731
    assert (
        verdict(aten.sin.out, torch.randn(9), out=torch.zeros(9), kernel=kernel).status == "error"
    )


def test_an_overwritten_input(verdict):
    found = verdict(aten.sqrt.default, torch.rand(9), kernel=lambda x: x.sqrt_().clone())
    assert [row.status for row in found.rows] == ["pass", "error"]
    assert "input `self` was overwritten" in found.message


@pytest.mark.parametrize("place", [(0, 7), (1, 6), (3, 0)])
def test_a_write_outside_the_view(verdict, place):
    memory = torch.zeros(4, 8)

    def kernel(view, value):
        memory[place] = 1
        return view.fill_(value)

    found = verdict(aten.fill_.Scalar, memory[1:3, :4], 2, kernel=kernel)
    assert found.status == "error" and "outside its output" in found.message


@pytest.mark.parametrize(
    ("x", "wrong", "cause"),
    [
        ([1.0, 2.0], [0.0, torch.nan], "NaN or infinity"),
        ([1.0, -1.0], [0.0, 0.0], "NaN or infinity"),
        ([1.0, 0.0], [0.0, -3.4e38], "NaN or infinity"),
        ([1.0, 1.0], [[0.0, 0.0]], "wrong shape: (1, 2), expected (2,)"),
        ([1.0, 1.0], [0, 0], "wrong dtype: torch.int64, expected torch.float32"),
    ],
)
def test_wrong_kinds_of_result(verdict, x, wrong, cause):
    found = verdict(aten.log.default, torch.tensor(x), kernel=lambda x: torch.tensor(wrong))
    assert found.status == "error" and cause in found.message


@pytest.mark.parametrize("operator", [aten.clone.default, aten.neg.default, aten.relu.default])
def test_a_copy_that_is_off_by_one_bit(verdict, operator):
    kernel = lambda x: operator(x).nextafter(torch.tensor(9.0))  # noqa: E731
    assert verdict(operator, torch.rand(4), kernel=kernel).status == "error"


@pytest.mark.parametrize("indices", [[0, 0], [0, 2], [0, 7]])
def test_wrong_indices(verdict, indices):
    kernel = lambda x, k: (x[:2].clone(), torch.tensor(indices))  # noqa: E731
    assert verdict(aten.topk.default, torch.tensor([5.0, 5, 1]), 2, kernel=kernel).status == "error"


def test_a_fault_in_attentions_forward_is_not_blamed_on_its_backward(verdict):
    q = torch.randn(1, 2, 16, 8)
    out, sums = aten._scaled_dot_product_flash_attention_for_cpu(q, q, q)
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    assert verdict(backward, q, q, q, q, out * 1.1, sums, 0.0, False).status == "pass"
    assert verdict(functional.scaled_dot_product_attention, *[q[..., ::2]] * 3).status == "pass"


def test_the_scorecards_faults_in_a_convolutional_net():
    step = models.trainer("unet", "float32")
    step()
    step()
    targets = [
        (call, honest)
        for call, honest, reason in planted_faults.targets(record(step))
        if not reason
    ]
    planted = (plant(*target) for target in targets for plant in planted_faults.FAULTS.values())
    outcomes = [status_of(call) for call in planted if call]
    assert len(outcomes) > 300 and outcomes.count("error") >= 0.99 * len(outcomes)


@pytest.mark.parametrize("wrong", [torch.nan, torch.inf])
def test_a_mask_that_does_not_stay_minus_infinity(verdict, wrong):
    kernel = lambda x, mask: (x + mask).nan_to_num(neginf=wrong)  # noqa: E731
    mask = torch.full((4, 4), -torch.inf).triu(1)
    assert verdict(aten.add.Tensor, torch.randn(4, 4), mask, kernel=kernel).status == "error"


@pytest.mark.parametrize("wrong", [torch.nan, 0, 4.5])
def test_a_repeated_index_that_keeps_none_of_its_values(verdict, wrong):
    x, index, source = torch.zeros(3), torch.tensor([1, 1, 2]), torch.tensor([4.0, 5.0, 6.0])
    for operator, args in [
        (aten.index_put.default, (x, [index], source)),
        (aten.put.default, (x, index, source)),
        (aten.scatter.src, (x, 0, index, source)),
        (aten.index_copy.default, (x, 0, index, source)),
    ]:
        for middle, status in ((4, "pass"), (5, "pass"), (wrong, "error")):
            kernel = lambda *_, middle=middle: torch.tensor([0.0, middle, 6])  # noqa: E731
            assert verdict(operator, *args, kernel=kernel).status == status


def test_float32_weights_updated_in_16_bits_by_foreach(verdict):
    def kernel(weights, grads):
        weights[0].copy_((weights[0] + grads[0]).bfloat16())

    arguments = [torch.randn(500)], [torch.randn(500).bfloat16()]
    assert verdict(aten._foreach_add_.List, *arguments).status == "pass"
    assert verdict(aten._foreach_add_.List, *arguments, kernel=kernel).status == "error"


def test_a_very_long_mean_that_drops_terms(verdict):
    x = torch.rand(1 << 24)
    kernel = lambda x: x[len(x) // 100 :].sum() / len(x)  # noqa: E731
    assert verdict(aten.mean.default, x, kernel=kernel).status == "error"


def test_an_overwritten_input_is_found_in_a_call_that_is_skipped(verdict):
    kernel = lambda x, *layout: x.zero_().clone()  # noqa: E731
    found = verdict(aten.as_strided_copy.default, torch.ones(4), [4], [1], kernel=kernel)
    assert [row.status for row in found.rows] == ["SKIP", "error"]
