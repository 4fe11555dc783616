"""The templates against real MindSpore, and against PyTorch where only an NPU has the kernel."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from probe_proto.call import Tensor, map_leaves
from probe_proto.torch_values import to_torch
from probe_server.diagnosis import Destination
from probe_server.diagnosis.diagnose import judge_and_diagnose
from probe_server.replay.mindspore import registry
from probe_server.replay.mindspore.spec import Only, bind
from probe_server.replay.rule import REQUIRED
from probe_server.verdict.outcome import Method
from tests.server.mindspore import stand_in
from tests.server.mindspore.cases import CASES
from tests.server.mindspore.stand_in import wire
from tests.support.recorder import rows_of, status_of

NO_GRADIENT = "no dense gradient passed through it"


def values(tensor):
    return to_torch(tensor).double().numpy()


def message_of(call):
    return " ".join(row.message for row in rows_of(call)).strip()


def is_selu_gradient(call):
    return call.operator.lower().endswith(".selu") and call.site.backward


def is_nesterov(call):
    return call.operator == "Primitive.ApplyMomentum" and call.kwargs["use_nesterov"]


def is_std_by_dim(call):
    return call.operator == "Tensor.std" and "keepdim" in call.kwargs


def is_tanh_of_five(call):
    return call.operator == "Mint.tanh" and call.inputs[0].shape == (1,)


KNOWN_FAULTS = (is_selu_gradient, is_nesterov, is_std_by_dim, is_tanh_of_five)


@pytest.fixture(scope="module")
def honest(recording):
    return [call for call in recording.calls if not any(known(call) for known in KNOWN_FAULTS)]


@pytest.fixture(scope="module")
def stood_in(recording):
    """`mint` is meant to be PyTorch, and so is each of these methods."""
    owners = {"Mint": torch, "MintFunctional": functional, "Tensor": torch.Tensor}
    owners["Functional"] = functional
    ran = {int(call.site.api.rpartition(".")[2]) for call in recording.calls}
    calls = []
    for number, (operator, args, kwargs) in enumerate(CASES):
        family, name = operator.split(".")
        kernel = STAND_INS.get(operator) or getattr(owners.get(family), name, None)
        if number not in ran and kernel and operator in registry():
            kwargs = {key: stand_in.drawn(value) for key, value in kwargs.items()}
            calls += stand_in.calls(operator, kernel, *stand_in.drawn(args), **kwargs)
    return calls


def swiglu(x):
    return functional.silu(x[:, :4]) * x[:, 4:]


def rms_norm(x, gamma):
    return functional.rms_norm(x, [8], gamma, 1e-6), (x.square().mean(-1, True) + 1e-6).rsqrt()


def rotary(x, cos, sin):
    return x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin


def attention(query, key, value, head_num, scalar_value=1.0, attn_mask=None):
    heads = (x.unflatten(-1, (head_num, -1)).transpose(1, 2) for x in (query, key, value))
    visible = None if attn_mask is None else attn_mask == 0
    mixed = functional.scaled_dot_product_attention(*heads, visible, scale=scalar_value)
    return mixed.transpose(1, 2).flatten(2)


def adamw(weight, mean, square, _, gradient, step, lr, beta1, beta2, decay, eps):
    torch._fused_adamw_(
        [weight], [gradient], [mean], [square], [], [step[0] + 1], lr=lr, beta1=beta1, beta2=beta2,
        weight_decay=decay, eps=eps, amsgrad=False, maximize=False,
    )  # fmt: skip
    return weight, mean, square


STAND_INS = {
    **{
        f"Primitive.Conv{count}D{kind}": getattr(functional, f"conv{count}d")
        for count in (1, 2, 3)
        for kind in ("Ext", "Padding")
    },
    "Primitive.AdamW": adamw,
    "Primitive.AvgPool2D": functional.avg_pool2d,
    "Primitive.UpsampleNearest2D": functional.interpolate,
    "Primitive.L1LossExt": lambda x, target, how: functional.l1_loss(x, target, reduction=how),
    "Primitive.FuncDropoutExt": lambda x, p, *_: functional.dropout(x, p),
    "Functional.swiglu": swiglu,
    "Primitive.Swiglu": swiglu,
    "Functional.rms_norm": rms_norm,
    "Functional.rotary_position_embedding": rotary,
    "Primitive.RotaryPositionEmbedding": rotary,
    "Functional.flash_attention_score": attention,
    "Functional.einsum": torch.einsum,
    "Functional.roll": torch.roll,
    "MintFunctional.cross_entropy": lambda x, target, weight=None, ignore_index=-100, **options: (
        functional.cross_entropy(
            x, target, weight if weight is None else weight.detach(), None, ignore_index, **options
        )
    ),
    "Mint.floor_divide": lambda x, y: (x / y).floor(),
    "Tensor.floor_divide": lambda x, y: (x / y).floor(),
    "Primitive.Embedding": functional.embedding,
    "Primitive.LogSoftmaxExt": lambda x: x.log_softmax(1),
    "MintFunctional.log_softmax": lambda x, dim=1: x.log_softmax(dim),
    "MintFunctional.kl_div": lambda x, target, reduction: {
        "none": lambda terms: terms, "sum": torch.sum, "mean": torch.mean,
    }[reduction](target * (target.log() - x)),
}  # fmt: skip


# The CPU's `exp` is good to only about 3e-6, so what is built on it is rightly reported. By API:
# the statuses that it may get, and the most that its error may be over the allowance.
BUILT_ON_EXP = {
    **dict.fromkeys(("exp", "expm1", "softplus", "silu", "softmax"), ({"warning"}, 2.5)),
    "elu": ({"warning"}, 4),
    "logsoftmax": ({"warning", "error"}, 2.5),
    "mish": ({"warning", "error"}, 10),
}


def test_honest_calls_pass_but_for_those_built_on_the_cpu_s_exp(honest):
    judged, gradients, unexpected = 0, set(), []
    for call in honest:
        if call.site.backward:  # One of a spec's names stands for all, to save time.
            args = CASES[int(call.site.api.rpartition(".")[2])].args
            if (key := (id(bind(call, registry()[call.operator])[0]), id(args))) in gradients:
                continue
            gradients.add(key)
        judged += 1
        name = call.operator.partition(".")[2].lower().replace("_", "")
        statuses, most = BUILT_ON_EXP.get(name, ((), 0))
        for row in rows_of(call):
            known = row.status.value in statuses and row.error_to_allowed < most
            if row.status.value != "pass" and row.message != NO_GRADIENT and not known:
                unexpected.append((call.operator, call.site.direction, row.message))
    assert judged > 1800
    assert not unexpected


def test_the_arguments_of_apis_that_need_an_npu_are_bound_as_in_pytorch(stood_in):
    """PyTorch is the kernel and the reference here, so it shows nothing of what MindSpore does."""
    failing = [(call.operator, message_of(call)) for call in stood_in if status_of(call) != "pass"]
    assert len(stood_in) > 200
    assert not [failure for failure in failing if failure[1] != NO_GRADIENT]


def spoiled(call):
    """Return `call` with its first output, or first gradient, a little off."""
    done = []

    def spoil(tensor):
        if done or not isinstance(tensor, Tensor):
            return tensor
        done.append(old := to_torch(tensor))
        if old.dtype == torch.bool:
            return wire(~old)
        return wire(old * 1.03 + 0.03 if old.is_floating_point() else old + 1)

    if call.writes:
        first = min(call.writes)
        return replace(call, writes={**call.writes, first: spoil(call.writes[first])})
    if call.site.backward and "float" not in call.inputs[0].dtype:
        return replace(call, result=[None, *map(spoil, call.result[1:])])
    return replace(call, result=map_leaves(spoil, call.result))


def test_a_fault_in_each_spec_is_an_error(honest, stood_in):
    chosen = {}
    for call in (*honest, *stood_in):
        spec, _ = bind(call, registry()[call.operator])
        chosen.setdefault((id(spec), call.site.backward), call)
    missed = [
        (call.operator, call.site.direction)
        for call in chosen.values()
        if status_of(spoiled(call)) != "error" and message_of(call) != NO_GRADIENT
    ]
    assert not missed


def test_every_template_is_a_real_api_and_is_tried(recording, stood_in):
    assert registry().keys() == recording.signatures.keys()
    tried = {call.operator for call in (*recording.calls, *stood_in)}
    assert registry().keys() - tried <= {"Primitive.FlashAttentionScore", "Primitive.RmsNorm"}


def test_parameters_have_mindspore_s_order_and_defaults(recording):
    def default(value):
        value = value.values[0] if isinstance(value, Only) else value
        return None if value is REQUIRED else repr(value)

    def fits(spec, real):
        ours = [default(value) for value in spec.parameters.values()]
        pairs = zip(ours, real, strict=False)
        return spec.variadic or all(theirs in (None, mine) for mine, (_, theirs) in pairs)

    differing = {
        name: real
        for name, real in recording.signatures.items()
        if real and not name.startswith("Primitive.")
        and not any(fits(spec, real) for spec in registry()[name])
    }  # fmt: skip
    # These say the same with another default, and `type` with none is a query.
    assert differing.keys() <= {"Mint.amax", "Mint.amin", "Mint.topk", "Tensor.type"}


def test_the_cpu_s_real_faults_are_errors(recording):
    """Each is confirmed by a calculation of its own."""
    found = {known: list(filter(known, recording.calls)) for known in KNOWN_FAULTS}
    assert {status_of(call) for calls in found.values() for call in calls} == {"error"}

    assert values(found[is_tanh_of_five][0].result) > 1 > math.tanh(5)

    call = found[is_selu_gradient][0]
    x, slope = values(call.inputs[0]), values(call.result[0]) / values(call.incoming[0])
    assert (slope[x < -1] < 0).all()  # SELU rises everywhere.

    (call,) = found[is_nesterov]
    weight, velocity, rate, gradient, momentum = map(values, call.inputs)
    plain = weight - rate * (velocity * momentum + gradient)
    np.testing.assert_allclose(values(call.writes[0]), plain, atol=1e-6)

    call = found[is_std_by_dim][0]
    biased = values(call.inputs[0]).std(1, ddof=0, keepdims=True)
    np.testing.assert_allclose(values(call.result), biased, rtol=1e-5)


RUN_EACH = """
import runpy, sys
for script in sys.argv[1:]:
    sys.argv = [script]
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as end:
        print("status", end.code)
