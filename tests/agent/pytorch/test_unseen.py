"""Computing that the hooks do not see, and their own failures, are gaps."""

import logging
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.utils import _python_dispatch

from probe_agent.pytorch.hooks.modes import Modes, unseen
from probe_agent.pytorch.online import gate_build, snapshot
from probe_agent.pytorch.online.compiled_code import CompiledCode

X = torch.ones(2, 2)


@contextmanager
def watching(kind, *more):
    """Yield what the watcher reports, errors included."""
    reports = []
    watcher = kind(reports.append, reports.append, *more)
    watcher.set(True)
    try:
        yield reports, watcher
    finally:
        watcher.set(False)
    assert not any(isinstance(report, Exception) for report in reports)


@pytest.fixture
def dynamo():
    torch._dynamo.reset()
    yield
    torch._dynamo.reset()


def test_dynamo_compiles_none_of_the_agents_frames(checked, dynamo, caplog, monkeypatch):
    @torch.compile(backend="eager")
    def scaled(x, factor):
        return torch.tensor(layer(x).tolist()).nonzero() * factor

    layer = nn.Linear(2, 2)
    monkeypatch.setattr(logging.getLogger("torch._dynamo"), "propagate", True)
    with checked() as agent:
        for factor in range(12):
            scaled(X, factor + 0.5)
    compiled = [code().co_filename for code in torch._dynamo.convert_frame.input_codes.seen]
    assert compiled and not any("probe_agent" in name for name in compiled)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert agent.complete and len(agent.results.steps_of("aten.addmm.default")) == 12


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_compiled_module_gives_no_warning_and_keeps_its_steps(checked, dynamo):
    with checked() as agent:
        model = torch.compile(nn.Sequential(nn.Linear(2, 2), nn.Tanh()), backend="eager")
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            model(X).sum().backward()
            optimizer.step()
    assert agent.complete and agent.results.steps_of("aten.tanh.default") == [0, 1, 2]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_a_gap_only_where_it_fuses():
    unit = torch.jit.CompilationUnit(
        "def plain(x):\n  return x.mm(x)\ndef fusable(x):\n  return (x * x + x).tanh() * x\n"
    )
    llvm, on_cpu = torch._C._jit_get_te_must_use_llvm_cpu(), torch._C._jit_can_fuse_on_cpu()
    torch._C._jit_set_te_must_use_llvm_cpu(False)
    torch._C._jit_override_can_fuse_on_cpu(True)
    try:
        for function in (unit.plain, unit.fusable):
            with watching(CompiledCode, Modes(None)) as (reports, _):
                for _ in range(4):
                    function(X)
            assert bool(reports) == (function.name == "fusable")
    finally:
        torch._C._jit_set_te_must_use_llvm_cpu(llvm)
        torch._C._jit_override_can_fuse_on_cpu(on_cpu)


def test_a_tensor_that_cannot_be_read_is_a_counted_gap(checked, monkeypatch, capfd):
    def fail(*layout):
        raise RuntimeError("out of memory")

    monkeypatch.setenv(gate_build.SWITCH, "0")  # The gate's copies allocate nothing.
    with checked() as agent:
        with monkeypatch.context() as patch:
            patch.setattr(snapshot, "_described", fail)
            assert (X + X + X).tolist() == [[3, 3], [3, 3]]
        X.exp()
    summary = agent.results.summary
    assert (summary["counts"]["skip"], summary["counts"]["pass"]) == (2, 1)
    assert summary["answer"]["status"] == 3 and not agent.complete
    assert any(" 2 " in f" {gap}" for gap in summary["gaps"]), summary["gaps"]
    assert capfd.readouterr().err.count("Traceback") == 1


def test_an_interrupt_while_the_modes_are_set_aside_loses_none(checked, monkeypatch):
    pop = _python_dispatch._pop_mode

    def interrupted():
        pop()
        raise KeyboardInterrupt

    with checked() as agent:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(_python_dispatch, "_pop_mode", interrupted)
            with unseen():
                pass
        X.mm(X)
    assert agent.results.summary["counts"]["pass"] == 1
