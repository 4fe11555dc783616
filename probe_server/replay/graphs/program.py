"""Turns a graph's nodes into steps. A write makes a new value of each tensor that it reaches."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

import torch

from probe_proto import graph as graphs
from probe_proto.call import Call, Symbol, Tensor, leaves, map_leaves
from probe_proto.errors import WireError
from probe_proto.graph import ARITHMETIC, INPUT, ITEM, OPAQUE, Graph, Ref
from probe_proto.torch_operators import base_name, written_arguments
from probe_proto.torch_values import from_symbol, to_torch
from probe_server.replay import formats, permitted, schemas
from probe_server.replay.graphs import kernels, layouts
from probe_server.replay.graphs.kernels import Kernel
from probe_server.replay.graphs.steps import Step, Value, refusal
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import GapError, NotJudged

_MOST_STEPS = 4 * graphs.MAX_NODES
_LEAST_KEPT_NARROW = 1 << 16  # Elements.
_LARGEST_CACHED = 1 << 20  # Decoded, a graph takes many times its bytes.
# A template knows an operator by its first two words, and a reproducer looks up all of them.
_OVERLOAD = re.compile(r"\w+\.\w+(\.(?!__)\w+)?", re.ASCII)
_UNSURE = NotJudged("memory is written that it may or may not share with its source")


@dataclass(eq=False)
class Variable:
    """A tensor or a number as the graph sees it. A write changes its value."""

    value: Value
    # A view has its source, and the step that made it as its result `slot`.
    source: Variable | None = None
    view: Step | None = None
    slot: int = 0
    shares_memory: bool = True
    root: Variable = field(init=False)
    version: int = 0  # Of the root, when `value` was made.
    record: Tensor | None = None  # For an input.

    def __post_init__(self) -> None:
        self.root = self.source.root if self.source else self
        self.version = self.root.version


@lru_cache(maxsize=32)
def _decoded(data: bytes) -> Graph:
    return graphs.decode(data)


def graph_of(call: Call) -> Graph:
    """Return the graph that `call` carries. Raises WireError."""
    data = graphs.bytes_in(call)
    return _decoded(data) if len(data) <= _LARGEST_CACHED else graphs.decode(data)


class Program:
    """The steps of one call's graph. It has run nothing, and holds only the inputs."""

    def __init__(self, call: Call) -> None:
        self.graph, self._call = graph_of(call), call
        if len(call.args) != len(self.graph.inputs):
            raise WireError("the call and its graph have different numbers of inputs")
        self.refused: set[int] = set()  # The nodes that the server does not run.
        self.writes = False
        self._count = 0
        self._given = iter(call.args)
        self._inputs: list[Variable] = []
        self._by_storage: dict[int, list[Variable]] = {}
        self._held: list[list[Any]] = []  # For each node, its results.
        self._successors: dict[Variable, Variable] = {}  # After a view in place, such as `t_`.
        tensors = [value for value in call.args if isinstance(value, Tensor)]
        self._knows_layouts = not self.graph.fused or all(map(_is_plain, tensors))
        for node in self.graph.nodes:
            self._node = node
            self._held.append(self._add())

    def outputs(self) -> list[Any]:
        """Return the `Value` or the constant of each output."""
        return [self._values(self._variables(output)) for output in self.graph.outputs]

    def shares_memory(self, output: Any, record: Tensor) -> bool:
        """Tell whether an output may be a view of an input, or of another in the same memory."""
        held = self._variables(output)
        root = held.root if isinstance(held, Variable) else None
        if root is None or (root.value.step and root.value.step.node.operator == OPAQUE):
            return True
        return root.record is not None and root.record.storage == record.storage

    def inputs(self) -> Iterator[tuple[Tensor, Value]]:
        """Yield each tensor among the arguments, with its value at the end."""
        return ((v.record, v.value) for v in self._inputs if v.record)

    def _add(self) -> list[Any]:
        node = self._node
        if node.operator == INPUT:
            return [self._input(next(self._given))]
        if node.operator == ITEM:
            source, index = node.args
            assert isinstance(source, Ref) and isinstance(index, int)
            if not -len(held := self._held[source.node]) <= index < len(held):
                raise WireError("the graph takes a result that a node does not have")
            return [held[index]]
        args = map_leaves(self._variables, node.args)
        kwargs = {key: map_leaves(self._variables, value) for key, value in node.kwargs.items()}
        if node.operator in ARITHMETIC:
            numbers = Arguments({f"#{at}": self._values(value) for at, value in enumerate(args)})
            return self._new(numbers, partial(layouts.arithmetic, node.operator))
        call = Call(node.operator, args=args, kwargs=kwargs, precision=self._call.precision)
        written = [] if any(node.dtypes) else [args]  # Or it would have no effect.
        try:
            if node.operator == OPAQUE:
                raise NotJudged("the agent could not describe it")
            call.schema = self.graph.schemas.get(node.operator, "")
            schema = _schema(node.operator, call.schema)
            named = dict(zip((p.name for p in schema.arguments), args, strict=False)) | kwargs
            written = [named.get(key) for key in written_arguments(schema)]
            return self._layout(call) or self._kernel(call, schema, named)
        except Exception as error:  # What does not depend on the node is judged all the same.
            refuse = refusal(error)
        self.refused.add(len(self._held))
        for target in leaves(written):
            if isinstance(target, Variable) and target.value.dtype:
                self._write(target, self._value(Arguments(), refuse, target.value.dtype))
        return self._new(Arguments(), refuse)

    def _input(self, given: Any) -> Any:
        if not isinstance(given, Tensor):
            return given
        tensor = to_torch(given, borrow=True)
        self._inputs.append(Variable(Value(tensor.dtype, stored=tensor), record=given))
        self._by_storage.setdefault(given.storage, []).append(self._inputs[-1])
        return self._inputs[-1]

    def _variables(self, leaf: Any) -> Any:
        if not isinstance(leaf, Ref):
            return leaf
        held = self._held[leaf.node]
        for at in range(len(held)):
            while isinstance(held[at], Variable) and held[at] in self._successors:
                held[at] = self._successors[held[at]]
        return held[0] if len(held) == 1 else list(held)

    def _values(self, held: Any) -> Any:
        return map_leaves(lambda v: self._read(v) if isinstance(v, Variable) else v, held)

    def _layout(self, call: Call) -> list[Any]:
        """Add a node that computes nothing, and return its results. Return none for another."""
        if not call.operator.startswith("aten.") or call.schema:
            return []
        operator = permitted.find(call.operator)
        source: Any = next(iter(call.args), None)
        dtype = source.value.dtype if isinstance(source, Variable) else None
        known = self._knows_layouts or bool(dtype and _is_allocated_flat(source.root.value))
        if (function := layouts.function_of(operator, dtype, known)) is None:
            return []
        if base_name(operator) == "to" and (wanted := self._dtypes()[0]) not in (None, dtype):
            cast = kernels.as_cast(call, wanted)
            return self._kernel(cast, _schema(cast.operator, ""), {})
        arguments = schemas.bind(operator, call.args, call.kwargs).mapped(self._values)
        arguments = arguments.mapped(lambda v: from_symbol(v) if isinstance(v, Symbol) else v)
        if base_name(operator) != "view":
            arguments = arguments.mapped(formats.converted)
        if layouts.is_allocation(operator):
            return self._new(arguments, function, layouts.Allocation)
        if not layouts.is_view(operator) or dtype is None:
            return self._new(arguments, function)
        step = self._step(Step, arguments, function, self._dtypes())
        shares = layouts.shares_memory(operator)
        if shares and step.reads == [source.value] and len(step.results) == 1:
            step.results = [_as_input(step, source.value) or step.results[0]]
        views = [Variable(v, source, step, at, shares) for at, v in enumerate(step.results)]
        if schemas.written(operator):  # The view takes its source's place.
            self._successors[source] = views[0]
        return views

    def _kernel(self, call: Call, schema: Any, named: dict[str, Any]) -> list[Any]:
        held, targets = self._returned(schema, named), {}

        def operand(leaf: Any) -> Any:
            if isinstance(leaf, Variable):
                targets[value := self._read(leaf)] = leaf
                return value
            return leaf

        kwargs = {key: map_leaves(operand, value) for key, value in call.kwargs.items()}
        call = replace(call, args=map_leaves(operand, call.args), kwargs=kwargs)
        new = [leaf for leaf in leaves(held) if isinstance(leaf, Value)]
        returned = self._values(held[0] if len(held) == 1 else tuple(held) or None)
        for shown, replay, arguments, outputs in list(kernels.bind(call, new, returned)):
            results = [Value(value.dtype) if value in targets else value for value in outputs]
            step = self._step(partial(Kernel, call=shown, replay=replay), arguments, replay.kernel)
            step.results = results
            for old, value in zip(outputs, results, strict=True):
                value.step = step
                if old in targets:
                    self._write(targets[old], value)
        beyond = refusal(NotJudged("it has a further result, which the reference does not know"))
        for value in new:
            if value.step is None:
                value.step = self._step(Step, Arguments(), beyond)
                value.step.results = [value]
        return [Variable(v) if isinstance(v, Value) else v for v in leaves(held)] or [None]

    def _returned(self, schema: Any, named: dict[str, Any]) -> list[Any]:
        """Return for each declared result the written argument that it is, or its new values."""
        dtypes, results = self._dtypes(), schema.returns
        lists = sum("List" in str(result.type) for result in results)
        length = (len(dtypes) - len(results) + lists) // max(lists, 1)
        remaining, found = iter(dtypes), []
        for result in results:
            is_list = "List" in str(result.type)
            values = [Value(next(remaining, None)) for _ in range(length if is_list else 1)]
            found.append(_written_to(schema, result, named) or (values if is_list else values[0]))
        return found

    def _dtypes(self) -> list[Any]:
        names = self._node.dtypes or ("",)
        return [from_symbol(Symbol("dtype", name)) if name else None for name in names]

    def _step(
        self, kind: Callable[..., Step], arguments: Arguments, function: Any, dtypes: Any = ()
    ) -> Step:
        self._count += 1
        if self._count > _MOST_STEPS:
            raise WireError(f"the graph's writes take more than {_MOST_STEPS:,} steps to follow")
        step = kind(self._node, self._count, arguments, function)
        step.results = [Value(dtype, step) for dtype in dtypes]
        return step

    def _new(self, arguments: Arguments, function: Any, kind: type[Step] = Step) -> list[Any]:
        return list(map(Variable, self._step(kind, arguments, function, self._dtypes()).results))

    def _value(self, arguments: Arguments, function: Any, dtype: torch.dtype | None) -> Value:
        return self._step(Step, arguments, function, [dtype]).results[0]

    def _read(self, variable: Variable) -> Value:
        """Return its value. A view of memory that has since been written is taken again."""
        stale, latest = [], variable
        while latest.source and latest.version != latest.root.version:
            stale.append(latest)
            latest = latest.source
        for view in reversed(stale):
            assert view.view is not None
            function = view.view.function if view.shares_memory else refusal(_UNSURE)
            dtypes = [value.dtype for value in view.view.results]
            again = self._step(Step, _of_source(view), function, dtypes)
            again.node = view.view.node
            view.value, view.version = again.results[view.slot], view.root.version
        return variable.value

    def _write(self, variable: Variable, value: Value) -> None:
        self._read(variable)
        root, self.writes = variable.root, True
        root.version += 1
        while variable.source and variable.view:
            variable.value, variable.version = value, root.version
            function: Any = partial(_through_view, variable.view.function, variable.slot)
            arguments = _of_source(variable).replaced(**{"#written": value})
            function = function if variable.shares_memory else refusal(_UNSURE)
            variable = variable.source
            value = self._value(arguments, function, variable.value.dtype)
        root.value = value
        for other in self._by_storage[root.record.storage] if root.record else ():
            if other is not root:
                self._write_alongside(other, root)

    def _write_alongside(self, other: Variable, written: Variable) -> None:
        """Let an input see a write to another that lies in the same memory."""
        assert other.record is not None and written.record is not None
        records = other.record, written.record
        own, theirs = ((record.shape, record.strides, record.offset) for record in records)
        function: Any = partial(layouts.overlaid, own, theirs)
        if records[0].dtype != records[1].dtype:
            function = refusal(_UNSURE)
        elif not layouts.may_overlap(own, theirs):
            return
        arguments = Arguments(self=other.value, other=written.value)
        other.value = self._value(arguments, function, other.value.dtype)
        other.version += 1


