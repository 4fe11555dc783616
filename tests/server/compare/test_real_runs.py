"""Dumps of a small model: honest runs agree, and a fault is found at its first call."""

from pathlib import Path

import pytest
import torch
from torch import nn

from probe_agent.dump import settings
from probe_agent.pytorch.dump.capture import DumpCapture
from probe_proto.config import Section
from probe_server.compare import compare

pytestmark = [
    pytest.mark.filterwarnings("ignore:Warning only once"),
    pytest.mark.parametrize("task", ["statistics", "tensor"]),
    pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16]),
]


def dump(folder, task, dtype, operator=None, kernel=None, update=False):
    torch.manual_seed(0)
    layers = [nn.Linear(64, 96), nn.BatchNorm1d(96), nn.ReLU(), nn.Linear(96, 96), nn.SiLU()]
    model, x = nn.Sequential(*layers).to(dtype), torch.randn(48, 64).to(dtype)
    values = {"task": task, "dump_path": str(folder), "level": "mix"}
    chosen = settings.read(Section(Path("config.json"), "", values))
    with torch.library._scoped_library("aten", "IMPL") as library:
        if operator is not None:
            honest = torch.library.get_kernel(operator, "CPU")

            def replacement(keys, *args, **_):
                with torch._C.DisableTorchFunction():
                    return kernel(lambda *given: honest.call_boxed(keys, *given), *args)

            library.impl(operator, replacement, "CPU", with_keyset=True)
        capture = DumpCapture.begin(chosen, launched=False, manual=True)
        try:
            capture.name_modules(model)
            capture.resume()
            model(x).square().mean().backward()
            if update:
                torch.optim.AdamW(model.parameters(), 3e-4, eps=1e-4).step()
        finally:
            capture.close()
    return folder / "step0"


def against_plain(tmp_path, *job, update=False):
    tested = dump(tmp_path / "a", *job, update=update)
    trusted = dump(tmp_path / "b", *job[:2], update=update)
    return compare({"npu_path": tested, "bench_path": trusted}, tmp_path)


def test_another_order_of_summation_is_no_alarm(tmp_path, task, dtype):
    def in_two_halves(honest, bias, a, b):
        return honest(bias, a[:, ::2], b[::2]) + a[:, 1::2] @ b[1::2]

    found = against_plain(tmp_path, task, dtype, torch.ops.aten.addmm.default, in_two_halves)
    counts = found.tables[0].counts
    assert (counts["error"], counts["warning"]) == (0, 0)
    assert counts["pass"] > 60


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_fault_is_found_at_its_call(tmp_path, task, dtype, direction):
    def too_large(honest, *args):
        return honest(*args) * (1.0005 if dtype == torch.float32 else 1.08)

    operator = torch.ops.aten.silu if direction == "forward" else torch.ops.aten.silu_backward
    found = against_plain(tmp_path, task, dtype, operator.default, too_large)
    parting = found.tables[0].parting
    assert (parting.row, parting.module) == (f"Functional.silu.0.{direction}.output.0", "4")
    assert (found.exit_status, found.tables[0].counts["error"]) == (1, 1)


def test_a_lost_update_is_found_at_its_call(tmp_path, task, dtype):
    lost = torch.ops.aten.addcdiv_.default, lambda honest, weight, *_: weight
    found = against_plain(tmp_path, task, dtype, *lost, update=True)
    assert found.tables[0].parting.row == "Tensor.addcdiv_.0.forward.output.0"


def test_a_nan_is_found_at_the_call_that_made_it(tmp_path, task, dtype):
    def with_a_nan(honest, x):
        return honest(x).index_fill(0, torch.tensor(3), torch.nan)

    found = against_plain(tmp_path, task, dtype, torch.ops.aten.silu.default, with_a_nan)
    nan, answer, _ = list(found.lines())[-3:]
    assert "Functional.silu.0.forward.output.0 (in 4" in nan and "tested run has a NaN" in nan
    assert answer.startswith("Answer: the runs first part in rank0-rank0, at Functional.silu.0.")
