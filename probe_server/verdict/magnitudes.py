"""The size of a call's values, and the NaNs and infinities among them. No verdict depends on it."""

import math
import re
from typing import Any

import numpy as np
import torch

from probe_proto.call import Call, Tensor, leaves
from probe_proto.formats import FORMATS
from probe_server.verdict.outcome import CallValues, Contents, Row, Status

# Of a long list of tensors, this many finite ones are described, and as many of the others.
_MOST_TENSORS = 8
_PART = 1 << 20
# These take only the shape of their first argument, or overwrite all of it.
_IGNORES_FIRST = re.compile(
    r"aten\.(_foreach_)?(copy_?|fill_?|zero_?|normal_|uniform_|bernoulli_|\w+_like|new_\w+)\."
)
# Bounds and norms' orders may be infinite, and nothing comes of that.
_TAKES_BOUNDS = re.compile(r"clamp|clip|norm|hardtanh|dist")
# By dtype: the width of an element or of a complex one's part, NumPy's type that holds it, and the
# bits by which that is wider.
_LAYOUTS = {
    **dict.fromkeys(("float64", "complex128"), (8, np.float64, 0)),
    **dict.fromkeys(("float32", "complex64"), (4, np.float32, 0)),
    **dict.fromkeys(("float16", "complex32"), (2, np.float16, 0)),
    "bfloat16": (2, np.float32, 16),
}


def measure(tensor: torch.Tensor) -> tuple[float, int]:
    """Return the largest finite magnitude, and how many values are not finite."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    largest, non_finite = 0.0, 0
    for part in tensor.reshape(-1).split(_PART):
        sizes = np.abs(part.double().numpy(force=True))
        if not math.isfinite(top := sizes.max(initial=0)):
            finite = np.isfinite(sizes)
            non_finite += sizes.size - int(np.count_nonzero(finite))
            top = sizes.max(initial=0, where=finite)
        largest = max(largest, float(top))
    return largest, non_finite


def overflowed(expected: torch.Tensor, dtype: torch.dtype) -> float | None:
    """Return the reference's extreme, if that is finite and at the limit of `dtype` or beyond."""
    if not (expected.is_floating_point() and dtype.is_floating_point):
        return None
    extremes = torch.aminmax(expected)
    if not extremes.max < math.inf:  # A mask has only negative infinities, and is spared this pass.
        extremes = torch.aminmax(expected.nan_to_num(0, 0, 0))
    value = max(filter(math.isfinite, map(float, extremes)), key=abs, default=0.0)
    return value if abs(value) > torch.finfo(dtype).max / 2 else None


def of_call(call: Call, rows: list[Row]) -> CallValues | None:
    """Describe what a call read, and what it gave if that is not all finite."""
    if call.unreadable:
        return None
    ignored = call.args[:1] if _IGNORES_FIRST.match(call.operator) else ()
    given = list(leaves([call.args[len(ignored) :], call.incoming, call.outputs]))
    written = [t for at, t in enumerate(call.inputs) if at in call.writes] if call.writes else []
    # An `out` is a keyword, and what it held is not read.
    given += [v for v in leaves(list(call.kwargs.values())) if not any(v is w for w in written)]
    is_finite = all(row.non_finite == 0 and row.status is not Status.SKIP for row in rows)
    made = [] if is_finite else [*leaves(call.result), *call.writes.values()]
    constants = [] if _TAKES_BOUNDS.search(call.operator) else given
    return CallValues(
        inputs=_described(given, written),
        outputs=_described(made, []),
        constant=next((v for v in constants if type(v) is float and not math.isfinite(v)), None),
    )


def _described(values: list[Any], written: list[Tensor]) -> list[Contents]:
    described: list[Contents] = []
    counts = [0, 0]
    for value in values:
        if isinstance(value, Tensor) and value.dtype in FORMATS and len(value.data):
            if (contents := _contents(value, any(value is w for w in written))) is None:
                continue
            counts[contents.is_finite] += 1
            if counts[contents.is_finite] <= _MOST_TENSORS:
                described.append(contents)
    return described


def _contents(tensor: Tensor, written: bool) -> Contents | None:
    """Return None for a tensor whose bytes cannot be its elements."""
    data = tensor.data
    if tensor.dtype in _LAYOUTS:
        width, real, shift = _LAYOUTS[tensor.dtype]
    elif dtype := getattr(torch, tensor.dtype, None):  # Of 8 bits.
        narrow = torch.from_numpy(np.frombuffer(data, np.uint8).copy()).view(dtype)
        data, (width, real, shift) = narrow.float().numpy().data.cast("B"), _LAYOUTS["float32"]
    else:
        return None
    if len(data) % width:
        return None

    def as_real(codes: Any) -> Any:
        return (codes.astype(np.uint32) << shift if shift else codes).view(real)

    # Floats of one sign are ordered as their bits are, and NumPy compares integers fastest.
    codes = np.frombuffer(data, f"u{width}")
    sign = 1 << 8 * width - 1
    top = max(int(codes.view(f"i{width}").max()), int(codes.max()) & ~sign)
    largest = float(as_real(np.array([top], codes.dtype))[0])
    nans = above = below = 0
    if not math.isfinite(largest):
        largest = 0.0
        for start in range(0, len(codes), _PART):
            part = as_real(codes[start : start + _PART])
            nans += int(np.count_nonzero(np.isnan(part)))
            above += int(np.count_nonzero(part == np.inf))
            below += int(np.count_nonzero(part == -np.inf))
            largest = max(largest, float(np.abs(part[np.isfinite(part)]).max(initial=0)))
    on_host = tensor.device == "cpu"
    facts = tensor.requires_grad, on_host, written
    return Contents(tensor.dtype, len(codes), largest, nans, above, below, *facts)