def _as_input(view: Step, source: Value) -> Value | None:
    """Return a large input's transpose as an input. Or it would be kept widened for a backward."""
    if source.step or source.stored is None or source.stored.numel() < _LEAST_KEPT_NARROW:
        return None
    if view.node.operator not in ("aten.t.default", "aten.transpose.int", "aten.permute.default"):
        return None
    arguments = view.arguments.mapped(lambda leaf: source.stored if leaf is source else leaf)
    return Value(source.dtype, stored=view.function(arguments))


def _of_source(view: Variable) -> Arguments:
    """Return the arguments that made a view, with its source as that now is."""
    assert view.view is not None and view.source is not None
    return view.view.arguments.replaced(**{next(iter(view.view.arguments)): view.source.value})


def _through_view(view: layouts.Function, slot: int, arguments: Arguments) -> torch.Tensor:
    return layouts.scattered(view, slot, arguments, arguments["#written"])


def _written_to(schema: Any, result: Any, named: dict[str, Any]) -> Any:
    if result.alias_info and result.alias_info.is_write:
        for parameter in schema.arguments:
            if (
                parameter.alias_info
                and parameter.alias_info.before_set & result.alias_info.before_set
            ):
                return named.get(parameter.name)
    return None


def _is_plain(record: Tensor) -> bool:
    hollow = torch.empty_strided(record.shape, record.strides, device="meta")
    return not record.offset and hollow.is_contiguous()


def _is_allocated_flat(value: Value) -> bool:
    """Autograd builds the gradient of `as_strided` in such a tensor."""
    size = value.step.arguments.get("size") if value.step else None
    return isinstance(size, list) and len(size) == 1


@lru_cache(maxsize=4096)
def _schema(operator: str, text: str) -> Any:
    if not _OVERLOAD.fullmatch(operator):
        raise GapError("its name is not that of an operator")
    if not text:
        if not operator.startswith("aten."):
            raise GapError("the graph does not give its schema")
        return permitted.find(operator)._schema
    try:
        return torch._C.parse_schema(text)
    except RuntimeError:
        raise GapError(f"the server's torch {torch.__version__} cannot read its schema") from None
