"""Reads the text of the graph that Inductor lowered, which its cache keeps with the kernels."""

import ast
import math
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import torch

from probe_agent.pytorch.online.compiled import compiler
from probe_agent.pytorch.operators import describe
from probe_proto.call import Symbol, leaves
from probe_proto.graph import INPUT, ITEM, OPAQUE
from probe_proto.torch_values import to_symbol

NUMBER = "number"  # The operator of a size or another symbolic number. Its argument is a formula.
ALIAS, PERMUTE, RESHAPE = "aten.alias.default", "aten.permute.default", "aten.reshape.default"
# Their result has just the elements of their first argument in the same order, if it has as many.
_SAME_ORDER = frozenset({
    "alias", "clone", "detach", "expand", "reshape", "squeeze", "unsqueeze", "view", "_unsafe_view",
})  # fmt: skip
_SCATTERS = {
    "aten.slice.Tensor": "aten.slice_scatter.default",
    "aten.select.int": "aten.select_scatter.default",
    "aten.diagonal.default": "aten.diagonal_scatter.default",
}
# The position of an argument that gives only a shape, and that a kernel therefore does not read.
_SHAPE_ONLY = {
    "copy": 0, "avg_pool2d_backward": 1, "avg_pool3d_backward": 1,
    "_adaptive_avg_pool2d_backward": 1, "max_pool2d_with_indices_backward": 1,
}  # fmt: skip
_OVERLOADS = {"aten.clone": "aten.clone.default"}  # Inductor's passes leave it out.
_DTYPES = {
    "f64": "float64", "f32": "float32", "f16": "float16", "bf16": "bfloat16", "b8": "bool",
    "i64": "int64", "i32": "int32", "i16": "int16", "i8": "int8", "u8": "uint8", "u16": "uint16",
    "u32": "uint32", "u64": "uint64", "c32": "complex32", "c64": "complex64", "c128": "complex128",
}  # fmt: skip
_TENSOR = re.compile(r"(\w+)\[(.*?)\]")
_SOURCE = re.compile(r"#.*? File: (.*?:\d+ in .*)|# No stacktrace")
_FUNCTIONS: dict[str, Any] = {
    "__builtins__": {}, "math": math, "max": max, "min": min, "Max": max, "Min": min, "abs": abs,
    "FloorDiv": operator.floordiv, "CleanDiv": operator.floordiv, "Mod": operator.mod,
    "PythonMod": operator.mod, "IntTrueDiv": operator.truediv, "FloatTrueDiv": operator.truediv,
    "ToFloat": float, "TruncToInt": int, "FloorToInt": math.floor, "CeilToInt": math.ceil,
    "floor": math.floor, "ceiling": math.ceil, "Identity": operator.pos,
}  # fmt: skip

Symbols = Mapping[str, Any]


@dataclass(eq=False)
class Value:
    """A node. None is ever changed: a write in place makes a new one."""

    name: str
    operator: str
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    dtypes: list[str] = field(default_factory=list)
    shape: Sequence[str] | None = None  # Formulas.
    line: str = ""
    items: dict[int, "Value"] = field(default_factory=dict)

    @property
    def operands(self) -> list["Value"]:
        return [v for v in leaves([self.args, list(self.kwargs.values())]) if isinstance(v, Value)]


def evaluate(formula: str, symbols: Symbols) -> Any:
    """Return the value of one of the compiler's expressions in sizes, or None if it has none."""
    if formula.isdecimal():
        return int(formula)
    try:
        return eval(_compiled(formula), _FUNCTIONS, symbols)
    except (NameError, SyntaxError, ArithmeticError, TypeError):
        return None


@lru_cache(4096)
def _compiled(formula: str) -> Any:
    return compile(formula, "<size>", "eval")


def count_of(shape: Sequence[str], symbols: Symbols) -> int | None:
    sizes = [evaluate(size, symbols) for size in shape]
    return None if None in sizes else math.prod(sizes)


def base_name(operator: str) -> str:
    """Return `add` for `aten.add_.Tensor`."""
    return operator.split(".")[:2][-1].removesuffix("_")


def number(formula: str) -> Any:
    return int(formula) if formula.isdecimal() else Value("size", NUMBER, (formula,))


def sources_of(value: Value, symbols: Symbols) -> Iterator[tuple[Value, Value]]:
    """Yield `value` and each node that it only rearranges, with a way to make that of it."""
    made = value
    yield value, made
    while (made_before := _undone(value, made, symbols)) is not None:
        value, made = value.args[0], made_before
        yield value, made


