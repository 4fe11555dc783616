"""The binding of native/comparison.h. ctypes releases the GIL for the length of a pass."""

import ctypes
from collections.abc import Sequence
from functools import cache
from itertools import count, takewhile
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from probe_server.verdict.metrics import Totals

KINDS = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2, torch.float64: 3}
_PATH = Path(__file__).with_name("libprobe_comparison.so.1")
_Figures = ctypes.c_double * (len(Totals._fields) + 2)


class _Operands(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("actual", "before", "expected", "suspects")),
        ("size", ctypes.c_int64),
        ("actual_kind", ctypes.c_int32),
        ("before_kind", ctypes.c_int32),
    )


class Library:
    def __init__(self, path: Path = _PATH) -> None:
        self._native = native = ctypes.CDLL(str(path))
        native.probe_variant.restype = ctypes.c_char_p
        native.probe_compare.restype = ctypes.c_bool
        # Those that this CPU can run, the fastest first.
        self.variants = [n.decode() for n in takewhile(bool, map(native.probe_variant, count()))]
        self.variant = self.variants[0]

    def compare(
        self,
        actual: torch.Tensor,
        expected: torch.Tensor,
        before: torch.Tensor | None,
        limits: Sequence[float],
    ) -> tuple[list[float], NDArray[np.uint8]]:
        """Return the fields of `Totals` in comparison.h, and the suspects' bits."""
        if not accepts(actual, expected, before):
            raise ValueError("the native comparison cannot read these tensors")
        actual, expected = (side.resolve_neg().contiguous() for side in (actual, expected))
        suspects = np.zeros(-(-actual.numel() // 8), np.uint8)
        operands = _Operands(actual.data_ptr(), None, expected.data_ptr(), suspects.ctypes.data)
        operands.size, operands.actual_kind = actual.numel(), KINDS[actual.dtype]
        if before is not None:
            before = before.resolve_neg().contiguous()
            operands.before, operands.before_kind = before.data_ptr(), KINDS[before.dtype]
        figures, bounds = _Figures(), (ctypes.c_double * len(limits))(*limits)
        variant = self.variants.index(self.variant)
        self._native.probe_compare(variant, ctypes.byref(operands), bounds, figures)
        return list(figures), suspects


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
def library() -> Library | None:
    """None if it was not built."""
    try:
        return Library()
    except OSError:
        return None