assert "torch" not in sys.modules
"""


def test_reproducers_tell_real_faults_from_planted_ones(recording, in_mindspore, tmp_path):
    def first(operator, backward=False):
        key = operator, backward
        return next(c for c in recording.calls if (c.operator, c.site.backward) == key)

    real = [next(filter(known, recording.calls)) for known in KNOWN_FAULTS]
    planted = [
        first("Primitive.Conv2D"), first("Primitive.BatchNorm", True), first("Primitive.Cast"),
        first("Primitive.Adam"), first("Tensor.__getitem__"), first("Functional.where", True),
        first("Functional.cat"),
    ]  # fmt: skip
    place, calls = Destination(str(tmp_path), "0"), (*real, *map(spoiled, planted))
    insights = [judge_and_diagnose(call, Method(), place)[0].insight for call in calls]
    said = in_mindspore("-c", RUN_EACH, *(tmp_path / i["reproducer"] for i in insights))
    statuses = [int(line.split()[1]) for line in said.splitlines() if line.startswith("status")]
    assert statuses == [1] * len(real) + [0] * len(planted), said


def only(operator, kernel, /, *args, **kwargs):
    return stand_in.calls(operator, kernel, *args, **kwargs)[0]


@pytest.mark.parametrize(
    ("operator", "args", "kwargs", "reason"),
    [
        ("Functional.bessel_j0", (), {}, "no template"),
        ("Torch.tanh", (), {}, "no template"),
        ("Mint.tanh", (), {"fast": True}, "does not know its argument `fast`"),
        ("Mint.tanh", (1,), {}, "more arguments"),
        ("Functional.amax", (), {"initial": 3}, "this value of `initial`"),
        ("Primitive.MatMul", (torch.ones(3, 3),), {}, "needs the attribute `transpose_a`"),
        ("Primitive.CumSum", (0,), {"exclusive": True, "reverse": False}, "this form"),
        ("Functional.gather", (torch.tensor([5]), 0), {}, "out of range"),
        ("Tensor.__gt__", (0,), {}, "promotion"),
    ],
)
def test_what_is_not_understood_is_skipped(operator, args, kwargs, reason):
    call = only(operator, lambda x, *_, **__: x + 1, torch.ones(3, 3), *args, **kwargs)
    assert status_of(call) == "SKIP"
    assert reason in message_of(call)


def test_a_diagnosis_names_mindspore_s_argument(tmp_path):
    x, weight, bias = torch.randn(8, 6), torch.randn(4, 6), torch.randn(4)
    call = only("Functional.dense", lambda x, weight, _: x @ weight.T, x, weight, bias)
    row = judge_and_diagnose(call, Method(), Destination(str(tmp_path), "0"))[0]
    assert row.insight["diagnosis"] == "as if argument `bias` were ignored"


def test_an_unknown_framework_is_skipped():
    call = only("Tensor.tanh", torch.tanh, torch.ones(3))
    assert status_of(replace(call, framework="jax")) == "SKIP"


def test_the_same_name_has_each_framework_s_meaning():
    call = only("Functional.leaky_relu", functional.leaky_relu, -torch.rand(8))
    assert (status_of(call), status_of(replace(call, framework=""))) == ("error", "pass")


def test_amp_may_round_the_inputs():
    def lowered(x, weight):
        return functional.linear(x.half().float(), weight.half().float()).half()

    calls = stand_in.calls("Functional.dense", lowered, torch.randn(16, 64), torch.randn(8, 64))
    assert [status_of(call) for call in calls] == ["pass", "pass"]


def test_amp_may_raise_a_call_halfway():
    def raised(x, dim):
        peak = x.amax(dim, True)
        return (x - peak).float().exp().sum(dim).log() + peak.squeeze(dim)

    assert status_of(only("Tensor.logsumexp", raised, torch.randn(40, 20).half(), -1)) == "pass"


def test_an_npu_s_convolution_may_use_hf32():
    def shortened(x, weight):
        return functional.conv2d(x.half().float(), weight.half().float())

    call = only("MintFunctional.conv2d", shortened, *torch.randn(2, 4, 4, 6, 6))
    on_npu = replace(call, args=tuple(replace(tensor, device="npu:0") for tensor in call.args))
    assert (status_of(call), status_of(on_npu)) == ("error", "pass")


def test_an_assignment_that_changes_nothing_passes():
    call = only("Tensor.__setitem__", torch.Tensor.__setitem__, torch.zeros(3, 4), 1, 0)
    assert (call.writes, status_of(call)) == ({}, "pass")


@pytest.mark.parametrize(
    ("kernel", "status"),
    [
        (lambda x, p: functional.dropout(x, p), "pass"),
        (lambda x, p: functional.dropout(x, p) * (1 - p), "error"),
        (lambda x, p: functional.dropout(x, 2 * p) * (1 - 2 * p) / (1 - p), "error"),
    ],
)
def test_dropout_is_judged_by_its_scale_and_its_rate(kernel, status):
    x = torch.randn(50, 80).relu()
    assert status_of(only("MintFunctional.dropout", kernel, x, 0.2)) == status


def test_dropout_s_backward_must_use_forward_s_mask(tmp_path):
    _, call = stand_in.calls("MintFunctional.dropout", functional.dropout, torch.randn(9, 8).relu())
    assert status_of(call) == "pass"
    other = replace(call, result=[wire(functional.dropout(to_torch(call.incoming[0])))])
    row = judge_and_diagnose(other, Method(), Destination(str(tmp_path), "0"))[0]
    assert row.status.value == "error"
    assert "random" in row.insight["no_reproducer"]


@pytest.mark.parametrize(("ignores_mask", "status"), [(False, "pass"), (True, "error")])
def test_the_attention_primitive(ignores_mask, status):
    def kernel(query, key, value, shift, drop, padding, mask, *, head_num, scale_value, **_):
        mixed = attention(query, key, value, head_num, scale_value, None if ignores_mask else mask)
        return torch.zeros(2, 2, 5, 8), torch.zeros(2, 2, 5, 8), torch.zeros(1), mixed

    calls = stand_in.calls(
        "Primitive.FlashAttentionScore", kernel, *torch.randn(3, 2, 5, 8), None, None, None,
        torch.ones(5, 5, dtype=torch.uint8).triu(1), head_num=2, keep_prob=1.0, scale_value=0.5,
        pre_tokens=65536, next_tokens=65536, inner_precise=0, input_layout="BSH", sparse_mode=0,
    )  # fmt: skip
    assert [status_of(call) for call in calls] == [status, status]
