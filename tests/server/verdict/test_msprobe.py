import math

import pytest
import torch

from probe_server.verdict.metrics import measure

aten = torch.ops.aten


def test_each_figure_on_a_case_worked_by_hand():
    expected = torch.tensor([1, -2, 4, 2**-22, math.inf, math.nan], dtype=torch.float64)
    actual = torch.tensor([1, -2.01, 4.002, 2**-21, math.inf, 0], dtype=torch.float64)
    assert measure(actual, expected, torch.float32) == pytest.approx(
        (
            (1 + 4.02 + 16.008) / math.sqrt(21 * (1 + 2.01**2 + 4.002**2)), math.inf,
            4 / 6, 3 / 6, 2 / 6, 4 / 6, 1 / 6, math.sqrt((0.01**2 + 0.002**2) / 3), 1,
            0.005, 0.0055 / 3, 1 / 2, 2 / 3, 1,
            2**23, (0.01 * 2**22 + 0.002 * 2**21 + 2**23) / 4, 4 / 6,
        )
    )  # fmt: skip


def scaled(factor):
    return lambda x: x.sin() * factor


@pytest.mark.parametrize(
    ("x", "kernel", "status"),
    [
        (torch.linspace(1, 2, 999), scaled(1.00005), "pass"),
        (torch.linspace(1, 2, 999), scaled(1.0005), "warning"),
        (torch.linspace(1, 2, 999), scaled(1.005), "error"),
        (torch.linspace(1, 2, 999), scaled(-1), "error"),
        # msprobe itself gets each of these wrong.
        (torch.linspace(1, 2, 999) / 1e6, scaled(1.5), "error"),
        (torch.linspace(1, 2, 999).bfloat16(), None, "pass"),
        (torch.tensor([1, torch.inf]), None, "pass"),
        (torch.ones(100_000), lambda x: x.sin().index_fill(0, torch.tensor(7), 5), "error"),
    ],
)
def test_two_way(verdict, x, kernel, status):
    assert (
        verdict(aten.sin.default, x, kernel=kernel, method={"standard": "msprobe"}).status == status
    )


@pytest.mark.parametrize(
    ("operator", "shapes", "rest", "standard"),
    [
        (aten.neg.default, [(99,)], (), "二进制一致法"),
        (aten.mul.Tensor, [(99,), (99,)], (), "绝对阈值法"),
        (aten.mm.default, [(30, 30), (30, 30)], (), "ULP误差比对法"),
        (aten.silu.default, [(99,)], (), "标杆比对法"),
        (
            aten.convolution.default,
            [(2, 3, 9), (4, 3, 3)],
            (None, [1], [0], [1], False, [0], 1),
            "双千指标法",
        ),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_three_way(verdict, operator, shapes, rest, standard, dtype):
    args = [*(torch.randn(shape).to(dtype) for shape in shapes), *rest]
    for factor, status in (1, "pass"), (1.05, "error"):
        kernel = lambda *a, factor=factor: operator(*a) * factor  # noqa: E731
        (row,) = verdict(operator, *args, kernel=kernel, method={"three_way": True}).rows
        assert (row.three_way.standard, row.three_way.status) == (standard, status)
