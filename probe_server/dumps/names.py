"""The names of a dump's entries."""

import re
from dataclasses import dataclass

_MODULE = re.compile(
    r"(Module|Cell)\.(.+)\.(forward|backward|parameters_grad)(?:\.(\d{1,18}))?", re.DOTALL
)
_API = re.compile(r"(\w+)\.(\S+)\.(\d{1,18})\.(forward|backward)")


@dataclass(frozen=True, slots=True)
class Name:
    """The parts of a name: `Torch.linalg.norm.3.forward` has the kind Torch and the count 3.

    For a module, `api` is its path and class, and `direction` may be `parameters_grad`.
    """

    kind: str
    api: str
    count: int
    direction: str

    @property
    def is_module(self) -> bool:
        return self.kind in ("Module", "Cell")

    @property
    def operator(self) -> str:
        """`Torch.linalg.norm`."""
        return f"{self.kind}.{self.api}"

    @property
    def call(self) -> str:
        """`Torch.linalg.norm.3`, which a forward entry shares with its backward."""
        return f"{self.operator}.{self.count}"


def parse_name(text: str) -> Name | None:
    """Return None for what no release calls an entry."""
    if match := _MODULE.fullmatch(text):
        return Name(match[1], match[2], int(match[4] or 0), match[3])
    if match := _API.fullmatch(text):
        return Name(match[1], match[2], int(match[3]), match[4])
    return None


def operator_of(call: str) -> str:
    """Return `Torch.add` for `Torch.add.3`, and `Primitive.MatMul` for `Primitive.mm.MatMul.3`."""
    operator = call.rpartition(".")[0] or call
    kind, _, api = operator.partition(".")
    return f"{kind}.{api.rpartition('.')[2]}" if kind == "Primitive" else operator
