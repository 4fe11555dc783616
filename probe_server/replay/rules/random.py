"""Random operators. No two devices draw alike, so each is judged by its range and distribution."""

import math
from collections.abc import Callable
from typing import Any

import torch

from probe_server.replay.formats import converted
from probe_server.replay.rule import Law, Rule, always, each
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged

Cdf = Callable[[torch.Tensor], torch.Tensor]


def _shape(a: Arguments) -> tuple[int, ...]:
    if "size" in a:
        return tuple(a.size)
    parameters = (a.get(name) for name in ("self", "mean", "std", "count", "prob"))
    return tuple(torch.broadcast_shapes(*(p.shape for p in parameters if torch.is_tensor(p))))


def _uniform(low: float, high: float, shape: tuple[int, ...]) -> Law:
    def cdf(x: torch.Tensor) -> torch.Tensor:
        return ((x - low) / (high - low)).clamp(0, 1) if high > low else (x >= low).double()

    return Law(cdf, shape, scale=max(abs(low), abs(high)))


def _integers(low: int, high: int, shape: tuple[int, ...]) -> Law:
    return Law(lambda x: ((x.floor() - low + 1) / float(high - low)).clamp(0, 1), shape, whole=True)


def coin(chance: Any, shape: tuple[int, ...]) -> Law:
    return Law(lambda x: torch.where(x >= 1, 1.0, (x >= 0) * (1.0 - chance)), shape, whole=True)


def _normal_cdf(mean: Any, deviation: Any) -> Cdf:
    # With no deviation it is a step, and 0/0 is at the step.
    return lambda x: torch.special.erfc(((mean - x) / deviation).nan_to_num(-math.inf) / 2**0.5) / 2


def _normal(a: Arguments) -> Law:
    mean, deviation = a.get("mean", 0.0), a.get("std", 1.0)
    if a.observed[0].is_complex():  # The variance is shared between the two parts.
        deviation = deviation / 2**0.5
    return Law(_normal_cdf(mean, deviation), _shape(a), scale=abs(mean) + abs(deviation))


def _random(a: Arguments) -> Law:
    """With no upper end, `random_` goes as far as the dtype counts exactly."""
    high = a.get("to")
    return _integers(a.get("from", 0), a.limit if high is None else high, _shape(a))


def _with_limit(a: Arguments, observed: list[Any]) -> Arguments:
    dtype = a.self.dtype
    if dtype.is_floating_point:
        return a.replaced(limit=int(2 / torch.finfo(dtype).eps) + 1)
    return a.replaced(limit=2 if dtype == torch.bool else torch.iinfo(dtype).max + 1)


def _binomial(a: Arguments) -> Law:
    trials, chance = (t[..., None] for t in torch.broadcast_tensors(a["count"], a.prob))
    if trials.numel() * (trials.max().item() + 1 if trials.numel() else 0) > 1e8:
        raise NotJudged("the binomial has too many outcomes to tabulate")
    hits = torch.arange(int(trials.max()) + 1 if trials.numel() else 1, dtype=trials.dtype)
    misses = (trials - hits).clamp(min=0)
    ways = (trials + 1).lgamma() - (hits + 1).lgamma() - (misses + 1).lgamma()
    mass = (ways + hits.xlogy(chance) + misses.xlogy(1 - chance)).exp() * (hits <= trials)
    return Law(lambda x: (mass * (hits <= x[..., None])).sum(-1), _shape(a), whole=True)


def _multinomial(a: Arguments) -> Law:
    """Without replacement, each draw follows the weights that the earlier ones left."""
    weights, drawn = torch.atleast_2d(a.self), torch.atleast_2d(a.observed[0]).long()
    shape = (*a.self.shape[:-1], a.num_samples)
    if tuple(a.observed[0].shape) != shape:
        return Law(torch.zeros_like, shape)
    classes = weights.shape[-1]
    taken = weights.gather(-1, drawn.clamp(0, classes - 1)) * (not a.replacement)
    if not a.replacement and drawn.numel() * a.num_samples > 1e8:
        raise NotJudged("too many draws without replacement to follow")
    totals = torch.nn.functional.pad(weights.cumsum(-1), (1, 0))

    def cdf(x: torch.Tensor) -> torch.Tensor:
        bound = torch.atleast_2d(x).floor().long()
        below = totals.gather(-1, (bound + 1).clamp(0, classes))
        if not a.replacement:
            gone = (drawn[:, None, :] <= bound[:, :, None]) * taken[:, None, :]
            below = below - gone.tril(-1).sum(-1)
        left = totals[:, -1:] - taken.cumsum(-1) + taken
        return torch.reshape(below / left, x.shape)

    return Law(cdf, shape, whole=True)


