"""A graph's fault gets a diagnosis, and a reproducer that compiles no more than it needs."""

import pytest
import torch
from torch._dynamo.backends import registry

from probe_proto.call import Site
from probe_proto.graph import Node, Ref
from probe_server.diagnosis import Destination
from probe_server.diagnosis.diagnose import judge_and_diagnose
from probe_server.verdict.outcome import Method
from tests.server.diagnosis.test_diagnosis import reproduce
from tests.support.graph_calls import graph_call, with_nodes

aten = torch.ops.aten


class Compiler:
    """A backend whose `exp` is 5% too large, in the graphs that have the operator `beside` it."""

    def __init__(self):
        self.beside, self._tags = aten.exp.default, ()

    def __call__(self, module, inputs):
        if any(node.target is self.beside for node in module.graph.nodes):
            for node in module.graph.find_nodes(op="call_function", target=aten.exp.default):
                node.target = too_large
            module.recompile()
        return module.forward


def too_large(x):
    return x.exp() * 1.05


@pytest.fixture
def compiler(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setitem(registry._BACKENDS, "doubtful", None)
    monkeypatch.setitem(registry._COMPILER_FNS, "doubtful", backend := Compiler())
    return backend


def diagnosed(call, folder):
    call.site = Site(module="model.gate")
    insight = judge_and_diagnose(call, Method(), Destination(str(folder), "x"))[0].insight
    return insight["diagnosis"], folder / insight["reproducer"]


def gate(x, y, exp=torch.exp):
    kept = torch.rand_like(x) > 0.5
    return exp(x.sin().max(0)[0].to(torch.float64) + 1) * kept * 2, kept, y.cos()


def gate_call(**fields):
    inputs = torch.randn(8, 40), torch.randn(5)
    return graph_call(
        lambda x, y: gate(x, y), *inputs, device=lambda x, y: gate(x, y, too_large), **fields
    )


def test_the_smallest_graph_is_compiled_and_shrunk(compiler, tmp_path, capsys):
    diagnosis, script = diagnosed(gate_call(backend="doubtful"), tmp_path)
    assert diagnosis == (
        "5% too large throughout, from the compiled sin, max, _to_copy, add, exp, mul; "
        "to go round it, put torch.compiler.disable on model.gate"
    )
    assert reproduce(script, "--shrink") == 1
    said = capsys.readouterr().out
    assert "whole graph" not in said and "1 of its 8 nodes are enough" in said
    assert "aten.exp" in said.partition("are enough")[2]
    compiler.beside = None
    assert reproduce(script) == 0


def test_a_fault_that_needs_its_surroundings_shows_in_the_whole_graph(compiler, tmp_path, capsys):
    compiler.beside = aten.cos.default
    assert reproduce(diagnosed(gate_call(backend="doubtful"), tmp_path)[1]) == 1
    assert "the whole graph has" in capsys.readouterr().out


def test_a_changed_input_is_reproduced(compiler, tmp_path):
    def update(state, exp=torch.exp):
        state[1].add_(exp(state[0]))
        return state.sum()[None][:0]

    device = lambda state: update(state, too_large)  # noqa: E731
    call = graph_call(lambda x: update(x), torch.randn(2, 40), device=device, backend="doubtful")
    script = diagnosed(call, tmp_path)[1]
    assert reproduce(script) == 1
    compiler.beside = None
    assert reproduce(script) == 0


def test_a_result_in_an_inputs_memory_is_reproduced(monkeypatch, compiler, tmp_path):
    call = graph_call(
        lambda x: x.add_(1).clone(), torch.randn(9), device=lambda x: x.add_(1), backend="doubtful"
    )
    script = diagnosed(call, tmp_path)[1]
    assert reproduce(script) == 0
    monkeypatch.setattr(Compiler, "__call__", lambda *_: lambda x: [x.add_(1)])
    assert reproduce(script) == 1


def test_a_replayed_graph_runs_where_nothing_replays(tmp_path, capsys):
    call = gate_call(fused=False)
    call.operator = "graph.piece"
    diagnosis, script = diagnosed(call, tmp_path)
    assert "outside the captured graph" in diagnosis
    assert reproduce(script) == 0 and "replays no graphs" in capsys.readouterr().out


def test_a_graphs_text_stays_text(compiler, tmp_path):
    marker = tmp_path / "marker"
    code = f"x=open({str(marker)!r}, 'w'), y"
    call = with_nodes(
        gate_call(backend="doubtful"),
        Node(code, "aten.from_file.default", (str(marker), True, 4), dtypes=("float32",)),
        Node("b", "aten.neg.default", (Ref(0),), dtypes=("float32",), module=code, source=code),
        Node("c", "aten.gelu.default", (Ref(0),), {"approximate": code}, ("float32",)),
    )
    compiler.beside = None
    reproduce(diagnosed(call, tmp_path)[1])
    assert not marker.exists()
