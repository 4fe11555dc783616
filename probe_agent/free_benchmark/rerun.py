"""What the free benchmark needs of a framework."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from probe_agent.runtime.guard import pass_on_if_the_jobs

Tensor = Any
# A tensor's values, in 32 bits or more. Arithmetic, comparisons, indexing, `abs`, `reshape`, `any`,
# `all`, `sum`, `max`, `argmax` and `mean` work on them as in NumPy.
Values = Any


class NotChecked(Exception):
    """The text is the reason. Calls are counted by it, so it names no particular one."""


@contextmanager
def attempt(failure: str) -> Iterator[None]:
    """Whatever the framework refuses costs this call only."""
    try:
        yield
    except NotChecked:
        raise
    except Exception as error:
        pass_on_if_the_jobs(error)
        raise NotChecked(f"{failure} ({type(error).__name__})") from None


class Tensors(Protocol):
    """No method changes its argument."""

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

    def run(self, inputs: Sequence[Tensor], way: str = "same") -> Sequence[Tensor | None]:
        """Return its outputs or gradients, or raise NotChecked.

        `way` is `same`, `raised` (16-bit floats as float32), `host` (on the CPU) or `exact` (in
        float64 on the CPU).
        """
