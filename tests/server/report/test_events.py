"""Events and series from the watch's records alone."""

import json
import random
from dataclasses import replace
from itertools import permutations

import pytest
import torch

from probe_proto.call import Site
from probe_proto.errors import WireError
from probe_server.report import events, terminal
from probe_server.report.answer import Answer, Coverage
from probe_server.report.ledger import Ledger
from probe_server.report.summary import Summary
from probe_server.verdict.outcome import Row, Status
from tests.server.report.ranks import (
    FIRST,
    GRADIENT,
    INPUT,
    PLACES,
    REDUCED,
    SECOND,
    Job,
    anomaly,
    reading,
)

NAN, INF = torch.nan, torch.inf


def saved(summary):
    return json.loads(summary.to_json(), parse_constant=pytest.fail)


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_the_rank_where_it_began_is_named_whichever_comes_first(order):
    job = Job(ranks=3, restarts=True)
    for number in order:
        rank = job.ranks[number]
        rank.watch(anomaly(7, GRADIENT if number == 1 else REDUCED), readings=[reading(7, 1, NAN)])
        rank.watch(anomaly(8, FIRST), readings=[reading(step, NAN) for step in range(8, 100)])
    (event,) = job.finish().events
    assert (event.step, event.rank, event.host, event.last_step) == (7, 1, "host1", 99)
    assert (event.phase, event.module, event.cause) == ("backward", "second", "unknown")
    assert event.trail[event.trail_first].quantity == "input_gradient"
    assert "reached ranks 0,2" in event.message and "on rank 1 (host1)" in job.said[-1]


@pytest.mark.parametrize(("first", "cause"), [(REDUCED, "collective"), (SECOND, "unknown")])
def test_ranks_that_saw_it_alike_leave_the_rank_open(first, cause):
    job = Job(ranks=2)
    for rank in job.ranks:
        rank.watch(anomaly(3, first))
    (event,) = job.finish().events
    assert (event.rank, event.host, event.began_on, event.cause) == (None, None, [0, 1], cause)


@pytest.mark.parametrize(
    ("operator", "step", "rank"),
    [("c10d.allreduce_.default", 3, 1), ("c10d.allreduce_.default", 4, None),
     ("replica.parameters", 3, None)],
)  # fmt: skip
def test_a_collective_that_went_wrong_in_that_step_settles_the_rank(operator, step, rank):
    job = Job(ranks=2)
    for each in job.ranks:
        each.watch(anomaly(3, REDUCED))
    job.ledger.add_verdict(job.ranks[1].account, operator, Site(step), [Row(Status.ERROR)])
    job.ledger.histories[operator].across_ranks = True
    (event,) = job.finish().events
    assert (event.rank, event.cause, event.operator) == (rank, "collective", rank and operator)


@pytest.mark.parametrize("norm", [2.0, None])
def test_a_pass_with_no_loss_is_called_an_evaluation_only_in_a_job_that_trains(norm):
    job = Job(restarts=True)
    readings = [reading(step, gradient_norm=norm) for step in range(9)]
    job.ranks[0].watch(anomaly(2, SECOND, places=PLACES[:3]), anomaly(6, SECOND), readings=readings)
    said = ["as in an evaluation" in event.message for event in job.finish().events]
    assert said == [norm is not None, False]


@pytest.mark.parametrize(("before", "suspected"), [("", True), ("second", False)])
def test_the_loss_is_suspected_if_the_first_gradient_after_it_is_wrong(before, suspected):
    backward = [
        ("backward", before, "input_gradient"),
        ("backward", "Net", "intermediate_gradient"),
    ]
    (job := Job()).ranks[0].watch(anomaly(2, 5, places=PLACES[:4] + backward))
    assert ("the loss's own code" in job.finish().events[0].message) == suspected


def test_a_later_stage_of_a_pipeline_is_not_blamed_for_its_input():
    job = Job(ranks=3)
    job.ranks[0].watch(anomaly(3, SECOND, places=PLACES[:3]))
    job.ranks[1].watch(anomaly(3, INPUT, places=PLACES[:3]))
    job.ranks[2].watch(anomaly(3, INPUT))
    assert [(event.rank, event.module) for event in job.finish().events] == [(0, "second")]


