"""Cuts a graph's calls into **pieces** that can be judged from its memory around a replay.

A value can be read before the replay if no call has written it yet, and afterwards if no call or
allocation takes its place. Calls that pass any other value to each other are one piece. So where
the memory still tells, a piece is a single call.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple, TypeAlias

from probe_agent.pytorch.online.device_graphs.memory import Buffer, Origin, View
from probe_agent.pytorch.online.device_graphs.recorded_call import RecordedCall, is_aten
from probe_proto.call import leaves, stored_shape
from probe_proto.capabilities import NO_REFERENCE
from probe_proto.graph import REPLAYED
from probe_proto.torch_values import stored_bytes

BEFORE = -1
_NAMED_OPERATORS = 4
_UNKNOWN_INPUT = "the graph reuses the memory of an input that no reference can compute"
_UNKNOWN_DRAW = "it is random, and the graph reuses the memory of what it drew"
_APPLIES_A_MASK = re.compile(r"backward|do_mask")
_UNKNOWN_OUTPUT = "the graph reuses its output's memory, and nothing that is judged depends on it"


class Read(NamedTuple):
    """A copy from the device, before the replay or after it."""

    view: View
    after: bool


class Write(NamedTuple):
    """What one call left in a view, or with `BEFORE` what that held before the replay."""

    call: int
    view: View


# Where an argument's value is: in a copy, or in these writes, of which there may be none.
Source: TypeAlias = Read | list[Write]


@dataclass
class Piece:
    """Calls that are sent as one. `sources` has each of them by its index in the graph."""

    operator: str
    sources: dict[int, dict[View, Source]]
    outputs: list[Write]  # That can be read after the replay.
    signature: Hashable
    unchanged: Sequence[Read] = ()  # The inputs that no call of the graph writes.
    is_plain: bool = False  # Whether it is one call with all its values, as an eager one has.
    module: str = ""  # The innermost that has all its calls.
    reason: str = ""  # Why it is not judged.

    @property
    def last(self) -> int:
        return next(reversed(self.sources))

    @cached_property
    def reads(self) -> list[Read]:
        outputs = (Read(write.view, True) for write in self.outputs)
        return list(dict.fromkeys([*_inputs(self.sources), *outputs]))

    @cached_property
    def size(self) -> int:
        return sum(stored_bytes(read.view.alias) for read in self.reads)


def cut(calls: Sequence[RecordedCall], has_reference: Callable[[str], bool]) -> list[Piece]:
    """Return pieces that have each call once. One that cannot be judged is a piece by itself."""
    reasons = {
        index: call.obstacle or NO_REFERENCE
        for index, call in enumerate(calls)
        if call.obstacle or not has_reference(call.operator.name)
    }
    history = _History(calls, set(reasons))
    sources: dict[int, dict[View, Source]] = {}
    for index, call in enumerate(calls):
        found = {view: history.source(index, view) for view in call.reads}
        known = {view: source for view, source in found.items() if source is not None}
        if index in reasons:
            continue
        if len(known) < len(found) or not sources.keys() >= set(_producers(known)):
            reasons[index] = _UNKNOWN_INPUT
        elif _draws(call) and not history.outputs(index):
            reasons[index] = _UNKNOWN_DRAW
        else:
            sources[index] = known
    pieces = [
        _piece(calls, history, {index: sources[index] for index in indices})
        for indices in _connected(history, sources)
    ]
    judged = {index for piece in pieces for index in piece.sources}
    for index, call in enumerate(calls):
        if index not in judged:
            reason = reasons.get(index, _UNKNOWN_OUTPUT)
            name = f"{REPLAYED}.{call.operator.name}"
            pieces.append(Piece(name, {index: {}}, [], reason, reason=reason))
    return sorted(pieces, key=lambda piece: piece.last)


class _History:
    """The writes to each buffer, in the order of the graph."""

    def __init__(self, calls: Sequence[RecordedCall], unjudged: set[int]) -> None:
        self._calls = calls
        self._writes: dict[Buffer, list[Write]] = defaultdict(list)
        for index, call in enumerate(calls):
            # A library's schema need not say what its kernel writes.
            unsure = index in unjudged and not is_aten(call.operator)
            for view in dict.fromkeys([*call.writes, *(call.reads if unsure else ())]):
                self._writes[view.buffer].append(Write(index, view))

    def source(self, index: int, view: View) -> Source | None:
        """Return where the value is that a call finds in `view`, if anything tells."""
        earlier = [write for write in self._meeting(view) if write.call < index]
        if not earlier and view.buffer.origin is not Origin.MADE:
            return Read(view, False)
        if self.lasts(view, index - 1):
            return Read(view, True)
        if not earlier:
            call = self._calls[index]
            is_destination = view in call.written.values() and view in leaves(
                call.kwargs.get("out")
            )
            return [] if is_destination else None
        last_whole = max((at for at, w in enumerate(earlier) if w.view.covers(view)), default=None)
        writes = earlier[last_whole:]
        if any(write.view.dtype != view.dtype for write in writes):
            return None
        if last_whole is not None or _fill([write.view for write in writes], view):
            return writes
        is_broadcast = stored_shape(view.shape, view.strides) != list(view.shape)
        has_value = view.buffer.origin is not Origin.MADE and not is_broadcast
        return [Write(BEFORE, view), *writes] if has_value else None

    def lasts(self, view: View, index: int) -> bool:
        """Whether `view` holds after the replay what it held after that call."""
        return view.buffer.lasts and all(write.call <= index for write in self._meeting(view))

    def outputs(self, index: int) -> list[Write]:
        views = dict.fromkeys(self._calls[index].writes)
        return [Write(index, view) for view in views if self.lasts(view, index)]

    def _meeting(self, view: View) -> Iterator[Write]:
        return (write for write in self._writes.get(view.buffer, ()) if write.view.meets(view))


def _draws(call: RecordedCall) -> bool:
    return call.operator.random and not _APPLIES_A_MASK.search(call.operator.name)


def _fill(parts: Sequence[View], whole: View) -> bool:
    """Whether the parts hold all of a view, as equal slices or stretches side by side do."""
    stretches = sorted({stretch for part in parts for stretch in _stretches(part)})
    reached = whole.span.start
    for start, stop in stretches:
        if start <= reached:
            reached = max(reached, stop)
    return reached >= whole.span.stop


def _stretches(view: View, most: int = 4096) -> list[tuple[int, int]]:
    """Return the runs of bytes that it has, or none if they are too many."""
    starts, length = [view.span.start], view.dtype.itemsize
    for stride, size in sorted(zip(view.strides, view.shape, strict=True)):
        if (step := stride * view.dtype.itemsize) == length and len(starts) == 1:
            length *= size
        elif len(starts) * size > most:
            return []
        else:
            starts = [start + at * step for start in starts for at in range(size)]
    return [(start, start + length) for start in starts]


def _producers(sources: dict[View, Source]) -> list[int]:
    writes = (w for source in sources.values() if not isinstance(source, Read) for w in source)
    return [write.call for write in writes if write.call != BEFORE]


def _inputs(sources: dict[int, dict[View, Source]]) -> Iterator[Read]:
    for source in (source for each in sources.values() for source in each.values()):
        if isinstance(source, Read):
            yield source
        elif source and source[0].call == BEFORE:
            yield Read(source[0].view, False)


def _connected(history: _History, sources: dict[int, dict[View, Source]]) -> list[list[int]]:
    """Return the calls that lead to a value that can be read, in groups that share no other."""
    neighbours: dict[int, list[int]] = defaultdict(list)
    for index in reversed(sources):
        if index in neighbours or history.outputs(index):
            neighbours[index] += (producers := _producers(sources[index]))
            for producer in producers:
                neighbours[producer].append(index)
    groups = []
    while neighbours:
        group, waiting = [], [next(iter(neighbours))]
        while waiting:
            if (index := waiting.pop()) in neighbours:
                group.append(index)
                waiting += neighbours.pop(index)
        groups.append(sorted(group))
    return groups


def _piece(
    calls: Sequence[RecordedCall], history: _History, sources: dict[int, dict[View, Source]]
) -> Piece:
    outputs = [write for index in sources for write in history.outputs(index)]
    own = [calls[index] for index in sources]
    signature = tuple((c.operator.name, *((v.dtype, v.shape) for v in c.reads)) for c in own)
    inputs = dict.fromkeys(_inputs(sources))
    unchanged = [read for read in inputs if not read.after and history.lasts(read.view, BEFORE)]
    given = {view for view in leaves([own[0].result, own[0].writes]) if isinstance(view, View)}
    is_copied = all(isinstance(s, Read) or not s for s in next(iter(sources.values())).values())
    if len(own) == 1 and is_copied and given == {write.view for write in outputs}:
        return Piece(
            f"{REPLAYED}.{own[0].operator.name}", sources, outputs, signature, unchanged, True
        )
    words = dict.fromkeys(call.operator.name.split(".")[1].strip("_") for call in own)
    name = "_".join([*words][:_NAMED_OPERATORS]) + "_etc" * (len(words) > _NAMED_OPERATORS)
    levels = zip(*(call.place.module.split(".") for call in own), strict=False)
    module = ".".join(names[0] for names in takewhile(lambda each: len(set(each)) == 1, levels))
    return Piece(f"{REPLAYED}.{name}", sources, outputs, hash(signature), unchanged, module=module)
