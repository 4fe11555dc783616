"""Tells whether a wrong result comes of a value that overflowed on the way to it."""

from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode

from probe_proto.call import map_leaves
from probe_proto.torch_operators import only_lays_out
from probe_proto.torch_values import dtype_name
from probe_server.replay import formats, schemas
from probe_server.replay.skip_reasons import NotJudged, suppress_unless_out_of_memory
from probe_server.verdict.output_verdict import Fault

_ALIKE_UNITS = 8
_NEARLY_ALL = 0.98


def diagnose(fault: Fault) -> str:
    """Run the reference step by step in a narrower range, and see if it goes wrong in that way."""
    actual, off, replay = fault.output.actual, fault.decision.off, fault.replay
    if actual is None or off is None or fault.position is None or not actual.is_floating_point():
        return ""
    seen, number = actual.double().take(off), formats.number_format(actual.dtype)
    if not ((expected := fault.expected.take(off)).abs() <= number.largest).all():
        return ""
    for dtype in dict.fromkeys([torch.float32, replay.working_dtype]):
        with suppress_unless_out_of_memory(RuntimeError, ValueError, TypeError, NotJudged):
            with _InRangeOf(dtype) as mode:
                result = replay.evaluate(replay.wide_arguments())[fault.position].take(off)
            rounding = result.abs().nan_to_num(0, 0) * (_ALIKE_UNITS * number.unit)
            spoilt = ~((expected - result).abs() <= rounding)
            # What a kernel makes of an infinity depends on its formula.
            alike = spoilt & (~seen.isfinite() | ((seen - result).abs() <= rounding))
            if mode.largest and alike.double().mean() >= _NEARLY_ALL:
                return (
                    f"a value of {mode.largest:.3g} overflows {dtype_name(dtype)} inside the "
                    "kernel, though its result fits"
                )
    return ""


class _InRangeOf(TorchDispatchMode):
    """A mode that takes operators apart, and makes an infinity of what the dtype cannot hold."""

    def __init__(self, dtype: torch.dtype) -> None:
        TorchDispatchMode.__init__(self)
        self.largest = 0.0  # Of the values that overflowed.
        self._limit = formats.number_format(dtype).largest
        self._open: set[Any] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if only_lays_out(func) or schemas.written(func):
            return func(*args, **kwargs)
        if func in self._open or func.namespace != "aten" or func not in decomposition_table:
            return map_leaves(self._limited, func(*args, **kwargs))
        self._open.add(func)
        try:
            with self:
                return decomposition_table[func](*args, **kwargs)
        finally:
            self._open.remove(func)

    def _limited(self, value: Any) -> Any:
        if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
            return value
        beyond = (value.abs() > self._limit) & value.isfinite()
        if not beyond.any():
            return value
        self.largest = max(self.largest, float(value[beyond].abs().max()))
        return torch.where(beyond, value * torch.inf, value)
