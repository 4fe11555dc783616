"""What the free benchmark needs of a framework: `Tensors`, and a `Rerun` for each call.

The framework's hooks let the job's own call run once, untouched. They pass a `Rerun`, which has
copies of its inputs, to `Session.judge`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from enum import Enum
from typing import Any, Protocol

from probe_agent.runtime.job_errors import pass_on_if_the_jobs
from probe_proto.call import leaves, map_leaves

Tensor = Any
# A tensor's values, in 32 bits or more. Arithmetic, comparisons, indexing, `abs`, `reshape`, `any`,
# `all`, `sum`, `max`, `argmax` and `mean` work on them as in NumPy.
Values = Any

HALVES = ("bfloat16", "float16")
REAL_PARTS = {"complex64": "float32", "complex128": "float64"}
# Reasons for NotChecked that every framework has.
COLLECTIVE = "a collective cannot be repeated by one rank"
RANDOM = "it draws random numbers"
CALLS_BACK = "it calls a function of the job's"


class Way(Enum):
    """How a call is run again. The value completes the sentence "it cannot run"."""

    SAME = "again on these inputs"
    RAISED = "in float32"
    HOST = "on the CPU"
    EXACT = "in float64"  # And on the CPU.


# The dtypes that a way of running replaces, by name.
WIDER_DTYPES: Mapping[Way, Mapping[str, str]] = {
    Way.RAISED: dict.fromkeys(HALVES, "float32"),
    Way.EXACT: {**dict.fromkeys((*HALVES, "float32"), "float64"), "complex64": "complex128"},
}


class Tensors(Protocol):
    """Arithmetic on a framework's tensors. No method changes its argument."""

    def computing(self) -> AbstractContextManager[object]:
        """Return the context for all that follows, in which it leaves no trace in the job."""

    def format(self, tensor: Tensor) -> str:
        """Return the name of its real dtype, such as `bfloat16` or `int64`."""

    def values(self, tensor: Tensor, beside: Tensor) -> Values:
        """Return values that can be combined with those of `beside`."""

    def where(self, condition: Values, chosen: Values | float, other: Values | float) -> Values: ...

    def identical(self, one: Tensor, other: Tensor) -> bool:
        """NaN equals NaN."""

    def scaled(self, tensor: Tensor, factor: float, seed: int | None = None) -> Tensor:
        """With a seed, scale only a pseudo-random half, without the job's generators.

        Elements that `flipped` leaves alone are left alone here too.
        """

    def flipped(self, tensor: Tensor) -> Tensor:
        """Flip the lowest bit, except of zeros, subnormals, ones and a mask's extremes."""

    def swapped(self, tensor: Tensor) -> Tensor:
        """Exchange `x[0]` with `x[-1]`, or from two dimensions up `x[0][0]` with `x[-1][-1]`."""


class Rerun(Protocol):
    """One call, forward or backward, that can be run any number of times without any effect."""

    @property
    def inputs(self) -> Sequence[Tensor]:
        """Its tensor arguments as they were, and in backward then the arriving gradients."""

    @property
    def inner_format(self) -> str | None:
        """A format that the job lets it compute in, though no tensor has it."""

    def run(self, inputs: Sequence[Tensor], way: Way = Way.SAME) -> Sequence[Tensor | None]:
        """Return its outputs or gradients, or raise NotChecked."""


class NotChecked(Exception):
    """A call cannot be checked. Calls are counted by the text, so it names no particular one."""


@contextmanager
def attempt(failure: str) -> Iterator[None]:
    """Turn whatever the framework raises into NotChecked, so that it costs this call only."""
    try:
        yield
    except NotChecked:
        raise
    except Exception as error:
        pass_on_if_the_jobs(error)
        raise NotChecked(f"{failure} ({type(error).__name__})") from None


@dataclass
class _Slot:
    index: int


class CallTemplate:
    """A function and its arguments, with a slot for each distinct tensor. It holds none of them."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        tensors: Sequence[Tensor],
    ) -> None:
        """`tensors` are the distinct tensors among the arguments."""
        slots = {id(tensor): _Slot(index) for index, tensor in enumerate(tensors)}
        self._function = function
        self._keywords = list(kwargs)
        self._arguments = map_leaves(
            lambda leaf: slots.get(id(leaf), leaf), [list(args), list(kwargs.values())]
        )

    @property
    def slots(self) -> list[int]:
        """The slot of each tensor argument, in order. A tensor may be passed twice."""
        return [leaf.index for leaf in leaves(self._arguments) if isinstance(leaf, _Slot)]

    def call(self, tensors: Sequence[Tensor], convert: Callable[[Any], Any]) -> Any:
        """Run the function with `tensors` in the slots, and `convert` applied to all else."""
        args, values = map_leaves(
            lambda leaf: tensors[leaf.index] if isinstance(leaf, _Slot) else convert(leaf),
            self._arguments,
        )
        return self._function(*args, **dict(zip(self._keywords, values, strict=True)))


def distinct_tensors(values: Sequence[Any], tensor_type: type) -> list[Tensor]:
    return list({id(value): value for value in values if isinstance(value, tensor_type)}.values())
