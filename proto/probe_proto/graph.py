"""A graph of operators as data, and how a call carries one.

The call's arguments are the graph's inputs, and its keyword `graph` is a tensor of bytes that holds
the graph as JSON. Its result lists a tensor, or None, for each output. Each of those is judged, and
what follows from it is judged from the device's value. `writes` has the inputs that changed.
"""

from __future__ import annotations

import json
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from probe_proto.call import Buffer, Call, Symbol, Tensor, leaves
from probe_proto.errors import WireError

# The first words of the operators of calls that carry a graph.
COMPILED, REPLAYED = "compiled", "graph"
KEYWORD = "graph"  # The keyword argument that holds it.
# This keyword is true if the graph's kernels are hidden, so that no other call checks them.
HIDDEN = "hidden"
LEFT_OUT = "left_out"  # If the call carries only a part of its graph, this keyword says why.
# The source line of a product in float32 whose backward the compiler has put under autocast.
NARROWED = "narrowed"
MASK = "aten.bernoulli.p"  # The operator of the node that draws a dropout's mask.

# The operators of nodes that run no kernel.
INPUT = "input"  # The next of the call's arguments.
ITEM = "item"  # One of a node's several results: its arguments are the node and an index.
OPAQUE = "opaque"  # What cannot be described. Its first argument names it, and the rest it reads.
GLUE = "#"  # It begins the name of a node that the agent has added, and the job did not call.
# The operators on sizes and other Python numbers, by the name of Python's or PyTorch's function.
ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv")},
    **{name: getattr(operator, name) for name in ("mod", "neg", "pos", "abs", "and_", "or_")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: getattr(math, name) for name in ("ceil", "floor", "trunc")},
    **{f"_sym_{name}": getattr(math, name) for name in ("sqrt", "log2", "cos", "sin", "tanh")},
    "sqrt": math.sqrt,
    "pow": lambda base, power: base**power if abs(power) <= 64 else math.pow(base, power),
    "round": lambda number, digits=None: round(number if digits is None else float(number), digits),
    "sym_max": max,
    "sym_min": min,
    "sym_float": float,
    "sym_int": int,
    "sym_not": operator.not_,
    "sym_ite": lambda condition, first, second: first if condition else second,
    "sym_sum": lambda *terms: sum(leaves(terms)),
}

MAX_BYTES = 64 << 20
MAX_NODES = 200_000
_MAX_TEXT = 4000
_MAX_NESTING = 4
_VERSION = 1
# A connection carries a buffer of this size only once.
_PADDED_BYTES = 4 << 10


@dataclass(frozen=True)
class Ref:
    """The value of an earlier node. If that is a tensor, it shows what has been written to it."""

    node: int


Argument: TypeAlias = "bool | int | float | complex | str | Symbol | Ref | list[Argument] | None"


@dataclass(frozen=True)
class Node:
    """One step. Views share memory and in-place operators write to it, as they do in PyTorch."""

    name: str  # Unique in its graph.
    operator: str  # "aten.mm.default", a key of ARITHMETIC, INPUT, ITEM or OPAQUE
    args: tuple[Argument, ...] = ()
    kwargs: Mapping[str, Argument] = field(default_factory=dict)
    dtypes: tuple[str, ...] = ()  # Of its results, depth first. "" for what is no tensor.
    module: str = ""
    source: str = ""

    @property
    def reads(self) -> Iterator[int]:
        held = leaves([self.args, list(self.kwargs.values())])
        return (leaf.node for leaf in held if isinstance(leaf, Ref))


@dataclass(frozen=True)
class Graph:
    """Nodes in the order of their running."""

    nodes: tuple[Node, ...]
    outputs: tuple[Argument, ...] = ()  # As they are when the last node has run.
    schemas: Mapping[str, str] = field(default_factory=dict)  # By operator. ATen's need none.
    # A node's dtype is that of its result, and the device may have kept the value unrounded.
    fused: bool = True
    backend: str = ""  # That of `torch.compile`, or the kind of device that replayed it.
    notes: str = ""  # For the diagnosis.

    @property
    def inputs(self) -> list[int]:
        return [at for at, node in enumerate(self.nodes) if node.operator == INPUT]


def is_of_graph(operator: str) -> bool:
    return operator.partition(".")[0] in (COMPILED, REPLAYED)


def to_tensor(graph: Graph) -> Tensor:
    """Return the value of a call's `KEYWORD`."""
    data = encode(graph).ljust(_PADDED_BYTES)
    return Tensor("uint8", (len(data),), (1,), data, storage=(1 << 32) - 1)


