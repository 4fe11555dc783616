"""The arguments and outputs of an entry, from JSON to plain values."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from probe_proto.call import Symbol

MAX_DEPTH = 32
_SYMBOLS = ("dtype", "device", "memory_format", "layout")
_SCALARS = (bool, int, float, str)


class BadEntry(ValueError):
    """One entry cannot be used. The rest of the dump can."""


@dataclass(frozen=True, slots=True)
class TensorRecord:
    """What a dump says of a tensor. A figure that it does not give is None."""

    dtype: str  # As written: `torch.float32`, or MindSpore's `Float32`.
    shape: tuple[int, ...]
    max: float | None = None
    min: float | None = None
    mean: float | None = None
    norm: float | None = None
    finite_max: float | None = None
    finite_min: float | None = None
    requires_grad: bool | None = None
    file: str | None = None
    md5: str | None = None
    strides: tuple[int, ...] | None = None
    fields: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)  # Its JSON.

    @property
    def plain_dtype(self) -> str:
        """`float32`, whichever framework wrote it."""
        return self.dtype.rpartition(".")[2].lower().rstrip("_")

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, slots=True)
class Opaque:
    """An object that the dump only names. `kind` is empty for `{}`: a lost dtype or device."""

    kind: str = ""


Element: TypeAlias = (
    "bool | int | float | complex | str | Symbol | TensorRecord | Opaque"
    " | list[Element] | tuple[Element, ...] | dict[str, Element] | None"
)


def parse_element(content: Any, depth: int = 0) -> Element:
    """Return a value: a `torch.Size` as a tuple, any other sequence as a list. Raises BadEntry."""
    if depth > MAX_DEPTH:
        raise BadEntry(f"a value is nested more than {MAX_DEPTH} deep")
    if isinstance(content, list):
        return [parse_element(item, depth + 1) for item in content]
    if not isinstance(content, dict):
        return content  # type: ignore[no-any-return]
    kind = content.get("type", content.get("class_type"))
    if not isinstance(kind, str):
        return {key: parse_element(item, depth + 1) for key, item in content.items()} or Opaque()
    if "shape" in content or kind.endswith(("Tensor", "Parameter")):
        return _tensor(content)
    return _constant(kind, content.get("value", content.get("format")))


def walk(element: Element, path: str = "") -> Iterator[tuple[str, Element]]:
    """Yield each leaf with its position, such as `.0.1`, appended to `path`."""
    if isinstance(element, list):
        for position, item in enumerate(element):
            yield from walk(item, f"{path}.{position}")
    elif isinstance(element, dict):
        for key, item in element.items():
            yield from walk(item, f"{path}.{key}")
    else:
        yield path, element


def tensors_in(element: Element) -> list[TensorRecord]:
    return [leaf for _, leaf in walk(element) if isinstance(leaf, TensorRecord)]


def _constant(kind: str, value: Any) -> Element:
    bare = kind.rpartition(".")[2]
    if bare in _SYMBOLS and isinstance(value, str | int):
        return Symbol(bare, str(value).removeprefix("torch.").removesuffix(":None"))
    if kind == "ellipsis":
        return Symbol("ellipsis", "")
    if kind == "slice":
        bounds = value if isinstance(value, list) else []
        if len(bounds) != 3 or not all(b is None or isinstance(b, int) for b in bounds):
            raise BadEntry("a slice has no three whole bounds")
        return Symbol("slice", ":".join("" if b is None else str(int(b)) for b in bounds))
    if bare == "Size":
        return _sizes(value, "a size", least=-1)  # As `reshape` and `expand` take it.
    if kind == "complex" and isinstance(value, list) and len(value) == 2:
        real, imaginary = (_figure(part) for part in value)
        if real is not None and imaginary is not None:
            return complex(real, imaginary)
    if kind.startswith("float") and (number := _figure(value)) is not None:
        return float(number)
    if kind in ("bool", "int", "float", "str") and type(value).__name__ != kind:
        raise BadEntry(f"a value of type {kind} is {repr(value)[:40]}")
    return value if isinstance(value, _SCALARS) and "." not in kind else Opaque(kind)


def _tensor(content: dict[str, Any]) -> TensorRecord:
    dtype, strides = content.get("dtype"), content.get("strides", content.get("stride"))
    if not isinstance(dtype, str):
        raise BadEntry("a tensor has no dtype")
    shape = _sizes(content.get("shape"), "a tensor's shape")
    if strides is not None and len(strides := _sizes(strides, "a tensor's strides")) != len(shape):
        raise BadEntry("a tensor's strides do not fit its shape")
    file, md5 = content.get("data_name", content.get("datapath")), content.get("md5")
    requires_grad = content.get("requires_grad")
    return TensorRecord(
        dtype,
        shape,
        max=_figure(content.get("Max")),
        min=_figure(content.get("Min")),
        mean=_figure(content.get("Mean")),
        norm=_figure(content.get("Norm")),
        finite_max=_figure(content.get("Max_except_inf_nan")),
        finite_min=_figure(content.get("Min_except_inf_nan")),
        requires_grad=requires_grad if isinstance(requires_grad, bool) else None,
        file=file if isinstance(file, str) and file not in ("", "-1") else None,
        md5=md5 if isinstance(md5, str) else None,
        strides=strides,
        fields=content,
    )


def _sizes(value: Any, what: str, least: int = 0) -> tuple[int, ...]:
    if not isinstance(value, list) or not all(type(n) is int and least <= n < 2**63 for n in value):
        raise BadEntry(f"{what} is not a list of whole numbers")
    return tuple(value)


def _figure(value: Any) -> float | None:
    """A strict JSON tool rewrites `NaN` and `Infinity` as strings."""
    if isinstance(value, float) or (isinstance(value, int) and abs(value) <= 2**64):
        return value
    try:
        return float(value) if isinstance(value, str | int) else None
    except (ValueError, OverflowError):
        return None
