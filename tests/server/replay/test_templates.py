import pytest
import torch

from probe_proto.call import Call
from probe_server.replay import permitted
from probe_server.replay.rule import Rule, each, registered
from probe_server.replay.rules import registry, rule_for
from probe_server.replay.skip_reasons import NotJudged
from tests.support.recorder import record, rows_of


@pytest.mark.parametrize(
    "name",
    [
        "aten.from_file.default", "aten.save.default", "aten._print.default",
        "aten.manual_seed.default", "aten.backward.default", "aten._backward.default",
        "aten.set_.source_Storage", "aten.as_strided.default", "aten.empty.memory_format",
        "aten.resize_.default", "aten.__class__.default", "aten.mm.__call__", "aten.add.int",
        "aten.mm", "aten._dir.default",
    ],
)  # fmt: skip
def test_only_computing_operators_can_be_named(name):
    with pytest.raises(NotJudged):
        permitted.resolve(name)


@pytest.mark.parametrize("name", ["aten.from_file.default", "os.system", "prims.mul.default"])
def test_a_forbidden_call_is_a_skip_and_touches_no_file(name, tmp_path):
    (row,) = rows_of(Call(name, args=(str(tmp_path / "made"), True, 4)))
    assert row.status == "SKIP" and row.message and not list(tmp_path.iterdir())


def test_every_rule_names_an_operator():
    unknown = [
        n
        for n in registry()
        if not (hasattr(torch.ops.aten, n) or hasattr(torch.ops.aten, f"{n}_"))
    ]
    assert unknown == []


@pytest.mark.parametrize(
    ("schema", "args", "status"),
    [
        ("aten::roll(Tensor self, int[] dims, int[] shifts) -> Tensor", ([0], [2]), "pass"),
        ("aten::roll(Tensor self, int[] shifts, bool wrap) -> Tensor", ([2], True), "SKIP"),
    ],
)
def test_arguments_are_bound_by_the_jobs_own_schema(schema, args, status):
    x = torch.arange(5.0)
    (call,) = record(lambda: x.roll(2, 0))
    (row,) = rows_of(
        Call(call.operator, schema=schema, args=(call.args[0], *args), result=call.result)
    )
    assert row.status == status


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.complex64, torch.float64, torch.bool])
def test_other_dtypes(verdict, dtype):
    x = torch.randn(8, 8)
    found = verdict(
        lambda: x.to(dtype).to(dtype if dtype.is_complex else torch.float64).exp().sum()
    )
    assert found.status == "pass"


def test_the_reference_is_float64_and_auxiliary_outputs_have_no_row(verdict):
    layer, x = torch.nn.LSTM(4, 4), torch.randn(3, 2, 4)
    rows = [r for c in record(lambda: layer(x)) if "rnn" in c.operator for r in rows_of(c)]
    assert [(row.status, row.bench_dtype) for row in rows] == [("pass", "torch.float64")] * 3
    assert verdict(lambda: layer(x)[0].sum().backward()).status == "pass"


def test_a_second_entry_for_an_operator_is_an_error():
    with pytest.raises(ValueError, match="mm is registered twice"):
        registered(each("mm bmm mm", Rule()))


def test_every_batch_norm_s_running_statistics_are_judged():
    for name in torch._C._dispatch_get_all_op_names():
        packet, _, overload = name.removeprefix("aten::").partition(".")
        if name.startswith("aten::") and "batch_norm" in packet and "backward" not in packet:
            schema = getattr(getattr(torch.ops.aten, packet), overload or "default")._schema
            if "running_mean" in str(schema):
                assert "running_mean" in rule_for(packet).undeclared_writes, name
