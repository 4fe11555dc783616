"""How tightly quantised kernels are judged, and how their mistakes are named."""

import runpy
import sys
from dataclasses import replace

import pytest
import torch

from probe_server.diagnosis import Destination
from probe_server.diagnosis.diagnose import judge_and_diagnose
from probe_server.replay.tiling import grid
from probe_server.verdict.outcome import Method
from tests.server.diagnosis.test_diagnosis import Device
from tests.server.replay.calls import check, judged, make_call
from tests.support.recorder import record, rows_of

aten = torch.ops.aten
INT8, BFLOAT16, INT4, E4M3 = 1, 15, 16, 24


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def to_int8(values):
    return values.round().clamp(-128, 127).to(torch.int8)


def to_int4(values, order=range(8)):
    numbers = values.round().clamp(-8, 7).long().unflatten(-1, (-1, 8)) & 15
    return (numbers << 4 * torch.tensor(order)).sum(-1).int()


def whole(*shape, limit=128):
    return torch.randint(-limit, limit, shape).to(torch.int8)


def scales(*shape, size=0.01):
    return (torch.rand(shape) + 0.5) * size


def giving(*results):
    return lambda *args, **kwargs: results if len(results) > 1 else results[0]


def dynamic(x, dim=-1, largest=127, cast=to_int8):
    scale = x.float().abs().amax(dim, keepdim=True) / largest
    return cast(x / scale), scale.squeeze(dim)


def mx(x, divisor=256):
    blocks = x.float().unflatten(-1, (-1, 32))
    exponents = (blocks.abs().amax(-1, keepdim=True) / divisor).log2().floor()
    values = (blocks / 2**exponents).clamp(-448, 448).flatten(-2).to(torch.float8_e4m3fn)
    return values, (exponents + 127).to(torch.uint8).view(len(x), -1, 2)


@pytest.mark.parametrize(
    ("value", "number", "status"),
    [
        (2.5, 2, "pass"), (2.5, 3, "pass"), (2.5000002, 2, "pass"), (2.501, 2, "error"),
        (2.5, 4, "error"), (300, 127, "pass"), (300, 44, "error"), (-128.4, -127, "error"),
    ],
)  # fmt: skip
def test_a_step_is_allowed_only_at_a_tie(value, number, status):
    x = torch.randn(4, 32) * 30
    x[1, 7] = value
    result = to_int8(x)
    result[1, 7] = number
    assert check("npu_quantize", giving(result), x, torch.ones(32), None, INT8)[0] == status


def test_a_quantiser_that_truncates_is_found():
    x = torch.randn(8, 64).half()
    assert check("npu_dynamic_quant", dynamic, x) == ("pass", "")
    assert check("npu_dynamic_quant", lambda x: dynamic(x, cast=torch.Tensor.char), x)[0] == "error"


def test_a_wrong_scale_is_blamed_on_the_scale_alone():
    call = make_call("npu_dynamic_quant", lambda x: dynamic(x, largest=126), torch.randn(8, 64))
    assert [row.status for row in rows_of(call)] == ["pass", "error"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("gain", "status"), [(1, "pass"), (1.015, "error")])
def test_a_norm_may_round_its_sum_and_its_result_before_it_quantises(dtype, gain, status):
    (x1, x2), gamma, scale = torch.randn(2, 64, 512).to(dtype), torch.randn(512).to(dtype), 0.02
    norm = torch.rms_norm((x1 + x2).float(), [512], gamma.float(), 1e-6).to(dtype)
    result = to_int8(norm.float() / scale * gain)
    args = x1, x2, gamma, torch.full((512,), scale), None
    assert check("npu_add_rms_norm_quant", giving(result, result, x1 + x2), *args)[0] == status


@pytest.mark.parametrize(
    ("change", "problem"),
    [(lambda y: y.view(torch.uint8), "wrong dtype"), (lambda y: y[:, ::2], "wrong shape")],
)
def test_a_misshapen_quantised_output_is_found(change, problem):
    values, scale = dynamic(x := torch.randn(8, 64))
    status, message = check("npu_dynamic_quant", giving(change(values), scale), x)
    assert status == "error" and problem in message


