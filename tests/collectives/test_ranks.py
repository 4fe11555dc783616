"""Three gloo ranks, with a real server."""

import inspect

import pytest

from tests.collectives import calls, counting, job, scenes

RANKS = 3


@pytest.fixture(scope="module")
def outcome(shared_server):
    return job.play(shared_server, RANKS, ["counting", "planted", "scenes", "training"])


def not_passing(rows):
    return sorted((row["Rank"], row["Status"]) for row in rows if row["Status"] != "pass")


@pytest.mark.parametrize("name", calls.COLLECTIVES)
def test_each_planted_fault_is_found_on_the_rank_that_has_it(outcome, name):
    collective = calls.COLLECTIVES[name]
    for dtype in job.DTYPES:
        healthy = outcome.rows[f"{name} {dtype} healthy"]
        assert len(healthy) >= 2 and not_passing(healthy) == []
        for fault in job.faults_of(collective):
            rows = outcome.rows[f"{name} {dtype} {fault}"]
            assert not_passing(rows) == [(job.VICTIM, "error")], (dtype, fault)
            (wrong,) = (row for row in rows if row["Status"] == "error")
            assert wrong["Operator"] == f"c10d.{collective.operator}.default"


@pytest.mark.parametrize(
    ("scene", "words"),
    [
        ("all_reduce bfloat16 scaled", "is 1.02"),
        ("all_reduce float32 left_out", "rank 0 was left out"),
        ("reduce_scatter bfloat16 counted_twice", "rank 0 was counted twice"),
        ("all_reduce float32 wrong_order", "wrong order"),
        ("all_reduce float32 stale", "stale"),
        ("reduce float32 low_precision", "a sum in bfloat16"),
        ("all_gather float32 wrong_order", "rank 2 is in the place of that of rank 0"),
        ("all_to_all_single float32 low_precision", "a cast to bfloat16"),
        ("broadcast bfloat16 stale", "stale"),
        ("send float32 scaled", "is 1.02"),
        ("strides_ignored", "strides"),
        ("damaged_by_a_hook", "communication hook"),
    ],
)
def test_a_fault_is_diagnosed(outcome, scene, words):
    (row,) = (row for row in outcome.rows[scene] if (row["Rank"], row["Status"]) == (1, "error"))
    assert words in row["Message"]


@pytest.mark.parametrize("scene", [*(s.__name__ for s in scenes.HEALTHY), *job.training_suite()])
def test_healthy_use_has_no_alarm_and_no_skipped_collective(outcome, scene):
    assert outcome.rows[scene] and not_passing(outcome.rows[scene]) == []
    assert {row["Status"] for row in outcome.kernels[scene]} <= {"pass", "SKIP"}
    assert scene not in outcome.changed


@pytest.mark.parametrize(
    ("scene", "kernel", "ranks"),
    [(scenes.written_in_flight, "div_", [0, 1, 2]), (scenes.read_in_flight, "sum", [0])],
)
def test_a_use_in_flight_is_the_collectives_error_with_its_line(outcome, scene, kernel, ranks):
    lines, first = inspect.getsourcelines(scene)
    source = f"scenes.py:{first + next(n for n, line in enumerate(lines) if kernel in line)}"
    rows = outcome.rows[scene.__name__]
    assert not_passing(rows) == [(rank, "error") for rank in ranks]
    assert rows[0]["Source"] == source and all(source in rows[rank]["Message"] for rank in ranks)
    innocent = [row for row in outcome.kernels[scene.__name__] if kernel in row["Operator"]]
    assert not_passing(innocent) == [(0, "SKIP")]


def test_a_compiled_graph_of_dtensors_is_judged_between_its_collectives(outcome):
    def graphs(scene):
        return [row for row in outcome.kernels[scene] if row["Operator"].startswith("compiled.")]

    healthy, wrong = graphs("compiled_tensor_parallel float32"), graphs("miscompiled")
    assert len({row["Operator"] for row in healthy}) == 2 and not_passing(healthy) == []
    assert (
        set(not_passing(wrong)) == {(1, "error")} and not_passing(outcome.rows["miscompiled"]) == []
    )


def test_a_hook_that_damages_one_ranks_sum_names_that_rank(outcome):
    assert not_passing(outcome.rows["damaged_by_a_hook"]) == [(1, "error")]


def test_what_cannot_be_read_is_skipped_with_its_reason(outcome):
    rows = outcome.rows["sparse"]
    assert not_passing(rows) == [(rank, "SKIP") for rank in range(RANKS)]
    assert all("sparse" in row["Message"] for row in rows)
    rows = outcome.rows["from_any_rank_at_once"]
    assert {row["Status"] for row in rows} == {"SKIP"}
    assert any("any rank" in row["Message"] for row in rows)


def test_ranks_that_began_at_different_times_are_not_joined_wrongly(outcome, shared_server):
    rows = job.rows_of(shared_server.job(f"{outcome.name}-late_start"), RANKS)
    sums = [row for row in rows if row["Operator"] == "c10d.allreduce_.default"]
    assert {row["Status"] for row in rows} == {"pass", "SKIP"}
    assert {row["Status"] for row in sums if row["Shape"].startswith("(1,")} == {"SKIP"}
    assert sum(row["Status"] == "pass" for row in sums) == 3 * RANKS


def test_ranks_with_different_rates_share_calls_and_find_a_late_fault(outcome, shared_server):
    results = shared_server.job(f"{outcome.name}-different_rates")
    rows = [row for row in job.rows_of(results, RANKS) if "c10d" in row["Operator"]]
    wrong = [row for row in rows if row["Status"] == "error"]
    assert {row["Rank"] for row in wrong} == {1}
    assert min(int(row["Step"]) for row in wrong) > counting.FIRST_FAULTY // counting.CALLS_PER_STEP
    for rank, rate in enumerate(counting.RATES):
        assert abs(sum(row["Rank"] == rank for row in rows) - rate * counting.CALLS) < 4
    assert {row["Rank"] for row in rows if row["Status"] == "SKIP"} == {2}
