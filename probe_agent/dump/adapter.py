"""What a dump needs of a framework: a `Tensors`, and a subclass of `Call`.

The framework's hooks make a `Call` for each call of an API or a module, and pass it to
`Recorder.begin` and `Recorder.end`. They pass its gradients to a `BackwardEntry`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

from probe_agent.dump.elements import Element
from probe_agent.dump.function_traits import Kind

if TYPE_CHECKING:
    from probe_agent.dump.recorder import BackwardEntry


class Tensors(Protocol):
    """A framework's tensors and constants, as elements of dump.json and as files."""

    tensor_type: ClassVar[type]

    def describe_constant(self, value: object) -> Element | None:
        """Describe a value such as a dtype. Return None if it is not the framework's own."""

    def describe(self, tensor: Any, file: str, unread: str) -> Element:
        """Measure a tensor, and save it if `file` names a stem.

        `unread`, if not empty, is a reason to leave its values alone.
        """

    def retain(self, tensor: Any, file: str, role: Role) -> Retained:
        """Measure a tensor now, and leave saving it until its call is known to overflow."""


class Role(Enum):
    """What a tensor is to its call, which tells how long its values stay as they are."""

    OPERAND = auto()  # An input or an output of forward.
    OVERWRITTEN = auto()  # An input that the call is about to write.
    GRADIENT = auto()


class Retained(NamedTuple):
    """A measured tensor whose file is not written yet."""

    element: Element
    # Writes the file and returns its `data_name`, or None if the values are gone.
    save: Callable[[], str | None] = lambda: None
    until_backward: bool = True  # False if holding it so long would cost the job memory.


class Names(NamedTuple):
    """An entry's name, and then those of the modules around it, from the innermost out."""

    forward: tuple[str, ...] = ()
    backward: tuple[str, ...] = ()

    def inner(self, forward: str, backward: str) -> Names:
        return Names((forward, *self.forward), (backward, *self.backward))


@dataclass
class Call(ABC):
    """One call of an API or a module. `Recorder` calls its methods in the order given here."""

    has_out_keyword: ClassVar[bool]  # Whether an API's `out=` is where it writes its result.

    names: Names
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    kind: Kind | None  # Only an API has one.
    inputs: Sequence[Any] = field(init=False)  # The tensors among the arguments, from `prepare` on.

    @abstractmethod
    def records_gradients(self) -> bool:
        """Whether the framework builds a graph for this call."""

    @abstractmethod
    def prepare(self, chosen: bool) -> tuple[dict[str, Any], bool]:
        """Wait until the inputs can be read. Return the `context`, and whether it recomputes.

        The context has `module` and `source`, and may have more if forward is `chosen`.
        """

    @abstractmethod
    def start(self, follows_backward: bool) -> None:
        """Note where the graph stands. The call runs next."""

    @abstractmethod
    def finish(self, result: Any) -> Sequence[Any] | None:
        """Note that the call has returned. Return its outputs, where `result` does not tell."""

    @abstractmethod
    def why_unread(self, result: Any) -> str:
        """Wait until the outputs can be read, or return why they cannot."""

    @abstractmethod
    def watch_backward(self, outputs: Sequence[Any], entry: Callable[[], BackwardEntry]) -> bool:
        """Have its gradients, if any, go to an `entry()`. Return False if they mix with others'."""

    @property
    def operator(self) -> str:
        """The API's name without its family, such as `log`."""
        return self.names.forward[0].split(".")[-3]
