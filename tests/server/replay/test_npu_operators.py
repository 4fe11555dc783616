import re
from functools import partial

import pytest
import torch

from probe_proto.call import leaves
from tests.families import families
from tests.server.replay import calls, npu_cases
from tests.server.replay.calls import DTYPES, altered, check, honest, judged, make_call
from tests.server.replay.npu_cases.training import gating, masked_softmax, rotary_backward

CASES = [case for family in families(npu_cases.__name__) for case in family.CASES]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
FORWARD = [c for c in CASES if c.differentiable and not re.search("backward|_grad", c.name)]


def call_of(case, dtype, fault=None):
    torch.manual_seed(0)
    args = case.arguments(lambda *shape: torch.randn(shape, dtype=torch.float64).to(dtype))
    args, kwargs = (args[:-1], args[-1]) if isinstance(args[-1], dict) else (args, {})
    kernel = honest(case.kernel, dtype, case.single)
    return make_call(case.name, altered(kernel, *fault) if fault else kernel, *args, **kwargs)


def judged_outputs(case):
    replay = calls.replay_of(call_of(case, torch.float32))
    return [i for i, v in enumerate(replay.evaluate(replay.wide_arguments())) if v is not None]


@each_case
def test_the_reference_agrees_with_another_formulation(case):
    calls.assert_reference_agrees(call_of(case, torch.float64))


@pytest.mark.parametrize("case", FORWARD, ids=lambda case: case.name)
def test_autograd_can_differentiate_a_forward_reference(case):
    replay = calls.replay_of(call_of(case, torch.float64))
    arguments = replay.wide_arguments()
    name, first = next(iter(arguments.items()))

    def run(x):
        x = [x, *first[1:]] if isinstance(first, list) else x
        outputs = replay.evaluate(arguments.replaced(**{name: x}))
        return next(y for y in outputs if y.requires_grad)

    assert torch.autograd.gradcheck(run, next(leaves(first)).requires_grad_(), fast_mode=True)


@pytest.mark.parametrize("dtype", DTYPES)
@each_case
def test_an_honest_kernel_passes(case, dtype):
    assert judged(call_of(case, dtype)) == ("pass", "")


@pytest.mark.parametrize(("dtype", "gain"), [(torch.float32, 1.001), (torch.bfloat16, 1.05)])
@each_case
def test_a_fault_in_any_output_is_found(case, dtype, gain):
    def change(y):
        return y * gain if y.is_floating_point() else y.roll(1)

    indices = judged_outputs(case)
    statuses = [judged(call_of(case, dtype, (index, change)))[0] for index in indices]
    assert statuses == ["error"] * len(indices) and indices


@pytest.mark.parametrize(
    ("change", "problem"),
    [(lambda y: y.half(), "wrong dtype"), (lambda y: y[None, None, None][..., :0], "wrong shape")],
)
@each_case
def test_a_misshapen_output_is_found(case, change, problem):
    if problem == "wrong dtype" and case.name == "l1_loss_backward":
        change, problem = lambda y: y.flatten(), "wrong shape"  # Its dtype varies by release.
    status, message = judged(call_of(case, torch.float32, (0, change)))
    assert status == "error" and problem in message


@pytest.mark.parametrize(("wanted", "status"), [(False, "pass"), (True, "error")])
def test_rotary_gradients_are_judged_only_if_they_were_asked_for(wanted, status):
    grad, x, cos, sin = torch.randn(4, 2, 3, 2, 8)
    kernel = altered(rotary_backward, 2, torch.randn_like)
    args = (grad, x, cos, sin.clone().requires_grad_(wanted), "half")
    assert check("npu_rotary_mul_backward", kernel, *args)[0] == status


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "kernel",
    [
        lambda grad, x, y: torch.ops.aten.silu_backward(grad, x),
        lambda grad, x, y: grad * (y + x.sigmoid() - y * x.sigmoid()),
    ],
)
@pytest.mark.parametrize("gain", [1, 1.1])
def test_silu_backward_may_read_its_saved_output_or_not(kernel, gain, dtype):
    grad, x = torch.randn(2, 500).to(dtype)
    saved = torch.nn.functional.silu(x) * gain
    assert check("npu_silu_backward", honest(kernel, dtype), grad, x, saved) == ("pass", "")


def test_a_softmax_row_that_is_hidden_throughout_is_not_judged():
    mask = torch.rand(1, 1, 4, 32) < 0.3
    mask[..., 2, :] = True
    args = (torch.randn(1, 2, 4, 32), mask, 2.0)
    assert masked_softmax(*args).isnan().any()
    assert check("npu_scaled_masked_softmax", masked_softmax, *args) == ("pass", "")


@pytest.mark.parametrize(
    ("experts", "status"),
    [([1, 2], "pass"), ([2, 1], "pass"), ([1, 1], "error"), ([1, 0], "error"), ([1, 4], "error")],
)
def test_either_of_two_tied_experts_may_come_first(experts, status):
    x = torch.tensor([[0.0, 1.0, 1.0000001, -1.0]])
    kernel = altered(gating, 1, lambda _: torch.tensor([experts], dtype=torch.int32))
    assert check("npu_moe_gating_top_k_softmax", kernel, x, torch.tensor([False]), 2)[0] == status


@pytest.mark.parametrize(
    ("left", "right", "products"),
    [
        ((2, 1, 7, 9), (3, 9, 5), lambda g, a, b: (g @ b.mT, a.mT @ g)),
        ((9,), (9, 5), lambda g, a, b: (g[None] @ b.mT, a[:, None] @ g[None])),
        ((1, 7, 9), (9, 5), lambda g, a, b: (g @ b.mT, a[0].mT @ g[0])),
    ],
)
def test_matmul_backward_may_leave_broadcast_axes_to_autograd(left, right, products):
    a, b = torch.randn(left), torch.randn(right)
    args = (torch.randn_like(a @ b), a, b, [True, True])

    def kernel(grad, a, b, mask):
        return products(grad, a, b)

    assert check("matmul_backward", kernel, *args) == ("pass", "")
    assert check("matmul_backward", altered(kernel, 1, lambda y: y * 1.01), *args)[0] == "error"


