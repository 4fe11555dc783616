"""A failure of our own is a gap, and no call passes for lack of a rule."""

from unittest.mock import Mock

import pytest
import torch

from probe_proto import command_line
from probe_proto.call import Call, Site
from probe_proto.torch_values import to_symbol
from probe_server.replay import skip_reasons
from probe_server.report.ledger import Ledger
from probe_server.report.rank_starts import Start
from probe_server.run_ut.execution import TensorReader
from probe_server.verdict import tolerance
from probe_server.verdict.allowance import noise
from tests.support.recorder import rows_of, status_of

aten = torch.ops.aten


def call_of(operator, result, *args):
    read = TensorReader().tensor
    given = tuple(read(value) if isinstance(value, torch.Tensor) else value for value in args)
    return Call(str(operator), schema=str(operator._schema), args=given, result=read(result))


def test_a_failure_in_the_verdict_is_a_gap_and_is_logged_once(monkeypatch, capsys):
    x, ledger = torch.ones(4, 4), Ledger()
    start = ledger.starts["only"] = Start(0, "torch", finished=True)
    ledger.add(start, "aten.neg.default", Site(), rows_of(call_of(aten.neg.default, -x, x)))
    assert ledger.answer.status == 0

    monkeypatch.setattr(tolerance, "decide", lambda *arguments: arguments.planted)
    for _ in range(3):
        ledger.add(start, "aten.mm.default", Site(), rows_of(call_of(aten.mm.default, x, x, x)))
    assert (ledger.answer.status, start.failed) == (3, 3)
    assert "AttributeError" in ledger.answer.gaps[0]
    assert capsys.readouterr().err.count("Traceback") == 1


def test_a_command_that_crashes_does_not_report_a_fault(capsys):
    assert command_line.run("probe", lambda: 1 / 0) == 2
    assert "ZeroDivisionError" in capsys.readouterr().err


@pytest.mark.parametrize("given", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize(
    ("returned", "fault"),
    [
        (torch.float32, 1.05),
        (torch.bfloat16, 1.05),
        (torch.float8_e4m3fn, 1.2),
        (torch.float8_e5m2, 1.2),
    ],
)
def test_a_product_of_8_bit_floats(given, returned, fault):
    torch.manual_seed(0)
    a, b, scale = torch.randn(64, 256).to(given), torch.randn(256, 48).to(given), torch.tensor(0.5)
    right = a.float() @ b.float() * scale * scale
    for factor, status in (1, "pass"), (fault, "error"):
        call = call_of(aten._scaled_mm.default, (right * factor).to(returned), a, b, scale, scale)
        call.kwargs = {"out_dtype": to_symbol(returned)}
        assert [row.status for row in rows_of(call)] == [status]


def test_a_product_with_8_bit_integer_weights():
    torch.manual_seed(0)
    x, scales = torch.randn(64, 256).bfloat16(), torch.rand(48).bfloat16()
    given = x, torch.randint(-127, 128, (48, 256), dtype=torch.int8), scales
    right = torch._weight_int8pack_mm(*given)
    for factor, status in (1, "pass"), (1.05, "error"), (0, "error"):
        call = call_of(aten._weight_int8pack_mm.default, right * factor, *given)
        assert [row.status for row in rows_of(call)] == [status]


def test_a_slight_gain_in_every_element_is_worded_as_that():
    x = torch.linspace(1, 2, 128)
    (row,) = rows_of(call_of(aten.mul.Tensor, (x.double() * x * (1 + 4.6e-7)).float(), x, x))
    assert "in a million too large" in row.message and ": 0 of" not in row.message


@pytest.mark.parametrize(("error", "logged"), [(KeyError, 1), (NotImplementedError, 0)])
def test_a_decomposition_that_fails_is_logged_once_unless_it_declines(
    monkeypatch, capsys, error, logged
):
    decomposition, x = Mock(side_effect=error), torch.linspace(-3, 3, 64)
    monkeypatch.setattr(skip_reasons, "_logged", set())
    monkeypatch.setitem(noise.decomposition_table, aten.silu.default, decomposition)
    for _ in range(2):
        assert status_of(call_of(aten.silu.default, aten.silu(x) * 1.01, x)) == "error"
    assert decomposition.called and capsys.readouterr().err.count("Traceback") == logged
