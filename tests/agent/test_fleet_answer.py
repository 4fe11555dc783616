"""What the doctor makes of the records of a fleet's ranks."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from probe_agent.cli.doctor.fleet.answer import answer
from probe_agent.cli.doctor.fleet.records import RankRecord, Results

CASE = "mm/float32/256"
NPU = {"type": "npu", "chip": "Ascend910B1", "torch": "2.7.1"}


def device(digests, errors=(), far=0, reference=1.0, **kind):
    """`digests` has a letter for each run."""
    results = Results(beyond_rounding=far, measured=digests[0] * bool(errors), errors=list(errors))
    results.reference = [reference] * bool(errors)
    for digest in digests:
        results.count(digest, 1)
    return RankRecord(0, "node", 0, "npu:0", "", 0, {**NPU, **kind}, {CASE: results}, finished=True)


def judge(*devices):
    records = {rank: replace(each, rank=rank) for rank, each in enumerate(devices)}
    return answer(records, len(devices))


@pytest.mark.parametrize(
    ("devices", "status", "odd"),
    [
        ([device("aa"), device("aa")], 0, []),
        ([device("aa")], 0, []),
        ([device("aa"), device("bb"), device("aa")], 1, [1]),
        ([device("aab"), device("aa")], 1, [0]),
        # Two that disagree.
        ([device("aa"), device("bb")], 3, []),
        ([device("aa", [1, 1]), device("bb", [2, 1])], 3, []),
        ([device("aa", [9, 1]), device("bb", [1, 9])], 3, []),
        ([device("aa", [9, 1]), device("bb", [1, 1])], 1, [0]),
        ([device("aa", [0, 0]), device("bb", [1, 0])], 1, [1]),
        # A host whose float64 is wrong too.
        ([device("aa", [1]), device("bb", [0], reference=1e30)], 3, []),
        ([device("abc", [1]), device("def", [1], reference=1.03)], 3, []),
        # The reference overrules a majority.
        ([device("aa", [90]), device("aa"), device("bb", [1])], 1, [0, 1]),
        # A kernel that is not deterministic.
        ([device("abc"), device("def"), device("aa")], 0, []),
        ([device("abc", [0]), device("def", [1])], 0, []),
        ([device("abc"), device("def", far=1)], 1, [1]),
        ([device("abc", [1]), device("def", [50])], 1, [1]),
        ([device("aab")], 3, []),
        ([device("aab", far=1)], 1, [0]),
        # Only like devices are compared.
        ([device("aa"), device("aa"), device("bb", cann="9"), device("bb", cann="9")], 0, []),
        ([device("aa"), device("aa"), device("bb", chip="Ascend950")], 3, []),
        ([device("aa"), device("aa"), device("bb", type="cpu"), device("bb", type="cpu")], 3, []),
    ],
)
def test_who_is_odd(devices, status, odd):
    found = judge(*devices)
    assert (found.status, found.report["odd_ranks"]) == (status, odd)
    assert found.lines[-1].state == {0: "ok", 1: "FAULT", 3: "PROBLEM"}[status]


def test_one_rank_of_each_result_is_asked_for_its_errors():
    assert judge(device("aa"), device("aa")).to_measure == {}
    assert judge(device("aa"), device("aa"), device("bb")).to_measure == {"0": [CASE], "2": [CASE]}


def test_a_refusal_is_a_problem_only_if_a_peer_can_run_the_case():
    other = "bmm/bfloat16/256"
    refuses, runs = replace(device("aa"), refused={other: "no kernel"}), device("aa")
    runs.results[other] = runs.results[CASE]
    assert judge(refuses, refuses).status == 0
    assert judge(refuses, runs).status == 3


def test_nothing_that_ran_is_no_all_clear():
    failed = RankRecord(0, "node", 0, problem="cannot begin: no NPU on node", finished=True)
    found = answer({0: failed}, 5)
    assert found.status == 2 and found.lines[-2].text == "nothing was heard of ranks 1-4"
    assert found.report["ranks"][0]["problem"] == "cannot begin: no NPU on <name>"


@given(st.lists(st.text("abcdefghijkl", min_size=2, max_size=14), min_size=1, max_size=5))
def test_any_difference_is_mentioned_and_records_survive_the_store(runs):
    records = [device(digests) for digests in runs]
    assert [RankRecord.from_json(record.to_json()) for record in records] == records
    found = judge(*records)
    assert bool(found.status or found.report["not_deterministic"]) == (len(set("".join(runs))) > 1)
    assert [entry["runs"] for entry in found.report["ranks"]] == list(map(len, runs))


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"results": 1}', '{"results": {}, "new": 1}'])
def test_a_record_that_cannot_be_read_is_none(text):
    assert RankRecord.from_json(text) is None


@pytest.mark.parametrize(("other", "how"), [("npu:0", "repeats only"), ("npu:1", "and repeats")])
def test_ranks_on_one_device_have_not_compared_devices(other, how):
    found = judge(*(replace(device("aa"), physical_device=name) for name in ("npu:0", other)))
    assert found.lines[-1].text.endswith(how)
