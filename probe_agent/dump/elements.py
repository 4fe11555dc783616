"""A call's arguments and results as dump.json's elements."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

Element: TypeAlias = dict[str, Any]

NO_STATISTICS = {"Max": None, "Min": None, "Mean": None, "Norm": None}
# msprobe refuses deeper nesting, and a longer list is data on its way to becoming a tensor.
_DEEPEST = 8
_MOST_ITEMS = 4096
_LONGEST_TEXT = 4096


class Describer:
    """Turns nested arguments or results into elements, and notes the paths of their tuples.

    `special` describes the framework's own values, given their path, and else returns None.
    """

    def __init__(self, special: Callable[[Any, str], Element | None]) -> None:
        self.tuples: list[str] = []
        self._special = special
        self._enclosing: list[int] = []

    def items(self, values: Any, path: str) -> list[Any]:
        return [self._value(value, f"{path}.{at}") for at, value in enumerate(values)]

    def members(self, values: Mapping[Any, Any], path: str) -> dict[str, Any]:
        keys = ((key if isinstance(key, str) else repr(key), key) for key in values)
        return {text: self._value(values[key], f"{path}.{text}") for text, key in keys}

    def _value(self, value: Any, path: str) -> Any:
        if value is None:
            return None
        if (element := self._special(value, path) or _scalar(value)) is not None:
            return element
        inside = _contents(value)
        if inside is None or len(self._enclosing) >= _DEEPEST or id(value) in self._enclosing:
            return {"type": "unknown", "class": type(value).__name__}
        self._enclosing.append(id(value))
        try:
            if isinstance(inside, dict):
                return self.members(inside, path)
            if isinstance(inside, tuple):
                self.tuples.append(path)
            return self.items(inside, path)
        finally:
            self._enclosing.pop()


def leaves_in(value: Any, enclosing: tuple[int, ...] = ()) -> Iterator[Any]:
    """Yield what `Describer` finds in an argument, in the same order."""
    if (inside := _contents(value)) is None:
        yield value
    elif len(enclosing) < _DEEPEST and id(value) not in enclosing:
        for item in inside.values() if isinstance(inside, dict) else inside:
            yield from leaves_in(item, (*enclosing, id(value)))


def elements_in(described: Any) -> Iterator[Element]:
    """Yield the elements in what `Describer` returned."""
    if isinstance(described, dict) and isinstance(described.get("type"), str):
        yield described
    elif described is not None:
        for item in described.values() if isinstance(described, dict) else described:
            yield from elements_in(item)


def _contents(value: Any) -> dict[Any, Any] | list[Any] | tuple[Any, ...] | None:
    if hasattr(type(value), "__dataclass_fields__"):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, list | tuple | dict):
        if len(value) > _MOST_ITEMS:
            return None
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return dict(zip(value._fields, value, strict=False))
        return dict(value.items()) if isinstance(value, dict) else value
    return None


def _scalar(value: Any) -> Element | None:
    if isinstance(value, list | tuple | dict):
        return None
    if type(value).__module__ == "numpy" and type(value).__name__.startswith("bool"):
        value = bool(value)
    if isinstance(value, bool):
        return {"type": "bool", "value": value}
    if isinstance(value, int | numbers.Integral):
        return {"type": "int", "value": int(value)}
    if isinstance(value, float | numbers.Real):
        return {"type": "float", "value": float(value)}
    if isinstance(value, str) and len(value) <= _LONGEST_TEXT:
        return {"type": "str", "value": value}
    if isinstance(value, complex):
        return {"type": "complex", "value": [value.real, value.imag]}
    if value is Ellipsis:
        return {"type": "ellipsis", "value": "..."}
    if isinstance(value, slice):
        bounds = (value.start, value.stop, value.step)
        if all(bound is None or isinstance(bound, numbers.Integral) for bound in bounds):
            return {"type": "slice", "value": [b if b is None else int(b) for b in bounds]}
    return None


def not_finite(low: float, high: float, counts: dict[str, int]) -> Element:
    """Return the statistics of a tensor that has NaNs or infinities, given their `counts`.

    `low` and `high` are the finite extremes, the wrong way round if there are none.
    """
    values = {"nan": math.nan, "posinf": math.inf, "neginf": -math.inf}
    finite = [low, high] if low <= high else []
    present = [values[kind] for kind in counts]
    if "nan" in counts:
        found = dict.fromkeys(NO_STATISTICS, math.nan)
    else:
        extremes = present + finite
        found = {"Max": max(extremes), "Min": min(extremes), "Mean": sum(present), "Norm": math.inf}
    least, most = finite or (None, None)
    return {**found, "Max_except_inf_nan": most, "Min_except_inf_nan": least, **counts}
