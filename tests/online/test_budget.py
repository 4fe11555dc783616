"""Sampling and changes of coverage in real jobs. Nothing here depends on how long a thing takes."""

import subprocess
import sys
import uuid

import pytest
import torch

from probe_agent import Agent, UsageError
from probe_agent.online import budget
from tests.support.processes import BIN, ENVIRONMENT, run, script, wait_for


def hooks():
    modes = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
    return sum(modes)


@pytest.fixture
def agent(shared_server):
    name = uuid.uuid4().hex

    def make(**options):
        return Agent(shared_server.address, shared_server.tls, job_id=name, **options)

    make.results = lambda: shared_server.job(name)
    return make


def test_steps_between_samples_have_no_hook_and_the_summary_says_the_share(agent):
    x, hooked = torch.ones(4), []
    with agent(budget=0.001) as running:
        for _ in range(20):
            hooked.append(hooks())
            x.exp().exp()
            running.step()
    assert hooked == [2] * 3 + [0] * 17
    summary = agent.results().summary
    coverage, checked = summary["coverage"], summary["counts"]["pass"]
    assert checked + summary["counts"]["not_sampled"] == 6
    assert (coverage["steps"], coverage["steps_sampled"], coverage["share"]) == (
        20,
        3,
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


def test_the_hooks_leave_a_step_that_never_ends_and_come_back(agent, monkeypatch):
    monkeypatch.setattr(budget, "HEAD_START_SECONDS", 0.01)
    monkeypatch.setattr(budget, "_LONG_STEP_SECONDS", 0.01)
    monkeypatch.setattr(budget, "_PART_SECONDS", 0.01)
    model, x, states = torch.nn.Linear(2, 2), torch.ones(2), [2]
    expected = model(x)
    with agent(budget=10), torch.no_grad():
        for _ in range(10**7):
            assert torch.equal(model(x), expected)
            states += [hooks()] * (hooks() != states[-1])
            if len(states) == 4:
                break
    assert states == [2, 0, 2, 0] and not hasattr(torch.nn.Module.__call__, "__wrapped__")
    assert agent.results().summary["counts"]["lost"] == 0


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
