"""What a `Graph` takes from PyTorch: a node's arguments, and its place in the job's code."""

import re
from collections.abc import Callable
from typing import Any

from probe_proto.graph import Argument, Ref
from probe_proto.torch_values import to_symbol

_FRAME = re.compile(r'File "([^"]*)", line (\d+)')


def place_of(node: Any) -> tuple[str, str]:
    """Return the module and the source line that the compiler noted for an fx node."""
    modules = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    path = str(list(modules.values())[-1][0]) if modules else ""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if "/torch/" not in frame[0]] or frames
    return path, ":".join(own[-1]) if own else ""


def to_argument(value: Any, find: Callable[[Any], Ref | None]) -> Argument:
    """Return a node's argument. `find` knows the values of nodes. Raises TypeError."""
    if value is None or isinstance(value, bool | int | float | complex | str):
        return value
    if isinstance(value, list | tuple):
        return [to_argument(item, find) for item in value]
    if (found := to_symbol(value) or find(value)) is None:
        raise TypeError(f"a graph cannot hold a {type(value).__name__}")
    return found
