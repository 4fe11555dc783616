"""Tells whether a write into a cache went to the wrong slot."""

import torch
from torch import Tensor

from probe_proto.call import Call
from probe_server.diagnosis import excerpts
from probe_server.replay import formats
from probe_server.replay.npu import caches
from probe_server.verdict.output_pair import same
from probe_server.verdict.output_verdict import Fault

_WRONG_SLOT = "it writes to the wrong slot"
_ALIKE_UNITS = 8


def of_stray_write(call: Call) -> str:
    """Of a cache that was sent in part, the agent counts the tokens that it finds elsewhere."""
    is_cache = call.excerpts and call.operator.rpartition(".")[0] in caches.SPECS
    return f"{_WRONG_SLOT}, outside the part of the cache that was sent" if is_cache else ""


def diagnose(call: Call, fault: Fault) -> str:
    slots, output = fault.replay.arguments.get("slots"), fault.output
    if not isinstance(slots, caches.Slots) or output.before is None or output.actual is None:
        return ""
    if fault.position is None or output.actual.shape != output.before.shape:
        return ""
    before, actual, expected = (
        slots.rows(slots.specified(x.double()))
        for x in (output.before, output.actual, fault.expected)
    )
    named = torch.zeros(len(before), dtype=torch.bool)
    named[slots.numbers[slots.numbers >= 0]] = True
    changed, due = (~same(x, before).all(1) for x in (actual, expected))
    excerpt = excerpts.excerpt_of(call, output.record)

    def first(marks: Tensor) -> int:
        """Return the number that the first slot marked has in the real cache."""
        slot = int(marks.nonzero()[0])
        if excerpt is None or 0 not in excerpt.kept:
            return slot
        block, place = divmod(slot, size := len(before) // len(excerpt.kept[0]))
        return excerpt.kept[0][block] * size + place

    missed = due & ~changed
    if (stray := changed & ~named).any():
        instead = f", and slot {first(missed)} has not" if missed.any() else ""
        return f"{_WRONG_SLOT}: slot {first(stray)} has changed, which no token names{instead}"
    unit = (
        formats.number_format(output.actual.dtype).unit if output.actual.is_floating_point() else 0
    )
    margins = expected.abs().amax(1) * (_ALIKE_UNITS * unit)
    wrong = changed & ((actual - expected).abs().amax(1) > margins)
    if (
        wrong.any()
        and (others := due & ((expected - actual[wrong][0]).abs().amax(1) <= margins)).any()
    ):
        return f"{_WRONG_SLOT}: slot {first(wrong)} holds the token of slot {first(others)}"
    if missed.any():
        where = "went to a wrong slot that was not sent, or was lost" if excerpt else "was lost"
        return f"slot {first(missed)} was never written: its token {where}"
    return ""
