"""Says in one sentence how an output is wrong, and maps where its wrong elements are."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from probe_proto.call import Call, Tensor, leaves
from probe_proto.torch_values import to_torch
from probe_server.diagnosis import overflows
from probe_server.replay import formats
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged
from probe_server.verdict.output_verdict import Fault

# A pattern in fewer elements could be chance.
_ENOUGH = 16
_NEARLY_ALL = 0.98
_NARROW = (torch.bfloat16, torch.float16)
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_MOST_VARIANTS = 16
_MOST_CELLS = 32
_ALL_ZEROS = "the output is all zeros"


def is_contiguous(record: Tensor) -> bool:
    step = 1
    for size, stride in zip(reversed(record.shape), reversed(record.strides), strict=True):
        if size > 1 and stride != step:
            return 0 in record.shape
        step *= size
    return True


def case_of(call: Call) -> list[str]:
    """Return the dtypes, the shapes and the layout of a call's inputs."""
    tensors = call.inputs or [v for v in leaves(call.result) if isinstance(v, Tensor)]
    shapes = [str(list(tensor.shape)) for tensor in tensors[:4]]
    if len(tensors) > 4:
        shapes.append("...")
    return [
        ", ".join(dict.fromkeys(tensor.dtype[:20] for tensor in tensors))[:100],
        ", ".join(shapes)[:200],
        "contiguous" if all(map(is_contiguous, tensors)) else "strided",
    ]


def diagnose(call: Call, fault: Fault, is_excerpt: bool = False) -> str:
    """Return the sentence of the first pattern that the fault shows, or an empty one.

    A large output is diagnosed by its worst block, which speaks for all only if all or none of the
    rest failed. An excerpt's rows are not neighbours, so they show no region.
    """
    if fault.decision.pattern:
        return fault.decision.pattern
    actual, expected, off = fault.output.actual, fault.expected, fault.decision.off
    if actual is None or off is None or not torch.is_tensor(expected) or actual.is_complex():
        return ""
    if actual.shape != expected.shape or not located(fault):
        return ""
    if (whole := fault.whole) and not whole.actual.count_nonzero():
        return _ALL_ZEROS
    shows = _Patterns(call, fault, actual, off)
    alone, everywhere = (whole.failed == 1, whole.everywhere) if whole else (True, True)
    tests = [
        (alone or everywhere, shows.inner_overflow),
        (alone, shows.non_finite),
        (alone, shows.flipped_bit),
        (not whole, shows.unwritten),
        (everywhere, shows.ignored_argument),
        (not whole, shows.misread_strides),
        (not is_excerpt, shows.region),
        (everywhere, shows.lower_precision),
        (everywhere, shows.scale),
        (alone, shows.lone),
    ]
    found = next(filter(None, (test() for applies, test in tests if applies)), "")
    in_part = found and (is_excerpt or (whole and whole.checked < 1))
    return f"{found}, in the part that was checked" if in_part else found


def located(fault: Fault) -> bool:
    """Whether `off` points into the output itself, and not into a product of factors."""
    actual, off, rule = fault.output.actual, fault.decision.off, fault.replay.rule
    if actual is None or off is None or not torch.is_tensor(fault.expected):
        return False
    if fault.position is None or rule.invariant is None:
        return True
    outputs = [output.actual for output in fault.replay.outputs]
    seen = fault.replay.comparable(outputs)[fault.position]
    if seen.shape != actual.shape:
        return False
    own = formats.converted(actual).take(off).to(seen.dtype)
    return bool(torch.equal(seen.take(off).nan_to_num(), own.nan_to_num()))


