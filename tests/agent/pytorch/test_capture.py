import signal

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

from probe_agent import Agent, UsageError
from probe_agent.pytorch import seed_all
from probe_agent.pytorch.online import gate_build
from probe_proto import codec


def test_every_call_is_accounted_for(checked):
    x = torch.randn(4, 4)
    sparse = x.to_sparse()
    with checked(coverage="sample") as agent:
        for factor in (2.0, 3.0, 4.0):
            x * factor
        x.t() * 2.0
        torch.empty(3)
        torch.ones(3, device="meta")
        sparse.sin()
    assert agent.results.summary["counts"] == {
        "pass": 2, "warning": 0, "error": 0, "skip": 1, "not_sampled": 2,
        "not_computing": 3, "lost": 0
    }  # fmt: skip
    (reason,) = agent.results.summary["reasons"]["skip"]
    assert reason.startswith("aten.sin.default: sparse")


def test_inputs_are_taken_before_the_write(checked):
    x = torch.randn(5, 5)
    with checked() as agent:
        x.add_(x)
        torch.mul(x, 3, out=x)
        x[:, 1].mul_(x[:, 2])
        torch.nn.functional.batch_norm(x, torch.zeros(5), torch.ones(5), training=True)
    assert {row["Status"] for row in agent.results.details()} == {"pass"}
    assert len(agent.results.steps_of("aten.native_batch_norm.default")) == 5


def test_a_call_larger_than_the_ring(checked):
    x = torch.arange(12_000_000, dtype=torch.float32)
    with checked() as agent:
        x.neg()
    assert agent.results.summary["counts"]["pass"] == 1
    assert agent.results.summary["bytes_received"] > 2 * x.nbytes


def test_the_jobs_exception_passes_through_and_checking_goes_on(checked):
    x = torch.ones(2, 3)
    with checked() as agent:
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            x @ x
        x.exp()
    assert [row["API name"] for row in agent.results.results()] == ["Tensor.exp.0"]


@pytest.mark.parametrize("native", "01")
def test_a_bug_in_the_agent_switches_it_off_with_one_message(checked, monkeypatch, capfd, native):
    monkeypatch.setenv(gate_build.SWITCH, native)
    x = torch.ones(2)
    with checked() as agent:
        x.exp()
        monkeypatch.setattr(codec, "heading", None)
        assert (x + x + x).tolist() == [3, 3]
    assert capfd.readouterr().err.count("checking is off") == 1
    assert agent.results.summary["counts"]["pass"] == 1
    assert "the agent failed" in agent.results.summary["gaps"][0]


@pytest.mark.parametrize("kind", [TimeoutError, RuntimeError])
def test_an_exception_from_the_jobs_signal_handler_reaches_the_job(checked, monkeypatch, kind):
    def handler(*arguments):
        raise kind("time is up")

    x, previous = torch.ones(2), signal.signal(signal.SIGUSR1, handler)
    with checked() as agent:
        with monkeypatch.context() as patch, pytest.raises(kind, match="time is up"):
            patch.setattr(torch, "get_default_dtype", lambda: signal.raise_signal(signal.SIGUSR1))
            x.sin()
        x.exp()
    signal.signal(signal.SIGUSR1, previous)
    assert agent.results.steps_of("aten.exp.default") == [0]


def test_sampling_tells_dimensions_apart(checked):
    x = torch.ones(3, 3)
    with checked(coverage="sample") as agent:
        for dim in (-1, -2, -1):
            x.sum(dim)
    assert agent.results.summary["counts"]["pass"] == 2


def test_the_random_state_is_left_alone(checked):
    def draw():
        seed_all(5)
        return torch.nn.functional.dropout(torch.randn(100), 0.5), torch.get_rng_state()

    expected = draw()
    with checked():
        actual = draw()
    assert all(map(torch.equal, actual, expected))


def test_the_jobs_own_modes_see_no_difference(checked):
    x = torch.ones(8, 8)
    with checked(steps=[1]) as agent, FlopCounterMode(display=False) as flops, torch.device("cpu"):
        for _ in range(3):
            x @ x
            agent.step()
    assert flops.get_total_flops() == 3 * 2 * 8**3
    assert agent.results.steps_of("aten.mm.default") == [1]


def test_inference_mode_shows_kernels_and_fake_tensors_none(checked):
    x = torch.ones(2, 2)
    with checked() as agent:
        with torch.inference_mode():
            torch.nn.functional.linear(x, x, x[0])
        with FakeTensorMode():
            torch.ones(3).exp()
    assert [row["Operator"] for row in agent.results.details()] == ["aten.addmm.default"]


def test_misuse_is_refused(checked, tls):
    with pytest.raises(UsageError, match="outside"):
        Agent("localhost", tls).step()
    with pytest.raises(UsageError, match="accept plaintext with insecure"):
        Agent("localhost")
    with checked(), pytest.raises(UsageError, match="already running"), Agent("localhost", tls):
        pass
