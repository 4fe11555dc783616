"""The job's handle on gate.cpp, which keeps most calls out of the dispatch mode."""

import ctypes
import itertools
from array import array
from collections.abc import Sequence
from enum import IntEnum
from pathlib import Path
from typing import Any, ClassVar, Protocol

import torch

from probe_agent.online.scheduler import Turns
from probe_agent.pytorch.online.excerpt_rules import INDEXING, RANDOM_FILLS
from probe_agent.pytorch.operators import Operator

ON_HOST = 0xFFFF  # In place of a group's index.
# The words of `Launches.attention`, as gate.cpp has them.
HEARS_ALL, IN_FLIGHT, WATCHES_KERNELS = range(3)
# Others may be taken away again, or be written in Python, which the mode must enter.
_NAMESPACES = ("aten", "npu", "prim", "profiler")


class _Kind(IntEnum):
    COMPUTES = 0
    COMPUTES_NOTHING = 1
    COMPOSITE = 2
    COMPUTES_PLAINLY = 3  # Its calls on the host need nothing but their values copied.


class Taker(Protocol):
    """What the gate calls around a kernel whose values it copies. `HostCalls` describes both."""

    def begin(
        self, operator: Operator, room: int, storages: Sequence[int], written: Sequence[int]
    ) -> int: ...
    def end(
        self, parts: list[int], storages: list[int], rest: Any, kernel_seconds: float
    ) -> None: ...


class Count(IntEnum):
    """What the gate has done with the calls that it passed."""

    REPEATS = 0
    NOT_COMPUTING = 1
    ON_HOST = 2
    COMPOSITES = 3


class Gate:
    """The library, once it is loaded. A process has at most one. Raises OSError."""

    # Any thread may still be reading a plan, so each is kept, with what it points to.
    _plans: ClassVar[dict[tuple[int, int, bool, bool], tuple["array[int]", object, object]]] = {}

    def __init__(self, path: Path) -> None:
        library = self._library = ctypes.PyDLL(str(path))
        library.probe_gate_follow.argtypes = [ctypes.c_void_p]
        library.probe_gate_count.restype = ctypes.c_int64
        # It ties the call that is in the mode to a group's index, so that the next is not.
        self.remember = library.probe_gate_remember
        self.operators: set[str] = set()  # That `add` has had.
        self._numbered: dict[int, Operator] = {}
        self._counted: dict[int, array[int]] = {}  # The library may write to them at any time.
        self._numbers = itertools.count()
        self._taker: Taker | None = None
        self._kernels = torch.library.Library("npu_probe", "IMPL")
        self._kernels.impl("begin", self._begin, "CPU")
        self._kernels.impl("end", self._end, "CPU")

    def add(self, overload: Any, operator: Operator) -> None:
        """Put the gate in front of the mode for an operator, where that is safe."""
        self.operators.add(operator.name)
        if overload.namespace in _NAMESPACES and not operator.collective:
            schema = overload._schema
            written = sum(1 << at for at in operator.written if isinstance(at, int))
            names = schema.name.encode(), schema.overload_name.encode()
            self._numbered[number := next(self._numbers)] = operator
            kind = _kind(operator, len(schema.arguments))
            self._library.probe_gate_add(*names, int(kind), number, ctypes.c_uint64(written))

    def follow(
        self, mode: object, turns: Turns | None, idle: bool, taker: Taker | None = None
    ) -> None:
        """Pass `mode`'s calls by the `turns`, or only those that compute nothing, or all.

        A `taker` is offered each plain call on the host.
        """
        self._taker = taker or self._taker  # A call may be under way.
        if (key := (id(mode), id(turns), idle, taker is not None)) not in self._plans:
            arrays = (turns.calls, turns.taken, turns.generation) if turns else ()
            addresses = [each.buffer_info()[0] for each in arrays] or [0, 0, 0]
            self._plans[key] = array("Q", [id(mode), *addresses, *key[2:]]), mode, turns
        self._library.probe_gate_follow(self._plans[key][0].buffer_info()[0])

    def attend_to(self, words: "array[int]") -> None:
        """Follow the words of `Launches.attention`, which must last as long as the process."""
        self._library.probe_gate_attend_to(ctypes.c_void_p(words.buffer_info()[0]))

    def add_collective(self, overload: Any, group_at: int, is_message: bool, sums: bool) -> None:
        """Put a counter in front of our Python kernel. With no group, it is that of a wait."""
        self._library.probe_gate_add_collective(
            overload.name().encode(), group_at, is_message, sums
        )

    def count_in(self, words: "array[int]") -> None:
        """Have calls like the one that is in our Python kernel counted in a `Series`' words."""
        self._counted[id(words)] = words
        self._library.probe_gate_count_in(ctypes.c_void_p(words.buffer_info()[0]))

    def count(self, which: Count) -> int:
        """Return how many such calls it has passed since this was last asked."""
        return int(self._library.probe_gate_count(int(which)))

    def _begin(self, number: int, room: int, storages: list[int], written: list[int]) -> int:
        assert self._taker is not None
        return self._taker.begin(self._numbered[number], room, storages, written)

    def _end(self, parts: list[int], storages: list[int], rest: Any, seconds: float) -> None:
        assert self._taker is not None
        self._taker.end(parts, storages, rest, seconds)


def _kind(operator: Operator, arguments: int) -> _Kind:
    if operator.composite:
        return _Kind.COMPOSITE
    if not operator.computes:
        return _Kind.COMPUTES_NOTHING
    may_be_cut = operator.name in INDEXING or operator.name in RANDOM_FILLS
    is_plain = operator.name.startswith("aten.") and arguments <= 64 and not may_be_cut
    return _Kind.COMPUTES_PLAINLY if is_plain else _Kind.COMPUTES
