"""Makes the call that a piece of a graph is sent as, from the copies around one replay."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import torch

from probe_agent.pytorch.online.device_graphs.memory import View
from probe_agent.pytorch.online.device_graphs.pieces import BEFORE, Piece, Read, Source, Write
from probe_agent.pytorch.online.device_graphs.recorded_call import Blank, RecordedCall, is_aten
from probe_proto import graph
from probe_proto.call import Call, Site, Tensor, leaves, map_leaves, stored_shape
from probe_proto.graph import Node, Ref
from probe_proto.torch_values import dtype_name, to_symbol

_FEW_CALLS = 8


def call_of(
    piece: Piece, calls: Sequence[RecordedCall], copies: Mapping[Read, Tensor], site: Site
) -> Call:
    if piece.is_plain:
        return _plain_call(piece, calls[piece.last], copies, site)
    builder = _GraphBuilder(copies)
    for index, sources in piece.sources.items():
        builder.add_call(index, calls[index], sources)
    outputs = tuple(builder.values[write] for write in piece.outputs)
    described = graph.Graph(tuple(builder.nodes), outputs, schemas=builder.schemas, fused=False)
    # A smaller piece that is skipped is like an eager call that is, and leaves no gap.
    is_most = len(piece.sources) > max(len(calls) // 2, _FEW_CALLS)
    return Call(
        piece.operator,
        site,
        args=tuple(builder.inputs),
        kwargs={graph.KEYWORD: graph.to_tensor(described), graph.HIDDEN: is_most},
        result=[copies[Read(write.view, True)] for write in piece.outputs],
        precision=calls[piece.last].precision,
    )


def _plain_call(
    piece: Piece, call: RecordedCall, copies: Mapping[Read, Tensor], site: Site
) -> Call:
    storages = count(len(copies))

    def before(value: Any) -> Any:
        if isinstance(value, View):
            if isinstance(source := piece.sources[piece.last][value], Read):
                return copies[source]
        elif isinstance(value, Tensor):
            return replace(value, storage=next(storages))
        elif not isinstance(value, Blank):
            return value
        data = bytes(math.prod(stored_shape(value.shape, value.strides)) * value.dtype.itemsize)
        device = value.device if isinstance(value, Blank) else str(value.alias.device)
        name = dtype_name(value.dtype)
        return Tensor(name, value.shape, value.strides, data, next(storages), device=device)

    def after(value: Any) -> Any:
        return copies[Read(value, True)] if isinstance(value, View) else before(value)

    return Call(
        piece.operator,
        site,
        call.operator.schema,
        map_leaves(before, call.args),
        {key: map_leaves(before, value) for key, value in call.kwargs.items()},
        map_leaves(after, call.result),
        {position: after(view) for position, view in call.written.items()},
        call.precision,
    )


class _GraphBuilder:
    """The nodes of a piece. A call writes to clones, so a value that a `Write` names stays."""

    def __init__(self, copies: Mapping[Read, Tensor]) -> None:
        self.nodes: list[Node] = []
        self.inputs: list[Tensor] = []
        self.schemas: dict[str, str] = {}
        self.values: dict[Read | Write, Ref] = {}
        self._copies = copies
        self._stretches: dict[tuple[Write, ...], tuple[Ref, int]] = {}
        self._module = self._source = ""

    def add_call(self, index: int, call: RecordedCall, sources: Mapping[View, Source]) -> None:
        self._module, self._source = call.place.module, call.place.source
        positions = count()

        def argument(value: Any) -> Any:
            if not isinstance(value, View | Blank | Tensor):
                return value
            written = call.written.get(next(positions))
            if isinstance(value, Tensor):
                return self._input(replace(value, storage=len(self._copies) + len(self.nodes)))
            if isinstance(value, Blank) or not sources[value]:
                given = self._zeros((written or value).shape, value.dtype)
            else:
                given = self._value(value, sources[value])
                if written:
                    given = self._add("aten.clone.default", value.dtype, given)
            if written:
                self.values[Write(index, written)] = given
            return given

        args = [map_leaves(argument, _as_lists(value)) for value in call.args]
        kwargs = {key: map_leaves(argument, _as_lists(value)) for key, value in call.kwargs.items()}
        if not is_aten(call.operator):
            self.schemas[call.operator.name] = call.operator.schema
        node = self._node(call.operator.name, call.result, args, kwargs)
        self._name_results(index, node, call.result, call.made)

    def _name_results(self, index: int, node: Ref, result: Any, made: Sequence[View]) -> None:
        if isinstance(result, list | tuple):
            for at, item in enumerate(result):
                if any(leaf in made for leaf in leaves(item)):
                    self._name_results(index, self._node(graph.ITEM, item, [node, at]), item, made)
        elif result in made:
            self.values[Write(index, result)] = node

    def _value(self, view: View, source: Source) -> Ref:
        if isinstance(source, Read):
            if source not in self.values:
                self.values[source] = self._input(self._copies[source])
            return self.values[source]
        last = source[-1]
        if last.view is view:
            return self.values[last]
        if (
            last.view.span == view.span
            and last.view.alias.is_contiguous()
            and view.alias.is_contiguous()
        ):
            return self._add("aten.reshape.default", view.dtype, self.values[last], [*view.shape])
        return self._placed(view, *self._stretch(tuple(source)))

    def _stretch(self, writes: tuple[Write, ...]) -> tuple[Ref, int]:
        """Return the memory that the writes leave, as one dimension, and where it begins."""
        if writes not in self._stretches:
            dtype = writes[0].view.dtype
            start = min(write.view.offset for write in writes)
            stop = max(write.view.span.stop for write in writes) // dtype.itemsize
            memory = self._zeros((stop - start,), dtype)
            for write in writes:
                view = write.view
                value = self._value(view, Read(view, False) if write.call == BEFORE else [write])
                self._add("aten.copy_.default", dtype, self._placed(view, memory, start), value)
            self._stretches[writes] = memory, start
        return self._stretches[writes]

    def _placed(self, view: View, memory: Ref, start: int) -> Ref:
        layout = [*view.shape], [*view.strides], view.offset - start
        return self._add("aten.as_strided.default", view.dtype, memory, *layout)

    def _zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Ref:
        return self._add("aten.zeros.default", dtype, [*shape], dtype=to_symbol(dtype))

    def _input(self, tensor: Tensor) -> Ref:
        self.inputs.append(tensor)
        self.nodes.append(Node(f"input_{len(self.nodes)}", graph.INPUT, dtypes=(tensor.dtype,)))
        return Ref(len(self.nodes) - 1)

    def _add(self, operator: str, gives: torch.dtype, /, *args: Any, **kwargs: Any) -> Ref:
        """Add a node that is no call of the job's, as its name says."""
        node = self._node(operator, Blank(gives, (), (), ""), args, kwargs)
        self.nodes[-1] = replace(self.nodes[-1], name=f"{graph.GLUE}{len(self.nodes)}")
        return node

    def _node(
        self, operator: str, result: Any, args: Sequence[Any], kwargs: dict[str, Any] | None = None
    ) -> Ref:
        name = f"node_{len(self.nodes)}"
        dtypes = [
            dtype_name(v.dtype) if isinstance(v, View | Blank) else "" for v in leaves(result)
        ]
        place = self._module, self._source
        self.nodes.append(Node(name, operator, (*args,), kwargs or {}, (*dtypes,), *place))
        return Ref(len(self.nodes) - 1)


def _as_lists(value: Any) -> Any:
    return [*map(_as_lists, value)] if isinstance(value, list | tuple) else value