class _Patterns:
    """The tests for each known pattern. Each returns its sentence, or an empty one."""

    def __init__(self, call: Call, fault: Fault, actual: torch.Tensor, off: torch.Tensor) -> None:
        self._call, self._fault, self._off = call, fault, off
        self._raw, self._actual = actual, actual.double()
        self._expected: torch.Tensor = fault.expected.double()
        inexact = actual.is_floating_point()
        self._unit = formats.number_format(actual.dtype).unit if inexact else 0.0

    def inner_overflow(self) -> str:
        return overflows.diagnose(self._fault)

    def non_finite(self) -> str:
        actual, expected = self._actual.take(self._off), self._expected.take(self._off)
        if not actual.isfinite().any() and expected.isfinite().all():
            kind = "NaN" if actual.isnan().all() else "infinite" if actual.isinf().all() else ""
            count = "one element is" if len(actual) == 1 else f"{len(actual):,} elements are"
            return f"{count} {kind or 'NaN or infinite'} where the result is finite"
        if actual.isfinite().all() and not expected.isfinite().any():
            return "it gives finite values where the result is NaN or infinite"
        return ""

    def flipped_bit(self) -> str:
        if len(self._off) != 1 or not self._unit or self._raw.element_size() not in _INTEGERS:
            return ""
        size, value = self._raw.element_size(), self._raw.take(self._off)
        masks = (1 << torch.arange(8 * size)).to(_INTEGERS[size])
        mended = (value.view(_INTEGERS[size]) ^ masks).view(value.dtype).double()
        expected = self._expected.take(self._off)
        # In 16 bits a wider margin would make a match by chance likely.
        margin = expected.abs() * self._unit * (1 if size == 2 else 64)
        fits = ((mended - expected).abs() <= margin).nonzero().flatten()
        beyond_doubt = (value.double() - expected).abs() > 32 * margin
        return f"one flipped bit (bit {int(fits[0])})" if len(fits) and beyond_doubt else ""

    def unwritten(self) -> str:
        if self._actual.numel() >= _ENOUGH and not self._actual.any():
            return _ALL_ZEROS
        before = self._fault.output.before
        if before is not None and before.shape == self._raw.shape and before.equal(self._raw):
            return "the output was never written"
        return ""

    def ignored_argument(self) -> str:
        arguments = self._fault.replay.wide_arguments()
        names = []
        for _, (name, neutral) in zip(range(_MOST_VARIANTS), _neutral(arguments), strict=False):
            if self._follows(arguments.replaced(**{name: neutral})):
                names.append(name)
        if len(set(names)) != 1:
            return ""
        (name,) = set(names)
        return f"as if argument {name if name.startswith('#') else f'`{name}`'} were ignored"

    def misread_strides(self) -> str:
        arguments = self._fault.replay.wide_arguments()
        for record in self._call.inputs[:_MOST_VARIANTS]:
            if (misread := _as_if_contiguous(record)) is None:
                continue
            given = to_torch(record).double()

            def swap(leaf: Any, given: torch.Tensor = given, misread: Any = misread) -> Any:
                return misread if formats.holds_fractions(leaf) and leaf.equal(given) else leaf

            if self._follows(arguments.mapped(swap)):
                return "as if a strided input were read as contiguous"
        return ""

    def region(self) -> str:
        if whole := self._fault.whole:
            return _region(whole.wrong, whole.actual, whole.checked)
        wrong = torch.zeros(self._actual.numel(), dtype=torch.bool).index_fill_(0, self._off, True)
        return _region(wrong.view(self._actual.shape), self._expected)

    def lower_precision(self) -> str:
        if self._unit != formats.SINGLE_UNIT or self._actual.unique().numel() < _ENOUGH:
            return ""
        size = self._expected.abs().nan_to_num(0, 0, 0)
        error = (self._actual - self._expected).abs().nan_to_num(0, 0, 0)
        for dtype in _NARROW:
            unit, name = formats.number_format(dtype).unit, str(dtype).removeprefix("torch.")
            fits = self._actual.equal(formats.rounded(self._actual, dtype))
            fits &= not self._expected.equal(formats.rounded(self._expected, dtype))
            if fits and error.norm() <= 8 * unit * size.norm():
                return f"as if computed in {name}"
            narrowed = partial(formats.rounded, dtype=dtype)
            if self._follows(self._fault.replay.wide_arguments().mapped_floats(narrowed)):
                return f"as if its inputs were rounded to {name}"
        return ""

    def scale(self) -> str:
        actual, expected = self._actual.flatten(), self._expected.flatten()
        size = expected.abs().nan_to_num(0, 0, 0)
        informative = (size > 0) & (size >= size.median())  # The small ones may have cancelled.
        if not self._unit or expected[informative].unique().numel() < _ENOUGH:
            return ""
        excess = actual[informative] / expected[informative] - 1
        gain = float(excess.median())
        if not ((excess - gain).abs() < abs(gain) / 2).double().mean() >= _NEARLY_ALL:
            return ""
        if (excess - gain).abs().median() > max(abs(gain) / 50, 2 * self._unit * abs(1 + gain)):
            return ""
        if not -0.4 < gain < 0.9:
            return f"{1 + gain:.3g} times the right value throughout"
        return f"{abs(gain) * 100:.2g}% too {'large' if gain > 0 else 'small'} throughout"

    def lone(self) -> str:
        many = self._actual.numel() >= _ENOUGH
        return "a single element is wrong" if many and len(self._off) == 1 else ""

    def _follows(self, arguments: Arguments) -> bool:
        """Whether the output is what the reference makes of `arguments`, where that is known."""
        other = None
        with suppress(NotJudged, RuntimeError, TypeError, ValueError, IndexError, ArithmeticError):
            other = self._fault.replay.evaluate(arguments)[self._fault.position or 0]
        if not torch.is_tensor(other) or other.is_sparse or other.shape != self._actual.shape:
            return False
        known = ~other.isnan()
        gap, error = (self._actual - other).abs(), (self._actual - self._expected).abs()
        near = gap <= other.abs() * (3 * self._unit)
        explained = (near | (gap <= error / 16)).take(self._off)[known.take(self._off)]
        # Nor may it spoil elements that were right.
        typical = other[known].abs().nan_to_num(0, 0, 0).median() * (64 * self._unit)
        harmless = (near | (gap <= 2 * error + typical))[known]
        return (
            len(explained) >= min(_ENOUGH, self._actual.numel())
            and float(explained.double().mean()) >= _NEARLY_ALL
            and float(harmless.double().mean()) >= _NEARLY_ALL
        )


