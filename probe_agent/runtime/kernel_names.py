"""The names that `--kernel` takes."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from probe_proto.errors import UsageError

_WORD = r"[A-Za-z_]\w{0,99}"
_NAME = re.compile(
    rf"(?:((?:{_WORD}\.)*{_WORD})\.)?({_WORD})(?::((?:{_WORD},)*{_WORD})?)?", re.ASCII
)


class KernelName(NamedTuple):
    """A function or a Triton kernel that the user has a reference for."""

    module: str  # Empty for any Triton kernel or extension, or else the job's script.
    function: str
    writes: frozenset[str] | None  # None if it may write any of its tensors.

    def __str__(self) -> str:
        return f"{self.module}.{self.function}".lstrip(".")

    def matches(self, module: str, function: str) -> bool:
        return function == self.function and self.module in ("", module)


def parse(text: str, flag: str = "kernel") -> KernelName:
    if not (match := _NAME.fullmatch(text)):
        raise UsageError(
            f"{flag} is {text!r}; give a module and a function or Triton kernel in it, like "
            "my.ops.rms_norm, or my.ops.rms_norm:out,rstd to say which arguments it writes"
        )
    if text.startswith(("torch.ops.", "aten.", "npu.")):
        raise UsageError(
            f"{flag} is {text!r}, which passes the dispatcher and is seen anyway; drop it, since "
            "such an operator needs at most a plugin on the server"
        )
    writes = frozenset(match[3].split(",")) if match[3] else frozenset() if ":" in text else None
    return KernelName(match[1] or "", match[2], writes)


def checked(given: object, flag: str) -> tuple[str, ...]:
    """Return one name or several as the settings keep them. Raises UsageError."""
    items = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    texts = tuple(dict.fromkeys(re.sub(r"\s*([,:])\s*", r"\1", str(t).strip()) for t in items))
    names = [str(parse(text, flag)) for text in texts]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"{flag} has {twice[0]} twice; give it once, with all that it writes")
    return texts
