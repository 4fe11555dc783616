import json
from contextlib import suppress

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

from probe_proto import codec, graph
from probe_proto.call import Call, Symbol
from probe_proto.errors import WireError
from probe_proto.graph import INPUT, ITEM, OPAQUE, Graph, Node, Ref
from tests.support.fx_graphs import from_fx

TEXT = st.text(max_size=8)
CONSTANT = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(1 << 63), (1 << 64) - 1),
    st.floats(allow_nan=False),
    st.complex_numbers(allow_nan=False),
    TEXT,
    st.builds(Symbol, TEXT, TEXT),
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["ref", "symbol", "complex"]), inner, max_size=1)
    ),
    max_leaves=6,
)


@st.composite
def graphs(draw):
    nodes = [Node("x", INPUT, dtypes=("float32",))]
    for at in range(1, draw(st.integers(1, 4))):
        leaf = CONSTANT | st.builds(Ref, st.integers(0, at - 1))
        argument = leaf | st.lists(leaf, max_size=3)
        args = tuple(draw(st.lists(argument, max_size=3)))
        kwargs = draw(st.dictionaries(TEXT, argument, max_size=2))
        nodes.append(Node(f"n{at}", "aten.f.default", args, kwargs, ("",), draw(TEXT), draw(TEXT)))
    last = len(nodes) - 1
    return Graph(tuple(nodes), (Ref(last), None), {"a.b": "c"}, draw(st.booleans()), draw(TEXT))


@given(graphs())
def test_a_graph_comes_back_from_a_call_as_it_was(sent):
    call = Call("compiled.f", kwargs={graph.KEYWORD: graph.to_tensor(sent)})
    header, buffers = codec.encode(call)
    received = codec.decode(header, b"".join(buffers))
    assert graph.decode(graph.bytes_in(received)) == sent


def places(value):
    """Yield each container in a JSON document with each of its keys."""
    if isinstance(value, list | dict):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@given(graphs(), st.data())
def test_a_changed_graph_is_refused_or_refers_only_backwards(sent, data):
    document = json.loads(graph.encode(sent))
    holder, key = data.draw(st.sampled_from(list(places(document))))
    holder[key] = data.draw(JSON)
    with suppress(WireError):
        nodes = graph.decode(json.dumps(document).encode()).nodes
        assert all(0 <= read < at for at, node in enumerate(nodes) for read in node.reads)


@pytest.mark.parametrize(
    "data", [b"", b"\xff\xfe\x00", b"[" * 100_000, b"9" * 10_000, b'{"version": 2}', b"{}"]
)
def test_what_is_no_graph_is_refused(data):
    with pytest.raises(WireError, match="the graph"):
        graph.decode(data)


def test_an_fx_graph_keeps_its_sizes_constants_and_writes():
    def function(x):
        x.mul_(torch.tensor([2.0]))
        return x.view(x.shape[0] * x.shape[1]).max(0)[0], None

    module = make_fx(function, tracing_mode="symbolic")(torch.ones(3, 4))
    with module.graph.inserting_before(list(module.graph.nodes)[-1]):
        module.graph.call_function(print, (next(iter(module.graph.nodes)),))
    described, constants = from_fx(module)
    operators = [node.operator for node in described.nodes]
    assert described.inputs == [0, 1] and [c.tolist() for c in constants] == [[2.0]]
    assert {"aten.mul_.Tensor", "mul", "aten.sym_size.int", ITEM} <= set(operators)
    assert described.nodes[operators.index("aten.max.dim")].dtypes == ("float32", "int64")
    assert described.nodes[-1].operator == OPAQUE and described.nodes[-1].args == ("print", Ref(0))
    assert graph.decode(graph.encode(described)) == described
