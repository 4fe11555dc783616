"""Binding by the schema that came with the call, whichever release it is from."""

from dataclasses import replace

import pytest
import torch

from probe_proto.call import Site
from probe_server.replay import non_aten, npu
from probe_server.replay.npu import fsdp
from probe_server.replay.rule import REQUIRED
from tests.server.replay import calls
from tests.server.replay.calls import altered, check, judged, make_call, placeholder_call
from tests.server.replay.npu_cases.training import rms_norm

RMS_NORM = "npu::npu_rms_norm(Tensor input, Tensor gamma{}) -> ({})"
BOTH = "Tensor, Tensor"


def norm(x, gamma, *others):
    return rms_norm(x, gamma)


@pytest.mark.parametrize("by_keyword", [False, True])
@pytest.mark.parametrize("build", calls.BUILDS)
def test_every_reference_binds_to_what_a_real_build_registers(build, by_keyword):
    for name, text in calls.schemas(build).items():
        if name in ("npu_apply_adam", "npu_apply_adam_w"):  # Without `out` they only raise.
            continue
        call = placeholder_call(text, by_keyword)
        reference = npu.registry()[call.operator.rpartition(".")[0]]
        (replay,) = non_aten.replays(call, reference)  # A refusal raises.
        assert replay.arguments.keys() == reference.parameters.keys(), text
        assert REQUIRED not in [v for v in replay.arguments.values() if not torch.is_tensor(v)]
        schema = torch._C.parse_schema(text)
        assert len(replay.outputs) >= len(schema.returns) <= len(reference.results), text
        unknown = {p.name for p in schema.arguments} - {*reference.parameters, "input", "out"}
        assert not unknown, text


def test_every_reference_is_for_a_real_operator():
    real = {name.partition(".")[0] for name in calls.schemas()}
    assert {name.partition(".")[2] for name in npu.registry().keys() - fsdp.SPECS.keys()} == real


@pytest.mark.parametrize("has_schema", [True, False])
@pytest.mark.parametrize(("gain", "status"), [(1, "pass"), (1.01, "error")])
def test_the_input_may_come_by_keyword(gain, status, has_schema):
    def kernel(gamma, input):
        return rms_norm(input, gamma * gain)

    call = make_call("npu_rms_norm", kernel, gamma=torch.randn(40), input=torch.randn(9, 40))
    call = call if has_schema else replace(call, operator="NPU.npu_rms_norm", schema="")
    assert judged(call)[0] == status


@pytest.mark.parametrize(("gain", "status"), [(1, "pass"), (1.01, "error")])
def test_the_backward_of_a_whole_api(gain, status):
    x, gamma, grad = torch.randn(9, 40), torch.randn(40), torch.randn(9, 40)
    call = make_call("npu_rms_norm", rms_norm, x, gamma)
    dx, dgamma = calls.gradients(rms_norm, grad, x, gamma)
    wired = make_call("npu_rms_norm", lambda _: [[dx * gain], [dgamma]], grad)
    backward = replace(
        call, operator="NPU.npu_rms_norm", site=Site(backward=True), outputs=call.result,
        incoming=[wired.args[0], None], result=wired.result,
    )  # fmt: skip
    assert judged(backward)[0] == status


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
        ("", BOTH, (), lambda x, g: (norm(x, g), x.zero_())[0], "error", "`input` was overwritten"),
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
