"""A kernel that calls other operators does the same under each of our hooks as under none."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from probe_agent.pytorch import PrecisionDebugger, fallback
from probe_agent.pytorch.hooks.modes import Modes
from probe_agent.runtime.lifecycle import Lifecycle
from tests.npu.jobs import inner_calls
from tests.support.processes import run


@pytest.fixture(scope="module")
def bare():
    return inner_calls.observe_all()


def test_the_cases_depend_on_what_their_kernels_call(bare):
    assert bare["wrapper, grad"]["gradient"] and not bare["opaque, grad"]["gradient"]
    assert bare["product, autocast"]["dtype"] == "torch.bfloat16"
    assert bare["einsum, inference with autocast"]["dtype"] == "torch.bfloat16"
    assert bare["scale_, no_grad"]["version"] == 1


@pytest.mark.parametrize("options", [{}, {"unit": "api"}], ids=str)
def test_under_the_online_check(bare, checked, options):
    with checked(**options) as agent:
        assert inner_calls.observe_all() == bare
    assert agent.results.blamed == []


def test_under_a_hook_that_is_in_but_idle(bare):
    modes = Modes(None, SimpleNamespace(active=False))
    modes.set(True)
    try:
        assert inner_calls.observe_all() == bare
    finally:
        modes.set(False)


@pytest.mark.parametrize("task", ["statistics", "overflow_check", "free_benchmark"])
def test_under_a_task_with_no_server(bare, tmp_path, task):
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"task": task, "dump_path": str(tmp_path / "out")}))
    debugger = PrecisionDebugger(str(config))
    debugger.start()
    try:
        assert inner_calls.observe_all() == bare
    finally:
        Lifecycle.current.close()
        PrecisionDebugger._instance = None


def test_under_the_fallback_of_another_operator(bare, checked):
    with fallback.replacing(["aten.tan"]):
        assert inner_calls.observe_all() == bare
    with checked(), fallback.replacing(["aten.tan"]):
        assert inner_calls.observe_all() == bare


def test_its_own_fallback_keeps_the_gradient(bare, capfd):
    calls = {name: inner_calls.CALLS[name] for name in ("wrapper", "scale_")}
    with fallback.replacing(["vendor.wrapper", "vendor.scale_"]):
        replaced = inner_calls.observe_all(calls)
    assert "runs vendor.wrapper.default on the CPU in float64" in capfd.readouterr().err
    assert replaced["scale_, grad"] == bare["scale_, grad"]
    torch.testing.assert_close(*(s["wrapper, grad"]["gradient"] for s in (replaced, bare)))


@pytest.mark.skipif(
    not os.environ.get("PROBE_TEST_OLD_TORCH"),
    reason="scripts/test-old-torch makes its environment",
)
def test_on_the_oldest_torch(shared_server, tmp_path):
    programs = Path(os.environ["PROBE_TEST_OLD_TORCH"], "bin")
    job = [programs / "python", inner_calls.__file__]
    agent = [programs / "probe-agent", *shared_server.agent_flags(), "--coverage", "all", "--"]
    bare, checked = (
        json.loads(run(*command, env={"PYTHONPATH": ""}, cwd=tmp_path).stdout)
        for command in (job, [*agent, *job])
    )
    assert checked == bare
