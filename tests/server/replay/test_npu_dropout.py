import numpy as np
import pytest
import torch

from tests.server.replay.calls import DTYPES, check

SHAPE = (41, 101)


def packed(kept, order="little"):
    bits = np.concatenate([kept.flatten().numpy(), np.random.default_rng(0).random(128) < 0.5])
    return torch.from_numpy(np.packbits(bits[: -(-kept.numel() // 128) * 128], bitorder=order))


def dropped(x, kept, p):
    return torch.where(kept, x.float() / (1 - p), 0).to(x.dtype)


def forward(chance=None, order="little", change=lambda y: y):
    def kernel(x, p, train=True):
        kept = torch.rand(x.shape) < (chance or 1 - p)
        return change(dropped(x, kept, p)), packed(kept, order)

    return kernel


def one_survivor_lost(y):
    y.view(-1)[y.abs().argmax()] = 0
    return y


each_forward = pytest.mark.parametrize(
    ("name", "options"), [("_npu_dropout", (0.2,)), ("native_dropout", (0.2, True))]
)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [SHAPE, (16,), (3,)])
@each_forward
def test_an_honest_draw_passes(name, options, shape, dtype):
    assert check(name, forward(), torch.randn(shape).to(dtype), *options) == ("pass", "")


@pytest.mark.parametrize(
    ("kernel", "status", "cause"),
    [
        (forward(chance=0.5), "error", "not distributed"),
        (forward(change=lambda y: y * 0.8), "error", "too small"),
        (forward(change=one_survivor_lost), "error", "1 of"),
        (forward(change=lambda y: y + 1), "error", "are off"),
        (forward(order="big"), "SKIP", "an order that is not known"),
    ],
)
@each_forward
def test_other_draws(name, options, kernel, status, cause):
    found = check(name, kernel, torch.randn(SHAPE), *options)
    assert found[0] == status and cause in found[1]


def test_the_generator_may_be_given_its_chance_in_sixteen_bits():
    x, chance = torch.ones(1 << 22).bfloat16(), torch.tensor(0.994).bfloat16().item()
    assert check("_npu_dropout", forward(chance), x, 0.006) == ("pass", "")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [SHAPE, (16,)])
@pytest.mark.parametrize(
    ("name", "factor", "pack"),
    [
        ("npu_dropout_backward", 0.2, lambda y, mask: y),
        ("native_dropout_backward", 1.25, lambda y, mask: y),
        ("npu_dropout_do_mask", 0.2, lambda y, mask: (y, mask)),
    ],
)
def test_a_mask_that_is_given(name, factor, pack, shape, dtype):
    grad, kept = torch.randn(shape).to(dtype), torch.rand(shape) < 0.8
    grad.view(-1)[:8] = torch.inf

    def status(y):
        return check(name, lambda _, mask, __: pack(y, mask), grad, packed(kept), factor)[0]

    assert status(dropped(grad, kept, 0.2)) == status(grad * kept * 1.25) == "pass"
    assert status(dropped(grad, kept, 0.4)) == "error"
    if shape == SHAPE:
        assert status(grad * 1.25) == status(dropped(grad, ~kept, 0.2)) == "error"


def test_a_mask_of_bytes_is_left_to_pytorch(verdict):
    grad, mask = torch.randn(16), (torch.rand(16) < 0.5).byte()
    assert verdict(torch.ops.aten.native_dropout_backward, grad, mask, 2.0).status == "pass"
