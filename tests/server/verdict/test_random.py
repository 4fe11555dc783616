import pytest
import torch

aten = torch.ops.aten
N = 20_000
DRAWS = {
    "uniform": lambda x: x.uniform_(-2, 3),
    "normal": lambda x: x.normal_(1, 0.02),
    "exponential": lambda x: x.exponential_(2),
    "log_normal": lambda x: x.log_normal_(0, 0.5),
    "cauchy": lambda x: x.cauchy_(),
    "geometric": lambda x: x.geometric_(0.3),
    "bernoulli": lambda x: x.bernoulli_(0.9),
    "random": lambda x: x.random_(3, 200),
    "random to its limit": lambda x: x.random_(),
    "rand": torch.rand_like,
    "poisson": lambda x: torch.poisson(x + 4),
    "multinomial": lambda x: torch.multinomial(x[:50] + 1, 2000, True),
    "without replacement": lambda x: torch.multinomial(torch.rand(300, 9), 9),
    "randperm": lambda x: torch.randperm(99),
    "dropout": lambda x: torch.native_dropout(x + 3, 0.2, True),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", DRAWS)
def test_honest_draws_pass(verdict, name, dtype):
    found = verdict(DRAWS[name], torch.zeros(N, dtype=dtype))
    assert (found.status, found.message.strip()) == ("pass", "")


def with_outlier(x, *bounds):
    x.uniform_(*bounds)[5] = 3.001
    return x


@pytest.mark.parametrize(
    ("operator", "args", "kernel", "cause"),
    [
        (aten.normal_.default, (0, 2), lambda x, *_: x.normal_(0, 2.5), "not distributed"),
        (aten.normal_.default, (0, 2), lambda x, *_: x, "not distributed"),
        (aten.uniform_.default, (-2, 3), with_outlier, "outside the range"),
        (aten.bernoulli_.float, (0.9,), lambda x, p: x.bernoulli_(0.87), "not distributed"),
        (aten.bernoulli_.float, (0.9,), lambda x, p: x.bernoulli_(p).mul_(2), "outside the range"),
    ],
)
def test_faulty_draws(verdict, operator, args, kernel, cause):
    found = verdict(operator, torch.zeros(N), *args, kernel=kernel)
    assert found.status == "error" and cause in found.message


@pytest.mark.parametrize(
    ("scale", "kept", "statuses"), [(1.0, 0.8, ["error", "pass"]), (1.25, 0.7, ["pass", "error"])]
)
def test_dropout_is_judged_against_its_mask(verdict, scale, kept, statuses):
    def kernel(x, p, train):
        mask = torch.rand(N) < kept
        return x * mask * scale, mask

    found = verdict(aten.native_dropout.default, torch.randn(N), 0.2, True, kernel=kernel)
    assert [row.status for row in found.rows] == statuses
