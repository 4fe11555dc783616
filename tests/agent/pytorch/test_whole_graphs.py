"""Compiled graphs that hold more than the server can replay, or more than a call can carry."""

import gc
import random

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor.custom_graph_pass import CustomGraphPass

from probe_agent.online.task import current_task
from probe_agent.pytorch.online.compiled import checks, tables
from probe_agent.pytorch.online.compiled.readings import Reading
from probe_agent.pytorch.online.pending_calls import largest_call
from probe_proto import host
from tests.support.backends import ahead_of_time, blamed, hidden, needs_inductor, piecewise, rows

pytestmark = pytest.mark.usefixtures("dynamo")
aten = torch.ops.aten
FORWARD, BACKWARD = "compiled.graph_", "compiled.graph_.backward"


def statuses(agent):
    return {row["Status"] for row in rows(agent, "compiled.graph")}


def scaled(operator):
    return {operator: lambda *args, **kwargs: operator(*args, **kwargs) * 1.05}


def dropping(x, weight):
    y = F.dropout((x @ weight).relu(), 0.5)  # Backward keeps two masks of one shape.
    y = F.dropout(y.sin() + y.tanh(), 0.25)
    y = F.dropout2d((y @ weight).view(16, 4, 2, 4), 0.25).view(2, 2, 16, 8)
    return F.scaled_dot_product_attention(y, y, y, dropout_p=0.1).cos()


def train(function, backend, steps=2):
    torch.manual_seed(0)
    weight = (torch.randn(32, 32) / 8).requires_grad_()
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    for _ in range(steps):
        (compiled(torch.randn(16, 32), weight) * torch.randn(())).sum().backward()
    return weight.grad


def dropping_more(x, p, train):
    _, mask = aten.native_dropout(x, 2 * p if p < 0.5 else p, train)
    return x * mask / (1 - p), mask


@pytest.mark.parametrize(
    ("swaps", "expected"),
    [
        ({}, []),
        ({"forward": scaled(aten.bmm.default)}, [FORWARD, BACKWARD]),
        ({"backward": scaled(aten.tanh_backward.default)}, [BACKWARD]),
        ({"forward": {aten.native_dropout.default: dropping_more}}, [FORWARD, BACKWARD]),
    ],
)
def test_dropout_is_judged_by_the_masks_that_backward_keeps(checked, swaps, expected):
    with checked() as agent:
        gradient = train(dropping, ahead_of_time(**swaps))
    assert blamed(agent) == expected and "SKIP" not in statuses(agent) and agent.complete
    assert torch.equal(gradient, train(dropping, ahead_of_time(**swaps)))


def test_a_mask_that_drops_nothing_is_not_taken_for_one_that_is_not_saved(checked):
    def function(x, weight):
        return aten.native_dropout(F.dropout(x, 0.5) @ weight, 0.0, True)[0].sin()

    with checked() as agent:
        train(function, ahead_of_time())
    assert statuses(agent) == {"SKIP"}


class WrongPass(CustomGraphPass):
    def __call__(self, graph):
        for node in graph.find_nodes(op="call_function", target=aten.tanh.default):
            node.target = aten.erf.default

    def uuid(self):
        return "tanh as erf"


@needs_inductor
@pytest.mark.parametrize("wrong_pass", [None, WrongPass()])
def test_a_wrong_pass_of_inductors_shows_behind_dropout_also_on_a_cache_hit(checked, wrong_pass):
    for _ in range(2):
        torch._dynamo.reset()
        counters.clear()
        with checked() as agent, torch._inductor.config.patch(post_grad_custom_pre_pass=wrong_pass):
            train(dropping, "inductor")
        assert blamed(agent) == ([FORWARD, BACKWARD] if wrong_pass else [])
        assert "SKIP" not in statuses(agent) and agent.complete
    assert counters["aot_autograd"]["autograd_cache_hit"]


@pytest.fixture(scope="module")
def library():
    with torch.library._scoped_library("probe_graphs", "DEF") as library:
        library.define("attend(Tensor x, Tensor(a!) out, str layer) -> ()")
        library.define("spread(Tensor x) -> Tensor")
        library.impl("attend", lambda x, out, layer: [out.copy_(x.cumsum(0))][1:] or None, "CPU")
        library.impl("attend", lambda x, out, layer: None, "Meta")
        library.impl("spread", lambda x: x.flip(0) * 2, "CPU")
        library.impl("spread", torch.empty_like, "Meta")
        torch.library.register_autograd(
            "probe_graphs::spread", lambda _, g: torch.ops.probe_graphs.spread(g), lib=library
        )
        yield torch.ops.probe_graphs


