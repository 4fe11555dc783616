"""The graphs of `torch.compile` as calls, against a real server."""

import operator
import re
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from probe_agent.online import budget, sampler
from probe_agent.pytorch.online.compiled import checks, compiler
from tests.support import compiled_job
from tests.support.backends import ahead_of_time, blamed, hidden, needs_inductor, rows

pytestmark = pytest.mark.usefixtures("dynamo")


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -2 * gradient


def everything(x, weight, total):
    total += x.detach().sum(0)
    with torch.no_grad():
        scale = weight.abs().mean()
    with torch.autocast("cpu", torch.bfloat16):
        narrow = x @ weight
    y = checkpoint(lambda t: (t @ weight).tanh(), Reversed.apply(x), use_reentrant=False)
    return y * scale * torch.tensor(0.5), narrow[:, 1:], y.argmax(1), x.shape[0] + 1


@pytest.mark.parametrize(
    ("swaps", "expected"),
    [
        ({}, []),
        ({"backward": {torch.ops.aten.tanh_backward.default: operator.mul}}, ["graph_.backward"]),
        ({"forward": {torch.ops.aten.add.Tensor: operator.sub}}, ["graph_", "graph_.backward"]),
    ],
)
def test_any_backends_graph_is_judged_forward_and_backward(checked, swaps, expected):
    weight, total = torch.randn(8, 8, requires_grad=True), torch.zeros(8)
    with checked() as agent:
        function = torch.compile(everything, backend=ahead_of_time(**swaps), dynamic=True)
        for length in 5, 9:
            function(torch.randn(length, 8, requires_grad=True) * 1, weight, total)[
                0
            ].sum().backward()
    assert blamed(agent) == [f"compiled.{name}" for name in expected]
    assert agent.complete and "SKIP" not in {row["Status"] for row in rows(agent)}
    assert len({row["API Name"].rpartition(".output")[0] for row in rows(agent)}) == 4


@pytest.mark.parametrize("stale", [False, True])
def test_a_new_graph_and_its_new_scalars_need_no_window(checked, monkeypatch, stale):
    def backend(graph, inputs):
        run, first = hidden(graph), []

        def remembering(*args):
            first.append(args)
            return run(*first[0 if stale else -1])

        return remembering

    monkeypatch.setattr(sampler.Sampler, "lacks", lambda *args: False)
    monkeypatch.setattr(sampler.Sampler, "begin_pass", lambda *args: False)
    x = torch.randn(4, 4)
    with checked("sample") as agent:
        function = torch.compile(lambda t, gain: t.sin() * gain, backend=backend)
        for gain in range(40):
            function(x, gain + 0.5)
    assert blamed(agent) == (["compiled.graph_"] if stale else [])
    assert agent.complete and len(rows(agent)) == 5


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: F.dropout(x) + 1, "depend on random numbers"),
        (lambda x: x.repeat(1 << 10, 1), "its tensors come to over"),
        (lambda x: torch.while_loop(lambda t: t.sum() < 99, lambda t: [t * 2], [x]), "while_loop"),
    ],
)
def test_hidden_kernels_that_cannot_be_judged_are_a_gap(checked, monkeypatch, function, cause):
    monkeypatch.setattr(checks, "_MOST_BYTES", 1 << 10)
    with checked() as agent:
        torch.compile(function, backend=hidden)(torch.ones(4, 4))
    assert [cause in gap for gap in agent.results.summary["gaps"]] == [True]
    assert [cause in row["Message"] for row in rows(agent)] == [True]


@pytest.mark.parametrize("backend", ["eager", "aot_eager", hidden])
def test_a_graph_from_before_the_agent_is_a_gap_if_it_hides_kernels(checked, backend):
    (function := torch.compile(lambda x: x.sin() + 1, backend=backend))(x := torch.ones(2))
    with checked() as agent:
        function(x)
    assert agent.complete == (backend is not hidden)


def test_tracing_leaves_the_jobs_checkpoint_and_autocast_alone(checked):
    def train():
        torch.manual_seed(0)
        torch._dynamo.reset()
        layer, x = nn.Linear(8, 8), torch.randn(4, 8)
        function = torch.compile(lambda t: layer(t).sin(), backend=ahead_of_time())
        with torch.autocast("cpu", torch.bfloat16):
            y = layer(checkpoint(function, layer(x), use_reentrant=False))
        (y.float() * torch.rand(8)).sum().backward()
        return layer.weight.grad

    with checked() as agent:
        gradient = train()
    assert torch.equal(gradient, train())
    assert agent.complete and {row["Status"] for row in rows(agent)} == {"pass"}


def test_tracing_changes_no_tensor_that_a_frozen_graph_holds(checked):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    with checked() as agent, torch.no_grad(), torch._inductor.config.patch(freezing=True):
        model[1].register_forward_hook(lambda norm, *_: norm.bias.add_(1).sum())
        torch.compile(model, backend=hidden, fullgraph=True)(torch.randn(8, 4))
    assert model[1].bias.tolist() == [1] * 4 and model[1].num_batches_tracked == 1
    assert agent.complete and {row["Status"] for row in rows(agent)} == {"pass"}


