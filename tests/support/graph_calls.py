"""Calls that carry a function's graph, with the results of whatever stands for the device."""

from dataclasses import replace
from itertools import count

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from probe_proto import codec, graph
from probe_proto.call import Call, Tensor, leaves
from probe_proto.graph import INPUT, ITEM, Graph, Node, Ref
from probe_proto.torch_values import dtype_name, read_elements, storage_key
from tests.support.fx_graphs import from_fx


def _record(value, storages):
    if not torch.is_tensor(value):
        return value
    storage = storages.setdefault(storage_key(value), len(storages))
    layout = tuple(value.shape), value.stride()
    data = read_elements(value)
    return Tensor(dtype_name(value.dtype), *layout, data, storage, value.storage_offset())


def copies(inputs):
    """Return copies that share memory as `inputs` do."""
    memories = {}

    def copy(t):
        memory = memories.setdefault(storage_key(t), t.untyped_storage().clone())
        return t.new_empty(0).set_(memory, t.storage_offset(), t.shape, t.stride())

    return [copy(value) if torch.is_tensor(value) else value for value in inputs]


def graph_call(function, *inputs, device=None, tracing=None, precision=(), **fields):
    """`device` runs in place of `function`. `fields` are the graph's."""
    described, constants = from_fx(make_fx(function, **(tracing or {}))(*copies(inputs)))
    storages, inputs = {}, [*copies(inputs), *constants]
    args = tuple(_record(value, storages) for value in inputs)
    results = list(leaves((device or function)(*inputs[: len(inputs) - len(constants)])))
    after = [_record(value, storages) for value in inputs if torch.is_tensor(value)]
    before = [value for value in args if isinstance(value, Tensor)]
    call = Call(
        "compiled.graph",
        args=args,
        kwargs={graph.KEYWORD: graph.to_tensor(replace(described, **fields))},
        result=[_record(value, storages) for value in results],
        writes={at: new for at, new in enumerate(after) if new.data != before[at].data},
        precision=dict(precision),
    )
    header, buffers = codec.encode(call)
    return codec.decode(header, b"".join(buffers))


def with_gradients(model, loss):
    """Return a function that gives a loss and each parameter's gradient, and its first inputs."""
    names, state = zip(*[*model.named_parameters(), *model.named_buffers()], strict=True)
    trained = len(list(model.parameters()))

    def function(*inputs):
        weights = [tensor.detach().requires_grad_() for tensor in inputs[:trained]]
        held = dict(zip(names, [*weights, *inputs[trained:]], strict=False))
        value = loss(lambda *x: torch.func.functional_call(model, held, x), *inputs[len(names) :])
        return [value.detach(), *torch.autograd.grad(value, weights)]

    return function, [tensor.detach() for tensor in state]


def with_nodes(call, *nodes):
    """Return the call with more nodes at the end of its graph."""
    known = graph.decode(graph.bytes_in(call))
    longer = replace(known, nodes=(*known.nodes, *nodes))
    return replace(call, kwargs={graph.KEYWORD: graph.to_tensor(longer)})


def as_graph(call):
    """Return an operator's call as that of a replayed graph with the one node."""
    inputs = call.inputs
    positions = count()

    def referred(value):
        if isinstance(value, list | tuple):
            return [referred(item) for item in value]
        return Ref(next(positions)) if isinstance(value, Tensor) else value

    args = tuple(referred(call.args))
    kwargs = {key: referred(value) for key, value in call.kwargs.items()}
    results = list(leaves(call.result))
    nodes = [Node(f"x{at}", INPUT, dtypes=(t.dtype,)) for at, t in enumerate(inputs)]
    dtypes = tuple(getattr(result, "dtype", "") for result in results)
    nodes.append(Node("y", call.operator, args, kwargs, dtypes))
    nodes += [Node(f"y{at}", ITEM, (Ref(len(inputs)), at)) for at in range(len(results))]
    outputs = tuple(map(Ref, range(len(inputs) + 1, len(nodes))))
    schemas = {} if call.operator.startswith("aten.") else {call.operator: call.schema}
    held = graph.to_tensor(Graph(tuple(nodes), outputs, schemas, fused=False))
    return replace(
        call,
        operator="graph.piece",
        args=tuple(inputs),
        kwargs={graph.KEYWORD: held},
        result=results,
    )
