"""Fused communication, from the agent's sketches to the verdict, with all ranks in one process.

The kernels here follow the expected results in op-plugin's own tests of these operators.
"""

from dataclasses import replace
from functools import reduce

import pytest
import torch

from probe_agent.online.gaps import Unreadable
from probe_agent.pytorch.online.collectives import fused
from probe_agent.pytorch.online.collectives.checksums import Reader, own_arithmetic
from probe_proto import codec
from probe_proto.call import Call
from probe_proto.collectives import Part
from probe_proto.fused_communication import KIND
from probe_server.verdict.collectives import judge_parts

ROWS, INNER, COLUMNS, EXPERTS = 96, 128, 150, 2
BF16, F16 = torch.bfloat16, torch.float16


def normal(rank, *shape):
    return torch.randn(shape)


def with_outliers(rank, *shape):
    return torch.randn(shape) * (torch.randn(shape[-2:][0], 1) + torch.randn(shape[-1])).exp() / 9


def with_equal_rows(rank, *shape):
    return torch.rand(shape[-1]).expand(shape).clone()


def constant(rank, *shape):
    return torch.full(shape, 0.37 + rank / 7)


def cancelling(rank, *shape):
    """All ranks have almost the same factors, except for the sign of the weight."""
    common = torch.rand(shape, generator=torch.Generator().manual_seed(1))
    return (common + torch.randn(shape) / 100) * (-1) ** (rank * (shape[-1] == COLUMNS))


def tiny(rank, *shape):
    return torch.randn(shape) * (1e-23 if shape[-1] == INNER else 1)


def product(given, dtype, x=None):
    x = given.get("input", given.get("x1")) if x is None else x
    weight = given["x2"]
    if "antiquant_scale" in given:
        offset, scale = (
            given[f"antiquant_{name}"].repeat_interleave(given["antiquant_group_size"], 0)
            for name in ("offset", "scale")
        )
        weight = (weight + offset) * scale
    values = x.float() @ weight.float() + given.get("bias", 0)
    for name in "x2_scale", "dequant_scale":
        values = values * given.get(name, 1)
    for name in {"x1_scale", "pertoken_scale"} & given.keys():
        values = values * given[name].view(*x.shape[:-1], 1)
    return values.to(dtype) + given.get("x3", 0)


def factors(make, ranks, dtype, name, *rows):
    return [
        {name: make(rank, *rows, INNER).to(dtype), "x2": make(rank, INNER, COLUMNS).to(dtype)}
        for rank in range(ranks)
    ]


