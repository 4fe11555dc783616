"""The one pass over every element of an output: in C++ where it can be, and plainly elsewhere."""

import ctypes
from functools import cache
from itertools import count, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from probe_server.replay import formats
from probe_server.verdict import metrics
from probe_server.verdict.metrics import ErrorTotals
from probe_server.verdict.output_pair import OutputPair

_CHUNK = 1 << 16
# An element that kept its old value is stale if that is off by this share of the least allowance.
_STALE_EXCESS = 0.25
KINDS = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2, torch.float64: 3}
_PATH = Path(__file__).with_name("libprobe_comparison.so.2")
_Figures = ctypes.c_double * (len(ErrorTotals._fields) + 2)


class ErrorScan(NamedTuple):
    """The figures that one pass finds in an output."""

    totals: ErrorTotals
    ratio: float  # The largest error over the least allowance.
    stale: bool  # Whether an element that should have changed has its old value.
    marks: bytes | memoryview = b""  # A bit for each element, set if it is beyond that allowance.

    def suspects(self, size: int) -> torch.Tensor:
        bits = np.unpackbits(np.frombuffer(self.marks, np.uint8), count=size, bitorder="little")
        return torch.from_numpy(bits.view(np.bool_))


def scan(pair: OutputPair) -> ErrorScan:
    loaded, (actual, before) = library(), pair.given
    fits = pair.dtype in KINDS and accepts(actual, pair.expected, before)
    return native_scan(pair, loaded) if loaded and fits else plain_scan(pair)


def native_limits(pair: OutputPair) -> tuple[float, ...]:
    dtype = pair.dtype
    return (*metrics.limits_of(dtype), *formats.number_format(dtype), pair.least_share)


def native_scan(pair: OutputPair, library: "ComparisonLibrary") -> ErrorScan:
    (actual, before), limits = pair.given, native_limits(pair)
    (*totals, ratio, stale), marks = library.compare(actual, pair.expected, before, limits)
    return ErrorScan(ErrorTotals(*totals), ratio, bool(stale), marks)


def plain_scan(pair: OutputPair) -> ErrorScan:
    """Scan without C++. Whole numbers have no allowance, and get only their totals."""
    (actual, before), expected, dtype = pair.given, pair.expected, pair.dtype
    if not formats.is_inexact(dtype):
        equal = torch.equal(actual.cpu(), expected.cpu())
        totals = (
            ErrorTotals(actual.numel()) if equal else metrics.plain_totals(actual, expected, dtype)
        )
        return ErrorScan(totals, 0.0, False)
    actual, expected = actual.reshape(-1), expected.reshape(-1)
    before = None if before is None else before.reshape(-1)
    totals, marks, ratio, stale = ErrorTotals(), bytearray(), 0.0, False
    for start in range(0, len(actual), _CHUNK):
        here = slice(start, start + _CHUNK)
        chunk = OutputPair(actual[here].cpu(), expected[here].cpu(), dtype)
        totals = totals.joined(metrics.plain_totals(chunk.actual, chunk.expected, dtype))
        excess = chunk.error().div_(chunk.least_allowance())
        if before is not None and not stale:
            unchanged = chunk.actual == formats.converted(before[here].cpu())
            stale = bool((unchanged & (excess > _STALE_EXCESS)).any())
        ratio = max(ratio, float(excess.max()))
        marks += np.packbits(excess.numpy() > 1, bitorder="little").data
    return ErrorScan(totals, ratio, stale, memoryview(marks))


class _Operands(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("actual", "before", "expected", "suspects")),
        ("size", ctypes.c_int64),
        ("actual_kind", ctypes.c_int32),
        ("before_kind", ctypes.c_int32),
    )


class ComparisonLibrary:
    """The binding of native/comparison.h. ctypes releases the GIL for the length of a pass."""

    def __init__(self, path: Path = _PATH) -> None:
        self._native = loaded = ctypes.CDLL(str(path))
        loaded.probe_variant.restype = ctypes.c_char_p
        loaded.probe_compare.restype = ctypes.c_bool
        # Those that this CPU can run, the fastest first.
        self.variants = [n.decode() for n in takewhile(bool, map(loaded.probe_variant, count()))]
        self.variant = self.variants[0]

    def compare(
        self,
        actual: torch.Tensor,
        expected: torch.Tensor,
        before: torch.Tensor | None,
        limits: tuple[float, ...],
    ) -> tuple[list[float], memoryview]:
        """Return the fields of `Totals` in comparison.h, and the suspects' bits."""
        if not accepts(actual, expected, before):
            raise ValueError("the native comparison cannot read these tensors")
        actual, expected, size = _dense(actual), _dense(expected), actual.numel()
        suspects = bytearray(-(-size // 8) or 1)
        marks = ctypes.addressof(ctypes.c_char.from_buffer(suspects))
        operands = _Operands(
            actual.data_ptr(), None, expected.data_ptr(), marks, size, KINDS[actual.dtype]
        )
        if before is not None:
            before = _dense(before)
            operands.before, operands.before_kind = before.data_ptr(), KINDS[before.dtype]
        figures, variant = _Figures(), self.variants.index(self.variant)
        self._native.probe_compare(variant, ctypes.byref(operands), _packed(limits), figures)
        return figures[:], memoryview(suspects)[: -(-size // 8)]


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.resolve_neg().contiguous()


@cache
def _packed(limits: tuple[float, ...]) -> ctypes.Array[ctypes.c_double]:
    return (ctypes.c_double * len(limits))(*limits)


def accepts(actual: torch.Tensor, expected: torch.Tensor, before: torch.Tensor | None) -> bool:
    return expected.dtype == torch.float64 and all(
        side.is_cpu
        and side.dtype in KINDS
        and side.shape == actual.shape
        and side.layout == torch.strided
        and (side.data_ptr() or not side.numel())  # Autograd's lazy zeros have no memory.
        for side in (actual, expected, before)
        if side is not None
    )


@cache
def library() -> ComparisonLibrary | None:
    """Return the native library, or None if it was not built."""
    try:
        return ComparisonLibrary()
    except OSError:
        return None
