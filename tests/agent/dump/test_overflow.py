import math

import pytest
import torch

ALL = {"overflow_nums": -1}
LOWEST = torch.finfo(torch.float32).min
SCORES, FUTURE = torch.ones(3, 3), torch.ones(3, 3).triu(1).bool()


def found(data):
    return {name: entry["context"].get("overflow") for name, entry in data.items()}


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        (lambda: (SCORES * 1e5).half().sin() + 1, {"Tensor.half.0": "inf", "Tensor.sin.0": "nan"}),
        (lambda: (SCORES * -123456.0).half(), {"Tensor.half.0": "inf"}),
        (lambda: (SCORES * FUTURE * 0.5).log(), {"Tensor.log.0": "inf"}),
        (lambda: (SCORES - math.inf).softmax(-1), {"Tensor.softmax.0": "nan"}),
        (lambda: SCORES.masked_fill(FUTURE, -math.inf).softmax(-1), {}),
        (lambda: (SCORES + torch.full((3, 3), -math.inf).triu(1)).softmax(-1), {}),
        (lambda: FUTURE * LOWEST + FUTURE * LOWEST, {}),
        (lambda: (FUTURE * -1e9).half(), {}),
        (lambda: FUTURE.float().log(), {}),
    ],
)
def test_overflows_and_masks(dumps, job, expected):
    data = dumps.run(job, "overflow_check", ALL)
    assert found(data) == {f"{name}.forward": kind for name, kind in expected.items()}


def test_only_the_first_is_dumped_with_its_input_as_it_was(dumps, capfd):
    x = torch.tensor([1.0, 99.0])
    data = dumps.run(lambda: (x.exp_(), SCORES / 0), "overflow_check")
    assert list(data) == ["Tensor.exp_.0.forward"]
    assert dumps.tensor(data["Tensor.exp_.0.forward"]["input_args"][0]).tolist() == [1, 99]
    assert "made an infinity, at test_overflow.py:" in capfd.readouterr().err


def test_a_backward_comes_with_its_forward(dumps):
    x = torch.tensor([0.0, 1.0], requires_grad=True)
    data = dumps.run(lambda: (x * 2).pow(0.5).sum().backward(), "overflow_check", ALL)
    assert found(data) == {"Tensor.pow.0.forward": None, "Tensor.pow.0.backward": "inf"}
    assert dumps.tensor(data["Tensor.pow.0.forward"]["input_args"][0]).tolist() == [0, 2]
    assert dumps.tensor(data["Tensor.pow.0.backward"]["input"][0]).tolist() == [1, 1]


def test_a_nan_from_elsewhere_is_mentioned_and_blames_nobody(dumps, capfd):
    x = torch.tensor([math.nan])
    assert dumps.run(x.sin, "overflow_check") == {}
    assert "Tensor.sin.0.forward was given a NaN" in capfd.readouterr().err