def mm_all_reduce_base(make, ranks, dtype):
    calls = factors(make, ranks, dtype, "x1", 2, ROWS // 2)
    total = reduce(torch.add, [product(given, dtype) for given in calls])
    return calls, [[total.clone()] for _ in calls]


def mm_reduce_scatter_base(make, ranks, dtype):
    calls = factors(make, ranks, dtype, "input", ROWS)
    total = reduce(torch.add, [product(given, dtype) for given in calls])
    return calls, [[rows] for rows in total.chunk(ranks)]


def all_gather_base_mm(make, ranks, dtype):
    calls = factors(make, ranks, dtype, "input", ROWS)
    gathered = torch.cat([given["input"] for given in calls])
    return calls, [[product(given, dtype, gathered), gathered.clone()] for given in calls]


def routed(make, ranks, dtype):
    """Return the tokens by sender, receiver and expert, and each rank's counts and weights."""
    counts = torch.randint(0, 40, (ranks, ranks, EXPERTS)) * (
        torch.rand(ranks, ranks, EXPERTS) > 0.2
    )
    tokens = [
        [[make(sender, count, INNER).to(dtype) for count in row] for row in rows]
        for sender, rows in enumerate(counts.tolist())
    ]
    weights = [make(rank, EXPERTS, INNER, COLUMNS).to(dtype) for rank in range(ranks)]
    return tokens, counts, weights


def by_expert(tokens, rank):
    return [torch.cat([sender[rank][expert] for sender in tokens]) for expert in range(EXPERTS)]


def times(x, weight):
    return (x.float() @ weight.float()).to(x.dtype)


def alltoallv_gmm(make, ranks, dtype):
    tokens, counts, weights = routed(make, ranks, dtype)
    calls, results = [], []
    for rank, weight in enumerate(weights):
        shared, arrived = make(rank, 9, INNER).to(dtype), by_expert(tokens, rank)
        calls.append({
            "gmm_x": torch.cat([piece for row in tokens[rank] for piece in row]),
            "gmm_weight": weight, "mm_x": shared, "mm_weight": weight[0].T, "trans_mm_weight": True,
            "send_counts": counts[rank].flatten().tolist(),
            "recv_counts": counts[:, rank].flatten().tolist(),
        })  # fmt: skip
        y = torch.cat(list(map(times, arrived, weight)))
        results.append([y, times(shared, weight[0]), torch.cat(arrived)])
    return calls, results


def gmm_alltoallv(make, ranks, dtype):
    tokens, counts, weights = routed(make, ranks, dtype)
    calls, results = [], []
    for rank, weight in enumerate(weights):
        calls.append({
            "gmm_x": torch.cat(by_expert(tokens, rank)),
            "gmm_weight": weight.mT, "trans_gmm_weight": True,
            "send_counts": counts[:, rank].flatten().tolist(),
            "recv_counts": counts[rank].flatten().tolist(),
        })  # fmt: skip
        pairs = zip(tokens[rank], weights, strict=True)
        results.append([torch.cat([y for pair in pairs for y in map(times, *pair)]), None])
    return calls, results


OPERATORS = [
    mm_all_reduce_base, mm_reduce_scatter_base, all_gather_base_mm, alltoallv_gmm, gmm_alltoallv,
]  # fmt: skip
each_operator = pytest.mark.parametrize("operator", OPERATORS)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def parts_of(operator, calls, results):
    """Return each rank's part as the server reads it from the wire."""
    parts, size = [], len(calls)
    for index, (given, result) in enumerate(zip(calls, results, strict=True)):
        reader, name = Reader(torch.device("cpu"), None), f"npu_{operator.__name__}"
        with reader.reading():
            finish = fused.begin_blocks(reader, name, given, result, size, index)
        with own_arithmetic():
            dtype = str(result[0].dtype).removeprefix("torch.")
            part = Part("0", 0, (range(10, 10 + size),), index, KIND, dtype=dtype, blocks=finish())
        parts.append(codec.decode(codec.encode(Call(name, part=part))[0], b"").part)
    return parts


def verdicts(operator, calls, results):
    rows = judge_parts(parts_of(operator, calls, results))
    return [row.status.value for row in rows], " ".join(row.message for row in rows).strip()


@each_operator
@pytest.mark.parametrize(("ranks", "dtype"), [(2, F16), (4, BF16)])
@pytest.mark.parametrize(
    "make", [normal, with_outliers, with_equal_rows, constant, cancelling, tiny]
)
def test_an_honest_kernel_passes(operator, make, ranks, dtype):
    assert verdicts(operator, *operator(make, ranks, dtype)) == (["pass"] * ranks, "")


@pytest.mark.parametrize("rows", [248, 504, 744])
def test_large_terms_that_cancel_pass_however_the_signs_add_up(rows):
    calls = factors(cancelling, 4, F16, "input", rows)
    total = reduce(torch.add, [product(given, F16) for given in calls])
    rows = judge_parts(parts_of(mm_reduce_scatter_base, calls, [[y] for y in total.chunk(4)]))
    assert max(row.error_to_allowed for row in rows) < 0.4


@each_operator
@pytest.mark.parametrize(
    "spoil",
    [
        lambda y: y.mul_(1.03),
        lambda y: y.view(-1)[77:78].add_(4 * y.float().std()),
        lambda y: y.view(-1)[5:6].fill_(torch.nan),
        lambda y: y.copy_(y.roll(1, -2)),
        lambda y: y.add_(y.float().std() / 4),
        lambda y: y.copy_(y.to(torch.float8_e5m2)),
    ],
    ids=["scale", "one element", "NaN", "shifted rows", "offset", "low precision"],
)
def test_a_fault_in_any_output_is_found_on_its_rank(operator, spoil):
    calls, results = operator(normal, 4, BF16)
    for output in (output for output in results[2] if output is not None):
        right = output.clone()
        spoil(output)
        assert verdicts(operator, calls, results)[0] == ["pass", "pass", "error", "pass"]
        output.copy_(right)


@pytest.mark.parametrize(
    ("spoil", "diagnosis"),
    [
        (torch.sub, "a term of rank 12 was left out"),
        (torch.add, "a term of rank 12 was counted twice"),
        (lambda y, _: y / 4, "the result is 0.25 times the right one"),
    ],
)
def test_a_wrong_sum_is_explained(spoil, diagnosis):
    calls, results = mm_all_reduce_base(normal, 4, F16)
    results[0][0] = spoil(results[0][0], product(calls[2], F16))
    assert verdicts(mm_all_reduce_base, calls, results)[1].endswith(diagnosis)


def test_a_wrong_piece_names_its_sender():
    calls, results = all_gather_base_mm(normal, 4, F16)
    results[0] = [results[0][0].index_fill(0, torch.tensor(3 * ROWS), 0), torch.empty(0)]
    assert "in the rows from rank 13" in verdicts(all_gather_base_mm, calls, results)[1]


def whole_numbers(*shape):
    return torch.randint(-127, 128, shape, dtype=torch.int8)


def with_additions():
    return {
        "bias": torch.randn(COLUMNS).half() * 9,
        "x3": torch.randn(2, ROWS // 2, COLUMNS).half(),
    }


def quantised():
    return {
        "x1": whole_numbers(2, ROWS // 2, INNER), "x2": whole_numbers(INNER, COLUMNS),
        "bias": whole_numbers(COLUMNS).int() * 300,
        "pertoken_scale": torch.rand(ROWS) / 100, "dequant_scale": torch.rand(COLUMNS) / 100,
    }  # fmt: skip


def with_a_quantised_weight():
    offset, scale = torch.rand(2, INNER // 32, COLUMNS).half()
    return {
        "x2": whole_numbers(INNER, COLUMNS), "antiquant_group_size": 32,
        "antiquant_offset": offset * 9, "antiquant_scale": scale / 100,
    }  # fmt: skip


@pytest.mark.parametrize("options", [with_additions, quantised, with_a_quantised_weight])
@pytest.mark.parametrize(("gain", "status"), [(1, "pass"), (1.005, "error")])
def test_the_options_of_a_product(options, gain, status):
    calls = [given | options() for given in factors(normal, 2, F16, "x1", 2, ROWS // 2)]
    total = reduce(torch.add, [product(given, F16) for given in calls])
    assert verdicts(mm_all_reduce_base, calls, [[total], [total * gain]])[0] == ["pass", status]


@pytest.mark.parametrize(
    "option",
    [
        {"reduce_op": "max"},
        {"comm_quant_scale_1": torch.ones(1)},
        {"dequant_scale": torch.tensor([1])},
    ],
)
def test_an_option_that_is_not_covered_is_named(option):
    calls, results = mm_all_reduce_base(normal, 2, F16)
    with pytest.raises(Unreadable, match=next(iter(option))):
        parts_of(mm_all_reduce_base, [given | option for given in calls], results)


@pytest.mark.parametrize("factor", [torch.inf, 1e4])
def test_an_overflow_is_no_fault_and_no_pass(factor):
    calls = factors(normal, 2, F16, "x1", ROWS)
    calls[0]["x1"][3] *= factor
    total = reduce(torch.add, [product(given, F16) for given in calls])
    assert verdicts(mm_all_reduce_base, calls, [[total]] * 2)[0] == ["SKIP"] * 2
    total[-1] *= 2
    assert verdicts(mm_all_reduce_base, calls, [[total]] * 2)[0] == ["error"] * 2


def test_a_missing_or_damaged_part_is_no_pass():
    first, second = parts_of(mm_all_reduce_base, *mm_all_reduce_base(normal, 2, F16))
    assert [row.message for row in judge_parts([first], "rank 11 is late")] == ["rank 11 is late"]
    cut = replace(second, blocks=tuple(replace(b, norms=b.norms[1:]) for b in second.blocks))
    assert all(row.failed for row in judge_parts([first, cut]))
