"""PyTorch's quantised products: the CPU's own kernels, and other devices' as their sources read."""

from dataclasses import replace

import pytest
import torch

from probe_proto.call import map_leaves
from probe_server.replay import codes
from probe_server.replay.scaled import product
from probe_server.replay.tiling import grid
from tests.server.replay.calls import judged
from tests.support.recorder import record, rows_of

aten = torch.ops.aten
E4M3, E5M2, BF16 = torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16
TENSOR, ROWS, BY_16, BY_32, BY_128, SQUARES = range(6)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def floats(*shape, dtype=E4M3):
    return torch.randn(shape).to(dtype)


def whole(*shape, low=-128, high=128, dtype=torch.int8):
    return torch.randint(low, high, shape, dtype=dtype)


def scales(*shape, dtype=torch.float32):
    return (torch.rand(shape) + 0.5).to(dtype)


def powers(*shape):
    return whole(*shape, low=124, high=130, dtype=torch.uint8).view(torch.float8_e8m0fnu)


def call_of(operator, *args, result=None, gain=1, device="cpu", **kwargs):
    """The output is the CPU's own, or else `result`."""

    def kernel(operator, args, kwargs):
        given = operator(*args, **kwargs) if result is None else result
        return given if gain == 1 else given.copy_(given.double() * gain)

    (call,) = record(lambda: operator(*args, **kwargs), kernel)
    moved = map_leaves(lambda v: replace(v, device=device) if hasattr(v, "data") else v, call.args)
    return replace(call, args=moved)


def int4_product(columns=80, dtype=BF16):
    weight = whole(columns, 128, low=0, high=16, dtype=torch.int32)
    stored = aten._convert_weight_to_int4pack_for_cpu(weight, 1)
    return floats(9, 128, dtype=dtype), stored, 32, floats(4, columns, 2, dtype=dtype)


# fmt: off
ON_CPU = {
    "by tensor": (aten._scaled_mm.default, lambda: (
        floats(32, 256), floats(48, 256, dtype=E5M2).T, scales(), scales(), None, None, BF16)),
    "by row": (aten._scaled_mm.default, lambda: (
        floats(32, 256), floats(48, 256).T, scales(32, 1), scales(1, 48), floats(48, dtype=BF16),
        None, BF16)),
    "by row, of two rows": (aten._scaled_mm.default, lambda: (
        floats(2, 256), floats(48, 256).T, scales(2, 1), scales(1, 48), None, None, BF16)),
    "to float32": (aten._scaled_mm.default, lambda: (
        floats(32, 256), floats(48, 256).T, scales(1), scales(1), None, None, torch.float32)),
    "to 8 bits": (aten._scaled_mm.default, lambda: (
        floats(32, 256), floats(48, 256).T, scales(), scales(), None, scales() * 3, E4M3)),
    "v2": (aten._scaled_mm_v2.default, lambda: (
        floats(32, 256), floats(48, 256).T, [scales(32, 1)], [ROWS], [], [scales(1, 48)], [ROWS],
        [], None, torch.float16)),
    "int8": (aten._int_mm.default, lambda: (whole(32, 4096), whole(4096, 48))),
    "int8 weights": (aten._weight_int8pack_mm.default, lambda: (
        floats(32, 256, dtype=BF16), whole(48, 256), scales(48, dtype=BF16))),
    "int4 weights": (aten._weight_int4pack_mm_for_cpu.default, int4_product),
    "int4 weights in float32": (
        aten._weight_int4pack_mm_for_cpu.default, lambda: int4_product(64, torch.float32)),
}
# fmt: on


@pytest.mark.parametrize(("gain", "status"), [(1, "pass"), (1.02, "error")])
@pytest.mark.parametrize("name", ON_CPU)
def test_a_cpu_kernel_passes_and_a_small_fault_in_scale_is_found(name, gain, status):
    operator, arguments = ON_CPU[name]
    args = arguments()
    if name == "to 8 bits":  # So small a fault shows only if it comes before the rounding.
        call = call_of(operator, *args, result=operator(*args[:2], args[2] * gain, *args[3:]))
    else:
        call = call_of(operator, *args, gain=gain)
    assert judged(call)[0] == status


@pytest.mark.parametrize(("name", "gain"), [("by tensor", 1.006), ("to float32", 1.0001)])
def test_the_allowance_is_that_of_the_accumulator_and_the_output(name, gain):
    operator, arguments = ON_CPU[name]
    assert judged(call_of(operator, *arguments(), gain=gain))[0] == "error"


@pytest.mark.parametrize(("gain", "status"), [(1, "pass"), (1.02, "error")])
@pytest.mark.parametrize("name", ["by row", "int8"])
def test_a_result_may_be_written_to_out(name, gain, status):
    operator, arguments = ON_CPU[name]
    out = operator(*(args := arguments())).zero_()
    assert judged(call_of(operator.overloadpacket.out, *args, gain=gain, out=out))[0] == status


