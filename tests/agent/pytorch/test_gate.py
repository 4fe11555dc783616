"""The native part changes nothing but the cost, and is loaded only where it fits."""

import os
import subprocess

import pytest
import torch

from probe_agent import UsageError
from probe_agent.online import budget
from probe_agent.online.sampler import Sampler
from probe_agent.online.sidecar_client import SidecarClient
from probe_agent.pytorch.online import gate_build
from tests.support import decoder_job
from tests.support.processes import script


@pytest.fixture
def needs_gate(gate):
    if gate is None:
        pytest.skip("the native part could not be built")


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    gate_build.library_path.cache_clear()
    yield gate_build.library_path()
    gate_build.library_path.cache_clear()


@pytest.mark.parametrize("recomputes", [False, True])
def test_the_same_calls_are_taken_and_counted(checked, needs_gate, monkeypatch, recomputes):
    """With time for every turn, the choice does not depend on the clock."""
    monkeypatch.setattr(budget.Budget, "round_is_due", lambda self: False)
    monkeypatch.setattr(SidecarClient, "has_room", lambda self, patience=0: True)
    monkeypatch.setattr("probe_agent.online.scheduler.Scheduler.plan", one_turn_each)
    monkeypatch.setattr(budget.Budget, "has_head_start", lambda self: True)
    decide, outcomes, in_python = Sampler.decide, [], []

    def counted(*arguments):
        in_python[-1] += 1
        return decide(*arguments)

    monkeypatch.setattr(Sampler, "decide", counted)
    weights = decoder_job.train(3, recomputes=recomputes)["weights"]
    for native in "01":
        monkeypatch.setenv(gate_build.SWITCH, native)
        in_python.append(0)
        with checked("sample") as agent:
            assert decoder_job.train(3, recomputes=recomputes)["weights"] == weights
        keys = ("API Name", "Step", "Module", "Source", "Operator", "Status")
        rows = [[row[key] for key in keys] for row in agent.results.details()]
        outcomes.append((rows, agent.results.summary["counts"]))
    for without, native in zip(*outcomes, strict=True):
        assert native == without
    assert in_python[1] < 0.7 * in_python[0]


def one_turn_each(scheduler, *ignored):
    for group in scheduler._groups.values():
        group.tickets, group.foreseen = 1, True
        scheduler.turns.taken[group.index] = group.next_call % group.calls
        scheduler.turns.calls[group.index] = 0


def test_the_jobs_own_modes_and_subclasses_see_every_call(checked, needs_gate):
    from torch.testing._internal.two_tensor import TwoTensor
    from torch.utils.flop_counter import FlopCounterMode

    x = torch.ones(4, 4)
    with checked("sample"):
        for _ in range(5):
            x.mm(x)
        with FlopCounterMode(display=False) as counter:
            for _ in range(5):
                x.mm(x)
        pairs = [TwoTensor(x, 2 * x).mm(x) for _ in range(5)]
    assert counter.get_total_flops() == 5 * 128
    assert all(pair.b.equal(8 * x) for pair in pairs)


def test_another_torch_has_another_library(empty_cache, monkeypatch):
    monkeypatch.setattr(torch.version, "git_version", "another")
    gate_build.library_path.cache_clear()
    assert gate_build.library_path() != empty_cache and gate_build.find() is None


def test_a_library_that_fails_its_trial_is_never_put_in_place(empty_cache, tmp_path, monkeypatch):
    compiler = tmp_path / "compiler"
    compiler.write_text('#!/bin/sh\nfor last; do :; done\necho "no library" > "$last"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    with pytest.raises(UsageError, match="stay in Python"):
        gate_build.build()
    assert [path.suffix for path in empty_cache.parent.iterdir()] == [".log"]
    gate_build.build_in_the_background()  # It is not tried again.
    assert len(list(empty_cache.parent.iterdir())) == 1


def test_without_a_compiler_nothing_is_started(empty_cache, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    gate_build.build_in_the_background()
    assert not empty_cache.parent.exists()
    with pytest.raises(UsageError, match=r"install g\+\+"):
        gate_build.build()


def test_a_library_that_others_may_write_is_not_loaded(needs_gate, empty_cache):
    empty_cache.parent.mkdir()
    empty_cache.touch()
    for mode, trusted in (0o755, True), (0o757, False):
        empty_cache.chmod(mode)
        assert (gate_build.find() is not None) == trusted


BUILDS = """
import time, torch, probe_agent.pytorch.online.gate_build as gate_build
gate_build.build_in_the_background()
while not gate_build.library_path().with_suffix(".log").exists() and gate_build.find() is None:
    time.sleep(0.2)
print(gate_build.find() is not None)
"""


def test_it_builds_in_the_background_for_the_oldest_torch(tmp_path):
    if not (folder := os.environ.get("PROBE_TEST_OLD_TORCH")):
        pytest.skip("scripts/test-old-torch makes its environment")
    command = [f"{folder}/bin/python", script(tmp_path, BUILDS)]
    environment = {**os.environ, "XDG_CACHE_HOME": str(tmp_path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert done.stdout == "True\n", [
        done.stderr,
        *map(type(tmp_path).read_text, tmp_path.glob("*/*.log")),
    ]