def _undone(value: Value, made: Value, symbols: Symbols) -> Value | None:
    """Return the argument of a view, as a view of `made`, which equals that view."""
    source = value.args[0] if value.args else None
    if not isinstance(source, Value) or source.shape is None or value.shape is None:
        return None
    if value.operator == PERMUTE:
        order = [dim % len(value.shape) for dim in value.args[1]]
        inverse = sorted(range(len(order)), key=order.__getitem__)
        return replace(source, operator=PERMUTE, args=(made, inverse), kwargs={})
    same_size = count_of(source.shape, symbols) == count_of(value.shape, symbols)
    if base_name(value.operator) in _SAME_ORDER and same_size and source.dtypes == value.dtypes:
        shape = [number(size) for size in source.shape]
        return replace(source, operator=RESHAPE, args=(made, shape), kwargs={})
    return None


def _drop_unread(value: Value) -> None:
    if (at := _SHAPE_ONLY.get(base_name(value.operator))) is not None:
        like, args = value.args[at], list(value.args)
        sizes, dtype = [number(size) for size in like.shape], Symbol("dtype", like.dtypes[0])
        args[at] = Value("zeros", "aten.zeros.default", (sizes,), {"dtype": dtype}, like.dtypes)
        value.args = args


class LoweredGraph:
    """The nodes of one graph. Making it raises SyntaxError or LookupError for an unknown text."""

    def __init__(self, text: str, inputs: Sequence[Any]) -> None:
        """`inputs` are those of any one run."""
        self.nodes: dict[str, Value] = {}
        self.constants: dict[str, Value] = {}  # By their name in the generated code.
        self.returned: list[Any] = []
        self._names: dict[str, Value] = {}
        self._successors: dict[Value, Value] = {}  # After a write to its memory.
        lines = ["class Graph:", *text.partition("\n    class ")[0].splitlines()[1:]]
        function: Any = ast.parse("\n".join(lines)).body[0].body[0]  # type: ignore[attr-defined]
        self.inputs = [self._add(a.arg, INPUT, a.annotation) for a in function.args.args[1:]]
        self._symbols = list(self._find_symbols())
        self._example = self.symbols(inputs)
        sources, source = [], ""
        for line in lines:
            source = found[1] or "" if (found := _SOURCE.match(line.strip())) else source
            sources.append(source)
        for statement in function.body:
            self._read(statement, sources[statement.lineno - 1])

    def symbols(self, inputs: Sequence[Any]) -> Symbols:
        """Return the value of each symbolic size in a run."""
        return {
            name: inputs[at] if dim is None else inputs[at].shape[dim]
            for name, at, dim in self._symbols
        }

    def latest(self, value: Value) -> Value:
        """Return what a node's tensor holds after the writes so far."""
        while value in self._successors:
            value = self._successors[value]
        if self._successors and is_view(value):
            viewed, *rest = value.args
            if (newer := self.latest(viewed)) is not viewed:
                self._successors[value] = replace(value, args=(newer, *rest))
        return self._successors.get(value, value)

    def _find_symbols(self) -> Iterator[tuple[str, int, int | None]]:
        for at, value in enumerate(self.inputs):
            if value.operator == NUMBER and value.args[0].isidentifier():
                yield value.args[0], at, None
            for dim, size in enumerate(value.shape or ()):
                if size.isidentifier():
                    yield size, at, dim

    def _read(self, statement: ast.stmt, line: str) -> None:
        match statement:
            case ast.Return(value=ast.expr() as returned):
                self.returned = list(leaves(self._argument(returned)))
            case ast.AnnAssign(ast.Name(name), annotation, ast.expr() as expression):
                self._assign(name, annotation, expression, line)
            case ast.Assign([ast.Name(name)], expression) if name not in self._names:
                self._assign(name, None, expression, line)

    def _assign(self, name: str, annotation: Any, expression: ast.expr, line: str) -> None:
        value = self._add(name, OPAQUE, annotation)
        value.line = line
        match expression:
            case _ if value.operator == NUMBER:
                pass
            case ast.Attribute(ast.Name("self"), constant):
                value.args = ("a constant",)
                self._names[name] = self.constants.setdefault(constant, value)
            case ast.Subscript(ast.Name(whole), ast.Constant(int(index))):
                source = self._names[whole]
                value.operator, value.args, source.items[index] = ITEM, (source, index), value
                source.dtypes += [""] * (index + 1 - len(source.dtypes))
                source.dtypes[index] = value.dtypes[0] if value.dtypes else ""
            case ast.Call(function, args, keywords):
                called = ast.unparse(function).removeprefix("torch.ops.")
                try:
                    value.args = [self._argument(argument) for argument in args]
                    value.kwargs = {str(k.arg): self._argument(k.value) for k in keywords}
                    overload = compiler.find_operator(_OVERLOADS.get(called, called))
                except ValueError:
                    overload = None
                if overload is None:
                    self._hide(value, called, expression)
                else:
                    self._call(value, overload)
                    _drop_unread(value)
            case _:
                self._hide(value, name, expression)

    def _add(self, name: str, operator: str, annotation: Any) -> Value:
        value = self.nodes[name] = self._names[name] = Value(name, operator)
        text = str(getattr(annotation, "value", ""))
        if text.startswith("Sym("):
            value.operator, value.args = NUMBER, (text[4:-1],)
        elif found := _TENSOR.match(text):
            value.dtypes = [_DTYPES.get(found[1], found[1].replace("f8", "float8_"))]
            sizes: Any = ast.parse(f"[{found[2]}]", mode="eval").body
            value.shape = [ast.unparse(size) for size in sizes.elts]
        return value

    def _argument(self, node: ast.expr) -> Any:
        """Raises ValueError."""
        match node:
            case ast.Name(name) if name in self._names:
                return self.latest(self._names[name])
            case ast.Name("inf" | "nan" as name):
                return float(name)
            case ast.List(items) | ast.Tuple(items):
                return [self._argument(item) for item in items]
            case ast.UnaryOp(ast.USub(), operand):
                return -self._argument(operand)
            case ast.Attribute(ast.Name("torch"), name) if found := to_symbol(
                vars(torch).get(name)
            ):
                return found
            case ast.Call(ast.Name("device"), [], keywords):
                place = ":".join(str(ast.literal_eval(keyword.value)) for keyword in keywords)
                return Symbol("device", place)
        return ast.literal_eval(node)

    def _hide(self, value: Value, label: str, expression: ast.expr) -> None:
        """Make it opaque, and whatever it was given too, since it may have changed that."""
        value.args, value.kwargs = (label,), {}
        for node in ast.walk(expression):
            if isinstance(node, ast.Name) and (given := self._names.get(node.id)) is not None:
                self._write_unknown(self.latest(given), label)

    def _call(self, value: Value, overload: Any) -> None:
        """Describe an operator in place by the one that returns its result."""
        name = value.operator = str(overload)
        arguments: dict[Any, Any] = {**dict(enumerate(value.args)), **value.kwargs}
        written = [v for key, v in arguments.items() if key in describe(overload).written]
        functional = name.replace("_.", ".")
        if base_name(name) == "wait_tensor":
            value.operator = ALIAS
        elif not written or written != value.args[:1] or not compiler.find_operator(functional):
            for each in leaves(written):
                self._write_unknown(each, name)
        elif isinstance(first := written[0], list):
            value.operator, value.dtypes = functional, [each.dtypes[0] for each in first]
            for at, each in enumerate(first):
                self._write(each, replace(each, operator=ITEM, args=(value, at), kwargs={}))
        else:
            value.operator, self._names[value.name] = functional, first
            copied = value.args[1] if base_name(name) == "copy" else None
            if isinstance(copied, Value) and (copied.shape, copied.dtypes) == (
                first.shape,
                first.dtypes,
            ):
                value.operator, value.args, value.kwargs = "aten.clone.default", (copied,), {}
            self._write(first, value)

    def _write_unknown(self, target: object, writer: str) -> None:
        if isinstance(target, Value) and target.shape is not None:
            self._write(target, _opaque(target, writer))

    def _write(self, target: Value, new: Value) -> None:
        """Have later nodes find `new` in place of `target`, also through other views of it."""
        while is_view(target):
            viewed = target.args[0]
            if (scatter := _SCATTERS.get(target.operator)) is not None:
                args = (viewed, new, *target.args[1:])
                new = replace(viewed, operator=scatter, args=args, kwargs=target.kwargs)
            else:
                new = _undone(target, new, self._example) or _opaque(viewed, target.operator)
            target = viewed
        self._successors[self.latest(target)] = new


def is_view(value: Value) -> bool:
    maker = value.args[0] if value.operator == ITEM else value
    return (overload := compiler.find_operator(maker.operator)) is not None and overload.is_view


def _opaque(value: Value, cause: str) -> Value:
    return replace(value, operator=OPAQUE, args=(cause,), kwargs={})