def test_a_whole_api_gives_its_dtypes_by_name():
    x = torch.randn(8, 64).half()
    for kernel, status in (mx, "pass"), (lambda x: mx(x, 128), "error"):
        call = make_call(
            "npu_dynamic_mx_quant", giving(*kernel(x)), x, dst_type=torch.float8_e4m3fn
        )
        assert judged(replace(call, operator="NPU.npu_dynamic_mx_quant", schema=""))[0] == status


@pytest.mark.parametrize("name", ["npu_dynamic_quant", "npu_dynamic_mx_quant"])
def test_a_large_quantiser_is_judged_in_blocks(name, monkeypatch):
    monkeypatch.setattr(grid, "LARGE", 1 << 12)
    x = torch.randn(64, 128).half()
    (values, scale), dtype = (mx(x), E4M3) if "mx" in name else (dynamic(x), INT8)
    assert check(name, giving(values, scale), x, dst_type=dtype) == ("pass", "")
    values.view(torch.uint8)[50, 9] ^= 2
    status, message = check(name, giving(values, scale), x, dst_type=dtype)
    assert status == "error" and "worst at [50, 9]" in message and "blocks checked" in message


@pytest.mark.parametrize(("weight", "status"), [(to_int4, "pass"), (to_int8, "error")])
def test_only_the_kernel_for_int4_weights_may_overwrite_its_input(weight, status):
    x, numbers, scale = whole(8, 256), whole(1, 256, 32, limit=8).float(), torch.ones(1, 32)
    result = (x.float() @ numbers[0]).bfloat16()
    options = {"group_list": torch.tensor([8]), "split_item": 2, "group_type": 0}

    def kernel(x, weight, **options):
        x[0].zero_()
        return [result]

    lists = [x], [weight(numbers)]
    found = check(
        "npu_grouped_matmul", kernel, *lists, scale=[scale], output_dtype=BFLOAT16, **options
    )
    assert found[0] == status


@pytest.mark.parametrize(
    ("name", "args", "options", "reason"),
    [
        ("npu_dynamic_quant", [], {"dst_type": 294}, "the dtype 294"),
        ("npu_dynamic_quant", [], {"quant_mode": "pergroup"}, "`quant_mode`"),
        ("npu_dynamic_mx_quant", [], {"scale_alg": 3}, "a block's scale"),
        ("npu_dynamic_mx_quant", [], {"round_mode": "odd", "dst_type": E4M3}, "mode of rounding"),
        ("npu_grouped_dynamic_mx_quant", [torch.tensor([99])], {}, "do not fit its rows"),
        ("npu_quant_matmul", [torch.ones(64, 8), torch.ones(3)], {}, "the shape of its"),
    ],
)
def test_a_form_that_is_not_covered_is_skipped_with_its_reason(name, args, options, reason):
    x = torch.randn(8, 64).half()
    results = mx(x)[: 1 if "matmul" in name else 2]
    status, message = check(name, giving(*results), x, *args, **options)
    assert status == "SKIP" and reason in message and "gap" not in message


def w8a8(mistake):
    x, weight, tokens, scale = whole(48, 64), whole(64, 48), scales(48), scales(48)
    result = mistake(x.float(), weight.float(), tokens[:, None], scale).bfloat16()
    options = {"pertoken_scale": tokens, "output_dtype": BFLOAT16}
    return make_call("npu_quant_matmul", giving(result), x, weight, scale, **options)


def w4a16(mistake):
    x, weight = torch.randn(16, 64).half(), whole(64, 48, limit=8).float()
    scale, offset = scales(48).half(), scales(48, size=2).half()
    result = (x.float() @ (mistake(weight, offset) * scale)).half()
    args = x, to_int4(weight), scale, offset
    return make_call("npu_weight_quant_batchmatmul", giving(result), *args)


def static(mistake):
    x, scale, zero = torch.randn(48, 48), scales(48, size=0.03), whole(48, limit=9).int()
    result = to_int8(mistake(x, scale, zero))
    return make_call("npu_quantize", giving(result), x, scale, zero, INT8)


def quantising(name, kernel, **options):
    return make_call(name, lambda x, **_: kernel(x), torch.randn(64, 64).half(), **options)


def cpu_int4(mistake):
    stored = torch.randint(256, (64, 32), dtype=torch.uint8)
    args = torch.randn(16, 64), stored, 32, scales(2, 64, 2)
    operator = aten._weight_int4pack_mm_for_cpu.default
    return record(lambda: operator(*args), lambda *_: operator(*mistake(*args)))[0]