def test_tracing_adds_no_warning(checked):
    def warned():
        torch._dynamo.reset()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            torch.compile(lambda x: F.softmax(x), backend=hidden)(torch.ones(4))
        return sum("softmax" in str(each.message) for each in caught)

    with checked() as agent:
        count = warned()
    assert count == warned() > 0 and [row["Status"] for row in rows(agent)] == ["pass"]


@pytest.mark.parametrize("backend", ["aot_eager", hidden])
def test_an_operator_with_no_reference_is_a_gap_if_it_hides_others(checked, backend):
    @torch.library.custom_op("probe_test::unknown", mutates_args=())
    def unknown(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    unknown.register_fake(torch.empty_like)
    with checked() as agent:
        torch.compile(lambda x: (unknown(x).sin(), x * 2), backend=backend)(torch.ones(4))
    assert [row["Status"] for row in rows(agent)] == [
        "pass",
        "SKIP" if backend is hidden else "pass",
    ]
    assert (agent.results.summary["answer"]["status"] == 0) == (backend is not hidden)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(8, 8), nn.Linear(16, 8, False), nn.BatchNorm1d(8)

    def forward(self, x):
        y = self.up(x)
        y = torch.cat([y.sin(), F.dropout(y, 0.2).exp()], 1)
        y = self.down(y)
        return x + self.norm(y)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x.tanh()


def trainer():
    torch.manual_seed(0)
    model = Model()
    compiled = torch.compile(model, dynamic=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(length=12):
        (compiled(torch.randn(length, 8)) * torch.randn(8)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return model

    return step


@needs_inductor
@pytest.mark.parametrize("has_notes", [True, False])
def test_a_fault_in_each_generated_kernel_is_put_down_to_it(checked, monkeypatch, has_notes):
    if not has_notes:  # As in a cache entry that was made without the agent, and before an edit.
        texts, edited = compiler.texts, partial(re.sub, r"(# File: \S+:)", r"\g<1>9")
        monkeypatch.setattr(compiler, "notes", lambda graph: ({}, {}))
        monkeypatch.setattr(compiler, "texts", lambda graph: tuple(map(edited, texts(graph))))
    with checked() as agent:
        (step := trainer())()
        step(7)
        kernels = [kernel for kernel in compiled_job.generated_kernels() if kernel[2]]
        for kernel in kernels:
            with compiled_job.planted(*kernel):
                step(9)
    errors = {(int(r["Step"]), r["Operator"]) for r in rows(agent, "") if r["Status"] == "error"}
    planted = {(at + 2, f"compiled.{name}") for at, (_, name, _) in enumerate(kernels)}
    assert agent.complete and len(kernels) > 5
    assert "# alias" in Path(kernels[0][0].__file__).read_text()
    assert planted <= errors and min(errors)[0] == 2
    assert not has_notes or planted == {e for e in errors if "compiled.graph" not in e[1]}
    products = [row for row in rows(agent, "aten.") if "mm." in row["Operator"]][:4]
    expected = [f"blocks.{at}.{name}" for at in (0, 1) for name in ("up", "down")]
    assert [row["Module"] for row in products] == expected
    places = {
        (row["Module"], row["Source"].partition(":")[0]) for row in rows(agent, "compiled.cpp")
    }
    assert {("blocks.0", "test_compiled.py"), ("blocks.1", "test_compiled.py")} <= places


@needs_inductor
@pytest.mark.filterwarnings("error::UserWarning")
def test_the_job_compiles_what_it_would_without_the_agent(checked, monkeypatch):
    for module in budget, sampler:  # So that it lasts on a slow machine too.
        monkeypatch.setattr(module, "HEAD_START_SECONDS", 600.0)

    def train():
        torch._dynamo.reset()
        counters.clear()
        step = trainer()
        model = [step(5 + number % 3) for number in range(12)][-1]
        digest = compiled_job.digest(model.state_dict().values())
        return (
            digest,
            counters["stats"]["unique_graphs"],
            counters["inductor"]["fxgraph_cache_miss"],
        )

    with checked("sample") as agent:
        digest, graphs, _ = train()
    assert train() == (digest, graphs, 0) and graphs == 1
    assert agent.complete and agent.results.blamed == []
    steps = {int(row["Step"]) for row in rows(agent, "compiled.cpp")}
    assert {0, 8} <= steps < set(range(12))


def test_a_trace_that_fails_leaves_the_settings_of_the_process(checked):
    def function(x):
        with sdpa_kernel(SDPBackend.MATH):
            return x.nonzero().sum()

    with checked() as agent, torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        torch.compile(function, backend="aot_eager", fullgraph=True)(torch.ones(4))
    assert ["cannot be traced" in row["Message"] for row in rows(agent)] == [True]
    assert agent.complete and torch.backends.cuda.flash_sdp_enabled()
