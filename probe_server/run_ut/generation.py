"""A tensor from its statistics. The same call gets the same values on every machine."""

import math
from typing import TypeGuard

import torch

from probe_proto.call import Symbol
from probe_proto.errors import WireError
from probe_proto.torch_values import from_symbol
from probe_server.dumps.elements import BadEntry, TensorRecord

# A least value this far below the rest is a mask's, and no sample of the data.
_MASK_DEPTH = -9000.0
_MASKED_SHARE = 0.3
_EXACT_IN_FLOAT32 = 2**24


def dtype_of(record: TensorRecord) -> torch.dtype:
    try:
        dtype: torch.dtype = from_symbol(Symbol("dtype", record.plain_dtype))
    except WireError as error:
        raise BadEntry(str(error)) from None
    return dtype


def is_constant(record: TensorRecord) -> bool:
    """Whether its figures give every element. Old releases pass all of them through float32."""
    if not record.size:
        return True
    if record.max is None or record.max != record.min or "complex" in record.dtype:
        return False
    if "float" in record.dtype:
        return record.plain_dtype != "float64"
    return abs(record.max) < _EXACT_IN_FLOAT32


def generate(record: TensorRecord, source: torch.Generator) -> torch.Tensor:
    dtype = dtype_of(record)
    if dtype == torch.bool:
        flat = _bools(record, source)
    elif dtype.is_complex:  # The figures are those of the magnitudes.
        angles = torch.rand(record.size, generator=source, dtype=torch.float64) * math.tau
        flat = torch.polar(_floats(record, torch.float64, source).abs(), angles)
    elif dtype.is_floating_point:
        flat = _floats(record, dtype, source)
    else:
        flat = _integers(record, dtype, source)
    return flat.to(dtype).reshape(record.shape)


def with_true_count(shape: tuple[int, ...], count: int, source: torch.Generator) -> torch.Tensor:
    return (torch.randperm(math.prod(shape), generator=source) < count).reshape(shape)


def _bools(record: TensorRecord, source: torch.Generator) -> torch.Tensor:
    if isinstance(count := record.fields.get("nonzero"), int) and 0 <= count <= record.size:
        return with_true_count((record.size,), count, source)
    if record.max is not None and record.max == record.min:
        return torch.full((record.size,), bool(record.max))
    return with_true_count((record.size,), (record.size + 1) // 2, source)


def _integers(record: TensorRecord, dtype: torch.dtype, source: torch.Generator) -> torch.Tensor:
    limits = torch.iinfo(dtype)
    low, high = (
        int(max(limits.min, min(end, limits.max, 2**63 - 2))) if is_finite(end) else 0
        for end in (record.min, record.max)
    )
    _require_order(low, high)
    return _with_ends(torch.randint(low, high + 1, (record.size,), generator=source), low, high)


def _floats(record: TensorRecord, dtype: torch.dtype, source: torch.Generator) -> torch.Tensor:
    """Bell-shaped around the mean, since a few outliers set the range of most real tensors."""
    size, top, bottom = record.size, record.max, record.min
    if top is not None and top == bottom:
        return torch.full((size,), float(top), dtype=torch.float64)
    high = top if is_finite(top) else record.finite_max
    low = bottom if is_finite(bottom) else record.finite_min
    masked = bottom is not None and bottom <= _MASK_DEPTH * max(abs(top or 0.0) / 50, 1)
    low, high = _finite_range(None if masked and low == bottom else low, high, masked)
    _require_order(low, high)
    centre, spread = low / 2 + high / 2, high / 4 - low / 4
    if not masked and size and record.mean is not None and record.norm is not None:
        variance = record.norm * (record.norm / size) - record.mean * record.mean
        # Both figures may have been rounded to 16 bits, which can leave nothing of the variance.
        if low <= record.mean <= high and record.mean * record.mean / 50 < variance < math.inf:
            centre, spread = record.mean, math.sqrt(variance)
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    values = (torch.randn(size, generator=source, dtype=wide) * spread + centre).double()
    # Clamping would pile up equal values at the ends, so those beyond are drawn again.
    beyond = ~((values >= low) & (values <= high))
    share = torch.rand(int(beyond.sum()), generator=source, dtype=torch.float64)
    near = max(low, centre - 2 * spread), min(high, centre + 2 * spread)
    values[beyond] = near[0] * (1 - share) + near[1] * share
    values = _with_ends(values, low, high)
    if masked and size > 1 and bottom is not None:
        hidden = torch.rand(size, generator=source) < _MASKED_SHARE
        if len(record.shape) and record.shape[-1] > 1:  # So that no row is hidden wholly.
            hidden[:: record.shape[-1]], hidden[1] = False, True
        else:
            hidden[0], hidden[-1] = True, False
        values[hidden] = bottom
    if size and top is not None and not math.isfinite(top):
        values[size // 2] = top
    return values


def _finite_range(low: float | None, high: float | None, masked: bool) -> tuple[float, float]:
    if not is_finite(high):
        high = abs(low) or 1.0 if is_finite(low) else 1.0
    if not is_finite(low):
        low = 0.0 if masked and high == 0 else high - (2 * abs(high) or 1.0)
    return low, high


def _with_ends(values: torch.Tensor, low: float, high: float) -> torch.Tensor:
    if len(values):
        values[0], values[-1] = low, high
    return values


def _require_order(low: float, high: float) -> None:
    if low > high:
        raise BadEntry("a tensor's Min is above its Max")


def is_finite(figure: object) -> TypeGuard[float]:
    return isinstance(figure, int) or (isinstance(figure, float) and math.isfinite(figure))
