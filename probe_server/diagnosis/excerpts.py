"""Tells of the real call, where one was judged on excerpts of its large tensors."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from probe_proto.call import RESULT, Call, Excerpt, Tensor
from probe_server.verdict.outcome import Row, Status
from probe_server.verdict.output_verdict import Fault

_PLACE = re.compile(r"(?<=st at )\[([\d, ]+)\]")  # "worst at" and "first at".


def real_call(call: Call) -> Call:
    """Return the call with its real indices and shapes. A large tensor's data is still a part."""
    args = [call.originals.get(at, arg) for at, arg in enumerate(call.arguments)]
    result, count = call.result, len(call.args)
    for excerpt in call.excerpts:
        whole = replace(call.part_of(excerpt), shape=excerpt.shape, strides=excerpt.strides)
        if excerpt.argument == RESULT:
            result = whole
        else:
            args[excerpt.argument] = whole
    kwargs = dict(zip(call.kwargs, args[count:], strict=True))
    return replace(call, args=tuple(args[:count]), kwargs=kwargs, result=result)


def excerpt_of(call: Call, record: Tensor | None) -> Excerpt | None:
    """Return the excerpt that a tensor of the call holds, before the call or after it."""
    storage = record and record.storage
    return next((e for e in call.excerpts if call.part_of(e).storage == storage), None)


def restate(call: Call, rows: Sequence[Row], faults: Sequence[Fault]) -> None:
    """Give the rows of excerpts their real shapes and places, and say how much was checked."""
    records = {id(fault.row): fault.output.record for fault in faults}
    if isinstance(call.result, Tensor):
        records.setdefault(id(rows[0]), call.result)
    for row in rows:
        excerpt = excerpt_of(call, records.get(id(row)))
        if excerpt and row.status is not Status.SKIP and row.shape == str(excerpt.kept_shape):
            _restate(row, excerpt, by_index=len(call.inputs) > 1)


def _restate(row: Row, excerpt: Excerpt, by_index: bool) -> None:
    def real_place(match: re.Match[str]) -> str:
        place = list(map(int, match[1].split(",")))
        if "quantiles" in row.message or len(place) != len(excerpt.shape):
            return match[0]  # It is no place in the tensor.
        return str([excerpt.kept[d][at] if d in excerpt.kept else at for d, at in enumerate(place)])

    kept, whole = math.prod(excerpt.kept_shape), math.prod(excerpt.shape)
    part = "those at and beside its indices" if by_index else "an even sample"
    note = f"only {kept:,} of its {whole:,} elements were sent: {part}"
    row.shape, row.checked = str(excerpt.shape), row.checked * kept / whole
    row.message = "; ".join(filter(None, [_PLACE.sub(real_place, row.message), note]))
