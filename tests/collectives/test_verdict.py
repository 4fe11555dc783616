"""The agent's parts and the server's verdict, in one process."""

import dataclasses
import time
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from probe_agent.pytorch import devices, graph_captures
from probe_agent.pytorch.online.collectives.c10d import Caller
from probe_agent.pytorch.online.collectives.checksums import Reader
from probe_agent.pytorch.online.collectives.flights import Flight
from probe_agent.pytorch.online.collectives.launches import Turn
from probe_agent.pytorch.online.collectives.series import Series
from probe_agent.pytorch.online.collectives.transfers import Cut, Transfer
from probe_proto import codec
from probe_proto.call import Call
from probe_proto.collectives import Kind, Part, described_receivers, runs_of
from probe_server.verdict.collectives import judge_parts
from tests.collectives import simulated
from tests.collectives.simulated import all_reduced, in_a_ring, inputs_of, part_of, reduced


def statuses(parts, absent=""):
    return [row.status.value for row in judge_parts(parts, absent)]


def checksums(tensor, pieces=1):
    with (reader := Reader(torch.device("cpu"), None)).reading():
        return reader.checksums(tensor, pieces)()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("ranks", [2, 3, 12])
def test_no_honest_order_is_an_alarm(dtype, ranks):
    for data in simulated.DATA:
        inputs = inputs_of(data, ranks, 1500, dtype)
        divided = [x * torch.tensor(1 / ranks, dtype=dtype) for x in inputs]
        sums = [order(inputs) for order in simulated.ORDERS]
        means = [sums[0] / ranks, in_a_ring(divided)]
        for reduction, results in ("sum", sums), ("avg", means):
            others = reduced(inputs, results[0], reduction)[1:]
            for y in results:
                root = part_of(Kind.REDUCE, 0, ranks, Cut(inputs[0]), Cut(y), reduction)
                assert set(statuses([root, *others])) == {"pass"}, (data, reduction)


@pytest.mark.parametrize("ranks", [2, 3, 8, 32])
@pytest.mark.parametrize("data", ["normal", "positive", "much alike", "heavy tails", "tiny"])
def test_a_scale_of_two_percent_in_bfloat16_is_found(ranks, data):
    inputs = inputs_of(data, ranks, 1500, torch.bfloat16)
    assert statuses(reduced(inputs, in_a_ring(inputs) * 1.02))[0] == "error"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int32])
def test_one_wrong_element_of_many_is_found_and_a_part_stays_small(dtype):
    inputs = [(50 * x).to(dtype) for x in inputs_of("normal", 2, 1 << 20, torch.float32)]
    result = inputs[0] + inputs[1]
    result[777_777] += 300
    parts = all_reduced(inputs, [result, result])
    assert statuses(parts) == ["error"] * 2 and "near element 777," in judge_parts(parts)[0].message
    assert len(codec.encode(Call("c10d.allreduce_.default", part=parts[0]))[0]) < 40_000


@pytest.mark.parametrize(("ranks", "expected"), [(2, "error error"), (3, "pass error pass")])
def test_a_last_bit_on_one_rank_is_found_and_a_majority_names_the_rank(ranks, expected):
    inputs = inputs_of("normal", ranks, 100_000, torch.float32)
    results = [in_a_ring(inputs) for _ in inputs]
    results[1].view(torch.int32)[5] ^= 1
    assert statuses(all_reduced(inputs, results)) == expected.split()


def test_a_nan_is_a_fault_only_where_the_inputs_do_not_explain_it():
    inputs = inputs_of("normal", 2, 100, torch.float32)
    result = inputs[0] + inputs[1]
    poisoned = result.clone().index_fill_(0, torch.tensor(3), torch.nan)
    assert statuses(reduced(inputs, poisoned))[0] == "error"
    inputs[1][3] = torch.nan
    assert [statuses(reduced(inputs, y))[0] for y in (poisoned, result)] == ["pass", "error"]


def test_each_ranks_own_factor_counts():
    inputs = inputs_of("normal", 2, 1000, torch.float32)
    for other, status in (0.3, "pass"), (0.5, "error"):
        parts = reduced(inputs, 0.5 * inputs[0] + other * inputs[1], "premul_sum")
        parts[0].factor, parts[1].factor = 0.5, 0.3
        assert statuses(parts)[0] == status


@pytest.mark.parametrize(
    ("reduction", "reduce"), [("max", torch.amax), ("min", torch.amin), ("product", torch.prod)]
)
def test_a_rank_left_out_of_a_reduction_that_is_no_sum_is_named(reduction, reduce):
    inputs = inputs_of("normal", 3, 5000, torch.float32)
    right = judge_parts(reduced(inputs, reduce(torch.stack(inputs), 0), reduction))[0]
    assert right.status.value == "pass" and right.checked < 1 and "% of its" in right.message
    wrong = judge_parts(reduced(inputs, reduce(torch.stack(inputs[:2]), 0), reduction))[0]
    assert "rank 2 was left out" in wrong.message


def test_one_ranks_stale_input_is_named():
    *inputs, old = inputs_of("normal", 4, 5000, torch.float32)
    message = judge_parts(reduced(inputs, inputs[0] + old + inputs[2]))[0].message
    assert "stale data, took the place of those of rank 1" in message