def _region(wrong: torch.Tensor, values: torch.Tensor, checked: float = 1.0) -> str:
    """All the wrong elements lie in one stretch of one axis, and fill much of it."""
    shape, count, found = wrong.shape, int(wrong.count_nonzero()), []
    for axis, size in enumerate(shape if count else ()):
        others = tuple(dim for dim in range(len(shape)) if dim != axis)
        places = np.flatnonzero(wrong.numpy().any(others))
        first, last = int(places[0]), int(places[-1])
        share = (last - first + 1) / size
        if share > 0.5 or count < max(4, share * checked * shape.numel() / 4):
            continue
        inside = values.narrow(axis, first, last - first + 1).count_nonzero()
        if not inside == values.count_nonzero() > 0:  # Or the rest is zero, and shows nothing.
            found.append((share, _stretch(first, last, axis, shape)))
    return f"only {min(found)[1]}" if found else ""


def _neutral(arguments: Arguments) -> Iterator[tuple[str, Any]]:
    """Yield each argument with the values that it would have if it were not read."""
    for name, value in list(arguments.items())[1:]:
        if isinstance(value, bool):
            if name not in ("train", "training") or _has_both_modes(arguments):
                yield name, not value
        elif isinstance(value, float) or name in ("alpha", "beta", "value"):
            if not torch.is_tensor(value):
                yield from ((name, neutral) for neutral in (1, 0) if value != neutral)
        elif name == "approximate":
            yield name, "tanh" if value == "none" else "none"
        elif torch.is_tensor(value) and any(word in name for word in ("bias", "mask", "weight")):
            yield name, None


def _has_both_modes(arguments: Arguments) -> bool:
    """A batch norm's other mode reads its other statistics, and the kernel crashes without them."""
    statistics = [v for name, v in arguments.items() if name.startswith(("running_", "save_"))]
    if "running_mean" not in arguments:
        return "momentum" not in arguments
    return all(torch.is_tensor(value) and value.numel() for value in statistics)


def _as_if_contiguous(record: Tensor) -> torch.Tensor | None:
    """Return what a kernel that ignores the strides would read, with NaN for memory not sent."""
    count = math.prod(record.shape)
    if "float" not in record.dtype or is_contiguous(record) or not count:
        return None
    places = torch.zeros((), dtype=torch.long)
    for size, stride in zip(record.shape, record.strides, strict=True):
        places = places[..., None] + torch.arange(size) * stride
    memory, inside = torch.full((count,), math.nan, dtype=torch.float64), places < count
    memory[places[inside]] = to_torch(record).double()[inside]
    return memory.view(record.shape)


def _stretch(first: int, last: int, axis: int, shape: torch.Size) -> str:
    word, along = "position", f" along axis {axis}"
    if axis == len(shape) - 1:
        word, along = "column" if axis else "element", ""
    elif len(shape) == 2:
        word, along = "row", ""
    count = last - first + 1
    if first == 0 or last == shape[axis] - 1:
        end = "first" if first == 0 else "last"
        return f"the {end} {word}{along}" if count == 1 else f"the {end} {count} {word}s{along}"
    return f"{word} {first}{along}" if count == 1 else f"{word}s {first} to {last}{along}"


def error_map(fault: Fault) -> dict[str, Any] | None:
    """Return the share of wrong elements in each cell. The last axis makes the columns."""
    actual, off = fault.output.actual, fault.decision.off
    if actual is None or off is None or not actual.numel() or not located(fault):
        return None
    if fault.whole and fault.whole.checked < 1:  # What was not checked would look right.
        return None
    actual = fault.whole.actual if fault.whole else actual
    width = actual.shape[-1] if actual.dim() else 1
    height = actual.numel() // width
    rows, columns = _bin_sizes(height), _bin_sizes(width)
    wrong = torch.zeros(len(rows) * len(columns), dtype=torch.long)
    for some in fault.whole.wrong_indices() if fault.whole else [off]:
        row, column = some // width * len(rows) // height, some % width * len(columns) // width
        wrong += torch.bincount(row * len(columns) + column, minlength=len(wrong))
    shares = wrong.view(len(rows), len(columns)) / rows.outer(columns)
    cells = [[float(f"{share:.2g}") for share in line] for line in shares.tolist()]
    return {"shape": list(actual.shape), "cells": cells}


def _bin_sizes(size: int) -> torch.Tensor:
    count = min(size, _MOST_CELLS)
    return (-(-torch.arange(count + 1) * size // count)).diff()
