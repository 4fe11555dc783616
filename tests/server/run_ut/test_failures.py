"""Calls of a dump that could not be judged."""

from functools import partial

import pytest
import torch

from probe_proto.call import Call
from probe_server.dumps.dump import read_dump
from probe_server.replay import formats
from probe_server.replay.skip_reasons import is_failure, reason_of
from probe_server.run_ut.execution import TensorReader
from probe_server.run_ut.results import gaps
from tests.server.run_ut.entries import Writer
from tests.support.recorder import rows_of

X = TensorReader().tensor(torch.ones(2))
SWIGLU = "npu::npu_swiglu(Tensor input, int dim, {}) -> Tensor"


@pytest.mark.parametrize(
    ("call", "failed"),
    [
        (Call("aten.of_a_later_torch.default"), True),
        (Call("aten.exp.default", args=(X,), kwargs={"later": 1}, result=X), True),
        (Call("aten.exp.default", args=(X, X), result=X), True),
        (Call("aten.mm.default", args=(X, X), result=X), True),
        (Call("Torch.exp", args=(X,), result=[X, X]), True),
        (Call("npu.npu_swiglu.default", schema="npu::npu_swiglu() -> Tensor", result=X), True),
        (Call("npu.npu_swiglu.default", schema=SWIGLU.format("int later"), args=(X, 0, 1)), True),
        (Call("npu.without_reference.default", args=(X,), result=X), False),
        (Call("aten.empty.memory_format"), False),
        (Call("Torch.load"), False),
    ],
)
def test_a_failure_is_told_from_a_deliberate_skip(call, failed):
    (row,) = rows_of(call)
    assert (row.status, is_failure(row.message)) == ("SKIP", failed), row.message


def test_a_lack_of_memory_is_a_failure():
    assert is_failure(reason_of(MemoryError()))


def test_a_damaged_entry_and_a_call_that_fails_again_are_failures(tmp_path):
    writer = Writer(tmp_path, tensors=False)
    writer.call("Torch.mm", torch.arange(2.0), torch.arange(3.0), run=lambda a, b: a)
    writer.data["Torch.tan.0.forward"] = {"input_args": [{"type": "torch.Tensor"}]}
    assert [is_failure(answer.rows[0].message) for answer in writer.answers()] == [True, True]


def test_a_record_whose_replay_fails_is_not_hidden_by_the_other_origin(tmp_path, monkeypatch):
    writer = Writer(tmp_path).call("Torch.exp", torch.ones(2) / torch.arange(1, 3), spoil=torch.neg)

    def fail_on_the_record(tensor, indices):
        raise AttributeError("module 'torch' has no attribute 'later'")

    monkeypatch.setattr(formats, "taken", fail_on_the_record)
    assert writer.verdicts() == [{"cpu": "pass", "recorded": "SKIP"}]


def test_an_unfinished_dump_is_a_gap(tmp_path):
    (path := tmp_path / "dump.json").write_text('{"task": "tensor", "complete": false, "data": {}}')
    assert gaps(read_dump(path)) == ["the dump is incomplete: its job ended while dumping"]


def test_any_tensor_file_that_is_cut_short_is_a_failure(tmp_path):
    torch.manual_seed(0)
    x = partial(torch.randn, 4, 4, requires_grad=True)
    writer = Writer(tmp_path).call("Torch.mul", x(), x()).call("Functional.silu", x())
    assert not any(row.failed for answer in writer.answers() for row in answer.rows)
    for path in (tmp_path / "dump_tensor_data").iterdir():
        path.write_bytes((whole := path.read_bytes())[:-100])
        assert any(row.failed for answer in writer.answers() for row in answer.rows), path.name
        path.write_bytes(whole)