def test_a_healthy_step_ends_an_event_and_a_spike_in_a_step_of_nans_is_none():
    job = Job()
    spikes = anomaly(2, FIRST, 1e3), anomaly(5, INPUT, 1e7)
    readings = [reading(step, NAN if step in (5, 9) else 1.0) for step in range(12)]
    job.ranks[0].watch(*spikes, anomaly(5, SECOND), anomaly(9, INPUT), readings=readings)
    assert [(e.kind, e.step, e.last_step, e.cause) for e in job.finish().events] == [
        ("spike", 2, 2, "unknown"),
        ("non_finite", 5, 5, "unknown"),
        ("non_finite", 9, 9, "input"),
    ]


def test_a_reading_that_is_not_finite_is_an_event_even_with_no_anomaly():
    job = Job(ranks=2)
    expected = reading(0, gradient_norm=INF, overflow_expected=True)
    job.ranks[0].watch(readings=[expected, reading(1), reading(2, NAN), reading(3, NAN)])
    assert [(e.step, e.last_step, e.rank, e.phase) for e in job.summary().events] == [
        (2, 3, 0, None)
    ]
    job.ranks[1].watch(anomaly(2, SECOND))
    assert [(event.rank, event.module) for event in job.summary().events] == [(1, "second")]


def test_endless_spikes_are_bounded_and_do_not_crowd_out_a_nan():
    job = Job()
    for step in range(0, 1000, 4):
        job.ranks[0].watch(anomaly(step, FIRST, 1e3), readings=[reading(step), reading(step + 1)])
        if step == 500:
            job.ranks[0].watch(anomaly(502, FIRST))
    summary = job.finish()
    assert [event.step for event in summary.events[24:27]] == [96, 502, 900]
    assert "from step 100 to step 896" in summary.watch.lines()[-1]
    assert len(summary.events) == 51 == len(job.store.load("event")) and len(job.said) == 11


@pytest.mark.parametrize("world", [1, 10_000])
def test_a_long_series_is_thinned_and_keeps_its_extremes(world):
    job, dice = Job(), random.Random(world)
    job.ranks[0].account.world_size = world
    odd = {7001: {"loss": 90.0}, 13: {"loss": -4.0}, 15_000: {"gradient_norm": 70.0}}
    odd |= {step: {"loss": NAN} for step in range(19_000, 20_000)}
    for start in range(0, 20_000, 50):
        steps = range(start, start + 50)
        job.ranks[0].watch(readings=[reading(s, dice.random()) | odd.get(s, {}) for s in steps])
    (read,) = saved(job.finish())["watch"]["ranks"].values()
    assert (100 if world == 1 else 5) < len(read["steps"]) <= (1000 if world == 1 else 12)
    assert {0, 13, 7001, 15_000, 19_000, 19_999} <= set(read["steps"]) and read["watched"] == 20_000
    assert read["steps"] == sorted(set(read["steps"])) and set(read["output"]) == {None}
    assert read["loss"][read["steps"].index(19_000)] == "nan"


def test_many_ranks_store_one_trail():
    job = Job(ranks=2000)
    for number, rank in reversed(list(enumerate(job.ranks))):
        rank.watch(anomaly(4, SECOND if number == 1234 else REDUCED), readings=[reading(4, NAN)])
    (event,) = job.finish().events
    assert (event.rank, event.ranks) == (1234, list(range(2000)))
    assert "--steps 3-4 --ranks 1234 " in event.command and len(job.said) == 2
    assert sum(str(value).count("input_gradient") for value in job.store.values.values()) == 1


def test_the_answer_leads_with_the_event_and_says_what_was_not_watched(tmp_path):
    job = Job()
    job.ranks[0].account.tally = {"steps": 10}
    readings = [reading(0), reading(1, -INF)]
    job.ranks[0].watch(anomaly(1, FIRST, INF), readings=readings, unwatched={"compiled\n": 5})
    summary = job.finish()
    lines = terminal.closing_summary(summary, tmp_path).strip().splitlines()
    assert lines[0].startswith("event: A NaN or infinity began at step 1 on rank 0 (host0), in the")
    assert lines[1].startswith("  capture that step: probe-agent --coverage all --steps 0-1 ")
    for text in ("2 of 10 steps were", "5 steps not watched: compiled\\n", "3 steps not watched"):
        assert any(text in line for line in lines)
    values = saved(summary)
    assert (values["events"][0]["value"], values["watch"]["ranks"]["0"]["loss"]) == (
        "inf",
        [1, "-inf"],
    )
    assert saved(Summary.from_json(values))["events"] == values["events"]