@pytest.mark.parametrize(("mask", "status"), [([True, False], "pass"), ([True, True], "error")])
def test_matmul_backward_owes_only_the_gradients_in_its_mask(mask, status):
    args = (*torch.randn(3, 6, 6), mask)
    assert check("matmul_backward", lambda g, a, b, _: (g @ b.T, None), *args)[0] == status


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shapes", [((3, 7, 90), (90, 5)), ((90,), (2, 90, 5)), ((90,), (90,))])
def test_a_whole_matmul(shapes, dtype):
    schema = str(torch.ops.aten.matmul.default._schema)
    args = [torch.randn(shape).to(dtype) for shape in shapes]
    assert check(schema, torch.matmul, *args) == ("pass", "")
    assert check(schema, lambda a, b: a @ b * 1.25, *args)[0] == "error"


@pytest.mark.parametrize("name", ["kl_div", "l1_loss", "binary_cross_entropy_with_logits"])
def test_losses_that_an_npu_runs_whole(name):
    loss, args = getattr(torch.ops.aten, name).default, torch.rand(2, 9, 40)
    assert check(str(loss._schema), loss, *args) == ("pass", "")
    assert check(str(loss._schema), lambda *args: loss(*args) * 1.001, *args)[0] == "error"


def test_a_target_of_zero_has_no_gradient_to_judge():
    def kernel(gain, grad, x, target):
        return gain * grad * (target.log() - x + target / target) / x.numel()

    args = torch.tensor(0.7), torch.randn(6, 6), torch.eye(6)
    statuses = [check("kl_div_target_backward", partial(kernel, g), *args)[0] for g in (1, 1.01)]
    assert statuses == ["pass", "error"]


def test_the_l1_gradient_at_a_nan_is_zero():
    args = torch.tensor(0.5), torch.tensor([1.0, torch.nan]), torch.zeros(2), 2
    assert check("l1_loss_backward", lambda *_: torch.tensor([0.5, 0.0]), *args) == ("pass", "")


def test_rows_beyond_the_last_group_are_not_judged():
    def kernel(x, weight, **options):
        return [torch.cat([x[0][:5] @ weight[0][1], torch.full((3, 4), torch.nan)])]

    args = ([torch.randn(8, 6)], [torch.randn(2, 6, 4)])
    options = {"group_list": torch.tensor([0, 5]), "split_item": 2, "group_type": 0}
    assert check("npu_grouped_matmul", kernel, *args, **options) == ("pass", "")
    status, message = check("npu_grouped_matmul", kernel, *args, **options, act_type=1)
    assert status == "SKIP" and "`act_type`" in message


@pytest.mark.parametrize(
    ("name", "target", "kernel", "status"),
    [
        ("npu_dtype_cast", 15, torch.Tensor.bfloat16, "pass"),
        ("npu_dtype_cast", 283, torch.Tensor.bfloat16, "pass"),
        ("npu_dtype_cast", 15, torch.Tensor.half, "error"),
        ("npu_dtype_cast", 3, torch.Tensor.int, "pass"),
        ("npu_dtype_cast", 3, lambda x: x.round().int(), "error"),
        ("npu_dtype_cast", 290, lambda x: x.byte(), "SKIP"),
        ("_npu_dtype_cast", torch.float16, torch.Tensor.half, "pass"),
        ("_npu_dtype_cast", torch.float16, lambda x: x.bfloat16().half(), "error"),
        ("_npu_dtype_cast", torch.float64, torch.clone, "pass"),
        ("npu_dtype_cast_backward", torch.float16, torch.Tensor.half, "pass"),
        ("npu_dtype_cast_backward", torch.float16, lambda x: -x.half(), "error"),
        ("_npu_dtype_cast_backward", torch.float16, torch.Tensor.half, "pass"),
        ("_npu_dtype_cast_backward", torch.float16, lambda x: -x.half(), "error"),
    ],
)
def test_casts(name, target, kernel, status):
    assert check(name, lambda x, _: kernel(x), torch.randn(64) * 9, target)[0] == status


@pytest.mark.parametrize(
    ("name", "kernel", "others"),
    [
        ("npu_dtype_cast_", torch.Tensor.copy_, [torch.arange(64.0) / 7]),
        ("npu_format_cast_", torch.Tensor.copy_, [torch.arange(64.0).half()]),
        ("npu_format_cast_.acl_format", lambda x, code: x, [29]),
        ("npu_silu_", lambda x: torch.nn.functional.silu(x, inplace=True), []),
    ],
)
def test_operators_in_place(name, kernel, others):
    x = torch.randn(64).half()
    assert check(name, kernel, x.clone(), *others) == ("pass", "")
    assert check(name, lambda *args: kernel(*args).mul_(1.1), x, *others)[0] == "error"


@pytest.mark.parametrize(
    ("dtype", "gain", "status"),
    [(torch.bfloat16, 1, "pass"), (torch.bfloat16, 2, "error"), (torch.float32, 1, "SKIP")],
)
def test_a_format_cast_with_a_dtype_is_judged_unless_it_may_be_packed(dtype, gain, status):
    x = torch.randn(16, 16).to(dtype)
    assert check("_npu_format_cast.aclnn", lambda x, *_: x * gain, x, 29, 15)[0] == status
