import pytest
import torch

from tests.server.replay import calls
from tests.server.replay.calls import DTYPES, check, make_call

STEP, RATE, BETAS = 3, 0.1, (0.9, 0.99)


def state(dtype):
    var, m, v, grad, peak = torch.randn(5, 300, dtype=torch.float64).to(dtype).unbind()
    return grad.clone(), peak.abs(), [var.clone(), m.clone(), v.abs()]


def stepped(optimizer, grad, peak, var, m, v, **options):
    """Take the step with PyTorch's optimizer, in float32 or better."""
    wide = torch.promote_types(var.dtype, torch.float32)
    weight, grad, mean, square, peak = (t.to(wide, copy=True) for t in (var, grad, m, v, peak))
    weight.grad = grad
    optimizer = optimizer([weight], foreach=False, **options)
    optimizer.state[weight] = {
        "step": torch.tensor(STEP - 1.0), "exp_avg": mean, "exp_avg_sq": square,
        "max_exp_avg_sq": peak,
    }  # fmt: skip
    optimizer.step()
    return var.copy_(weight), m.copy_(mean), v.copy_(square)


def adam_w(p1, p2, lr, decay, beta1, beta2, eps, grad, peak, amsgrad, maximize, out):
    options = {"weight_decay": decay, "amsgrad": amsgrad, "maximize": maximize, "eps": eps}
    return stepped(torch.optim.AdamW, grad, peak, *out, lr=lr, betas=(beta1, beta2), **options)


def adam(p1, p2, lr, beta1, beta2, eps, grad, locking, nesterov, out):
    options = {"lr": lr, "betas": (beta1, beta2), "eps": eps / (1 - p2) ** 0.5}
    before = out[0].double().clone()
    var, m, v = stepped(torch.optim.Adam, grad, grad, *out, **options)
    if nesterov:
        rate = lr * (1 - p2) ** 0.5 / (1 - p1)
        var.copy_(before - rate * grad.double().lerp(m.double(), beta1) / (v.double().sqrt() + eps))
    return var, m, v


def call_of(variant, dtype, wrap=lambda kernel: kernel, betas=BETAS):
    torch.manual_seed(0)
    grad, peak, out = state(dtype)
    if variant.startswith("adam_w"):
        powers, flag = [beta ** (STEP - 1) for beta in betas], variant.endswith("amsgrad")
        args = (*powers, RATE, 0.5, *betas, 1e-3, grad, peak, flag, flag)
        return make_call("npu_apply_adam_w.out", wrap(adam_w), *args, out=out)
    args = (*(beta**STEP for beta in betas), RATE, *betas, 1e-3, grad, False, variant == "nesterov")
    return make_call("npu_apply_adam.out", wrap(adam), *args, out=out)


each_variant = pytest.mark.parametrize("variant", ["adam_w", "adam_w_amsgrad", "adam", "nesterov"])


@each_variant
def test_the_reference_agrees_with_pytorchs_optimizer(variant):
    calls.assert_reference_agrees(call_of(variant, torch.float64))


@pytest.mark.parametrize("dtype", DTYPES)
@each_variant
def test_an_honest_kernel_passes(variant, dtype):
    assert calls.judged(call_of(variant, dtype)) == ("pass", "")


@pytest.mark.parametrize("lost", range(3))
@each_variant
def test_a_lost_write_is_found(variant, lost):
    def forgetful(kernel):
        return lambda *args, out: kernel(*args, [*out[:lost], out[lost].clone(), *out[lost + 1 :]])

    status, message = calls.judged(call_of(variant, torch.float32, forgetful))
    assert status == "error" and "the write was lost" in message


def in_own_scalars(kernel):
    def rounding(*args, out):
        var, m, v = out
        p1, p2, lr, decay, beta1, beta2, eps = torch.tensor(args[:7]).to(var.dtype).float()
        grad = args[7].float()
        mean, square = grad.lerp(m.float(), beta1), grad.square().lerp(v.float(), beta2)
        step = lr * mean / (1 - p1 * beta1) / ((square / (1 - p2 * beta2)).sqrt() + eps)
        return var.copy_(var.float() * (1 - lr * decay) - step), m.copy_(mean), v.copy_(square)

    return rounding


@pytest.mark.parametrize(
    ("dtype", "beta2", "status"),
    [
        (torch.float16, 0.999, "pass"),
        (torch.bfloat16, 0.99, "pass"),
        (torch.bfloat16, 0.999, "error"),
    ],
)
def test_scalars_may_be_rounded_unless_that_stops_the_update(dtype, beta2, status):
    assert calls.judged(call_of("adam_w", dtype, in_own_scalars, (0.9, beta2)))[0] == status


@pytest.mark.parametrize(("position", "status"), [(8, "pass"), (7, "error")])
def test_the_running_maximum_may_change_but_not_the_gradient(position, status):
    def kernel(*args, **out):
        result = adam_w(*args, **out)
        args[position].add_(1)
        return result

    grad, peak, out = state(torch.float32)
    args = (0.81, 0.9801, RATE, 0.5, *BETAS, 1e-3, grad, peak, True, False)
    assert check("npu_apply_adam_w.out", kernel, *args, out=out)[0] == status