def bytes_in(call: Call) -> bytes:
    """Return the encoded graph that `call` carries."""
    held = call.kwargs.get(KEYWORD)
    if not isinstance(held, Tensor) or len(held.data) > MAX_BYTES:
        raise WireError(f"the call carries no graph of at most {MAX_BYTES >> 20} MiB")
    return bytes(held.data)


def encode(graph: Graph) -> bytes:
    texts: dict[str, int] = {}  # Most modules and sources are those of many nodes.

    def shared(text: str) -> int:
        return texts.setdefault(text[-_MAX_TEXT:], len(texts))

    nodes = [
        [n.name, shared(n.operator), n.args, n.kwargs, n.dtypes, shared(n.module), shared(n.source)]
        for n in graph.nodes
    ]
    document = {
        "version": _VERSION,
        "texts": list(texts),
        "nodes": nodes,
        "outputs": graph.outputs,
        "schemas": graph.schemas,
        "fused": graph.fused,
        "backend": graph.backend,
        "notes": graph.notes[:_MAX_TEXT],
    }
    return json.dumps(document, separators=(",", ":"), default=_tagged).encode()


def _tagged(value: object) -> dict[str, Any]:
    match value:
        case Ref(node):
            return {"ref": node}
        case Symbol(kind, name):
            return {"symbol": [kind, name]}
        case complex():
            return {"complex": [value.real, value.imag]}
    raise TypeError(f"a graph cannot hold a {type(value).__name__}")


def decode(data: Buffer) -> Graph:
    """Return the graph, or raise WireError. Keys that a later release adds are passed over."""
    _require(len(data) <= MAX_BYTES, f"is over {MAX_BYTES >> 20} MiB")
    try:
        document = json.loads(bytes(data))
    except (ValueError, RecursionError):
        raise WireError("the graph is damaged or nested too deeply") from None
    _require(isinstance(document, dict), "is damaged")
    _require(document.get("version") == _VERSION, "is from a later release: upgrade the server")
    texts = [_text(text) for text in _typed(document.get("texts"), list)]
    listed = _typed(document.get("nodes"), list)
    _require(len(listed) <= MAX_NODES, f"has more than {MAX_NODES:,} nodes")
    nodes = tuple(_node(item, at, texts) for at, item in enumerate(listed))
    _require(len({node.name for node in nodes}) == len(nodes), "has two nodes of one name")
    schemas = _typed(document.get("schemas"), dict)
    return Graph(
        nodes,
        tuple(_argument(item, len(nodes)) for item in _typed(document.get("outputs"), list)),
        {_text(name): _text(schema) for name, schema in schemas.items()},
        _typed(document.get("fused"), bool),
        _text(document.get("backend")),
        _text(document.get("notes")),
    )


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        raise WireError(f"the graph {complaint}")


def _typed(value: Any, kind: type) -> Any:
    _require(type(value) is kind, f"has a {type(value).__name__} where a {kind.__name__} belongs")
    return value


def _text(value: Any) -> str:
    _require(len(_typed(value, str)) <= _MAX_TEXT, f"has a text of over {_MAX_TEXT} characters")
    text: str = value.encode(errors="backslashreplace").decode()  # JSON allows lone surrogates.
    return text


def _index(value: Any, count: int) -> int:
    _require(0 <= _typed(value, int) < count, "refers to something that does not come before")
    return int(value)


def _node(item: Any, at: int, texts: list[str]) -> Node:
    _require(len(_typed(item, list)) >= 7, "has a node with too few fields")
    name, kind, args, kwargs, dtypes, module, source = item[:7]
    node = Node(
        _text(name),
        texts[_index(kind, len(texts))],
        tuple(_argument(value, at) for value in _typed(args, list)),
        {_text(key): _argument(value, at) for key, value in _typed(kwargs, dict).items()},
        tuple(_text(dtype) for dtype in _typed(dtypes, list)),
        texts[_index(module, len(texts))],
        texts[_index(source, len(texts))],
    )
    kinds = [type(value) for value in node.args]
    _require(node.operator != ITEM or kinds == [Ref, int], "has an item of nothing")
    _require(node.operator != OPAQUE or kinds[:1] == [str], "has an opaque node with no name")
    return node


def _argument(value: Any, before: int, depth: int = 0) -> Argument:
    match value:
        case None | bool() | float():
            return value
        case int() if -(1 << 63) <= value < 1 << 64:
            return value
        case str():
            return _text(value)
        case list() if depth < _MAX_NESTING:
            return [_argument(item, before, depth + 1) for item in value]
        case {"ref": node}:
            return Ref(_index(node, before))
        case {"symbol": [kind, name]}:
            return Symbol(_text(kind), _text(name))
        case {"complex": [float(real), float(imaginary)]}:
            return complex(real, imaginary)
    raise WireError("the graph has an argument of no known kind")
