"""MindSpore's tensors and constants as dump.json's elements, and tensors as files."""

import io
import math
import zlib
from functools import partial
from typing import Any, ClassVar

import mindspore
import numpy

from probe_agent.dump import elements
from probe_agent.dump.adapter import Retained, Role
from probe_agent.dump.dumper import Dumper
from probe_agent.dump.elements import Element
from probe_agent.mindspore import values
from probe_agent.mindspore.values import Array
from probe_agent.online.gaps import Unreadable
from probe_proto.call import Tensor

# A piece in float64 stays in the CPU's cache for all its passes.
_PIECE = 1 << 15


class MindSporeTensors:
    """Implements `dump.adapter.Tensors`, for live tensors and for gradients' copies on the host."""

    tensor_type: ClassVar[type] = mindspore._c_expression.TensorPy

    def __init__(self, dumper: Dumper) -> None:
        self._dumper = dumper

    def describe_constant(self, value: object) -> Element | None:
        return {"type": "mindspore.dtype", "value": str(value)} if values.is_dtype(value) else None

    def describe(self, tensor: Any, file: str, unread: str) -> Element:
        if unread:
            return {**_outline(str(tensor.dtype), tensor.shape), "unread": unread}
        element, save, _ = self.retain(tensor, file, Role.OPERAND)
        if file and "unread" not in element:
            element["data_name"] = save()
        return element

    def retain(self, tensor: Any, file: str, role: Role) -> Retained:
        """Each tensor is measured on a copy, so that copy serves whatever the role."""
        try:
            copy = tensor if isinstance(tensor, Tensor) else values.read(tensor)
        except Unreadable as reason:
            return Retained(self.describe(tensor, "", str(reason)))
        element = {
            **_outline(values.DTYPES[copy.dtype], copy.shape),
            **_measure(values.to_array(copy).reshape(-1)),
            "requires_grad": copy.requires_grad,
            "device": copy.device,
        }
        if self._dumper.settings.checksums:
            element["md5"] = f"{zlib.crc32(copy.data):08x}"
        return Retained(element, partial(self._save, copy, file))

    def _save(self, copy: Tensor, file: str) -> str | None:
        data = io.BytesIO()
        numpy.save(data, values.to_array(copy), allow_pickle=False)
        return self._dumper.save(file, ".npy", data.getbuffer())


def _outline(dtype: str, shape: Any) -> Element:
    return {
        "type": "mindspore.Tensor",
        "dtype": dtype,
        "shape": list(shape),
        **elements.NO_STATISTICS,
    }


def _measure(flat: Array) -> Element:
    if not flat.size:
        return {}
    if flat.dtype.kind == "b":
        true = int(numpy.count_nonzero(flat))
        return {"Max": true > 0, "Min": true == flat.size, "nonzero": true}
    if flat.dtype.kind in "iu":
        return {"Max": int(flat.max()), "Min": int(flat.min())}
    with numpy.errstate(all="ignore"):
        return _measure_floats(abs(flat) if flat.dtype.kind == "c" else flat)


def _measure_floats(flat: Array) -> Element:
    low, high, mean, norm = math.inf, -math.inf, 0.0, 0.0
    counts = {"nan": 0, "posinf": 0, "neginf": 0}
    for start in range(0, flat.size, _PIECE):
        piece = flat[start : start + _PIECE].astype(numpy.float64)
        least, most = float(piece.min()), float(piece.max())
        if not (math.isfinite(least) and math.isfinite(most)):
            marks = piece != piece, piece == math.inf, piece == -math.inf
            for kind, marked in zip(counts, marks, strict=True):
                counts[kind] += int(numpy.count_nonzero(marked))
            finite = piece[numpy.isfinite(piece)]
            least, most = float(finite.min(initial=low)), float(finite.max(initial=high))
        elif (scale := max(-least, most)) > 0:  # Squares of float64 values may leave its range.
            piece /= scale
            mean += float(piece.sum()) / flat.size * scale
            norm = math.hypot(norm, math.sqrt(numpy.square(piece).sum()) * scale)
        low, high = min(low, least), max(high, most)
    if any(counts.values()):
        return elements.not_finite(low, high, {kind: n for kind, n in counts.items() if n})
    return {"Max": high, "Min": low, "Mean": mean, "Norm": norm}
