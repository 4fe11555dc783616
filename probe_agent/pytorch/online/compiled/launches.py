"""Reads the code that Inductor generated around its kernels, to learn which node a buffer holds.

Nothing in a cache entry says so. But a library call stands for a node of the graph, so its
arguments and results are those of that node, and what the code returns are the graph's outputs.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from probe_agent.pytorch import compat
from probe_agent.pytorch.online.compiled import compiler
from probe_agent.pytorch.online.compiled.lowered_graph import (
    RESHAPE,
    LoweredGraph,
    Symbols,
    Value,
    base_name,
    count_of,
    evaluate,
    sources_of,
)
from probe_agent.pytorch.operators import describe

_PARAMETERS = re.compile(r"\w\s*\(([^()]*\b(?:in_out|in|out)_ptr\d[^()]*)\)")
_ANNOTATION = re.compile(r"(?<!:):[^:].*")
_LIBRARIES = ("extern_kernels.", "torch.ops.", "aten.", "inductor_ops.", "_quantized.")
# Library calls that are not named as their nodes are.
_NODE_NAMES = {"bias_addmm": "addmm", "randint": "inductor_seeds"}
_UNCHANGING = (
    "copy_if_misaligned", "assert_alignment", "run_intermediate_hooks",
    compat.WAIT_IN_GENERATED_CODE,
)  # fmt: skip


class View(NamedTuple):
    """Formulas for where a tensor lies in a buffer's memory."""

    sizes: Sequence[str]
    strides: Sequence[str]
    offset: str = "0"


@dataclass(eq=False)
class Content:
    """What one write left in a buffer."""

    writer: "Launch | None"  # None for an input, and for a library's call.
    view: View | None  # None for a tensor just as it was given.
    dtype: str = ""
    is_part: bool = False  # Of a concatenation.
    nodes: list[tuple[Value, View | None]] = field(default_factory=list)  # That it holds.
    is_whole: bool = False  # Whether one of those is all of it.
    may_be_dead: bool = False
    is_result: bool = False  # Whether a library reads it, or the graph returns it.


class Access(NamedTuple):
    """A kernel's reading or writing of one of its arguments."""

    position: int
    view: View | None  # The argument's.
    content: Content


@dataclass(eq=False)
class Launch:
    """One line that runs a generated kernel."""

    name: str
    line: int
    reads: list[Access] = field(default_factory=list)
    writes: list[Access] = field(default_factory=list)


@dataclass(eq=False)
class _Memory:
    contents: list[Content]
    owner: str  # The latest buffer to which it was given.
    view: View | None = None  # Of the tensor that it began as.
    is_fresh: bool = False  # Whether its owner has yet to write it.
    dtype: str = ""

    def reuse(self, owner: str) -> None:
        for content in self.contents if self.is_fresh else ():
            content.may_be_dead = True  # One kernel writes both owners, and may not read it first.
        self.owner, self.is_fresh = owner, True


class _Tensor(NamedTuple):
    memory: _Memory
    view: View | None
    is_alias: bool = False


