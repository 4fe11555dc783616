"""Sampling and changes of coverage in real jobs. Nothing here depends on how long a thing takes."""

import contextlib
import itertools
import subprocess
import sys
import time
import uuid

import pytest
import torch

from probe_agent import Agent, UsageError
from probe_agent.online import budget, checker
from probe_agent.pytorch import compat
from tests.support.processes import BIN, ENVIRONMENT, Results, run, script, wait_for


def hooks():
    modes = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
    return sum(modes)


@pytest.fixture
def agent(shared_server):
    name = uuid.uuid4().hex

    def make(**options):
        return Agent(shared_server.address, shared_server.tls, job_id=name, **options)

    make.so_far = Results(shared_server.folder / name)
    make.results = lambda: shared_server.job(name)
    return make


def test_steps_between_samples_have_no_hook_and_the_summary_says_the_share(agent, monkeypatch):
    monkeypatch.setattr(budget.Budget, "round_is_due", lambda self: False)
    x, hooked = torch.ones(4), []
    with agent(budget=0.001) as running:
        for _ in range(20):
            hooked.append(hooks())
            x.exp().exp()
            running.step()
    assert [step for step, count in enumerate(hooked) if count] == [0, 1, 2, 4, 8, 16]
    summary = agent.results().summary
    coverage, checked = summary["coverage"], summary["counts"]["pass"]
    assert checked + summary["counts"]["not_sampled"] == 12
    assert (coverage["steps"], coverage["steps_sampled"], coverage["share"]) == (
        20,
        6,
        checked / 40,
    )
    assert coverage["operators"] == coverage["signatures_sampled"] == 1
    assert 0 < coverage["agent_seconds"] < coverage["job_seconds"]


def test_a_fault_that_starts_late_is_found(shared_server, tmp_path):
    job = script(
        tmp_path,
        """
        import sys, time, torch, probe_agent
        library, x = torch.library.Library("aten", "IMPL"), torch.ones(4)
        with probe_agent.Agent(*sys.argv[1:], budget=20) as agent:
            for step in range(2000):
                if step == 30:
                    library.impl("exp2", lambda x: x * 3, "CPU")
                if agent.findings:
                    break
                x.exp2()
                time.sleep(0.002 if step < 30 else 0.1)
                agent.step()
        print(agent.findings[0]["operator"], agent.findings[0]["first_step"] >= 30)
        """,
    )
    process = run("python", job, shared_server.address, shared_server.tls)
    assert process.stdout == "aten.exp2.default True\n", process.stderr


@pytest.fixture
def no_optimizer(monkeypatch):
    """Earlier tests have made one in this process."""
    monkeypatch.setattr(compat, "has_made_an_optimizer", lambda: False)


@pytest.mark.parametrize("has_module", [True, False])
def test_the_hooks_leave_a_job_without_steps_and_come_back(agent, no_optimizer, has_module):
    layer, x, states = torch.nn.Linear(2, 2), torch.ones(2), [2]
    model, expected = layer if has_module else layer.forward, layer(x)
    with agent(budget=20), torch.no_grad():
        for _ in range(100):  # The head start.
            model(x)
        while len(states) < 8:
            assert torch.equal(model(x), expected)
            states += [hooks()] * (hooks() != states[-1])
    assert set(states) == {2, 0 if has_module else 1}
    assert hooks() == 0 and not hasattr(torch.nn.Module.__call__, "__wrapped__")
    assert agent.results().summary["counts"]["lost"] == 0


@pytest.mark.parametrize("has_module", [True, False])
def test_a_job_without_an_optimizer_has_timed_steps(agent, no_optimizer, monkeypatch, has_module):
    monkeypatch.setattr(checker, "TIMED_STEP_SECONDS", 0.1)
    layer, x = torch.nn.Linear(2, 2), torch.ones(2, 2)
    model = layer if has_module else layer.forward
    with agent(coverage="all", steps="1,3") as running, torch.no_grad():
        time.sleep(0.2)
        x.exp()  # However long the model takes to build, that is step 0.
        while not running._capture.task.finished:
            model(x)
            time.sleep(0.01)
    results = agent.results()
    assert set(results.steps_of("aten.addmm.default")) == {1, 3}
    assert {row["Step"] for row in results.results()} == {"1", "3"} and running.complete


class Loop(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 2)

    def forward(self, x, states):
        while len(states) < 6:
            self.layer(x)
            states += [hooks()] * ((hooks() == 2) != (states[-1] == 2))


def test_the_hooks_leave_a_loop_inside_a_module_and_come_back(agent, no_optimizer):
    with agent(budget=20), torch.no_grad():
        Loop()(torch.ones(2), [2])
    assert agent.results().summary["counts"]["pass"] > 3


def test_a_warm_up_with_a_module_does_not_hide_a_loop_with_none(agent, no_optimizer):
    layer, x, states = torch.nn.LayerNorm(2), torch.ones(2, 2), [1]
    with agent(budget=20), torch.no_grad():
        for _ in range(6):
            layer(x)
        while len(states) < 30:
            x.mm(x)
            states += [hooks()] * (hooks() != states[-1])
    assert len(agent.results().steps_of("aten.mm.default")) > 10


