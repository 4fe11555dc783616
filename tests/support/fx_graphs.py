"""Describes a `torch.fx` graph of ATen operators as a `Graph`, apart from the agent's own way."""

import operator
from functools import reduce
from typing import Any

import torch

from probe_proto.call import leaves
from probe_proto.graph import ARITHMETIC, INPUT, ITEM, OPAQUE, Argument, Graph, Node, Ref
from probe_proto.torch_graph import place_of, to_argument
from probe_proto.torch_values import dtype_name

_ARITHMETIC_HOMES = ("_operator", "builtins", "math", "torch")


def from_fx(module: Any) -> tuple[Graph, list[torch.Tensor]]:
    """Return the graph of a GraphModule, and its constants: the inputs that follow its own.

    Each node's `meta` must have its example `val`. Nodes keep their names, and nothing is run.
    """
    listed = list(module.graph.nodes)
    held = {
        node: reduce(getattr, node.target.split("."), module)
        for node in listed
        if node.op == "get_attr"
    }
    constants = {node: value for node, value in held.items() if isinstance(value, torch.Tensor)}
    inputs = dict.fromkeys([*(node for node in listed if node.op == "placeholder"), *constants])
    steps = [node for node in listed if node not in inputs and node.op != "output"]
    refs = {node: Ref(at) for at, node in enumerate([*inputs, *steps])}
    nodes = [Node(node.name, INPUT, dtypes=_dtypes(node, constants.get(node))) for node in inputs]
    for node in steps:
        nodes.append(Node(node.name, *_operation(node, refs), _dtypes(node), *place_of(node)))
    returned = next(node.args[0] for node in listed if node.op == "output")
    schemas = {
        str(node.target): str(node.target._schema)
        for node in steps
        if isinstance(node.target, torch._ops.OpOverload) and node.target.namespace != "aten"
    }
    outputs = tuple(to_argument(leaf, refs.get) for leaf in leaves(returned))
    return Graph(tuple(nodes), outputs, schemas=schemas), list(constants.values())


def _dtypes(node: Any, value: Any = None) -> tuple[str, ...]:
    example = node.meta.get("val", node.meta.get("example_value", value))
    return tuple(dtype_name(v.dtype) if torch.is_tensor(v) else "" for v in leaves(example))


def _operation(
    node: Any, refs: dict[Any, Ref]
) -> tuple[str, tuple[Argument, ...], dict[str, Argument]]:
    if name := _operator_name(node):
        try:
            args = tuple(to_argument(value, refs.get) for value in node.args)
            return name, args, {k: to_argument(v, refs.get) for k, v in node.kwargs.items()}
        except TypeError:
            pass
    label = name or str(getattr(node.target, "__name__", node.target))
    return OPAQUE, (label[:200], *(refs[read] for read in node.all_input_nodes)), {}


def _operator_name(node: Any) -> str:
    target = node.target
    if isinstance(target, torch._ops.OpOverload):
        return str(target)
    if target is operator.getitem:
        source, index = node.args
        return ITEM if isinstance(source, torch.fx.Node) and type(index) is int else ""
    name = getattr(target, "__name__", "")
    on_numbers = not any(any(_dtypes(read)) for read in [node, *node.all_input_nodes])
    is_known = name in ARITHMETIC and getattr(target, "__module__", "") in _ARITHMETIC_HOMES
    return name if is_known and on_numbers else ""
