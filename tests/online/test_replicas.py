"""Replicas are compared wherever they are meant to be equal, and nowhere else."""

import os
import uuid

import pytest

from tests.support.processes import first_on_path, run

STEPS = 5
STACKS = os.environ.get("PROBE_TEST_STACKS")
OF_STACKS = ("zero_1", "zero_2", "megatron", "zero_3")
FLIPPED = (
    "ddp_that_accumulates", "ddp_in_a_new_world", "ddp_that_ignores", "sharded_optimizer",
    "hybrid_shards", "tensor_parallel", "by_hand", "by_hand_with_experts",
    "by_hand_with_a_late_gather", *OF_STACKS[:3],
)  # fmt: skip
# With the steps before whose updates something is compared and passes.
HEALTHY = {
    "zero_3": set(), "shards": set(), "hybrid_shards_of_two": {0, 1, 2, 4},
    "steps_without_sync": set(), "local_sgd": {0, 1}, "local_sgd_by_hand": {0, 1},
    "models_of_their_own": set(), "uneven_inputs": set(),
}  # fmt: skip
CASES = [name for name in (*FLIPPED, *HEALTHY) if STACKS or name not in OF_STACKS]


@pytest.fixture(scope="module")
def results(shared_server):
    name = uuid.uuid4().hex
    job = ["-m", "tests.online.replicated", shared_server.address, shared_server.tls, name]
    env = first_on_path(STACKS) if STACKS else {}
    process = run("python", *job, *CASES, env=env, timeout=900)
    assert process.returncode == 0 and "Traceback" not in process.stderr, process.stderr
    return shared_server.job(name)


def rows_of(results, case):
    """Return the rank, the step within the case, and the row of each comparison."""
    if case not in CASES:
        pytest.skip("PROBE_TEST_STACKS is not set; see scripts/setup-stacks")
    first = CASES.index(case) * STEPS
    return [
        (rank, int(row["Step"]) - first, row)
        for rank in range(4)
        for row in results.details(rank)
        if row["Operator"] == "replica.parameters" and 0 <= int(row["Step"]) - first < STEPS
    ]


@pytest.mark.parametrize("case", FLIPPED)
def test_one_bit_is_found_on_its_rank(results, case):
    rows = rows_of(results, case)
    ((rank, step, row),) = [each for each in rows if each[2]["Status"] != "pass"]
    assert (rank, step, row["Status"]) == (1, STEPS - 1, "error")
    assert row["Message"].startswith("norm.weight differs") and "rank 1 stands" in row["Message"]
    assert {step for _, step, _ in rows} == {0, 1, 2, 4}


@pytest.mark.parametrize("case", HEALTHY)
def test_what_may_differ_raises_no_alarm(results, case):
    judged = {(step, row["Status"]) for _, step, row in rows_of(results, case)}
    assert {each for each in judged if each[1] != "SKIP"} == {(s, "pass") for s in HEALTHY[case]}


@pytest.mark.parametrize(
    ("case", "words"), [("steps_without_sync", "did not all-reduce"), ("uneven_inputs", "join")]
)
def test_replicas_that_are_not_compared_get_a_skip_on_each_rank(results, case, words):
    skips = [rank for rank, _, row in rows_of(results, case) if words in row["Message"]]
    assert skips == [0, 1, 2, 3]


def test_the_finding_names_the_rank_and_accuses_no_device(results):
    (finding,) = results.summary["findings"]
    assert (finding["operator"], finding["ranks"]) == ("replica.parameters", [1])
    assert (finding["first_step"], results.summary["suspect_devices"]) == (STEPS - 1, [])