def test_a_nan_is_in_the_headline_and_on_the_terminal_whatever_spikes_came_first(tmp_path):
    job = Job(ranks=2)
    for step in range(0, 24, 4):
        job.ranks[0].watch(anomaly(step, FIRST, 1e6), readings=[reading(step), reading(step + 1)])
    job.ranks[0].watch(anomaly(30, FIRST))
    summary, clear = job.finish(), Answer({"pass": 1}, {}, [], Coverage(uncounted=""))
    summary = replace(summary, answer=clear)
    assert summary.answer.headline == "A NaN at step 30; no faulty operator found"
    assert summary.answer.status == 0
    assert "NaN or infinity began at step 30" in terminal.closing_summary(summary, tmp_path)
    assert replace(summary, events=[]).answer.headline == "No fault found"


def test_the_terminal_joins_the_steps_that_ranks_sampled(tmp_path):
    job = Job(ranks=2)
    for rank, step in (0, 8), (1, 8), (1, 9):
        job.ranks[rank].account.note_step(step)
    assert "steps sampled: 8-9\n" in terminal.closing_summary(job.finish(), tmp_path)


def test_a_summary_with_no_watch_has_the_keys():
    values = saved(Ledger().summary("dump"))
    assert (values["events"], values["suspect_devices"], values["watch"]["ranks"]) == ([], [], {})


@pytest.mark.parametrize("seed", range(20))
def test_servers_merge_to_what_one_would_have_said(seed):
    dice, whole, parts = random.Random(seed), Job(ranks=4), [Job(ranks=4) for _ in range(2)]
    for number in range(4):
        for step in sorted(dice.sample(range(0, 12, 2), 2)):
            wrong = anomaly(step, dice.choice([INPUT, SECOND, REDUCED]))
            for job in (whole, parts[number % 2]):
                job.ranks[number].watch(wrong, readings=[reading(step, NAN), reading(step + 1)])
    merged = events.merged(Summary.from_json(saved(job.finish())) for job in parts)
    expected = whole.finish()
    assert saved(replace(expected, **merged)) == saved(expected) and len(merged) == 2


@pytest.mark.parametrize(
    "wrong",
    [
        anomaly(1 << 63, FIRST),
        anomaly(1, FIRST) | {"first": len(PLACES)},
        anomaly(1, FIRST, places=PLACES * 600),
    ],
)
def test_an_absurd_record_is_refused(wrong):
    with pytest.raises(WireError):
        Job().ranks[0].watch(wrong)


@pytest.mark.parametrize("seed", range(20))
def test_any_record_that_is_taken_gives_a_summary_that_a_restart_does_not_change(seed):
    dice, jobs = random.Random(seed), [Job(ranks=2), Job(ranks=2, restarts=True)]
    numbers = [0.0, 1.0, -1e308, 5e-324, NAN, INF]
    for _ in range(30):
        places = [
            dice.choice([*PLACES, ("later", "", "input"), ("input", "\x1b" * 900, "parameter")])
            for _ in range(dice.randrange(1, 6))
        ]
        wrong = anomaly(dice.randrange(20), dice.randrange(len(places)), 1.0, places)
        wrong["kind"] = dice.choice(["spike", "non_finite", "of a later release"])
        for entry in wrong["trail"]:
            entry.update(value=dice.choice(numbers), usual=dice.choice([*numbers, None]))
        readings = [reading(dice.randrange(20), dice.choice(numbers)) for _ in range(3)]
        number = dice.randrange(2)
        for job in jobs:
            job.ranks[number].watch(wrong, readings=readings)
    plain, restarted = (saved(job.finish()) for job in jobs)
    assert plain == restarted and plain["events"]
    assert all(event["message"].isprintable() for event in plain["events"])