def swapped(x):
    return x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)


# fmt: off
MISTAKES = {
    "a wrong scale: 2% too large throughout": lambda: w8a8(lambda x, w, t, s: x @ w * t * s * 1.02),
    "a wrong scale: as if `pertoken_scale` were ignored": lambda: w8a8(
        lambda x, w, t, s: x @ w * s),
    "a wrong scale: as if `scale` had only its first value": lambda: w8a8(
        lambda x, w, t, s: x @ w * t * s[0]),
    "a wrong scale for each column": lambda: w8a8(lambda x, w, t, s: x @ w * t * s.roll(1)),
    "a wrong axis: as if `scale` ran along the rows": lambda: w8a8(
        lambda x, w, t, s: x @ w * t * s[:, None]),
    "a wrong zero point: as if each weight were off by +3": lambda: w8a8(
        lambda x, w, t, s: x @ (w + 3) * t * s),
    "a wrong zero point: as if `antiquant_offset` had the other sign": lambda: w4a16(
        lambda w, offset: w - offset),
    "a wrong zero point: as if `weight` had no sign": lambda: w4a16(
        lambda w, offset: w % 16 + offset),
    "a wrong packing order in `weight`: as if the two halves of each byte were swapped":
        lambda: w4a16(lambda w, offset: swapped(w) + offset),
    "a wrong scale: as if `scales` were inverted": lambda: static(lambda x, s, z: x * s + z),
    "a wrong scale: 5% too small throughout": lambda: static(lambda x, s, z: (x / s + z) * 0.95),
    "a wrong zero point: as if `zero_points` were ignored": lambda: static(lambda x, s, z: x / s),
    "a wrong zero point: every value is off by -2": lambda: static(lambda x, s, z: x / s + z - 2),
    "a wrong axis: as if its scales ran along the other one": lambda: quantising(
        "npu_dynamic_quant", lambda x: dynamic(x, dim=0)),
    "a wrong scale: 0.78% too small throughout": lambda: quantising(
        "npu_dynamic_quant", lambda x: dynamic(x, largest=128)),
    "a wrong scale: 2 times the right value throughout": lambda: quantising(
        "npu_dynamic_mx_quant", lambda x: mx(x, divisor=128), dst_type=E4M3),
    "a wrong packing order: as if each int32 began at its highest bits": lambda: quantising(
        "npu_dynamic_quant", lambda x: dynamic(x, -1, 7, lambda y: to_int4(y, range(7, -1, -1))),
        dst_type=INT4),
    "a wrong packing order in `mat2`: its columns come out in another order": lambda: cpu_int4(
        lambda x, w, size, groups: (x, w << 4 | w >> 4, size, groups)),
    "the output is all zeros": lambda: w8a8(lambda x, w, t, s: x @ w * 0),
    "only the last column": lambda: w8a8(
        lambda x, w, t, s: x @ w * t * torch.cat([s[:-1], -s[-1:]])),
    "": lambda: w8a8(lambda x, w, t, s: x.flip(1) @ w * t * s),
}
# fmt: on


def insight_of(call, folder):
    return judge_and_diagnose(call, Method(), Destination(str(folder), "1"))[0].insight


@pytest.mark.parametrize("diagnosis", MISTAKES)
def test_a_mistake_is_named(diagnosis, tmp_path):
    call = MISTAKES[diagnosis]()
    assert judged(call)[0] == "error"
    insight = insight_of(call, tmp_path)
    assert insight["diagnosis"] == diagnosis and (tmp_path / insight["reproducer"]).exists()


def test_the_reproducer_of_a_quantised_output_tells_the_wrong_kernel_from_the_right(
    tmp_path, monkeypatch
):
    operator, fp8 = aten._scaled_mm.default, torch.float8_e4m3fn
    args = (
        torch.randn(16, 32).to(fp8),
        torch.randn(16, 32).to(fp8).T,
        scales(size=1),
        scales(size=1),
    )

    def faulty(a, b, first, second, *others):
        return operator(a, b, first * 2, second, *others)

    (call,) = record(lambda: operator(*args), lambda _, given, __: faulty(*given))
    monkeypatch.setattr(sys, "argv", ["reproduce.py"])
    main = runpy.run_path(str(tmp_path / insight_of(call, tmp_path)["reproducer"]))["main"]
    assert main() == 0
    with Device(operator, faulty):
        assert main() == 1
