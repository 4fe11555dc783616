"""How far two honest runs may be apart at one tensor, given the operator and its inputs.

A dump is not replayed, so operators are known by name, in families. One of no family is taken to
round several times and to amplify little.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from probe_proto.formats import BFLOAT16, FLOAT16, SHORTENED
from probe_server.compare import cross_framework_names
from probe_server.compare.rows import FLOAT32_ROUNDOFF, Distance, RowPair
from probe_server.dumps.names import Name

_FAMILIES = {
    # They round once, after sums in at least float32.
    "simple": r"[ri]?(add|sub|mul|(true)?div)|addc(mul|div)|lerp|neg|abs|r?sqrt|pow|square|exp|sin"
    r"|cos|silu|gelu|(leaky_)?relu|tanh|sigmoid|sum|mean|linear|[a-z]*mm|r?matmul|conv\dd|to|cat",
    # The result may be far smaller than the inputs, and keeps their absolute error.
    "additive": r"[ri]?(add|sub)|lerp|getitem|select|split.*|chunk|narrow|unbind|index.*|gather"
    r"|diff|take.*|.*relu.*|clamp.*|clip|a?m(ax|in)(imum)?|where|masked_.*|tri[lu]|diag.*"
    r"|.*pool.*|topk|embedding|.*loss|cross_entropy|log_?softmax|logsumexp|dist|cdist|interpolate",
    "summing": r"(nan|cum)?(sum|mean)|trace|.*avg_?pool.*",
    "product": r"linear|[a-z]*mm|r?matmul|mv|v?dot|einsum|tensordot|conv.*",
    # An absolute error of the input is a relative one of the result.
    "exponential": r"exp.*|.*softmax.*|sin|cos|sinh|cosh|polar|cross_?entropy.*|sigmoid|tanh",
    "attention": r".*(attention|attn).*",
    "norm": r"(.*(layer|batch|group|instance|rms)_?norm.*)|normalize|var|std|var_mean|std_mean",
    # The result's error is greatest where the last tensor is least.
    "dividing": r"[ri]?(true)?div(ide)?|addcdiv|reciprocal|rsqrt|log(2|10|it)?|tan|atan2|angle",
    # No bound follows from sizes alone.
    "unbounded": r".*(inv(erse)?|solve|svd|eig|qr|cholesky|det|lstsq|adam|lamb)[a-z]{0,4}(_.*)?",
    # The least change may turn an element by a whole step.
    "stepping": r"round|floor.*|ceil|trunc|sign|sgn|frac|[fi]?mod|remainder|.*quant.*|histc",
    # Likewise for the gradient.
    "kinked": r".*relu.*|max.*|min.*|amax|amin|.*max_?pool.*|clamp.*|clip|abs|hard.*|.*threshold"
    r"|topk|sort|median|l1_?loss|grid_sample|.*margin.*",
    "ordering": r"topk|(arg)?sort|(arg)?m(ax|in)|median|mode|kthvalue|.*max_?pool.*",
    "random": r".*dropout.*|rand.*|bernoulli|normal|uniform|multinomial|exponential|gumbel.*",
    # They return memory as it was, or ignore what their first argument holds.
    "allocating": r"(new_)?empty.*|resize.*",
    "overwriting": r"copy|fill|zero|normal|uniform|random|exponential|.*_like|new_.*",
}
# Adam divides by its epsilon, which is about this much smaller than a gradient.
_UNBOUNDED = 1e5
# A call has several inputs, and each may count more than once, as in a square.
_GROWTH = 4
# In roundoffs: two sides that each round once differ by less than one, and two steps are usual.
_ROUNDS_ONCE, _ROUNDS_OFTEN = 2, 6
_SHORT_FORMATS = {**SHORTENED, "float16": FLOAT16, "bfloat16": BFLOAT16}
_SHORT_ROUNDOFFS = {name: number.unit for name, number in _SHORT_FORMATS.items()}
# Beyond this, a difference that rounding can explain could hide any fault.
TOO_NOISY = 1 / 8


class TensorScale(NamedTuple):
    """The size and magnitudes of a floating tensor."""

    elements: int
    dimensions: int
    size: float  # RMS.
    top: float
    least: float  # Its smallest magnitude, or 0 if that is not known.


class Deviation(NamedTuple):
    """Differences, each relative to the size of the tensor."""

    rms: float = 0.0
    peak: float = 0.0
    scale: float = 0.0  # Of the norm, in which independent errors average out.


class ErrorModel(NamedTuple):
    """How rounding, and the differences in a call's inputs, reach one tensor."""

    roundoff: float
    inherited: Deviation
    simple: bool = False
    amplification: float = 1.0
    cancellation: float = 1.0  # How much larger the result would be if nothing cancelled.
    turning: float = 0.0  # The noise on values at which the result jumps.
    keeps_scale: bool = False  # Whether errors of different elements are independent.


def excess(row: RowPair, model: ErrorModel) -> float:
    """Return the difference over its allowance. Above 1, rounding does not explain it."""
    assert row.distance
    found = measured(row.distance)
    if math.isinf(found.rms):
        return math.inf
    own = (_ROUNDS_ONCE if model.simple else _ROUNDS_OFTEN) * model.roundoff + row.distance.slack
    # A simple operator sums in float32, whatever it returns.
    summing = min(model.roundoff, FLOAT32_ROUNDOFF) if model.simple else model.roundoff
    own += 2 * summing * (model.cancellation - 1)
    gain = _GROWTH * model.amplification * model.cancellation
    noise, share = model.inherited, averaging(row)
    if model.turning:  # That share of the elements turns, or a few, each by its whole size.
        return found.rms / (own + gain * noise.rms + 2 * math.sqrt(model.turning) + share / 2)
    ratios = [
        found.rms / (own + gain * noise.rms),
        found.peak / (2 * own + 1.5 * gain * max(noise.peak, noise.rms)),
    ]
    if model.keeps_scale:
        ratios.append(found.scale / (own + gain * (noise.scale + noise.rms * share)))
    return max(ratios)