@pytest.mark.parametrize("wrong", [None, torch.sin, torch.tanh])
def test_a_graph_is_judged_around_the_operators_that_have_no_reference(checked, library, wrong):
    def layers(x):
        for layer in "ab":
            library.attend.default(torch.sin(x), out := torch.empty_like(x), layer)
            x = torch.tanh(out.add_(1)) + x
        return x

    def backend(graph, inputs):
        return piecewise(graph, inputs, scaled(wrong) if wrong else {})

    with checked("sample") as agent, torch.inference_mode():
        torch.compile(layers, backend=backend, fullgraph=True)(torch.randn(16, 8))
    result, first_operand, _ = (row["Status"] for row in rows(agent))
    assert agent.complete and blamed(agent) == ([FORWARD] if wrong else [])
    assert first_operand == ("error" if wrong is torch.sin else "pass")
    assert result == ("error" if wrong is torch.tanh else "pass")


@pytest.mark.parametrize(
    ("swaps", "expected"), [({}, []), ({"backward": scaled(aten.cos.default)}, [BACKWARD])]
)
def test_draws_and_unknown_operators_are_taken_from_the_run(checked, library, swaps, expected):
    def noisy(x, weight):
        y = library.spread(x @ weight + torch.randn_like(x)).sin()
        return library.spread(y * torch.rand(32))

    with checked() as agent:
        gradient = train(noisy, ahead_of_time(**swaps, compiler=piecewise))
    assert blamed(agent) == expected and "SKIP" not in statuses(agent) and agent.complete
    assert torch.equal(gradient, train(noisy, ahead_of_time(**swaps, compiler=piecewise)))


def test_calls_that_a_compiler_may_swap_are_not_taken_for_each_other(checked, library):
    def swapping(graph, inputs):
        first, second = graph.graph.find_nodes(op="call_function", target=library.spread.default)
        second.append(first)
        return piecewise(graph)

    def two(x):
        y, z = x.sin(), x.cos()
        return library.spread.default(y) - library.spread.default(z), y

    with checked() as agent:
        torch.compile(two, backend=swapping)(torch.randn(4, 4))
    assert [row["Status"] for row in rows(agent)] == ["pass", "SKIP"]
    assert ["probe_graphs.spread" in gap for gap in agent.results.summary["gaps"]] == [True]


@pytest.mark.parametrize("wrong", [False, True])
def test_both_branches_of_a_condition_are_judged(checked, wrong):
    def branching(x, weight):
        y = x @ weight
        return torch.cond(x.sum() > 0, lambda t: t.abs().log1p(), lambda t: t.sin(), (y,)).cos()

    swaps = scaled(aten.cos.default) if wrong else {}
    with checked() as agent:
        train(branching, ahead_of_time(swaps), steps=6)
    assert blamed(agent) == ([FORWARD] if wrong else []) and "SKIP" not in statuses(agent)
    assert len(rows(agent, "compiled.graph")) == 12 and agent.complete


def accumulating(x, weight, total):
    total += (y := x @ weight).sin()
    return [y.tanh()]


def only_accumulating(x, weight, total):
    total.index_add_(0, torch.arange(16).flip(0), (x @ weight).sin())
    return []


def changing_an_activation(x, weight, total):
    x[:8] += (x[8:].clone() @ weight).sin()
    return [x[1], x]


def returning_views(x, weight, total):
    y = (x @ weight).sin()
    return [y, y[:, 0], x.contiguous(), weight.t(), *x.unbind(1)]


@pytest.mark.parametrize("wrong", [False, True])
@pytest.mark.parametrize(
    "function", [accumulating, only_accumulating, changing_an_activation, returning_views]
)
def test_gradients_are_followed_through_changed_inputs_and_views(checked, function, wrong):
    weight, x = (torch.randn(32, 32) / 8).requires_grad_(), torch.randn(16, 32, requires_grad=True)
    backend = ahead_of_time(backward=scaled(aten.cos.default) if wrong else {})
    with checked() as agent:
        given = [x * 2, weight, torch.zeros(16, 32)]
        results = torch.compile(function, backend=backend, fullgraph=True)(*given)
        sum(tensor.square().sum() for tensor in [*results, *given]).backward()
    assert blamed(agent) == ([BACKWARD] if wrong else []) and "SKIP" not in statuses(agent)
    assert agent.complete


def test_a_gradient_that_the_backend_drops_is_an_error(checked):
    def backend(graph, inputs):
        run = ahead_of_time()(graph, inputs)
        return lambda *args: run(*(t.detach() if t.dim() == 1 else t for t in args))

    weight, bias = torch.randn(8, 8, requires_grad=True), torch.randn(8, requires_grad=True)
    with checked() as agent:
        function = torch.compile(lambda w, b: (w + b).sin(), backend=backend)
        function(weight, bias).sum().backward()
    assert bias.grad is None and blamed(agent) == [BACKWARD]


