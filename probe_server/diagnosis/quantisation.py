"""Names what a quantised kernel got wrong: a scale, a zero point, an axis or an order of packing.

Each mistake is tried on the reference. One is named if it explains nearly all of the error.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from probe_proto.call import leaves, map_leaves
from probe_server.replay import codes, formats
from probe_server.replay.scaled.product import is_restated
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged, suppress_unless_out_of_memory
from probe_server.verdict.output_verdict import Fault

# What a mistake is called, and the output that it gives, if it can be made in this call.
Mistake = tuple[str, Any]
Change = Callable[[Tensor], Tensor]

# A pattern in fewer elements could be chance.
_ENOUGH = 16
_ENOUGH_IN_LINE = 8
# The share of the error that a mistake may leave unexplained.
_LEFT_OVER = 1 / 3
_MOST_COLUMNS = 4096
_SCALE, _ZERO_POINT = re.compile("scale"), re.compile("offset|zero")
_OF_SCALES: dict[str, Change] = {
    "were ignored": torch.ones_like,
    "were inverted": torch.reciprocal,
    "were applied twice": torch.square,
    "had only its first value": lambda scale: scale.flatten()[0].expand_as(scale),
}
_OF_ZERO_POINTS: dict[str, Change] = {
    "were ignored": torch.zeros_like,
    "had the other sign": torch.neg,
}
_ORDERS = {2: "the two halves of each byte were swapped", 8: "each int32 began at its highest bits"}


def diagnose(fault: Fault) -> str:
    """Return the sentence for a fault of an operator on quantised numbers, or an empty one."""
    replay, actual = fault.replay, fault.output.actual
    if replay.rule.quantised is None or fault.position is None or fault.decision.off is None:
        return ""
    if actual is None or actual.numel() < 2 or (fault.whole and not fault.whole.everywhere):
        return ""
    return _Search(fault, fault.position).best()


def _reversed_in(size: int, dim: int, x: Tensor) -> Tensor:
    dim %= x.dim()
    return torch.unflatten(x, dim, (-1, size)).flip(dim + 1).flatten(dim, dim + 1)


class _Search:
    """The mistakes that one output may show, and how well each explains it."""

    def __init__(self, fault: Fault, position: int) -> None:
        self._replay, self._position = fault.replay, position
        self._arguments = fault.replay.wide_arguments()
        assert fault.replay.rule.quantised is not None
        self._form = fault.replay.rule.quantised(fault.replay.arguments).get(position)
        outputs: list[Any] = [output.actual for output in fault.replay.outputs]
        dtype = outputs[position].dtype
        self._unit = formats.number_format(dtype).unit if dtype.is_floating_point else 0.0
        if self._form:
            outputs[position] = self._form.code.decode(outputs[position])
        self._actual: Tensor = fault.replay.comparable(outputs)[position].double()
        self._expected: Tensor = self._given(self._arguments)

    def best(self) -> str:
        if not self._actual.any():
            return ""
        kinds = self._by_arguments(), self._by_axis(), self._by_packing(), self._fitted()
        tried = [(name, self._miss(output)) for kind in kinds for name, output in kind]
        error, least = self._miss(self._expected), min((m for _, m in tried), default=torch.inf)
        if not least < error * _LEFT_OVER:
            return ""
        # The later ones have more freedom, so they always fit a little better.
        return next(name for name, miss in tried if miss <= max(2 * least, error / 1000))

    def _miss(self, output: Any) -> float:
        """Return the size of the error that is left if `output` is taken as the right one."""
        if not torch.is_tensor(output) or output.shape != self._actual.shape:
            return torch.inf
        if (~output.isfinite() & self._expected.isfinite()).any():
            return torch.inf
        if self._form:
            gap = self._form.distance(self._actual, output)
        else:
            gap = ((self._actual - output).abs() - output.abs() * self._unit).clamp(min=0)
        return float(gap.nan_to_num(0, 0, 0).norm())

    def _given(self, arguments: Arguments) -> Any:
        with suppress_unless_out_of_memory(NotJudged, RuntimeError, IndexError, ValueError):
            outputs = self._replay.comparable(self._replay.evaluate(arguments), arguments)
            return outputs[self._position].double()
        return None

    def _changed(self, key: str, change: Change) -> Any:
        with suppress_unless_out_of_memory(RuntimeError):
            value = map_leaves(lambda t: None if t is None else change(t), self._arguments[key])
            return self._given(self._arguments.replaced(**{key: value}))
        return None

    def _named(self, pattern: re.Pattern[str]) -> Iterator[tuple[str, str]]:
        """Yield the keys of the tensors that are such, with the operator's own names for them."""
        names = self._arguments.get("names")
        for key, value in self._arguments.items():
            is_own = names is None or key in names or key == "smooth_scale"
            if is_own and pattern.search(key) and any(map(torch.is_tensor, leaves(value))):
                yield key, f"`{(names or {}).get(key, key)}`"

    def _by_arguments(self) -> Iterator[Mistake]:
        kinds = ("scale", _SCALE, _OF_SCALES), ("zero point", _ZERO_POINT, _OF_ZERO_POINTS)
        for kind, pattern, changes in kinds:
            for key, name in self._named(pattern):
                for what, change in changes.items():
                    yield f"a wrong {kind}: as if {name} {what}", self._changed(key, change)

    def _by_axis(self) -> Iterator[Mistake]:
        a = self._arguments
        if not is_restated(a):
            key, x = next(iter(a.items()))
            if x.dim() > 1 and x.shape[-1] == x.shape[-2]:
                output = self._given(a.replaced(**{key: x.mT}, returned=[]))
                output = output.mT if getattr(output, "shape", None) == x.shape else output
                yield "a wrong axis: as if its scales ran along the other one", output
            return
        for key, name in self._named(re.compile("(left|right)_scale")):
            along_terms = self._changed(key, lambda scale: scale.mT)
            yield f"a wrong axis: as if {name} ran along the terms of the sum", along_terms
            bare = self._changed(key, torch.ones_like)
            lines = "columns" if key == "left_scale" else "rows"
            if bare is not None and a.join == "one":
                with suppress_unless_out_of_memory(RuntimeError):
                    yield f"a wrong axis: as if {name} ran along the {lines}", bare * a[key][0].mT

    def _by_packing(self) -> Iterator[Mistake]:
        names = self._arguments.get("names", {})
        for key, (dim, code) in self._arguments.get("packed", {}).items():
            mistake = f"a wrong packing order in `{names.get(key, key)}`: "
            for size, order in _ORDERS.items():
                yield (
                    f"{mistake}as if {order}",
                    self._changed(key, partial(_reversed_in, size, dim)),
                )
            if code.name == codes.INT4.name:
                unsigned = self._changed(key, lambda x: x % 16)
                yield f"a wrong zero point: as if `{names.get(key, key)}` had no sign", unsigned
            if key == "right":
                yield f"{mistake}its columns come out in another order", self._nearest_columns()
        if self._form and self._form.code.bits == 4:
            for size, order in _ORDERS.items():
                if size <= self._form.code.per_element:
                    output = _reversed_in(size, -1, self._expected)
                    yield f"a wrong packing order: as if {order}", output

    def _nearest_columns(self) -> Tensor | None:
        actual, expected = (x.flatten(0, -2).nan_to_num() for x in (self._actual, self._expected))
        if len(actual) < 2 or actual.shape[1] > _MOST_COLUMNS:
            return None
        nearest = torch.cdist(actual.T, expected.T).argmin(1)
        return self._expected[..., nearest] if 2 * len(nearest.unique()) > len(nearest) else None

    def _fitted(self) -> Iterator[Mistake]:
        """Yield the mistakes that have a size, which least squares finds."""
        actual, expected = self._actual, self._expected
        usable = actual.isfinite() & expected.isfinite()
        if self._form:
            usable &= actual.abs() < self._form.code.largest
            expected = self._form.nearest(expected) if self._form.code is codes.E8M0 else expected
        if usable.sum() < (_ENOUGH if self._form or is_restated(self._arguments) else 2):
            return

        def fit(direction: Tensor, *dims: int) -> Tensor:
            parts = (actual - expected) * direction, direction * direction
            along, length = (p.where(usable, 0).sum(dims or None, bool(dims)) for p in parts)
            return (along / length).nan_to_num(0)

        gain = fit(expected)
        yield f"a wrong scale: {_gain(float(gain))} throughout", expected * (1 + gain)
        if self._form:
            shift = fit(torch.ones_like(expected))
            yield f"a wrong zero point: every value is off by {shift:+.2g}", expected + shift
        elif is_restated(self._arguments):
            raised = self._changed("right", lambda x: x + 1)
            shift = fit(raised - expected)
            sentence = f"a wrong zero point: as if each weight were off by {shift:+.2g}"
            yield sentence, expected + shift * (raised - expected)
        for dim, line in (-2, "column"), (-1, "row"):
            if expected.dim() > 1 and expected.shape[dim] >= _ENOUGH_IN_LINE:
                gains = fit(expected, dim)
                if gains.abs().median() > gains.abs().max() / 100:  # Or a few lines are just wrong.
                    yield f"a wrong scale for each {line}", expected * (1 + gains)


def _gain(gain: float) -> str:
    if not -0.4 < gain < 0.9:
        return f"{1 + gain:.3g} times the right value"
    return f"{abs(gain) * 100:.2g}% too {'large' if gain > 0 else 'small'}"