@lru_cache(maxsize=4096)
def families(api: str) -> frozenset[str]:
    """Return the families of `linear`, `__add__`, `linalg.inv`, or a module's path and class."""
    bare = api.rpartition(".")[2].lower().removeprefix("_foreach_").strip("_")
    spellings = bare, cross_framework_names.operator(api)
    return frozenset(
        name
        for name, pattern in _FAMILIES.items()
        if any(re.fullmatch(pattern, spelling) for spelling in spellings)
    )


def inner_roundoff(name: Name, contexts: Sequence[Any]) -> float:
    """Return the rounding of a format that the call computes in, though no tensor has it."""
    if not families(name.api) & {"product", "attention"} and name.kind != "VF":
        return 0.0
    unit = "conv" if "conv" in name.api.lower() else "rnn" if name.kind == "VF" else "matmul"
    formats: list[object] = []
    for context in contexts:
        if not isinstance(context, Mapping):
            # msprobe does not say, and NPUs and GPUs both shorten these by default.
            formats.append("tf32" if unit != "matmul" else "")
        elif isinstance(flags := context.get("precision", {}), Mapping):
            formats += [flags.get(f"{unit}_fp32"), context.get("autocast")]
    return max((_SHORT_ROUNDOFFS.get(str(word), 0.0) for word in formats), default=0.0)


def scale_of(row: RowPair) -> TensorScale:
    """Return the size and magnitudes of the bench's tensor."""
    assert row.records and row.distance
    record = row.records[1]
    low, high = record.min or 0.0, record.max or 0.0
    least = min(abs(low), abs(high)) if low * high > 0 else 0.0
    return TensorScale(record.size, len(record.shape), row.distance.size, row.distance.top, least)


def amplification(
    kinds: frozenset[str], inputs: Sequence[TensorScale], output: TensorScale, backward: bool
) -> float:
    """Return the factor on a relative error. In backward, `inputs` are those of the forward."""
    if not inputs:
        return 1.0
    if "unbounded" in kinds:
        return _UNBOUNDED
    if "attention" in kinds and len(inputs) > 1:  # The largest score, for heads of a usual width.
        return max(1.0, 3 * inputs[0].size * inputs[1].size) * (2 if backward else 1)
    if "exponential" in kinds and (backward or "additive" not in kinds):
        return max(1.0, inputs[0].top / 2)
    if "dividing" in kinds:
        divisor = inputs[-1]
        if divisor.least:
            return max(1.0, divisor.size / divisor.least)
        return (output.top / output.size) ** 2 if output.size else 1.0
    return 2.0 if "norm" in kinds else 1.0


def uncancelled(kinds: frozenset[str], inputs: Sequence[TensorScale], output: TensorScale) -> float:
    """Return the RMS that a forward result would have if nothing in it cancelled."""
    if not inputs:
        return 0.0
    first = inputs[0]
    if "summing" in kinds:  # It covers a mean too, whose errors need not be independent.
        terms = max(1.0, first.elements / output.elements)
        return first.size * math.sqrt(terms) if output.size > first.size else first.size
    if "additive" in kinds:
        crest = output.size / output.top if output.top else 1.0
        return max(max(operand.size, operand.top * crest) for operand in inputs)
    if "product" in kinds and len(inputs) > 1:
        return _product(first, inputs[1], output)
    return 1.0 if "dividing" in kinds and len(inputs) == 1 and first.top < 2 else 0.0


def uncancelled_gradient(
    kinds: frozenset[str],
    inputs: Sequence[TensorScale],
    arriving: TensorScale,
    gradient: TensorScale,
) -> float:
    """Return `uncancelled` for a gradient. A bias's before a norm or softmax cancels to nothing."""
    summed = arriving.size * math.sqrt(max(1.0, arriving.elements / gradient.elements))
    if gradient.dimensions < 2 or "additive" in kinds:
        return summed if gradient.elements <= arriving.elements else 0.0
    if "product" in kinds and len(inputs) > 1:
        others = [other for other in inputs[:2] if other.elements != gradient.elements]
        return max(_product(arriving, other, gradient) for other in others or inputs[:2])
    if "norm" in kinds and inputs and inputs[0].size:
        return arriving.size / inputs[0].size
    if "exponential" in kinds or "attention" in kinds:
        return arriving.size * (arriving.size / arriving.top if arriving.top else 0.0) / 2
    others = [other for other in inputs if other.elements == arriving.elements > gradient.elements]
    return summed * others[0].size if others else 0.0


def _product(left: TensorScale, right: TensorScale, output: TensorScale) -> float:
    """Return the RMS of a product. Of p x k and k x q, the three counts give k."""
    terms = math.sqrt(left.elements * right.elements / output.elements)
    return left.size * right.size * math.sqrt(max(1.0, terms))


def largest(noises: Iterable[Deviation]) -> Deviation:
    return Deviation(*map(max, zip(Deviation(), *noises, strict=True)))


def measured(distance: Distance) -> Deviation:
    if not distance.size or not distance.top:
        return Deviation(*[0.0 if distance.same else math.inf] * 3)
    return Deviation(distance.rms / distance.size, distance.peak / distance.top, distance.scale)


def averaging(row: RowPair) -> float:
    """Return the most of its elements' noise that reaches a tensor's norm."""
    assert row.records and row.distance
    norm = row.distance.size * math.sqrt(row.records[0].size)
    return min(1.0, 4 * row.distance.top / norm) if norm else 1.0
