"""ATen operators that only an accelerator has a kernel for, or shows whole."""

import pytest
import torch

from tests.server.replay.calls import DTYPES, altered, check, gradients, honest

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def status_of(operator, kernel, *args, **kwargs):
    return check(str(operator._schema), kernel, *args, **kwargs)[0]


def assert_judged(operator, results, *args):
    """`results` pass, and a fault in any one of them is found."""
    assert check(str(operator._schema), lambda *_: results, *args) == ("pass", "")
    for index in range(len(results) if isinstance(results, tuple) else 1):
        faulty = altered(lambda *_: results, index, lambda y: y * 1.25)
        assert status_of(operator, faulty, *args) == "error"


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_steps_of_a_synchronised_batch_norm(dtype):
    """Two ranks hold 3 and 5 samples. The results come from a plain batch norm of all 8."""
    given, incoming = (torch.randn(2, 8, 6, 5) * 3 + 1).to(dtype)
    x, grad, (weight, bias) = given.float(), incoming.float(), torch.randn(2, 6)

    def norm(x, *others):
        return aten.native_batch_norm(x, *others, *[None] * (4 - len(others)), True, 0.1, 1e-5)

    running = torch.randn(6), torch.rand(6)
    updated = [values.clone() for values in running]
    y, mean, invstd = norm(x, weight, bias, *updated)
    assert_judged(aten.batch_norm_stats.default, (mean, invstd), given, 1e-5)
    assert_judged(
        aten.batch_norm_elemt.default, y.to(dtype), given, weight, bias, mean, invstd, 0.1
    )

    def gather(x, means, invstds, running_mean, running_var, *others):
        running_mean.copy_(updated[0])
        running_var.copy_(updated[1])
        return mean, invstd

    parts = map(torch.stack, zip(*(norm(part)[1:] for part in x.split([3, 5])), strict=True))
    args = (given[:3], *parts, *running, 0.1, 1e-5, torch.tensor([15.0, 25.0]))
    operator = aten.batch_norm_gather_stats_with_counts.default
    assert status_of(operator, lambda *_: (mean, invstd), *args) == "error"
    assert status_of(operator, gather, *args) == "pass"

    dx, dweight, dbias = gradients(norm, grad, x, weight, bias)
    sums, args = (dbias, dweight / invstd), (incoming, given, mean, invstd, weight)
    operator = aten.batch_norm_backward_reduce.default
    assert_judged(operator, (*sums, dweight, dbias), *args, True, True, True)
    assert status_of(operator, lambda *_: (*sums, None, None), *args, True, False, False) == "pass"
    counts = torch.tensor([15, 25], dtype=torch.int32)
    assert_judged(aten.batch_norm_backward_elemt.default, dx.to(dtype), *args, *sums, counts)


@pytest.mark.skipif("dtype" not in aten.mm.overloads(), reason="this torch has no such overloads")
@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("mm", [(9, 70), (70, 8)]),
        ("bmm", [(2, 9, 70), (2, 70, 8)]),
        ("addmm", [(8,), (9, 70), (70, 8)]),
        ("baddbmm", [(2, 9, 8), (2, 9, 70), (2, 70, 8)]),
    ],
)
@pytest.mark.parametrize(
    ("finish", "status"),
    [
        (lambda y: y, "pass"),
        (lambda y: y.bfloat16().float(), "error"),
        (lambda y: y.bfloat16(), "error"),
    ],
)
def test_a_product_into_a_wider_dtype(name, shapes, finish, status):
    def kernel(*args):
        return finish(honest(getattr(torch, name), torch.float32)(*args[:-1]))

    args = [torch.randn(shape).bfloat16() for shape in shapes]
    assert status_of(getattr(aten, name).dtype, kernel, *args, torch.float32) == status


def test_a_masked_scale():
    x, mask = torch.randn(64), torch.randint(2, (64,), dtype=torch.uint8)
    assert_judged(aten._masked_scale.default, torch.where(mask > 0, x * 2, 0), x, mask, 2.0)


@pytest.mark.parametrize(
    ("order", "stable", "status"),
    [
        ([1, 3, 0, 2], True, "pass"),
        ([3, 1, 2, 0], False, "pass"),
        ([3, 1, 2, 0], True, "error"),
        ([1, 1, 0, 2], False, "error"),
        ([1, 0, 3, 2], False, "error"),
    ],
)
def test_argsort_may_order_ties_freely_unless_it_is_stable(order, stable, status):
    x = torch.tensor([1.0, 0.0, 1.0, 0.0])
    operator, options = (
        (aten.argsort.stable, {"stable": True}) if stable else (aten.argsort.default, {})
    )
    assert status_of(operator, lambda *_, **__: torch.tensor(order), x, **options) == status


@pytest.mark.parametrize(
    ("results", "flags", "status"),
    [
        (([7, 2], [0, 1, 0], [2, 1]), (False, True, True), "pass"),
        (([7, 2], [0, 1, 0], [2, 1]), (True, True, True), "error"),
        (([7, 2], [1, 0, 1], [2, 1]), (False, True, True), "error"),
        (([7, 2], [0, 1, 0], [1, 2]), (False, True, True), "error"),
        (([7, 7], [0, 1, 0], [2, 1]), (False, True, True), "error"),
        (([2, 7], [9, 9, 9, 9], [1, 2]), (True, False, True), "pass"),
    ],
)
def test_unique_owes_only_what_was_asked_for(results, flags, status):
    def kernel(*args):
        return tuple(map(torch.tensor, results))

    assert status_of(aten._unique2.default, kernel, torch.tensor([7, 2, 7]), *flags) == status