def test_what_is_absent_unread_or_read_late_is_never_a_pass():
    inputs = inputs_of("normal", 2, 100, torch.float32)
    first, second = all_reduced(inputs, [inputs[0] + inputs[1], inputs[1]])
    assert [(r.status.value, r.message) for r in judge_parts([first], "dead")] == [("SKIP", "dead")]
    unread = dataclasses.replace(second, inputs=(), outputs=(), unread="it is sparse")
    assert statuses([first, unread]) == ["SKIP"] * 2
    assert statuses([first, dataclasses.replace(second, read_late=True)]) == ["pass", "SKIP"]
    assert statuses([dataclasses.replace(first, raced=True)], "dead") == ["error"]


@pytest.mark.parametrize("kind", [Kind.ALL_GATHER, Kind.ALL_TO_ALL, Kind.REDUCE_SCATTER])
def test_a_large_group_has_small_parts_and_still_names_the_rank(kind):
    size = 300
    victim, torch_seed = described_receivers(size, 0)[7], torch.manual_seed(0)
    x = torch.randint(100, (size, size), generator=torch_seed)
    parts = []
    for at in range(size):
        if kind is Kind.ALL_GATHER:
            sent, received = Cut(x[at, :1]), Cut(x[:, 0].clone(), size)
        elif kind is Kind.ALL_TO_ALL:
            sent, received = Cut(x[at], size), Cut(x[:, at].clone(), size)
        else:
            sent, received = Cut(x[at], size), Cut(x[:, at].sum(0, keepdim=True))
        received.tensor[-1] += at == victim
        reduction = "sum" if kind is Kind.REDUCE_SCATTER else ""
        parts.append(part_of(kind, at, size, sent, received, reduction))
    found = statuses(parts)
    assert [at for at, status in enumerate(found) if status == "error"] == [victim]
    checked = size if kind is Kind.ALL_GATHER else len(described_receivers(size, 0))
    assert found.count("pass") == checked - 1
    assert all(max(len(p.sent), len(p.received), len(p.inputs)) < 256 for p in parts)


@given(st.sampled_from(["sample", "sums", "norms", "dtype", "elements"]), st.binary(max_size=40))
def test_a_damaged_sketch_raises_nothing(field, data):
    inputs = inputs_of("normal", 2, 400, torch.float32)
    parts = reduced(inputs, inputs[0] + inputs[1])
    value = {"dtype": data.hex(), "elements": len(data)}.get(field, data)
    parts[1].inputs = (dataclasses.replace(parts[1].inputs[0], **{field: value}),)
    assert set(statuses(parts)) <= {"SKIP", "pass"}


@given(st.integers(1, 9000), st.sampled_from([torch.uint8, torch.bfloat16, torch.int64]), st.data())
def test_a_checksum_follows_the_logical_order_and_each_bit(elements, dtype, data):
    x = torch.randint(200, (3, elements), generator=torch.manual_seed(elements)).to(dtype)
    right = checksums(x, 3)
    assert right == checksums(x.T.contiguous().T, 3) == [checksums(row)[0] for row in x]
    raw = x[1].view(torch.uint8)
    raw[data.draw(st.integers(0, len(raw) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    assert [a == b for a, b in zip(right, checksums(x, 3), strict=True)] == [True, False, True]


@given(st.lists(st.integers(0, 40), max_size=30))
def test_runs_keep_the_ranks_and_their_order(ranks):
    assert [rank for run in runs_of(ranks) for rank in run] == ranks


def test_a_lower_rate_chooses_a_subset_and_reaches_each_place_in_a_cycle():
    def chosen(rate, job="job"):
        (series := Series("group", [0, 1], 0)).plan(job, rate, 0, 0)
        counts = {count for count in range(20_000) if series.is_chosen(count)}
        assert series.due == min(counts)
        return counts

    assert chosen(1 / 64) < chosen(1 / 4) and chosen(1 / 64) != chosen(1 / 64, "another")
    assert 300 < len(chosen(1 / 64)) < 325 and len({n % 48 for n in chosen(1 / 64)}) == 48


@pytest.mark.parametrize("seconds_per_check", [1e-5, 1e-3, 0.1])
def test_the_rate_keeps_the_checks_within_their_share(monkeypatch, seconds_per_check):
    monkeypatch.setattr(time, "monotonic", lambda: 0.0)
    series, share, calls, elapsed = Series("group", [0, 1], 0), 0.0025, 100_000, 300.0
    series.add(calls)
    series.checks, series.seconds = 10, 10 * seconds_per_check
    monkeypatch.setattr(time, "monotonic", lambda: elapsed)
    cost = series.affordable_rate(share) * calls * seconds_per_check
    assert share * elapsed / 4 <= cost <= share * elapsed


def test_a_root_does_not_pass_while_a_receiver_is_absent():
    root, receiver = (
        Part("0", 0, (range(3),), index, Kind.BROADCAST, **fields)
        for index, fields in enumerate([{"sent": (7,)}, {"received": (7,)}])
    )
    assert statuses([root, receiver], "rank 2 is away") == ["SKIP", "pass"]


def test_a_devices_work_is_not_queried_during_a_capture_or_if_it_was_recorded():
    def flight():
        transfer = Transfer(Kind.ALL_REDUCE, received=[[Cut(torch.ones(1, device="meta"))]])
        turn = Turn("c10d.allreduce_", None, None, 0, lambda: transfer)
        return Flight(turn, transfer, None, Caller.PYTHON, 0, work=Finished())

    class Finished:
        def is_completed(self):
            return True

    earlier = flight()
    with mock.patch.object(devices, "is_recording_graph", return_value=True):
        recorded = flight()
    with mock.patch.object(graph_captures, "under_way", return_value=True):
        assert not (earlier.has_finished() or earlier.may_be_raced)
    assert earlier.has_finished() and earlier.may_be_raced
    assert not (recorded.has_finished() or recorded.may_be_raced)