def _dropout(a: Arguments) -> list[Any]:
    mask, shape = a.observed[1], tuple(a.input.shape)
    if a.train is False:
        return [a.input, None]
    if mask.dtype != torch.bool or tuple(mask.shape) != shape:
        raise NotJudged("its dropout mask is packed in a way that is not known")
    return [a.input * mask * (0.0 if a.p == 1 else 1 / (1 - a.p)), coin(1 - a.p, shape)]


def _unmasked_dropout(a: Arguments) -> Any:
    if a.train and a.p:
        raise NotJudged("its dropout mask is not returned")
    return a.input


def _rrelu(a: Arguments) -> list[Any]:
    """The slopes that it drew come back in `noise`. Those out of range are not believed."""
    slope: Any = (a.lower + a.upper) / 2
    if a.training:
        slope = a.observed[a.noise_at].to(a.self).clamp(a.lower, a.upper)
    outputs: list[Any] = [None] * len(a.observed)
    outputs[0 if a.noise_at else 1] = torch.where(a.self > 0, a.self, a.self * slope)
    return outputs


def _observing(a: Arguments, observed: list[Any]) -> Arguments:
    return a.replaced(observed=observed)


def _drawn(law: Callable[[Arguments], Law]) -> Rule:
    return Rule(reference=law)


def _continuous(cdf: Callable[[Arguments, torch.Tensor], torch.Tensor], scale: str = "") -> Rule:
    return _drawn(lambda a: Law(lambda x: cdf(a, x), _shape(a), scale=abs(a.get(scale, 0.0))))


def _counting(cdf: Callable[[Arguments, torch.Tensor], torch.Tensor]) -> Rule:
    return _drawn(lambda a: Law(lambda x: cdf(a, x.floor()), _shape(a), whole=True))


RULES = [
    *each("rand rand_like", _drawn(lambda a: _uniform(0, 1, _shape(a)))),
    ("uniform", _drawn(lambda a: _uniform(a["from"], a.to, _shape(a)))),
    *each("randn randn_like normal normal_functional", Rule(prepare=_observing, reference=_normal)),
    *each(
        "randint randint_like",
        _drawn(lambda a: _integers(a.get("low", 0), int(a.high), _shape(a))),
    ),
    ("random", Rule(prepare=_with_limit, reference=_random)),
    ("bernoulli", _drawn(lambda a: coin(a.get("p", a.self), _shape(a)))),
    ("exponential", _continuous(lambda a, x: -(-a.lambd * x.clamp(min=0)).expm1())),
    (
        "cauchy",
        _continuous(lambda a, x: ((x - a.median) / a.sigma).atan() / math.pi + 0.5, "median"),
    ),
    ("log_normal", _continuous(lambda a, x: _normal_cdf(a.mean, a.std)(x.clamp(min=0).log()))),
    ("_standard_gamma", _continuous(lambda a, x: torch.special.gammainc(a.self, x.clamp(min=0)))),
    ("geometric", _counting(lambda a, x: 1 - (1 - a.p) ** x.clamp(min=0))),
    (
        "poisson",
        _counting(lambda a, x: torch.special.gammaincc(x.clamp(min=0) + 1, a.self) * (x >= 0)),
    ),
    ("binomial", _drawn(_binomial)),
    ("multinomial", Rule(prepare=_observing, reference=_multinomial)),
    # Any order will do, if each number is there once.
    (
        "randperm",
        Rule(
            exact=always,
            prepare=_observing,
            reference=lambda a: torch.arange(a.n).to(converted(a.observed[0].dtype)),
            invariant=lambda a, outputs: [outputs[0].sort().values],
        ),
    ),
    # An NPU shows this composite whole in inference mode.
    ("dropout", Rule(exact=always, reference=_unmasked_dropout)),
    ("native_dropout", Rule(prepare=_observing, reference=_dropout)),
    (
        "rrelu_with_noise",
        Rule(
            # With `out=`, the noise is written before the result in the schema's order.
            prepare=lambda a, observed: a.replaced(observed=observed, noise_at=int("out" not in a)),
            reference=_rrelu,
        ),
    ),
]