class Rescaled(torch.autograd.Function):
    @staticmethod
    def forward(context, x, scale):
        context.save_for_backward(scale)
        return x * scale

    @staticmethod
    def backward(context, gradient):
        (scale,) = context.saved_tensors
        scaled = gradient * scale
        scale.copy_(gradient.abs().max())
        return scaled, None


def with_one_weight_twice(compiled, first, second):
    function = compiled(lambda a, b: a.sin() @ b)
    function(first, second)
    return function(first, first)


def changing_a_view(compiled, first, second):
    whole = first * 2
    return compiled(lambda a, b: a.add_(b[:4].sin()).cos())(whole[:4], second).sum() + whole


def changing_a_scale(compiled, first, second):
    return compiled(lambda a, scale: Rescaled.apply(a, scale).sin())(first, torch.ones(1))


def changing_a_result(compiled, first, second):
    query, key = compiled(lambda a, b: ((y := a @ b)[:4], y[4:]))(first, second)
    return key * 3 + query.mul_(2)


@pytest.mark.parametrize(
    "job", [with_one_weight_twice, changing_a_view, changing_a_scale, changing_a_result]
)
def test_a_backward_that_cannot_be_followed_is_a_gap_and_no_error(checked, job):
    weights = [torch.nn.Parameter(torch.randn(8, 8)) for _ in range(2)]
    with checked() as agent:
        job(lambda f: torch.compile(f, backend=ahead_of_time()), *weights).sum().backward()
    assert blamed(agent) == []
    assert ["not checked in full" in gap for gap in agent.results.summary["gaps"]] == [True]


@pytest.mark.parametrize(("setting", "wrong"), [("same_as_forward", False), ("off", True)])
def test_a_backward_is_judged_under_the_autocast_that_it_is_compiled_for(checked, setting, wrong):
    def routing(x, weight):
        with torch.autocast("cpu", enabled=False):
            return (x @ weight).sin()

    narrow = {aten.mm.default: lambda a, b: (a.bfloat16() @ b.bfloat16()).to(a.dtype)}
    weight = (torch.randn(32, 32) / 8).requires_grad_()
    with checked() as agent, torch._functorch.config.patch(backward_pass_autocast=setting):
        with torch.autocast("cpu"):
            function = torch.compile(routing, backend=ahead_of_time(backward=narrow))
            result = function(torch.randn(16, 32), weight)
        result.sum().backward()
    assert blamed(agent) == ([BACKWARD] if wrong else []) and agent.complete
    warned = [row["Message"] for row in rows(agent) if row["Status"] == "warning"]
    assert ["product at test_whole_graphs.py" in message for message in warned] == [True] * (
        not wrong
    )


def test_a_backward_under_autocast_gets_no_warning_for_what_its_forward_narrowed(checked):
    def mixed(x, weight):
        return F.layer_norm((x @ weight).float(), [32]).softmax(-1) @ weight

    with checked() as agent, torch.autocast("cpu"):
        train(mixed, ahead_of_time())
    assert statuses(agent) == {"pass"}


def test_a_runs_copies_are_freed_without_the_garbage_collector(checked, library):
    gc.collect()
    gc.disable()
    try:
        with checked() as agent:
            train(lambda x, w: library.spread(x @ w).sin(), ahead_of_time(compiler=piecewise))
        assert statuses(agent) == {"pass"}
        assert not any(type(each) is Reading for each in gc.get_objects())
    finally:
        gc.enable()


BLOCKS, BLOCK, WIDTH = 4096, 16, 64


