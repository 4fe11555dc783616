"""The job's handle on gate.cpp, which passes the calls that are not taken with no Python."""

import ctypes
from array import array
from enum import IntEnum
from pathlib import Path
from typing import Any, ClassVar

from probe_agent.online.scheduler import Turns
from probe_agent.pytorch.operators import Operator

ON_HOST = 0xFFFF  # In place of a group's index.
# Others may be taken away again, or be written in Python, which the mode must enter.
_NAMESPACES = ("aten", "npu", "prim", "profiler")


class Count(IntEnum):
    """What the gate has done with the calls that it passed."""

    REPEATS = 0
    NOT_COMPUTING = 1
    ON_HOST = 2
    COMPOSITES = 3


class Gate:
    """The library, once it is loaded. A process has at most one. Raises OSError."""

    # Any thread may still be reading a plan, so each is kept, with what it points to.
    _plans: ClassVar[dict[tuple[int, int, bool], tuple["array[int]", object, object]]] = {}

    def __init__(self, path: Path) -> None:
        library = self._library = ctypes.PyDLL(str(path))
        library.probe_gate_follow.argtypes = [ctypes.c_void_p]
        library.probe_gate_count.restype = ctypes.c_int64
        # It ties the call that is in the mode to a group's index, so that the next is not.
        self.remember = library.probe_gate_remember
        self.operators: set[str] = set()  # That `add` has had.

    def add(self, overload: Any, operator: Operator) -> None:
        """Put the gate in front of the mode for an operator, where that is safe."""
        self.operators.add(operator.name)
        if overload.namespace in _NAMESPACES and not operator.collective:
            kind = 2 if operator.composite else 0 if operator.computes else 1
            schema = overload._schema
            self._library.probe_gate_add(schema.name.encode(), schema.overload_name.encode(), kind)

    def follow(self, mode: object, turns: Turns | None, idle: bool) -> None:
        """Pass `mode`'s calls by the `turns`, or only those that compute nothing, or all."""
        if (key := (id(mode), id(turns), idle)) not in self._plans:
            arrays = (turns.calls, turns.taken, turns.generation) if turns else ()
            addresses = [each.buffer_info()[0] for each in arrays] or [0, 0, 0]
            self._plans[key] = array("Q", [id(mode), *addresses, idle]), mode, turns
        self._library.probe_gate_follow(self._plans[key][0].buffer_info()[0])

    def count(self, which: Count) -> int:
        """Return how many such calls it has passed since this was last asked."""
        return int(self._library.probe_gate_count(int(which)))
