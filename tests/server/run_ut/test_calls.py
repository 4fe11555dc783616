import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from probe_server.dumps.dump import read_dump
from probe_server.dumps.elements import TensorRecord
from probe_server.replay.skip_reasons import NotJudged
from probe_server.report.api_filter import ApiFilter
from probe_server.run_ut import functions, generation, tasks
from probe_server.run_ut.overflows import classify
from tests.server.run_ut.entries import Writer

BOTH = {"cpu": "pass", "recorded": "pass"}
BLAMED = {"cpu": "pass", "recorded": "error"}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def x(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True).clone()


def plain(*shape):
    return torch.randn(shape)


def causal():
    return plain(6, 6).masked_fill(torch.ones(6, 6).triu(1).bool(), -math.inf).requires_grad_()


def lowered(*args):
    with torch.autocast("cpu", torch.bfloat16):
        return torch.nn.functional.linear(*args)


FEW = torch.arange(12) % 6 == 0
CALLS = {
    "linear": lambda w: w.call("Functional.linear", x(2, 3, 8), x(4, 8), x(4)),
    "autocast": lambda w: w.call("Functional.linear", x(3, 8), x(4, 8), None, run=lowered),
    "in place": lambda w: w.call("Tensor.mul_", x(5, 8), 3.0),
    "lost dtype": lambda w: w.call("Tensor.to", x(5, 8), torch.bfloat16),
    "mask": lambda w: w.call("Functional.softmax", causal(), -1),
    "ignored targets": lambda w: w.call(
        "Functional.cross_entropy", x(4, 9), torch.tensor([1, -100, 8, 0])
    ),
    "running statistics": lambda w: w.call(
        "Functional.batch_norm", x(6, 3), plain(3), torch.rand(3), x(3), x(3), True
    ),
    "dropout": lambda w: w.call("Functional.dropout", x(40, 40).relu(), 0.3, True, False),
    "list index": lambda w: w.call("Tensor.__getitem__", x(4, 4), [0, 2]),
    "mask index": lambda w: w.call("Tensor.__getitem__", x(12, 2), FEW),
    "masked write": lambda w: w.call("Tensor.__setitem__", plain(12, 3), FEW, plain(2, 3)),
    "masked_scatter": lambda w: w.call("Tensor.masked_scatter", x(12), FEW, x(2)),
    "ties": lambda w: w.call("Torch.topk", x(4, 20).round(), 3),
    "sorted": lambda w: w.call("Torch.searchsorted", plain(9).sort().values, plain(5)),
    "divisor": lambda w: w.call("Tensor.__mod__", torch.arange(40), torch.tensor([-1, 1] * 20)),
    "definite": lambda w: w.call("Torch.cholesky", torch.eye(4) + 0.3, run=torch.linalg.cholesky),
    "factory": lambda w: w.call("Torch.arange", 0.5, 9.0, 0.25),
    "foreach": lambda w: w.call("Torch._foreach_norm", [plain(9), plain(3, 3)], 2.0),
    "kernel": lambda w: w.call("Aten.mm", x(3, 8), x(8, 4)),
    "bare linalg name": lambda w: w.call("Torch.norm", plain(4, 4), 2, run=torch.linalg.norm),
}


@pytest.mark.parametrize("tensors", [True, False], ids=["tensor", "statistics"])
@pytest.mark.parametrize("name", CALLS)
def test_an_honest_call_passes(tmp_path, name, tensors):
    verdicts = CALLS[name](Writer(tmp_path, tensors)).verdicts()
    assert all(v["cpu"] == "pass" == v.get("recorded", "pass") for v in verdicts), verdicts
    if tensors and name != "masked write":
        assert verdicts[0] == BOTH


@pytest.mark.parametrize(
    ("operator", "args"),
    [
        ("Functional.silu", lambda: [x(8, 8)]),
        ("Tensor.add_", lambda: [x(8, 8), 1.0]),
        ("Functional.dropout", lambda: [x(8, 8), 0.5]),
        ("Torch.arange", lambda: [0.5, 9.0]),
        ("Tensor.reshape", lambda: [plain(8, 8), -1]),
    ],
)
def test_a_fault_in_the_job_is_found_on_an_honest_machine(tmp_path, operator, args):
    writer = Writer(tmp_path).call(operator, *args(), spoil=lambda t: t * 1.01)
    assert writer.verdicts()[0]["recorded"] == "error"


@pytest.mark.parametrize("operator", ["Functional.silu", "Functional.dropout"])
def test_a_recorded_gradient_is_judged(tmp_path, operator):
    writer = Writer(tmp_path).call(operator, x(8, 8), spoil_backward=lambda t: t / 2)
    assert writer.verdicts() == [BOTH, BLAMED]


def test_the_last_step_of_a_backward_is_not_taken_for_the_whole(tmp_path):
    backward = CALLS["linear"](Writer(tmp_path)).answers()[1]
    assert "last step" in backward.not_recorded