def decode(tokens, embeddings, cache, table, positions):
    x = F.embedding(tokens, embeddings, padding_idx=1)
    keys, values = cache.unbind(0) if cache.dim() == 4 else (cache, cache)
    slots = table.gather(1, positions[:, None] // BLOCK)[:, 0] * BLOCK + positions % BLOCK
    keys.view(BLOCKS * BLOCK, WIDTH).index_copy_(0, slots, x.sin())
    values[slots // BLOCK, slots % BLOCK] = x.cos()
    scores = (keys[table].flatten(1, 2) @ x[:, :, None]).softmax(1)
    return (scores * values[table].flatten(1, 2)).sum(1), cache


@pytest.mark.parametrize("fault", [None, "slot", "beside", "block"])
def test_only_the_rows_that_a_graph_uses_of_its_tables_travel(checked, monkeypatch, fault):
    def backend(graph, inputs):
        run, names = hidden(graph), [node.name for node in graph.graph.nodes]

        def faulty(*args):
            given = {name[2:-1]: value for name, value in zip(names, args, strict=False)}
            if fault in ("slot", "block"):
                key = "positions" if fault == "slot" else "table"
                args = [value + 1 if value is given[key] else value for value in args]
            result = run(*args)
            given["cache"][0, 7, 15] += fault == "beside"
            return result

        return faulty

    monkeypatch.setattr(checks, "_MOST_BYTES", 1 << 20)
    monkeypatch.setattr(host, "free_memory", lambda: 0)
    cache, embeddings = torch.randn(2, BLOCKS, BLOCK, WIDTH), torch.randn(1 << 16, WIDTH)
    table = torch.tensor([[7, 4000], [90, -2], [5, 6]])
    with checked() as agent, torch.no_grad():
        function = torch.compile(decode, backend=backend, fullgraph=True)
        for step in range(2):
            positions = torch.tensor([3, 9, 20]) + step
            function(torch.tensor([1, 60_000, 17]) + step, embeddings, cache, table, positions)
    assert blamed(agent) == ([FORWARD] if fault else []) and agent.complete
    assert len(rows(agent)) >= 6 and "SKIP" not in statuses(agent)


def test_the_check_goes_on_after_an_index_that_is_out_of_range(checked):
    table, rows_of_table = torch.randn(1 << 16, 80), torch.arange(5)
    with checked() as agent:
        function = torch.compile(lambda at: table[rows_of_table[at]].sin(), backend=hidden)
        with pytest.raises(IndexError):
            function(torch.tensor([7, 1]))
        function(torch.tensor([2, 1]))
    assert [row["Status"] for row in rows(agent)] == ["SKIP", "pass"]


@pytest.mark.parametrize("seed", range(20))
def test_renumbered_indices_pick_from_the_kept_rows_what_they_did_from_all(seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    count, per_row = rng.randint(1, 50), rng.choice([1, 4])
    table = torch.arange(count * per_row)
    index = torch.randint(-len(table), len(table), (rng.randint(1, 9), 2), generator=generator)
    kept = torch.cat([index.flatten() // per_row % count, torch.tensor([count // 2])]).unique()
    renumbered = tables._renumbered(index, per_row, kept, count)
    assert table.view(count, per_row)[kept].flatten()[renumbered].equal(table[index])
    assert (renumbered < 0).equal(index < 0)


@pytest.mark.parametrize(("free", "layer"), [(1 << 30, 5), (0, 1), (0, None)])
def test_a_hidden_graph_goes_as_far_as_the_hosts_memory_allows(checked, monkeypatch, free, layer):
    def layers(x, weights, caches):
        for weight, cache in zip(weights, caches, strict=True):
            x = (x @ weight).tanh()
            cache.copy_(x)
        return x.exp()

    def backend(graph, inputs):
        for at, node in enumerate(graph.graph.find_nodes(op="call_method", target="tanh")):
            node.target = "erf" if at == layer else "tanh"
        return hidden(graph)

    monkeypatch.setattr(checks, "MOST_SAMPLED_BYTES", 1 << 20)
    monkeypatch.setattr(host, "free_memory", lambda: free)
    weights, caches = [torch.randn(256, 256) / 16 for _ in range(6)], torch.zeros(6, 4, 256)
    with checked("sample") as agent:
        torch.compile(layers, backend=backend)(torch.randn(4, 256), weights, list(caches))
    judged = [row["Status"] for row in rows(agent)]
    assert blamed(agent) == ([] if layer is None else [FORWARD])
    assert (
        (len(judged), judged.count("SKIP"), agent.complete) == (7, 0, True)
        if free
        else ((len(judged), judged.count("SKIP"), agent.complete) == (4, 1, False))
    )
    assert free or "4 of the graph's 7 results are not checked" in rows(agent)[-1]["Message"]


@pytest.mark.parametrize("changes", [False, True])
def test_a_weight_that_changes_before_the_backward_is_no_fault_of_that(checked, changes):
    model, x = torch.nn.Linear(8, 8), torch.randn(4, 8, requires_grad=True)
    with checked() as agent:
        loss = torch.compile(lambda t: model(t).sin(), backend=ahead_of_time())(x).sum()
        model.weight.data.mul_(1 + changes)
        torch.autograd.grad(loss, [x])
    reasons = [row["Message"] for row in rows(agent) if row["Status"] != "pass"]
    assert ["changed a weight" in reason for reason in reasons] == [True] * changes
    assert agent.complete != changes and len({row["Operator"] for row in rows(agent)}) == 2


def test_a_hidden_graphs_limit_does_not_follow_each_change_of_free_memory(checked, monkeypatch):
    limits = set()
    with checked():
        for free in 1100 << 20, 1900 << 20:
            monkeypatch.setattr(host, "free_memory", lambda free=free: free)
            limits.add(largest_call(current_task(), "cpu"))
    assert limits == {128 << 20}
