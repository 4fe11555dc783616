"""Small calls stand in for large ones: the size from which a call is cut is lowered."""

import re
import runpy
import sys
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from probe_proto.call import Site
from probe_proto.torch_values import read_elements, to_torch
from probe_server.diagnosis import Destination
from probe_server.diagnosis.diagnose import judge_and_diagnose
from probe_server.replay import templates
from probe_server.replay.tiling import grid as tiling
from probe_server.report.ledger import Ledger
from probe_server.report.rank_starts import Start
from probe_server.verdict.outcome import Method
from tests.server.diagnosis.test_diagnosis import Device, edited
from tests.server.replay import calls
from tests.server.replay.test_npu_attention import CASES, Case
from tests.support import planted_faults
from tests.support.recorder import record, rows_of

aten = torch.ops.aten
MM = aten.mm.default


@pytest.fixture
def cut_from(monkeypatch):
    torch.manual_seed(0)
    return lambda elements: monkeypatch.setattr(tiling, "LARGE", elements)


def grids_of(call):
    return tiling.grids_of(next(templates.replays(call)))


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def attend(mask=None, **options):
    query, key, value = leaf(2, 4, 13, 8), leaf(2, 2, 11, 8), leaf(2, 2, 11, 8)
    out = functional.scaled_dot_product_attention(
        query, key, value, mask, enable_gqa=True, **options
    )
    out[:, :, 2:].sin().sum().backward()


def left_padding():
    mask = torch.full((2, 1, 13, 11), torch.finfo(torch.float32).min).triu(1)
    mask[0, :, :, :2] = mask[0, 0, 0, 1]
    return mask


def update(**options):
    weights = [leaf(50, 41), leaf(3)]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    torch.optim.AdamW(weights, **options).step()


WORK = {
    "addmm mm": lambda: functional.linear(leaf(37, 16), leaf(45, 16), leaf(45)).sum().backward(),
    "baddbmm": lambda: torch.baddbmm(torch.randn(1, 9, 1), leaf(5, 9, 7), leaf(5, 7, 31), alpha=2),
    "_log_softmax _log_softmax_backward_data nll_loss_backward": lambda: functional.cross_entropy(
        leaf(45, 50), torch.randint(50, (45,)), torch.rand(50), ignore_index=3
    ).backward(),
    "_softmax mul _to_copy": lambda: (leaf(9, 1, 30) * leaf(8, 1)).softmax(1).bfloat16(),
    "embedding_dense_backward": lambda: (
        functional.embedding(torch.randint(40, (3, 9)), leaf(40, 50)).sin().sum().backward()
    ),
    "attention_for_cpu attention_for_cpu_backward": lambda: attend(is_causal=True),
    "attention_for_cpu_backward": lambda: attend(left_padding()),
    "_fused_adamw_": lambda: update(fused=True),
    "_foreach_lerp_ _foreach_addcdiv_": lambda: update(foreach=True),
}