def test_training_that_begins_after_timed_steps_is_a_gap_if_steps_were_chosen(
    agent, no_optimizer, monkeypatch
):
    monkeypatch.setattr(checker, "TIMED_STEP_SECONDS", 0.01)
    model, x = torch.nn.Linear(2, 2), torch.ones(2)
    with agent(steps="0-1000") as running:
        while not running._capture.task.step:
            model(x).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    (gap,) = agent.results().summary["gaps"]
    assert "windows of time" in gap


def test_a_served_models_results_appear_while_it_runs(agent, no_optimizer, monkeypatch):
    monkeypatch.setattr(checker, "TIMED_STEP_SECONDS", 0.1)
    model, x = torch.nn.Linear(2, 2), torch.ones(2, 2)

    def has_rows():
        model(x)
        with contextlib.suppress(ValueError):
            return agent.so_far.results()

    with agent(), torch.no_grad():
        wait_for(has_rows)


class Decoder(torch.nn.Module):
    def forward(self, tokens):
        for _ in range(5):
            tokens = tokens.sin() if tokens.shape[1] > 1 else tokens.cos()
        return tokens


@pytest.mark.filterwarnings("ignore:Warning only once")
@pytest.mark.parametrize("native", ["1", "0"])
def test_prefill_and_each_layer_get_their_turn(agent, no_optimizer, monkeypatch, native):
    """One pass in 200 is a prefill, and the fault is in its fourth layer, after the head start."""
    monkeypatch.setenv("PROBE_AGENT_NATIVE", native)
    model, prompt, token, calls = Decoder(), torch.ones(1, 20), torch.ones(1, 1), itertools.count()
    library = torch.library.Library("aten", "IMPL")

    def sin(x):
        number = next(calls)
        return torch.sin(x, out=torch.empty_like(x)) * (2 if number > 9 and number % 5 == 3 else 1)

    def serve():
        for tokens in (prompt, *[token] * 199):
            model(tokens)
        return running.findings

    library.impl("sin", sin, "CPU")
    try:
        with agent(budget=20) as running, torch.inference_mode():
            (finding,) = wait_for(serve)
    finally:
        library._destroy()
    assert finding["operator"] == "aten.sin.default"
    wrong = {row["API Name"] for row in agent.results().details() if row["Status"] == "error"}
    assert {int(name.split(".")[2]) % 5 for name in wrong} == {3}


def test_coverage_is_changed_from_python(agent):
    x = torch.ones(4)
    with agent(coverage="off") as running:
        for coverage in ("off", "all", "off", "all"):
            running.adjust(coverage=coverage)
            assert hooks() == 2 * (coverage == "all")
            x.exp(), x.exp()
            running.step()
        with pytest.raises(UsageError, match="percentage"):
            running.adjust(budget="much")
    assert agent.results().steps_of("aten.exp.default") == [1, 1, 3, 3]


def test_coverage_is_changed_from_outside(shared_server, tmp_path):
    job = script(
        tmp_path,
        """
        import sys, torch
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for line in sys.stdin:
            model(torch.ones(2)).exp().sum().backward()
            optimizer.step()
            print(flush=True)
        """,
    )
    name = uuid.uuid4().hex
    flags = [*shared_server.agent_flags(), "--job-id", name, "--coverage", "off"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": ENVIRONMENT}

    def adjust(*flags):
        return run("probe-agent", "adjust", "--job-id", name, *flags)

    def train():
        process.stdin.write(b"\n")
        process.stdin.flush()
        process.stdout.readline()

    command = [BIN / "probe-agent", *flags, "--", sys.executable, job]
    with subprocess.Popen(command, **pipes) as process:
        train()
        wait_for(lambda: adjust().stdout == f"job {name}, rank 0: coverage off\n")
        refused = adjust("--ranks", "1", "--coverage", "all")
        assert refused.returncode == 2 and "no such rank" in refused.stderr
        assert adjust("--budget", "2,5 %").stdout.endswith("coverage sample, budget 2.5%\n")
        for coverage in ("ALL", "off", "all"):
            assert adjust("--coverage", coverage).returncode == 0
            train()
    assert shared_server.job(name).steps_of("aten.exp.default") == [1, 3]


@pytest.mark.parametrize("value", ["0", "101", "nan", "-1", "one", ""])
def test_a_bad_budget_is_refused(shared_server, value):
    refused = shared_server.launch(f"--budget={value}", "--", "true")
    assert refused.returncode == 2 and "from 0.001 to 100" in refused.stderr


def test_equal_content_travels_once(agent):
    x = torch.randn(1 << 18)
    with agent(coverage="all"):
        for _ in range(10):
            x.clone()
    summary = agent.results().summary
    assert summary["counts"]["pass"] == 10 and x.nbytes < summary["bytes_received"] < 1.1 * x.nbytes