def test_inputs_that_an_old_release_recorded_too_late(tmp_path):
    forward = Writer(tmp_path, old=True).call("Tensor.mul_", plain(8), 3.0).answers()[0]
    assert "after the call" in forward.not_recorded
    assert [row.status for row in forward.rows] == ["pass"]


def test_an_autocast_that_raises_what_this_machines_does_not(tmp_path):
    source = x(4, 9, dtype=torch.bfloat16)
    writer = Writer(tmp_path).call("Torch.exp", source, run=lambda t: t.float().exp())
    assert writer.verdicts()[0] == BOTH


def test_a_shard_is_not_held_to_the_whole_tensors_result(tmp_path):
    writer = Writer(tmp_path).call("Torch.sum", plain(8), spoil=lambda t: t + 1)
    writer.data["Torch.sum.0.forward"]["input_args"][0]["type"] = "torch.distributed.tensor.DTensor"
    assert writer.verdicts() == [{"cpu": "pass"}]


def test_shortened_products_are_a_warning_where_the_flags_are_unknown(tmp_path):
    def shortened(a, b):
        return a.half().float() @ b.half().float()

    writer = Writer(tmp_path).call("Torch.mm", plain(16, 16), plain(16, 16), run=shortened)
    assert writer.verdicts()[0]["recorded"] == "warning"


@pytest.mark.parametrize(
    ("operator", "args", "spoil", "status"),
    [
        ("Torch.mm", [(4, 4), (4, 4)], lambda t: t * math.nan, "error"),
        ("Torch.div", [(4, 4), (4, 4)], lambda t: t * math.nan, "warning"),
        ("Torch.tanh", [(40,)], lambda t: t * 2, "error"),
        ("Functional.silu", [(40,)], lambda t: t * 1.0005, "error"),
        ("Torch.log", [(40,)], None, None),
    ],
)
def test_what_figures_show(tmp_path, operator, args, spoil, status):
    writer = Writer(tmp_path, False).call(operator, *(plain(*s) for s in args), spoil=spoil)
    assert writer.verdicts()[0].get("recorded") == status


def test_a_view_computes_nothing(tmp_path):
    writer = Writer(tmp_path).call("Tensor.__getitem__", plain(4, 4), (0, 2))
    assert writer.verdicts() == [{}]


def test_a_sound_entry_that_computes_nothing_needs_no_worker(tmp_path):
    writer = Writer(tmp_path).call("Tensor.t", plain(2, 2)).call("Tensor.detach", plain(2))
    writer.call("Tensor.t", plain(2, 2).requires_grad_())
    writer.data["Tensor.t.9.forward"] = []
    plan = tasks.make_plan(read_dump(writer.write()), ApiFilter(), False, ())
    idle = [tasks.TaskAnswer(backward=False)]
    assert plan.skips == [("Tensor.t.0", idle), ("Tensor.detach.1", idle)]
    assert [task.name for task in plan.tasks] == ["Tensor.t.2", "Tensor.t.9"]


@pytest.mark.parametrize(
    ("operator", "args", "spoil", "causes"),
    [
        ("Torch.exp", [torch.tensor([1, 20.0]).half()], None, ["mathematics"] * 2),
        ("Torch.exp", [torch.tensor([1, 2.0])], lambda t: t * math.inf, [None, "device"]),
        ("Torch.exp", [torch.tensor([1, math.nan])], None, ["inherited"] * 2),
        ("Tensor.masked_fill", [torch.arange(12.0), FEW, -math.inf], None, ["mask"] * 2),
    ],
)
def test_the_cause_of_an_overflow(tmp_path, operator, args, spoil, causes):
    (answer,) = Writer(tmp_path).call(operator, *args, spoil=spoil).answers()
    assert [found and found[0] for found in map(classify, answer.parts)] == causes


@pytest.mark.parametrize(
    "name",
    [
        "Torch.load",
        "Torch.save",
        "Torch.from_file",
        "Torch.manual_seed",
        "Torch.os.system",
        "Torch._print",
        "Torch.compile",
        "Tensor.__class__",
        "Tensor.apply_",
        "Functional.torch",
        "Aten.from_file",
        "NPU.x",
    ],
)
def test_a_dump_names_only_what_computes(name):
    with pytest.raises(NotJudged):
        functions.readings(name)


ENDS = st.lists(st.floats(-8000, 60000, width=16), min_size=2, max_size=2).map(sorted)


@given(ENDS, st.floats(), st.floats(), st.sampled_from(["float16", "float32", "float64"]))
def test_generated_values_span_the_recorded_range(ends, mean, norm, dtype):
    record = TensorRecord(f"torch.{dtype}", (5, 7), ends[1], ends[0], mean, norm)
    tensor = generation.generate(record, torch.Generator().manual_seed(0))
    assert [tensor.min(), tensor.max()] == ends
