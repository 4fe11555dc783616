"""Binding by the schema that came with the call, whichever release it is from."""

from dataclasses import replace

import pytest
import torch

from probe_server.replay import npu
from tests.server.replay.calls import altered, check, judged, make_call
from tests.server.replay.npu_cases import rms_norm

RMS_NORM = "npu::npu_rms_norm(Tensor self, Tensor gamma{}) -> ({})"
BOTH = "Tensor, Tensor"


def norm(x, gamma, *others):
    return rms_norm(x, gamma)


@pytest.mark.parametrize(
    ("more", "results", "args", "kernel", "status", "message"),
    [
        ("", BOTH, (), norm, "pass", ""),
        (", float epsilon=0.5", BOTH, (), lambda x, g: rms_norm(x, g, 0.5), "pass", ""),
        (", float epsilon=0.5", BOTH, (), norm, "error", "are off"),
        (", int mode=0, int[]? axes=None", BOTH, (0, None), norm, "pass", ""),
        (", int mode=0", BOTH, (1,), norm, "SKIP", "does not know its argument `mode`"),
        (", int mode", BOTH, (0,), norm, "SKIP", "does not know its argument `mode`"),
        (", Tensor? beta=None", BOTH, (torch.ones(40),), norm, "SKIP", "argument `beta`"),
        ("", "Tensor", (), lambda *args: norm(*args)[0], "pass", ""),
        ("", "Tensor", (), lambda *args: -norm(*args)[0], "error", "are off"),
        ("", f"{BOTH}, Tensor, int", (), lambda x, g: (*norm(x, g), x[:0], 7), "pass", ""),
        ("", f"{BOTH}, Tensor", (), lambda x, g: (*norm(x, g), x + 1), "SKIP", "further output"),
        ("", f"{BOTH}, Tensor", (), lambda x, g: (*norm(x, -g), x + 1), "error", "are off"),
        ("", BOTH, (), lambda x, g: (norm(x, g)[0], None), "error", "missing"),
        ("", BOTH, (), altered(norm, 1, torch.squeeze), "error", "wrong shape"),
        ("", BOTH, (), altered(norm, 1, torch.Tensor.half), "error", "wrong dtype"),
        ("", BOTH, (), lambda x, g: (norm(x, g), x.zero_())[0], "error", "`self` was overwritten"),
        ("", BOTH, (1e-6,), norm, "SKIP", "more arguments than its schema"),
        (", Nonsense x", BOTH, (), norm, "SKIP", "cannot read its schema"),
    ],
)
def test_schemas_of_other_releases(more, results, args, kernel, status, message):
    found = check(
        RMS_NORM.format(more, results), kernel, torch.randn(9, 40), torch.randn(40), *args
    )
    assert found[0] == status and message in found[1]


def test_arguments_are_bound_by_name():
    schema = "npu::npu_rms_norm(Tensor gamma, Tensor self) -> (Tensor, Tensor)"
    assert check(schema, lambda g, x: norm(x, g), torch.randn(40), torch.randn(9, 40))[0] == "pass"
    status, message = check(schema.replace("self", "x"), norm, torch.randn(40), torch.randn(40))
    assert status == "SKIP" and "needs the argument `self`" in message


def test_an_unknown_operator_is_a_skip():
    status, message = check("npu::npu_new(Tensor x) -> Tensor", torch.neg, torch.randn(4))
    assert status == "SKIP" and "no reference" in message


def test_a_whole_api_is_bound_without_a_schema():
    call = make_call("npu_rms_norm", rms_norm, torch.randn(9, 40), torch.randn(40), 0.5)
    assert judged(replace(call, schema="")) == ("pass", "")
    (replay,) = npu.replays(replace(call, operator="NPU.npu_rms_norm", schema=""))
    assert list(replay.arguments) == ["self", "gamma", "epsilon"] and len(replay.outputs) == 2