class Launches:
    """The launches of one graph. Making it raises SyntaxError or LookupError for unknown code."""

    def __init__(
        self, source: str, graph: LoweredGraph, origins: Mapping[str, str], symbols: Symbols
    ) -> None:
        """`origins` names the nodes of some buffers, and `symbols` has the sizes of any one run."""
        self.launches: list[Launch] = []
        self.unknown: list[str] = []  # What else it calls, which may be kernels.
        self._graph, self._origins, self._symbols = graph, origins, symbols
        self._lines = source.splitlines()
        self._tensors: dict[str, _Tensor] = {}
        self._tuples: dict[str, Value | None] = {}  # What library calls returned, by variable.
        tree = ast.parse(source)
        self._kernels = dict(_definitions(tree))
        statements = list(_flat(_function_call(tree).body))
        self.library_calls = self._match(statements)
        for name, value in [*((v.name, v) for v in graph.inputs), *graph.constants.items()]:
            if value.shape is not None:
                self._hold(self._define(name, None), value)
        inputs = [(self._tensors.get(value.name), value) for value in graph.inputs]
        for statement in statements:
            self._read(statement)
        for tensor, value in inputs:
            if tensor is not None and graph.latest(value) is not value:
                self._hold(tensor, graph.latest(value), is_result=True)

    def _match(self, statements: Sequence[ast.stmt]) -> dict[int, Value]:
        """Return each library call's node, by line. Buffers are numbered in the nodes' order."""
        calls, nodes = defaultdict(list), defaultdict(list)
        found: dict[int, Value] = {}
        collectives = set()  # They keep their order, and those in place have no buffer.
        for value in self._graph.nodes.values():
            nodes[base_name(value.operator)].append(value)
        for statement in statements:
            if isinstance(call := getattr(statement, "value", None), ast.Call) and (
                name := _library_name(call)
            ):
                calls[name].append((_result_name(statement, call), statement.lineno))
                if "c10d_functional." in ast.unparse(call.func) and name != "wait_tensor":
                    collectives.add(name)
        for name, listed in calls.items():
            numbered = all(result[3:].isdecimal() for result, _ in listed)
            if numbered:
                listed.sort(key=lambda each: int(each[0][3:]))
            is_ordered = numbered or len(listed) == 1 or name in collectives
            if len(listed) == len(nodes[name]) and is_ordered:
                found |= {line: node for (_, line), node in zip(listed, nodes[name], strict=True)}
                continue
            for result, line in listed:
                if (node := self._origin(result)) and node in nodes[name]:
                    found[line] = node
        return found

    def _origin(self, buffer: str) -> Value | None:
        return self._graph.nodes.get(self._origins.get(buffer, ""))

    def _read(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Return(ast.Tuple(items) | ast.List(items)):
                self._pair(items, self._graph.returned)
            case ast.Expr(ast.Call(ast.Name("assert_size_stride"), [ast.Name(name), *layout])):
                if (tensor := self._tensors.get(name)) and tensor.view is None:
                    self._lay_out(tensor.memory, View(_formulas(layout[0]), _formulas(layout[1])))
            case ast.Assign([ast.Name(name)], value) if tensor := self._tensor(value):
                is_alias = self._lines[statement.lineno - 1].endswith("# alias")
                self._tensors[name] = _Tensor(tensor.memory, tensor.view, is_alias)
                if self._lines[statement.lineno - 1].endswith("# reuse"):
                    tensor.memory.reuse(name)
            case ast.Assign(
                [ast.Name(name)], ast.Subscript(ast.Name(whole), ast.Constant(int(at)))
            ):
                if whole in self._tuples:
                    node = self._tuples[whole]
                    self._returned(name, node.items.get(at) if node else None)
            case ast.Assign(
                [ast.Name(name)], ast.Call(ast.Name(maker), [sizes, strides, *more])
            ) if maker.startswith("empty_strided"):
                memory = self._define(name, View(_formulas(sizes), _formulas(strides))).memory
                memory.contents, memory.is_fresh = [], True
                memory.dtype = ast.unparse(more[0]).removeprefix("torch.") if more else ""
            case ast.Assign(_, ast.Call() as call) | ast.Expr(ast.Call() as call):
                self._call(statement, call)
            case ast.Assign(_, value) if any(self._mentioned(value)):
                self._run_unknown(ast.unparse(value), value)

    def _lay_out(self, memory: _Memory, view: View) -> None:
        """Note how a tensor lies that the code was given, so that its memory can be reused."""
        memory.view = view
        for content in memory.contents:
            content.nodes = [
                (n, v or fitted(self._symbols, view, n.shape or ())) for n, v in content.nodes
            ]

    def _call(self, statement: ast.stmt, call: ast.Call) -> None:
        called = ast.unparse(call.func)
        receiver, _, method = called.rpartition(".")
        if called.startswith(_UNCHANGING):
            return
        if parameters := self._kernels.get(name := called.removesuffix(".run")):
            self._launch(Launch(name, statement.lineno), call, parameters)
        elif _library_name(call):
            self._library(statement, call)
        elif receiver in self._tensors:
            if method.endswith("_"):
                self._write(self._tensors[receiver], None)
        else:
            if any(self._mentioned(call)) or called.partition(".")[0] in self._kernels:
                self._run_unknown(called, call)
            if result := _result_name(statement, call):
                self._returned(result, None)

    def _launch(self, launch: Launch, call: ast.Call, parameters: Sequence[str]) -> None:
        self.launches.append(launch)
        written = []
        for position, (argument, parameter) in enumerate(zip(call.args, parameters, strict=False)):
            if (tensor := self._tensor(argument)) is None:
                continue
            is_fresh = tensor.is_alias or tensor.memory.is_fresh
            if "out_ptr" in parameter or not tensor.memory.contents:
                written.append((position, tensor))
            # Memory that is reused holds nothing of interest, unless the kernel works in place.
            if not (is_fresh and parameter.startswith("out_ptr")) or tensor.is_alias:
                contents = self._contents(tensor, whole=parameter.startswith("out_ptr"))
                launch.reads += [Access(position, tensor.view, each) for each in contents]
        for position, tensor in written:
            launch.writes.append(Access(position, tensor.view, self._write(tensor, launch)))
        for name in (argument.id for argument in call.args if isinstance(argument, ast.Name)):
            if (tensor := self._tensors.get(name)) and (
                tensor.is_alias or tensor.memory.owner == name
            ):
                self._hold(tensor, self._origin(name))

    def _library(self, statement: ast.stmt, call: ast.Call) -> None:
        keywords = {keyword.arg: keyword.value for keyword in call.keywords}
        if (node := self.library_calls.get(statement.lineno)) is not None:
            node = _without_added_bias(node, keywords.get("bias"))
        for at, argument in enumerate(call.args):
            self._pair([argument], node.args[at : at + 1] if node else [])
        for key, argument in keywords.items():
            if key != "out":
                self._pair([argument], [node.kwargs.get(str(key))] if node else [])
        if isinstance(statement, ast.Assign):
            self._returned(_result_name(statement, call), node)
        changed = [keywords["out"]] if "out" in keywords else _written(call)
        for tensor in (tensor for each in changed for tensor in self._mentioned(each)):
            self._write(tensor, None)
        is_result = "out" in keywords or isinstance(statement, ast.Expr)
        if is_result and len(changed) == 1 and (result := self._tensor(changed[0])):
            self._hold(result, node)

    def _returned(self, name: str, node: Value | None) -> None:
        self._tuples[name] = node
        self._hold(self._define(name, None), node)

    def _run_unknown(self, label: str, expression: ast.expr) -> None:
        self.unknown.append(label[:100])
        for tensor in self._mentioned(expression):
            self._write(tensor, None)

    def _pair(self, expressions: Sequence[ast.expr], values: Sequence[Any]) -> None:
        for at, expression in enumerate(expressions):
            value = values[at] if len(values) == len(expressions) else None
            if isinstance(expression, ast.List | ast.Tuple):
                self._pair(expression.elts, value if isinstance(value, list) else [])
            elif tensor := self._tensor(expression):
                self._hold(tensor, value, is_result=True)

    def _hold(self, tensor: _Tensor, value: object, is_result: bool = False) -> None:
        """Note that the tensor now has the value of a node, unless their shapes belie that."""
        contents = self._contents(tensor)
        for content in contents:
            content.is_result |= is_result
        if not (contents and isinstance(value, Value) and value.shape is not None):
            return
        view = tensor.view and fitted(self._symbols, tensor.view, value.shape)
        if tensor.view and view is None:
            return
        if len(contents) > 1 and self._hold_parts(contents, value):
            return
        last = contents[-1]
        tensor.memory.dtype = tensor.memory.dtype or value.dtypes[0]
        whole = last.view or tensor.memory.view
        last.is_whole |= len(contents) == 1 and (
            view is None or whole is None or self._count(view) == self._count(whole)
        )
        if all(value is not held for held, _ in last.nodes):
            last.nodes.append(
                (value, view or fitted(self._symbols, tensor.memory.view, value.shape))
            )

    def _hold_parts(self, parts: Sequence[Content], value: Value) -> bool:
        """Give each part of a concatenation its own node, since each may have its own kernel."""
        *_, (source, _) = sources_of(value, self._symbols)
        if base_name(source.operator) != "cat" or len(source.args[0]) != len(parts):
            return False
        views = {part: part.view for part in parts if part.view is not None}
        order = sorted(views, key=lambda part: evaluate(views[part].offset, self._symbols) or 0)
        pairs = list(zip(order, source.args[0], strict=False))
        parts_fitted = [fitted(self._symbols, part.view, node.shape or ()) for part, node in pairs]
        if len(pairs) != len(parts) or None in parts_fitted:
            return False
        for (part, node), view in zip(pairs, parts_fitted, strict=True):
            if not part.is_whole and node.dtypes == source.dtypes:
                part.nodes, part.is_whole = [(node, view)], True
        return True

    def _count(self, view: View) -> int | None:
        return count_of(view.sizes, self._symbols)

    def _contents(self, tensor: _Tensor, whole: bool = False) -> list[Content]:
        contents = tensor.memory.contents
        if not tensor.is_alias:
            return contents
        parts = [content for content in contents if content.is_part]
        return parts if whole else [part for part in parts if part.view == tensor.view] or parts

    def _write(self, tensor: _Tensor, writer: Launch | None) -> Content:
        memory, content = (
            tensor.memory,
            Content(writer, tensor.view, tensor.memory.dtype, tensor.is_alias),
        )
        others = [c for c in memory.contents if c.is_part and c.view != tensor.view]
        kept = others if tensor.is_alias and not memory.is_fresh else []
        memory.contents, memory.is_fresh = [*kept, content], False
        return content

    def _define(self, name: str, view: View | None) -> _Tensor:
        tensor = self._tensors[name] = _Tensor(_Memory([Content(None, view)], name, view), view)
        return tensor

    def _tensor(self, expression: ast.expr) -> _Tensor | None:
        match expression:
            case ast.Name(name):
                return self._tensors.get(name)
            case ast.Call(ast.Name("reinterpret_tensor"), [inner, sizes, strides, offset]):
                if (base := self._tensor(inner)) is not None:
                    start = ast.unparse(offset)
                    if base.view is not None and base.view.offset != "0":
                        start = f"({base.view.offset}) + ({start})"
                    return base._replace(view=View(_formulas(sizes), _formulas(strides), start))
        return None

    def _mentioned(self, expression: ast.expr) -> Iterator[_Tensor]:
        if (tensor := self._tensor(expression)) is not None:
            yield tensor
        else:
            for child in ast.iter_child_nodes(expression):
                yield from self._mentioned(child)  # type: ignore[arg-type]


def fitted(symbols: Symbols, view: View | None, shape: Sequence[str]) -> View | None:
    """Return the view in a node's shape, if they differ only by ones or by broadcasting."""
    if view is None:
        return None
    wanted = [evaluate(size, symbols) for size in shape]
    dims = [(evaluate(n, symbols), s) for n, s in zip(*view[:2], strict=True)]
    for kept in dims, [dim for dim in dims if dim[1] != "0"]:
        kept = [dim for dim in kept if dim[0] != 1]
        if None not in wanted and [n for n, _ in kept] == [n for n in wanted if n != 1]:
            strides = (stride for _, stride in kept)
            return View(shape, ["1" if n == 1 else next(strides) for n in wanted], view.offset)
    return None


def _function_call(tree: ast.Module) -> ast.FunctionDef:
    for node in tree.body:
        for inner in node.body if isinstance(node, ast.ClassDef) else [node]:
            if isinstance(inner, ast.FunctionDef) and inner.name == "call":
                return inner
    raise LookupError("its kernels are not called from Python")


def _flat(statements: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in statements:
        if isinstance(statement, ast.With):
            yield from _flat(statement.body)
        elif not isinstance(statement, ast.If | ast.While | ast.For):
            yield statement
        elif not all(isinstance(inner, ast.Raise) for inner in statement.body):
            raise LookupError("it has control flow")


def _definitions(tree: ast.Module) -> Iterator[tuple[str, list[str]]]:
    """Yield each kernel's name and parameters. One that Inductor did not write has none."""
    for statement in tree.body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(ast.Name("async_compile")))):
                nodes = ast.walk(statement.value)
                code = "\n".join(str(n.value) for n in nodes if isinstance(n, ast.Constant))
                found = None if "user_autotune" in code else _PARAMETERS.search(code)
                declared = found[1].split(",") if found else []
                yield name, [re.findall(r"\w+", _ANNOTATION.sub("", each))[-1] for each in declared]