def assert_cut_changes_nothing(call, cut_from, elements):
    cut_from(1 << 25)
    whole = rows_of(call)
    cut_from(elements)
    assert sum(map(len, grids_of(call))) > 2
    for ours, theirs in zip(rows_of(call), whole, strict=True):
        assert (ours.status, ours.message, ours.checked) == ("pass", "", 1)
        assert (ours.shape, ours.device_dtype) == (theirs.shape, theirs.device_dtype)
        assert ours.metrics == pytest.approx(theirs.metrics, rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("names", WORK)
def test_blocks_give_the_verdict_and_the_figures_of_the_whole(names, cut_from):
    made = record(WORK[names])
    for name in names.split():
        call = next(call for call in made if call.operator.split(".")[1].endswith(name))
        assert_cut_changes_nothing(call, cut_from, 2000)


def test_an_out_that_is_resized_does_not_keep_a_call_whole(cut_from):
    x = torch.randn(40, 50)
    call = record(lambda: torch.add(x, x[0], out=torch.empty(0)))[-1]
    assert_cut_changes_nothing(call, cut_from, 2000)


def test_one_answer_for_all_elements_is_not_asked_of_each_block(cut_from):
    x = torch.randn(40, 50)
    other = x.index_fill(0, torch.tensor([3]), 0)
    cut_from(2000)
    assert [row.status for row in rows_of(*record(lambda: torch.equal(x, other)))] == ["pass"]


def test_an_expert_without_tokens_has_its_gradient_checked(cut_from):
    x, w, dy = torch.randn(0, 60), torch.randn(60, 50), torch.randn(0, 50)
    call = calls.make_call("matmul_backward", lambda *_: (x, w * 0), dy, x, w, [True, True])
    assert_cut_changes_nothing(call, cut_from, 2000)


def test_an_output_that_every_block_has_whole_counts_once(cut_from):
    weight = leaf(50, 41)
    weight.grad = torch.randn_like(weight)
    call = record(torch.optim.Adagrad([weight], fused=True).step)[-1]
    cut_from(2000)
    first, *_, step = rows_of(call, call_seconds=0)
    assert first.checked < 1 and (step.shape, step.checked, step.message) == ("()", 1, "")


@pytest.mark.parametrize("causal", [False, True])
def test_attention_in_blocks_has_a_second_device_unless_it_is_causal(causal, cut_from):
    call = next(c for c in record(lambda: attend(is_causal=causal)) if "attention" in c.operator)
    cut_from(5000)
    row = rows_of(call, three_way=True)[0]
    assert grids_of(call) and row.status == "pass"
    assert (row.three_way.status == "SKIP") == ("block of this" in row.three_way.message) == causal


def test_outputs_that_a_failure_keeps_from_being_checked_are_told_of(cut_from):
    def work():
        query, key, value = leaf(2, 2, 13, 8), leaf(2, 2, 11, 8), leaf(2, 2, 11, 8)
        functional.scaled_dot_product_attention(query, key, value, left_padding()).sum().backward()

    def wrong(operator, args, kwargs):
        result = operator(*args, **kwargs)
        return (result[0] + 1, *result[1:]) if "backward" in str(operator) else result

    call = next(call for call in record(work, wrong) if "cpu_backward" in call.operator)
    cut_from(2000)
    query, others = rows_of(call)
    assert query.status == "error" and "before a block that could not be" in query.message
    assert others.status == "SKIP" and "every key is masked" in others.message


@pytest.mark.parametrize("direction", [Case.forward, Case.backward])
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_each_block_of_fusion_attention_has_its_part_of_the_reference(case, direction, cut_from):
    call = direction(case, torch.float64)
    whole = calls.replay_of(call)
    due = whole.comparable(whole.evaluate(whole.arguments))
    left = {i: x.numel() for i, x in enumerate(due) if x is not None}
    cut_from(1000)
    for grid in grids_of(call):
        for place in grid.order(0):
            block = grid.block(place).replay.prepared()
            actual = [output.actual for output in block.outputs]
            sides = (block.comparable(x) for x in (actual, block.evaluate(block.arguments)))
            for index, (theirs, ours) in enumerate(zip(*sides, strict=True)):
                if theirs is not None and ours is not None:
                    torch.testing.assert_close(ours, theirs, rtol=1e-9, atol=1e-11)
                    left[index] -= ours.numel()
    assert not any(left.values())


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_an_npus_loss_and_products_are_cut(reduction, cut_from):
    logits, target, weight = torch.randn(45, 50), torch.randint(50, (45,)), torch.rand(50)
    options = {"weight": weight, "reduction": reduction, "ignore_index": int(target[0])}
    grad = torch.randn(45 if reduction == "none" else 1)

    def loss(logits):
        return functional.cross_entropy(logits, target, **options).reshape(-1)

    results = loss(logits), logits.log_softmax(-1), torch.empty(0), torch.empty(0)
    x, w, dy = torch.randn(3, 11, 20), torch.randn(20, 30), torch.randn(3, 11, 30)
    for name, result, args, kwargs in (
        ("npu_cross_entropy_loss", results, (logits, target), options),
        (
            "npu_cross_entropy_loss_backward",
            calls.gradients(loss, grad, logits),
            (grad, results[1], target),
            options,
        ),
        ("matmul_backward", calls.gradients(torch.matmul, dy, x, w), (dy, x, w, [True, True]), {}),
    ):
        call = calls.make_call(name, lambda *_, result=result, **__: result, *args, **kwargs)
        assert_cut_changes_nothing(call, cut_from, 2000)


def test_a_fault_in_rearranged_statistics_is_named_where_it_is_stored(cut_from):
    def spoil(total):
        total[4, 1, 3] *= 2
        return total

    call = CASES["TND"].forward(torch.float32, (2, spoil))
    cut_from(1000)
    assert grids_of(call)
    assert "1 of 320 elements are off; worst at [4, 1, 3]" in rows_of(call)[2].message


def product(edit=lambda result: None):
    left, right = torch.randn(64, 16), torch.randn(16, 96)
    return record(lambda: left @ right, lambda op, args, _: edited(op, edit)(*args))[0]


@pytest.mark.parametrize("kind", planted_faults.FAULTS)
def test_each_kind_of_fault_is_found_in_blocks(kind, cut_from):
    x, found = torch.randn(300, 200), 0
    wide = torch.randn(160, 400).bfloat16()

    def work():
        x.T @ x.sin()
        x.clone().add_(x, alpha=3)
        (wide * wide) @ wide.T

    cut_from(130_000)
    for call in record(work):
        if grids_of(call) and (
            faulty := planted_faults.FAULTS[kind](call, planted_faults.main_output(call))
        ):
            found += 1
            assert "error" in [row.status for row in rows_of(faulty)], call.operator
    assert found


def test_an_overwritten_input_is_found_in_blocks(cut_from):
    def clobbering(operator, args, kwargs):
        result = operator(*args, **kwargs)
        args[0][41, 7] = 5
        return result

    (call,) = record(torch.randn(30, 64).T.neg, clobbering)
    whole = rows_of(call)[1].message
    cut_from(2000)
    output, changed = rows_of(call)
    assert output.status == "pass" and "[41, 7]" in whole
    assert changed.message.startswith(f"{whole}; in 1 of the")


@pytest.mark.parametrize("shape", [(63, 96), (64, 97), (6144,), (1, 96), (64, 96, 1)])
def test_a_wrong_shape_is_stated_for_the_whole_output(shape, cut_from):
    cut_from(2000)
    call = planted_faults._with_output(product(), torch.zeros(shape))
    assert [row.message for row in rows_of(call)] == [f"wrong shape: {shape}, expected (64, 96)"]


FLAWS = {
    "a single element is wrong": (lambda out: out[41, 70].add_(3), "1 of 6,144.*at \\[41, 70\\]"),
    "only the last column": (lambda out: out[:, -1].zero_(), "64 of 6,144.*at \\[\\d+, 95\\]"),
    "1% too large throughout": (lambda out: out.mul_(1.01), "throughout: 6,1.. of 6,144"),
}


@pytest.mark.parametrize("diagnosis", FLAWS)
def test_the_inquiry_speaks_of_the_whole_output(diagnosis, cut_from, tmp_path, monkeypatch):
    edit, message = FLAWS[diagnosis]
    call, destination = product(edit), Destination(str(tmp_path), "now")
    whole = judge_and_diagnose(call, Method(), replace(destination, stamp="whole"))[0]
    cut_from(2000)
    (row,) = judge_and_diagnose(call, Method(), destination)
    assert re.search(message, row.message)
    assert (row.insight["diagnosis"], row.insight["map"]) == (diagnosis, whole.insight["map"])
    monkeypatch.setattr(sys, "argv", ["reproduce.py"])
    for kernel, status in (MM, 0), (edited(MM, edit), 1):
        with Device(MM, kernel), pytest.raises(SystemExit) as ended:
            runpy.run_path(str(tmp_path / row.insight["reproducer"]), run_name="__main__")
        assert ended.value.code == status


def test_what_the_time_budget_leaves_out_is_told(cut_from, tmp_path):
    cut_from(2000)
    (row,) = rows_of(product(), call_seconds=0)
    assert (row.status, row.checked) == ("pass", 2 / len(grids_of(product())[0]))
    assert re.fullmatch(r"only [\d.]+% of it was checked, in the time budget of 0 s", row.message)
    ledger = Ledger()
    ledger.add(Start(0, "torch"), "aten.mm.default", Site(), [row])
    ledger.add(Start(0, "torch"), "aten.mm.default", Site(), rows_of(product()))
    assert ledger.summary("job").partly_checked == {"aten.mm.default": 1}
    for edge in (0, slice(None)), (-1, slice(None)), (slice(None), 0), (slice(None), -1):
        call = product(lambda out, edge=edge: out[edge].zero_())
        (row,) = judge_and_diagnose(call, Method(call_seconds=0), Destination(str(tmp_path), "now"))
        assert row.status == "error" and "of it was checked" in row.message
        assert "map" not in row.insight


def test_blocks_are_spread_over_the_output_and_differ_between_steps(cut_from):
    cut_from(600)
    (grid,) = grids_of(product())
    first, second = list(grid.order(0)), list(grid.order(1))
    assert len(set(first)) == len(first) == len(grid) and set(first) == set(second)
    quarter = len(grid) // 4
    assert first[:quarter] != second[:quarter]
    for axis in 0, 1:
        assert {place[axis] for place in first[:quarter]} == {place[axis] for place in first}


@pytest.mark.parametrize(("gain", "status"), [(1 + 2e-5, "pass"), (1.01, "error")])
def test_a_long_norm_is_allowed_the_error_of_its_sum(gain, status):
    values = torch.randn(1100, 1000, generator=torch.Generator().manual_seed(0))
    result = (values.double().norm() * gain).float()
    (call,) = record(lambda: torch._foreach_norm([values]), lambda *_: [result])
    assert [row.status for row in rows_of(call)] == [status]


def test_a_large_tensor_is_borrowed_only_if_it_is_aligned():
    values = torch.arange(1 << 22, dtype=torch.float32)
    memory = memoryview(bytearray(b"\0" + read_elements(values)))
    for data, shared in (memoryview(bytearray(memory[1:])), True), (memory[1:], False):
        tensor = to_torch(replace(planted_faults._packed(values), data=data), borrow=True)
        assert torch.equal(tensor, values)
        data[3] = 0x40
        assert (tensor[0] == 2) == shared