@pytest.mark.parametrize("name", ["by row", "to 8 bits", "int8", "int4 weights"])
def test_a_large_product_is_judged_in_blocks(name, monkeypatch):
    for module in grid, product:
        monkeypatch.setattr(module, "LARGE", 1 << 13)
    operator, arguments = ON_CPU[name]
    result = operator(*(args := arguments()))
    assert judged(call_of(operator, *args, result=result)) == ("pass", "")
    result[-1, -1] = result[0, 0]
    status, message = judged(call_of(operator, *args, result=result))
    place = [size - 1 for size in result.shape]
    assert status == "error" and "blocks checked" in message and f"at {place}" in message


@pytest.mark.parametrize("columns", [16, 64, 112])
def test_the_cpus_packing_is_judged(columns):
    weight = whole(columns, 64, low=0, high=16, dtype=torch.int32)
    operator = aten._convert_weight_to_int4pack_for_cpu.default
    assert judged(call_of(operator, weight, 1)) == ("pass", "")
    stored = operator(weight, 1)
    assert judged(call_of(operator, weight, 1, result=stored << 4 | stored >> 4))[0] == "error"


def packed_for(capability, weight):
    """Pack as int4mm_kernel.cpp does, for the vectors of another CPU."""
    size, data = {"AVX512": 64, "AVX2": 32, "DEFAULT": 32, "SVE128": 16}[capability], []
    for block in weight.split(size):
        is_halved = "AVX" in capability and len(block) == size
        low, high = block.chunk(2) if is_halved else (block[::2], block[1::2])
        data.append((high << 4 | low).T.flatten())
    return torch.cat(data).to(torch.uint8).view(len(weight), -1)


def int4_result(x, weight, groups):
    scale, zero = groups.float().repeat_interleave(32, 0).unbind(-1)
    return (x.float() @ ((weight.T - 8) * scale + zero)).to(x.dtype)


@pytest.mark.parametrize("packed", ["AVX512", "AVX2", "DEFAULT", "SVE128"])
@pytest.mark.parametrize("said", ["the same", "nothing", "another"])
def test_the_layout_is_that_of_the_jobs_cpu(packed, said):
    x, _, _, groups = int4_product()
    weight = whole(80, 128, low=0, high=16, dtype=torch.int32)
    args = x, packed_for(packed, weight), 32, groups
    call = call_of(
        aten._weight_int4pack_mm_for_cpu.default, *args, result=int4_result(x, weight, groups)
    )
    other = "AVX512" if packed == "AVX2" else "AVX2"
    flags = {"cpu_capability": {"the same": packed, "nothing": "", "another": other}[said]}
    assert judged(replace(call, precision=flags))[0] == ("error" if said == "another" else "pass")


