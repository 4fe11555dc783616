"""The call: the one record that every capture makes and every check reads."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, TypeAlias

from probe_proto.collectives import Part
from probe_proto.replicas import Replica

Buffer: TypeAlias = bytes | bytearray | memoryview
# `Call.unreadable` begins with this if the agent failed, and did not decline.
READ_FAILED = "reading it failed: "
# A call's `framework`, where that is not PyTorch.
MINDSPORE = "mindspore"
# The `argument` of an excerpt of a call's new result.
RESULT = -1


# The records here are never changed. They are not frozen, because that makes them slow to build.
@dataclass(unsafe_hash=True)
class Tensor:
    """A tensor's elements, with the layout that they had on the device.

    `data` has no gaps. Its dimensions run in `memory_order`, and have the sizes `stored_shape`.
    """

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    data: Buffer = field(repr=False)
    storage: int = 0
    offset: int = 0
    device: str = "cpu"
    requires_grad: bool = False

    @property
    def elements_stored(self) -> int:
        return math.prod(stored_shape(self.shape, self.strides))


def stored_shape(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """Return `shape` with each broadcast dimension counted once."""
    return [size if stride else min(size, 1) for size, stride in zip(shape, strides, strict=True)]


def memory_order(strides: Sequence[int]) -> list[int]:
    """Return the dimensions from the outermost in memory to the innermost."""
    return sorted(range(len(strides)), key=lambda dimension: -strides[dimension])


@dataclass(frozen=True)
class Symbol:
    """A constant of the framework, such as `Symbol("dtype", "float16")`."""

    kind: str
    name: str


Value: TypeAlias = (
    "bool | int | float | complex | str | Symbol | Tensor | list[Value] | tuple[Value, ...] | None"
)


@dataclass(unsafe_hash=True)
class Site:
    """Where in the job a call happened."""

    step: int = 0
    api: str = ""
    backward: bool = False
    module: str = ""
    source: str = ""

    @property
    def direction(self) -> str:
        return "backward" if self.backward else "forward"


@dataclass
class Excerpt:
    """A large tensor, of which a call holds only a part. probe.proto describes the fields."""

    argument: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    kept: Mapping[int, Sequence[int]]

    @property
    def kept_shape(self) -> tuple[int, ...]:
        return tuple(len(self.kept.get(at, range(size))) for at, size in enumerate(self.shape))


@dataclass
class Call:
    """One run of an operator. probe.proto describes the fields."""

    operator: str
    site: Site = field(default_factory=Site)
    schema: str = ""
    args: tuple[Value, ...] = ()
    kwargs: Mapping[str, Value] = field(default_factory=dict)
    result: Value = None
    writes: Mapping[int, Tensor] = field(default_factory=dict)
    precision: Mapping[str, str] = field(default_factory=dict)
    unreadable: str = ""
    stray_bytes: int = 0
    outputs: Value = None
    incoming: Value = None
    framework: str = ""
    excerpts: Sequence[Excerpt] = ()
    originals: Mapping[int, Value] = field(default_factory=dict)
    rerun: bool = False
    runs: int = 0
    seeded: bool = False
    part: Part | None = None
    replica: Replica | None = None
    since: float = 0.0
    sent_at: float = 0.0
    gradient_check: bool = False

    def part_of(self, excerpt: Excerpt) -> Tensor:
        """Return the tensor that holds what was kept of an excerpt."""
        part = self.result if excerpt.argument == RESULT else self.arguments[excerpt.argument]
        assert isinstance(part, Tensor)
        return part

    @property
    def arguments(self) -> list[Value]:
        """The positional ones and then the others, as `excerpts` and `originals` count them."""
        return [*self.args, *self.kwargs.values()]

    @property
    def inputs(self) -> list[Tensor]:
        """The tensor arguments, in the order that the keys of `writes` refer to."""
        values = leaves([self.args, list(self.kwargs.values())])
        return [value for value in values if isinstance(value, Tensor)]


class Fate(str, Enum):
    """What the agent did with a call that it saw. These are the keys of a tally."""

    TAKEN = "taken"
    NOT_COMPUTING = "not_computing"
    REPEAT = "repeat"
    OUT_OF_SCOPE = "out_of_scope"
    ON_HOST = "on_host"
    COMPILED = "compiled"  # A compiled function, once in each step, whatever its kernels.
    RING_FULL = "ring_full"
    SPOOL_FULL = "spool_full"  # Taken first, then dropped.
    OVER_BUDGET = "over_budget"
    SERVER_BEHIND = "server_behind"


class Gauge(str, Enum):
    """How far the agent has got, and at what cost. A tally has these keys too."""

    STEPS = "steps"  # That the job has run, whether sampled or not.
    # These four count only under `sample`.
    OPERATORS = "operators"
    OPERATORS_TAKEN = "operators_taken"
    SIGNATURES = "signatures"
    SIGNATURES_TAKEN = "signatures_taken"
    AGENT_MICROSECONDS = "agent_microseconds"
    JOB_MICROSECONDS = "job_microseconds"
    PARTIAL_STEPS = "partial_steps"  # 1 if the hooks were out for a part of any sampled step.
    ENDED_EARLY = "ended_early"  # 1 if the stream ended before the job, so STEPS may be more.
    WORLD_SIZE = "world_size"  # Which a rank may learn after its Hello.


def leaves(value: Any) -> Iterator[Any]:
    """Yield everything in nested lists and tuples, depth first."""
    if isinstance(value, (list, tuple)):
        for item in value:
            if isinstance(item, (list, tuple)):
                yield from leaves(item)
            else:  # With no generator of its own, since every call comes here many times.
                yield item
    else:
        yield value


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Return nested lists and tuples with `function` applied to everything in them."""
    if isinstance(value, list):
        return [map_leaves(function, item) for item in value]
    if isinstance(value, tuple):
        return tuple(map_leaves(function, item) for item in value)
    return function(value)