def _library_name(call: ast.Call) -> str:
    if not (called := ast.unparse(call.func)).startswith(_LIBRARIES):
        return ""
    name = base_name(called.removeprefix("torch.ops."))
    return _NODE_NAMES.get(name, name)


def _result_name(statement: ast.stmt, call: ast.Call) -> str:
    out = [keyword.value for keyword in call.keywords if keyword.arg == "out"]
    holders = getattr(statement, "targets", out)
    names = (n.id for holder in holders for n in ast.walk(holder) if isinstance(n, ast.Name))
    return next((name for name in names if name != "reinterpret_tensor"), "")


def _written(call: ast.Call) -> list[ast.expr]:
    called = ast.unparse(call.func).removeprefix("torch.ops.")
    if (overload := compiler.find_operator(called)) is None:
        return call.args[:1] if called.split(".")[1].endswith("_") else []
    arguments: dict[Any, ast.expr] = {keyword.arg: keyword.value for keyword in call.keywords}
    arguments |= dict(enumerate(call.args))
    return [value for key, value in arguments.items() if key in describe(overload).written]


def _formulas(sizes: Any) -> list[str]:
    return [ast.unparse(size) for size in sizes.elts]


def _without_added_bias(node: Value, given: ast.expr | None) -> Value:
    """On a GPU, a generated kernel adds a convolution's bias. Split the node likewise."""
    is_left_out = isinstance(given, ast.Constant) and given.value is None
    if not (is_left_out and base_name(node.operator) == "convolution" and node.args[2]):
        return node
    data, weight, bias, *rest = node.args
    product = replace(node, args=[data, weight, None, *rest])
    shape = [-1] + [1] * (len(node.shape or ()) - 2)
    column = Value("bias", RESHAPE, (bias, shape), dtypes=bias.dtypes)
    node.operator, node.args = "aten.add.Tensor", (product, column)
    return product
