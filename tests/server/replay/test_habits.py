"""Calls as each Ascend chip makes them, from kernels written as CANN's manuals describe them."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F

from probe_proto.call import Tensor, map_leaves
from probe_server.verdict import standards
from probe_server.verdict.judge import judge
from probe_server.verdict.outcome import Method
from tests.server.replay.calls import DTYPES, altered, honest, judged, make_call
from tests.server.replay.npu_cases.training import ROWS, unpermute
from tests.support.recorder import record_apis

aten = torch.ops.aten
A2, A3, A5 = ({"chip": name} for name in ("Ascend910B1", "Ascend910_9391", "Ascend950PR_9589"))
FIRST, UNKNOWN, SWITCHED = {"chip": "Ascend910B"}, {}, {**A2, "compatible_impl": "true"}
WINDOW = ([3, 3], [2, 2], [1, 1], [1, 1], False)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def call_on(chip, operator, kernel, *args, **kwargs):
    """A `chip` of None is a GPU."""
    name = operator if isinstance(operator, str) else str(operator._schema)
    call = make_call(name, kernel, *args, **kwargs)
    if chip is not None:
        return replace(call, precision=chip)

    def moved(leaf):
        return replace(leaf, device="cuda:0") if isinstance(leaf, Tensor) else leaf

    return replace(call, args=map_leaves(moved, call.args), result=map_leaves(moved, call.result))


def status_on(*args, **kwargs):
    return judged(call_on(*args, **kwargs))[0]


def scaled(kernel, gain, index=0):
    return altered(kernel, index, lambda y: y * gain)


def tanh_gelu(x):
    return x / 2 * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3)))


GELUS = {
    aten.gelu.default: (tanh_gelu, 1),
    aten.gelu_.default: (lambda x: x.copy_(tanh_gelu(x)), 1),
    aten.gelu_backward.default: (lambda g, x: aten.gelu_backward(g, x, approximate="tanh"), 2),
}


@pytest.mark.parametrize(
    ("chip", "status"),
    [
        *((chip, "warning") for chip in (A2, A3, FIRST, UNKNOWN)),
        *((chip, "error") for chip in (A5, SWITCHED, None)),
    ],
)
@pytest.mark.parametrize("operator", GELUS, ids=str)
def test_the_tanh_gelu_is_a_warning_only_where_it_is_the_habit(operator, chip, status):
    kernel, count = GELUS[operator]
    found, message = judged(call_on(chip, operator, kernel, *torch.randn(count, 4000)))
    assert found == status
    assert ("npu_gelu" in message and "COMPATIBLE_IMPL=1" in message) == (status == "warning")


@pytest.mark.parametrize(
    ("kernel", "dtype", "status"),
    [
        (tanh_gelu, torch.bfloat16, "pass"),
        (F.gelu, torch.float32, "pass"),
        (scaled(tanh_gelu, 1.0001), torch.float32, "error"),
        (scaled(tanh_gelu, 1.03), torch.bfloat16, "error"),
    ],
)
def test_only_the_habit_itself_is_excused(kernel, dtype, status):
    x = torch.randn(4000).to(dtype)
    assert status_on(A2, aten.gelu.default, honest(kernel, dtype), x) == status


@pytest.mark.parametrize(("chip", "status"), [(A2, "warning"), (A5, "error")])
def test_a_product_with_a_gelu_after_it(chip, status):
    def kernel(*args, use_gelu):
        return tanh_gelu(torch.addmm(*args))

    args = torch.randn(3, 16, 16) / 2
    assert status_on(chip, aten._addmm_activation.default, kernel, *args, use_gelu=True) == status


@pytest.mark.parametrize("method", [Method("msprobe"), Method(three_way=True)])
def test_msprobes_standards_go_by_the_habit_too(method):
    (row,) = judge(call_on(A2, aten.gelu.default, tanh_gelu, torch.randn(4000)), method)
    assert row.status == "warning" and row.metrics.max_error > 1e-4
    assert row.three_way is None or row.three_way.status != "SKIP"
    assert {row.status for row in judge(pool_backward(A2, torch.float32), method)} == {"pass"}


@pytest.mark.parametrize(("chip", "status"), [(A2, "warning"), (A5, "error")])
def test_a_whole_gelu_forward_and_backward(chip, status):
    x, grad = torch.randn(2, 4000)
    made = record_apis(lambda: F.gelu(x.requires_grad_(), approximate="tanh").backward(grad))
    asked = [replace(call, kwargs={}, precision=chip) for call in made if "gelu" in call.operator]
    assert [judged(call)[0] for call in asked] == [status] * 2


def batch_norm(saves_variance):
    def kernel(x, weight, bias, mean, var, training, momentum, eps):
        y, saved_mean, invstd = aten.native_batch_norm(x, weight, bias, mean, var, True, 0.1, eps)
        variance = (x - saved_mean[:, None, None]).square().mean((0, 2, 3))
        return y, saved_mean, variance if saves_variance else invstd

    return kernel


@pytest.mark.parametrize(
    ("chip", "accepted"),
    [(A2, [True]), (SWITCHED, [True]), (A5, [False]), (None, [False]), (UNKNOWN, [True, False])],
)
@pytest.mark.parametrize("saves_variance", [True, False])
def test_batch_norm_saves_what_its_chip_does(chip, accepted, saves_variance):
    status = "pass" if saves_variance in accepted else "error"
    assert batch_norm_statuses(chip, saves_variance) == [status] * 2


def test_a_saved_variance_is_judged_and_so_are_the_gradients_from_it():
    assert batch_norm_statuses(UNKNOWN, True, gain=1.001) == ["error"] * 2


def batch_norm_statuses(chip, saves_variance, gain=1):
    (x, grad), (weight, bias) = torch.randn(2, 48, 2, 6, 6) * 3, torch.randn(2, 2)
    kernel = batch_norm(saves_variance)
    args = (x, weight, bias, torch.zeros(2), torch.ones(2), True, 0.1, 1e-5)
    forward = status_on(chip, aten.native_batch_norm.default, scaled(kernel, gain, 2), *args)

    def backward(*args):
        invstd = batch_norm(False)(x, weight, bias, None, None, True, 0.1, 1e-5)[2]
        return aten.native_batch_norm_backward(*args[:6], invstd, *args[7:])

    operator = aten.native_batch_norm_backward.default
    args = (grad, x, weight, *args[3:5], *kernel(*args)[1:], True, 1e-5, [True] * 3)
    return [forward, status_on(chip, operator, scaled(backward, gain, 1), *args)]


def activations(dtype=torch.float32):
    """Most are zero, so that many windows tie, and a few others are equal too."""
    return (torch.randn(4, 4, 16, 16) - 1).relu().mul(8).round().to(dtype)


def mask_for(x):
    return torch.randint(-128, 128, (*x.shape[:2], 9, 160), dtype=torch.int8)


@pytest.mark.parametrize(
    ("chip", "status"), [(A2, "pass"), (UNKNOWN, "pass"), (A5, "error"), (SWITCHED, "error")]
)
def test_a_max_pool_may_return_a_mask(chip, status):
    def kernel(x, *window):
        return F.max_pool2d(x, *window), mask_for(x)

    operator, args = aten.max_pool2d_with_indices.default, (activations(), *WINDOW)
    assert status_on(chip, operator, kernel, *args) == status
    assert status_on(chip, operator, scaled(kernel, 1.001), *args) == "error"


def test_a_mask_that_reaches_the_user_is_a_warning():
    x = activations()
    (call,) = record_apis(lambda: F.max_pool2d(x, 3, 2, 1, return_indices=True))
    mask = make_call("fast_gelu", mask_for, x).result
    status, message = judged(replace(call, result=(call.result[0], mask), precision=A2))
    assert status == "warning" and "a mask in place of" in message


def any_tie(grad, x, *window_and_mask):
    """Each window chooses among its maxima at random, and apart from the other windows."""
    padded = F.pad(x.float(), (1, 1, 1, 1), value=-torch.inf).flatten(0, 1)[:, None]
    windows = F.unfold(padded, 3, stride=2)
    chosen = (windows + torch.rand(windows.shape) / 2).argmax(1, keepdim=True)
    spread = torch.zeros_like(windows).scatter(1, chosen, grad.float().reshape(chosen.shape))
    return F.fold(spread, (16, 16), 3, padding=1, stride=2).view(x.shape).to(x.dtype)


def pool_backward(chip, dtype, kernel=any_tie, grad=None):
    x, grad = activations(dtype), torch.randn(4, 4, 8, 8) if grad is None else grad
    operator = aten.max_pool2d_with_indices_backward.default
    return call_on(chip, operator, kernel, grad.to(dtype), x, *WINDOW, mask_for(x))


@pytest.mark.parametrize("dtype", DTYPES)
def test_under_a_mask_any_tie_may_get_the_gradient(dtype):
    assert judged(pool_backward(A2, dtype)) == ("pass", "")
    overflowed = torch.randn(4, 4, 8, 8).index_fill(3, torch.tensor([2]), torch.inf)
    assert judged(pool_backward(A2, dtype, grad=overflowed)) == ("pass", "")


def every_tie(grad, x, *window):
    return torch.where(x == 0, 2, 1) * any_tie(grad, x)


def moved_among_zeros(grad, x, *window):
    """The total stays, but an element gets more than its windows have."""
    dx, places = any_tie(grad, x), (x.flatten() == 0) & (any_tie(grad, x).flatten() != 0)
    first, second = places.nonzero()[:2]
    dx.view(-1)[first] += 50
    dx.view(-1)[second] -= 50
    return dx


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "kernel",
    [
        scaled(any_tie, 1.03),
        every_tie,
        moved_among_zeros,
        lambda grad, x, *_: any_tie(grad, x) * (x != 0),
        lambda grad, x, *_: any_tie(grad, x).roll(1, -1),
        lambda grad, x, *_: any_tie(grad, x).masked_fill(x == 0, torch.nan),
    ],
)
def test_under_a_mask_a_wrong_gradient_is_found(kernel, dtype):
    assert judged(pool_backward(A2, dtype, kernel))[0] == "error"


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("max_pool2d_with_indices", (2, 3, 9, 9), ([3], [2], [1], [2], True)),
        ("max_pool2d_with_indices", (3, 8, 7), ([2, 3], [], [0], [1], False)),
        ("max_pool3d_with_indices", (2, 2, 6, 6, 6), ([3], [2], [1], [1], False)),
        ("adaptive_max_pool2d", (2, 3, 8, 12), ([4, 3],)),
        ("adaptive_max_pool3d", (2, 2, 4, 6, 6), ([2, 3, 2],)),
    ],
)
@pytest.mark.parametrize(("chip", "dtype"), [(A5, torch.int32), (A2, torch.int16)])
def test_the_backward_of_each_pool(name, shape, options, chip, dtype):
    x, backward = torch.randn(shape).relu(), getattr(aten, f"{name}_backward").default
    y, indices = getattr(aten, name)(x, *options)
    args = (torch.randn_like(y), x, *(() if "adaptive" in name else options), indices.to(dtype))

    def kernel(*args):
        return backward(*args[:-1], indices)

    assert status_on(chip, backward, kernel, *args) == "pass"
    assert status_on(chip, backward, scaled(kernel, 1.001), *args) == "error"


@pytest.mark.parametrize(
    ("chip", "status"), [(FIRST, "warning"), (A2, "error"), (UNKNOWN, "error")]
)
def test_the_first_910_pools_in_float16(chip, status):
    def kernel(x, size):
        return F.avg_pool2d(x.half().float(), size).half().float()

    assert status_on(chip, aten.avg_pool2d.default, kernel, torch.randn(2, 4, 8, 8), [2]) == status


@pytest.mark.parametrize(("weight", "status"), [(0, "pass"), (0.5, "error")])
def test_a_row_of_no_weight_is_not_read(weight, status):
    rows, probs = torch.randn(24, 16), torch.rand(12, 2)
    probs[3, 1], rows[ROWS[7]] = weight, torch.nan

    def kernel(rows, *others):
        return unpermute(rows.nan_to_num(0), *others)

    assert status_on(A2, "npu_moe_token_unpermute", kernel, rows, ROWS, probs) == status


def test_a_row_that_another_token_weights_must_be_read():
    rows, probs, named = torch.randn(24, 16), torch.rand(12, 2), ROWS.clone()
    probs[3:5, 1], rows[named[7]], named[9] = 0, torch.nan, named[0]

    def kernel(rows, *others):
        return unpermute(rows.nan_to_num(0).index_fill(0, named[:1].long(), 0), *others)

    assert status_on(A2, "npu_moe_token_unpermute", kernel, rows, named, probs) == "error"


@pytest.mark.parametrize(
    ("saturation", "found", "factor", "status"),
    [
        ("true", 1, 1, "pass"),
        ("true", 0, 0.25, "pass"),
        ("true", 0, 1, "error"),
        ("true", 1, 0.5, "error"),
        ("false", 1, 1, "error"),
    ],
)
def test_a_scaler_that_goes_by_the_overflow_flag(saturation, found, factor, status):
    def kernel(grads, found_inf, inv_scale):
        grads[0].mul_(factor)
        found_inf.fill_(found)

    operator = aten._amp_foreach_non_finite_check_and_unscale_.default
    args = ([torch.randn(64)], torch.zeros(1), torch.tensor([0.25]))
    assert status_on({**A2, "saturation": saturation}, operator, kernel, *args) == status


@pytest.mark.parametrize("chip", [A2, None])
@pytest.mark.parametrize(("gain", "status"), [(1, "pass"), (1.001, "error")])
def test_log_sigmoid_backward_with_an_empty_buffer(chip, gain, status):
    args = (*torch.randn(2, 4000) * 5, torch.empty(0))
    kernel = scaled(lambda grad, x, _: grad * (-x).sigmoid(), gain)
    assert status_on(chip, aten.log_sigmoid_backward.default, kernel, *args) == status


def test_a_layer_norm_of_no_rows():
    def kernel(x, *others):
        return x.clone(), torch.empty(0), torch.empty(0)

    args = (torch.empty(0, 8), [8], None, None, 1e-5)
    assert status_on(A2, aten.native_layer_norm.default, kernel, *args) == "pass"


@pytest.mark.parametrize(("gain", "status"), [(1, "pass"), (1.01, "error")])
def test_ctc_with_padded_paths_and_a_zeroed_loss(gain, status):
    scores, targets = torch.randn(6, 3, 9).log_softmax(-1), torch.randint(1, 9, (3, 4))
    args = (scores, targets, [6, 6, 2], [4, 3, 4])  # The last has too few frames.
    loss, paths = aten._ctc_loss(*args, 0, True)
    saved = loss.nan_to_num(posinf=0), F.pad(paths, (0, 7), value=torch.nan)
    forward = scaled(lambda *_: saved, gain)
    assert status_on(A2, aten._ctc_loss.default, forward, *args, 0, True) == status
    backward = scaled(
        lambda grad, *_: aten._ctc_loss_backward(grad, *args, loss, paths, 0, True), gain
    )
    operator = aten._ctc_loss_backward.default
    assert status_on(A2, operator, backward, torch.randn(3), *args, *saved, 0, True) == status


@pytest.mark.parametrize(
    ("chip", "dtype", "size", "gain", "within"),
    [
        (A2, torch.float32, 1, 1.0005, True),
        (A2, torch.float32, 1, 1.002, False),
        (A2, torch.float32, 1e-6, 1.5, False),
        (A2, torch.bfloat16, 1e-3, 1.03, False),
        (None, torch.float32, 1, 1.0005, False),
    ],
)
def test_a_kernel_within_canns_bar_says_so(chip, dtype, size, gain, within):
    x = (torch.randn(4000) * size).to(dtype)
    status, message = judged(call_on(chip, aten.tanh.default, scaled(torch.tanh, gain), x))
    assert status == "error" and (standards.CANN_BAR_NOTE in message) == within


def test_large_calls_have_the_same_verdicts(monkeypatch):
    monkeypatch.setattr("probe_server.replay.tiling.grid.LARGE", 3000)
    assert status_on(A2, aten.gelu.default, tanh_gelu, torch.randn(4000)) == "warning"
    assert batch_norm_statuses(A2, True) == ["pass"] * 2
    assert judged(pool_backward(A2, torch.float32)) == ("pass", "")
    status, message = judged(pool_backward(A2, torch.float32, scaled(any_tie, 1.03)))
    assert status == "error" and "of 4,096 elements" in message


def test_one_block_beyond_canns_bar_is_enough(monkeypatch):
    monkeypatch.setattr("probe_server.replay.tiling.grid.LARGE", 3000)

    def kernel(x):
        return x.tanh() * torch.where(torch.arange(4000) < 200, 1.01, 1.0005)

    status, message = judged(call_on(A2, aten.tanh.default, kernel, torch.randn(4000)))
    assert status == "error" and standards.CANN_BAR_NOTE not in message