def packed_for_gpu(pairs, inner, tile):
    """Pack lane by lane, as int4mm.cu does. A tile has 8 columns on NVIDIA, and 16 on AMD."""
    words = []
    for first in range(0, len(pairs), tile):
        for stretch in range(0, pairs.shape[1], 8 * inner):
            for lane in range(4 * tile):
                column = first + (lane // 4 if tile == 8 else lane % 16)
                start, step = (lane % 4, 4) if tile == 8 else (lane // 16 * 2, 1)
                for base in range(stretch + start, stretch + 8 * inner, 16):
                    data = pairs[column, [base, base + step, base + 8, base + 8 + step]].tolist()
                    halves = [byte >> 4 | (byte & 15) << 16 for byte in data]
                    words.append(sum(bits << 4 * at for at, bits in enumerate(halves)))
    return torch.tensor(words).int().view(len(pairs) // 8, -1, 32, inner // 2)


@pytest.mark.parametrize(("inner", "tile"), [(2, 8), (8, 8), (4, 16)])
def test_a_gpus_packing_and_product(inner, tile):
    x, _, _, groups = int4_product(32)
    weight = whole(32, 128, low=0, high=16, dtype=torch.uint8)
    pairs = weight[:, ::2] << 4 | weight[:, 1::2]
    stored, result = packed_for_gpu(pairs, inner, tile), int4_result(x, weight.int(), groups)
    for given, status in (stored, "pass"), (stored.flip(2), "error"):
        packing = aten._convert_weight_to_int4pack.default, pairs, inner
        multiplying = aten._weight_int4pack_mm.default, x, given, 32, groups
        assert judged(call_of(*packing, result=given, device="cuda:0"))[0] == status
        assert judged(call_of(*multiplying, result=result, device="cuda:0"))[0] == status


def test_a_layout_that_is_not_known_is_skipped():
    call = call_of(aten._weight_int4pack_mm_for_cpu.default, *int4_product(), device="mps:0")
    assert judged(call) == (
        "SKIP",
        "the reference knows the packed int4 weights only of a CPU or CUDA",
    )


def swizzled(scale):
    from torch.testing._internal.common_quantized import to_blocked

    return to_blocked(scale)


def in_blocks(x, scale, size):
    return x.double() * scale.double().repeat_interleave(size, 1)


def mxfp8():
    a, b, first, second = floats(160, 192), floats(48, 192), powers(160, 6), powers(48, 6)
    args = a, b.T, swizzled(first), swizzled(second), None, None, BF16
    return aten._scaled_mm.default, args, in_blocks(a, first, 32) @ in_blocks(b, second, 32).T


def mxfp8_on_rocm():
    a, b, first, second = floats(128, 256), floats(128, 256), powers(128, 8), powers(128, 8)
    args = a, b.T, first, second, None, None, BF16
    return aten._scaled_mm.default, args, in_blocks(a, first, 32) @ in_blocks(b, second, 32).T


def nvfp4():
    stored = [whole(rows, 32, low=0, high=256, dtype=torch.uint8) for rows in (32, 48)]
    blocks, wholes = [scales(len(x), 4, dtype=E4M3) for x in stored], scales(2)
    a, b = (x.view(torch.float4_e2m1fn_x2) for x in stored)
    lists = [
        ([swizzled(s), w], [BY_16, TENSOR], [1, 0]) for s, w in zip(blocks, wholes, strict=True)
    ]
    left, right = (
        in_blocks(codes.E2M1.decode(x), s, 16) for x, s in zip(stored, blocks, strict=True)
    )
    args = a, b.T, *lists[0], *lists[1], None, BF16
    return aten._scaled_mm_v2.default, args, left @ right.T * wholes.prod()


def deepseek():
    a, b, first, second = floats(32, 384), floats(256, 384), scales(32, 3), scales(2, 3)
    padded = torch.nn.functional.pad(second, (0, 1)).T
    args = a, b.T, [first], [BY_128], [], [padded], [SQUARES], [], None, BF16
    right = in_blocks(b, second.repeat_interleave(128, 0), 128)
    return aten._scaled_mm_v2.default, args, in_blocks(a, first, 128) @ right.T


def experts():
    a, b, first, second = floats(40, 64), floats(3, 48, 64).mT, scales(40), scales(3, 48)
    group = torch.tensor([0] * 16 + [2] * 24)
    result = (
        torch.einsum("mk,mkn->mn", a.float(), b.float()[group]) * first[:, None] * second[group]
    )
    result[32:] = torch.nan
    args = a, b, first, second, torch.tensor([16, 16, 32]).int(), None, None, BF16
    return aten._scaled_grouped_mm.default, args, result


def experts_weight_gradient():
    a, b, first, second = floats(32, 64), floats(48, 64).T, scales(2, 32), scales(2, 48)
    parts = torch.stack([a[:, :16].float() @ b[:16].float(), a[:, 16:].float() @ b[16:].float()])
    lists = [first.flatten()], [ROWS], [], [second.flatten()], [ROWS], []
    args = a, b, *lists, torch.tensor([16, 64]).int(), None, BF16
    return aten._scaled_grouped_mm_v2.default, args, parts * first[..., None] * second[:, None]


def mx_experts():
    a, b, first, second = floats(48, 64), floats(2, 32, 64), powers(48, 2), powers(2, 32, 2)
    parts = zip(in_blocks(a, first, 32).split([16, 32]), b, second, strict=True)
    result = torch.cat([x @ in_blocks(weight, scale, 32).T for x, weight, scale in parts])
    first, second = (torch.cat([*map(swizzled, s)]) for s in (first.split([16, 32]), second))
    args = a, b.mT, first.view(-1, 4), second.view(2, -1), torch.tensor([16, 48]).int()
    return aten._scaled_grouped_mm.default, (*args, None, None, BF16), result


@pytest.mark.parametrize(("gain", "status"), [(1, "pass"), (1.02, "error")])
@pytest.mark.parametrize(
    "make", [mxfp8, mxfp8_on_rocm, nvfp4, deepseek, experts, experts_weight_gradient, mx_experts]
)
def test_a_gpus_scaled_products(make, gain, status):
    operator, args, result = make()
    call = call_of(operator, *args, result=result.to(BF16), gain=gain, device="cuda:0")
    assert judged(call)[0] == status


def test_scales_in_an_unknown_order_are_not_judged():
    operator, args, result = nvfp4()
    args = *args[:4], [2, 0], *args[5:]
    assert judged(call_of(operator, *args, result=result.to(BF16), device="cuda:0"))[0] == "SKIP"


@pytest.mark.parametrize(("device", "status"), [("cuda:0", "pass"), ("cpu", "error")])
def test_only_a_gpu_may_keep_its_sum_in_14_bits(device, status):
    a, b, total = floats(32, 4096), floats(48, 4096).T, torch.zeros(32, 48)
    for left, right in zip(a.float().split(32, 1), b.float().split(32), strict=True):
        total = ((total + left @ right).view(torch.int32) & -(1 << 10)).view(torch.float32)
    args = a, b, torch.ones(()), torch.ones(()), None, None, torch.float32, True
    assert judged(call_of(aten._scaled_mm.default, *args, result=total, device=device))[0] == status


def test_pairs_of_4_bit_floats_are_copied_as_their_bytes():
    pairs = whole(8, 16, low=0, high=256, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    assert [row.status for row in rows_of(call_of(aten.clone.default, pairs))] == ["pass"]
    spoilt = pairs.view(torch.uint8).flip(0).view(pairs.dtype)
    assert judged(call_of(aten.clone.default, pairs, result=spoilt))[0] == "error"
