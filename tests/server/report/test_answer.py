"""The terminal, the page, summary.json and the exit status give one answer, and a true one."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from probe_proto import indices
from probe_proto.call import Site
from probe_proto.errors import UsageError
from probe_server.replay.skip_reasons import failed
from probe_server.report import folder
from probe_server.report.answer import is_accepted, parse_accepted
from probe_server.report.ledger import Ledger
from probe_server.report.page import Page
from probe_server.report.rank_starts import Start
from probe_server.report.summary import Summary
from probe_server.report.terminal import closing_summary
from probe_server.verdict.outcome import Row, Status
from tests.server.page.results import MM, Report, details, row, save, summary, written

PASS, WARNING, ERROR = (Row(Status(word), word) for word in ("pass", "warning", "error"))
NO_REFERENCE, CRASH = Row(Status.SKIP, "it has no reference"), Row(Status.SKIP, failed("a crash"))
SAMPLING = {"coverage": "sample", "budget": 1.0}
WHOLE, PART = "No fault found", "No fault in what was checked"
INCOMPLETE = "The check is incomplete"


def rebuilt(folder):
    saved = Summary.load(folder)
    return Page(folder, saved.stamp).rebuild(saved)[0]


def rank(number=0, steps=(0, 1), of=2, rows=(PASS,), tally=(), **fields):
    """A start that has `rows` in each of `steps`, and runs `of` steps in all."""
    fields = {"coverage": "all", "finished": True, "ended": True, "world_size": 1, **fields}
    tally = {"steps": of, "taken": len(steps) * len(rows), **dict(tally)}
    return Start(number, "torch", tally=tally, **fields), [(s, r) for s in steps for r in rows]


def job(*ranks, expected=(), accept=()):
    ledger = Ledger(accepted=parse_accepted(accept))
    ledger.expected_ranks = frozenset(expected)
    for name, (start, calls) in enumerate(ranks):
        ledger.starts[str(name)] = start
        for step, verdict in calls:
            verdict = Row(**{**vars(verdict), "insight": {"case": ["float32", "[2]", "strided"]}})
            ledger.add(start, MM, Site(step, module=f"on{start.rank}"), [verdict])
    return ledger


def told(ledger, path):
    """Return summary.json, and what the terminal and the page say, once all are seen to agree."""
    live = ledger.summary("job")
    values = json.loads(live.to_json())
    assert Summary.from_json(values).to_json() == live.to_json()
    answer, page = values["answer"], written(path, values)
    terminal = closing_summary(live, Path("results"))
    assert (answer["status"], answer["gaps"]) == (ledger.answer.status, values["gaps"])
    assert page.answer == {0: "clean", 1: "fault", 3: "incomplete"}[answer["status"]]
    assert f"<h1>{answer['headline']}</h1>" in page.html
    assert terminal.split("\n")[1].lower() == f"job job: {answer['headline'].lower()}"
    return values, (terminal, page.text)


ANSWERS = {
    "all of it": (job(rank()), 0, WHOLE, 1.0, "2 of 2 calls were checked (100%)."),
    "all of two ranks": (
        job(rank(world_size=2), rank(1, world_size=2)), 0, WHOLE, 1.0, "4 of 4 calls"),
    "no word of other ranks": (job(rank(world_size=0), expected=[0]), 0, WHOLE, 1.0, "(100%)"),
    "a start that was another rank": (
        job(rank(steps=(), of=0, withdrawn=True, chosen_ranks="0-7"), rank()), 0, WHOLE, 1.0, "2"),
    "no reference": (
        job(rank(rows=(PASS, NO_REFERENCE))), 0, PART, 0.5,
        f"2 calls of {MM}, skipped: it has no reference"),
    "sampled calls": (
        job(rank(tally={"repeat": 6}, **SAMPLING)), 0, PART, 0.25, "2 of 8 calls were checked"),
    "sampled steps": (
        job(rank(steps=(0, 1, 64), of=900, **SAMPLING)), 0, PART, 0.003333,
        "3 calls were checked, in 3 of 900 steps (0.33% of the steps). Their share of the job"),
    "parts of a step": (
        job(rank(tally={"partial_steps": 1}, **SAMPLING)), 0, PART, None, "parts of the steps"),
    "the first steps": (
        job(rank(chosen_steps="0-1", tally={"ended_early": 1})), 0, PART, None,
        "every step from 2 on: not in --steps"),
    "the last steps": (
        job(rank(steps=(8, 9), of=10, chosen_steps="8-20")), 0, PART, 0.2,
        "steps 0-7: not in --steps"),
    "one rank of two": (
        job(rank(world_size=2, chosen_ranks="0")), 0, PART, 0.5, "rank 1: not in --ranks"),
    "one listed rank of two": (
        job(rank(world_size=2), expected=[0]), 0, PART, 0.5, "on 1 of 2 ranks"),
    "one rank of how many": (
        job(rank(world_size=0, chosen_ranks="0")), 0, PART, None, "any other rank"),
    "an agent of the first release": (
        job(rank(coverage="", world_size=0)), 0, PART, None, "did not say"),
    "a rank of the world is missing": (
        job(rank(world_size=2)), 3, INCOMPLETE, 0.5, "rank 1 never connected"),
    "chosen ranks are missing": (
        job(rank(world_size=0, chosen_ranks="0,2-99999999999")), 3, INCOMPLETE, None,
        "ranks 2-99999999999 never connected"),
    "a listed rank is missing": (
        job(rank(world_size=0), expected=[0, 1]), 3, INCOMPLETE, 0.5, "rank 1 never connected"),
    "a rank had no call": (
        job(rank(world_size=2), rank(1, steps=(), world_size=2)), 3, INCOMPLETE, 0.5,
        "rank 1: no call was checked"),
    "lost calls": (job(rank(tally={"taken": 3})), 3, INCOMPLETE, 0.6667, "1 call was lost"),
    "out of sight": (job(rank(unseen=["a thread"])), 3, INCOMPLETE, None, "rank 0: a thread"),
    "our failure": (job(rank(rows=(PASS, CRASH))), 3, INCOMPLETE, 0.5, "2 calls could not be"),
    "running": (job(rank(finished=False)), 3, "The check is still running", 1.0, "not finished"),
    "a fault and a gap": (
        job(rank(rows=(ERROR,), problem="a signal")), 1, "1 faulty operator", None, "a signal"),
    "an accepted fault": (
        job(rank(rows=(ERROR,)), accept=["aten.mm"]), 0, f"{WHOLE}, other than 1 accepted", 1.0,
        f"{MM}, wrong in 2 calls"),
    "an accepted fault and a gap": (
        job(rank(rows=(ERROR, CRASH)), accept=["mm"]), 3, INCOMPLETE, 0.5, "wrong in 2 calls"),
    "another fault is accepted": (
        job(rank(rows=(ERROR,)), accept=["aten.m"]), 1, "1 faulty operator", 1.0,
        "--accept aten.m matched no faulty operator"),
}  # fmt: skip


@pytest.mark.parametrize("name", ANSWERS)
def test_every_outlet_gives_the_answer(tmp_path, name):
    ledger, status, headline, share, words = ANSWERS[name]
    values, texts = told(ledger, tmp_path)
    assert (values["answer"]["status"], values["answer"]["headline"]) == (status, headline)
    assert values["coverage"]["share"] == share
    for text in texts:
        assert words in text
        assert ("100%" in text) == (share == 1 and name != "running")


def test_the_budget_is_named_with_the_way_to_check_more(tmp_path):
    values, texts = told(ANSWERS["sampled steps"][0], tmp_path)
    assert values["answer"]["left_out"]["steps"] == [[2, 63], [65, 899]]
    for words in ("steps 2-63,65-899", "budget of 1%", "larger --budget, or --coverage all"):
        assert all(words in text for text in texts)
    (checked,) = Report(tmp_path).attributes(**{"class": "pass"})
    assert float(checked["width"].rstrip("%")) < 1


def test_a_job_of_unknown_size_has_no_bar(tmp_path):
    values, _ = told(ANSWERS["the first steps"][0], tmp_path)
    assert values["answer"]["left_out"]["steps"] == [[2, None]]
    assert not Report(tmp_path).attributes(**{"class": "bar"})


def test_steps_that_were_sampled_but_not_listed_are_not_called_left_out():
    ledger = job(rank(steps=range(0, 1000, 2), of=1000, **SAMPLING))
    left_out = ledger.answer.left_out
    assert all(first == last and first % 2 for first, last in left_out.steps)
    assert "more in between" in left_out.reasons[0]


def test_what_the_servers_lists_leave_out_is_named():
    ledger = job(rank(tally={"taken": 3}))
    ledger.add_filtered(ledger.starts["0"], "aten.exp.default")
    assert (ledger.answer.status, ledger.answer.left_out.operators) == (0, ["aten.exp.default"])


@pytest.mark.parametrize(
    ("own", "other", "gaps"),
    [
        ({}, {}, []),
        ({}, {"finished": False, "ended": False}, []),
        ({"tally": {"taken": 4}}, {}, ["2 calls were lost"]),
        ({}, {"tally": {"taken": 4}}, ["rank 1: 2 calls were lost"]),
        ({}, {"finished": False, "unseen": ["a thread"]}, ["rank 1: a thread"]),
    ],
)
def test_a_start_is_told_of_the_gaps_that_are_certain(own, other, gaps):
    ledger = job(rank(**own), rank(1, **other))
    if ledger.starts["1"].ended:
        ledger.gaps_for(ledger.starts["1"])
    assert ledger.gaps_for(ledger.starts["0"]) == gaps


@pytest.mark.parametrize("order", [1, -1])
def test_a_warning_on_one_rank_is_kept_apart_from_the_errors_on_another(tmp_path, order):
    warned, passed = rank(0, [0], rows=[WARNING]), rank(0, range(1, 5))
    ledger = job(*[warned, passed, rank(1, [3, 4], rows=[ERROR])][::order])
    values, texts = told(ledger, tmp_path)
    (finding,) = values["findings"]
    keys = ("count", "ranks", "first_step", "modules", "checked")
    assert [finding[key] for key in keys] == [2, [1], 3, ["on1"], 7]
    assert finding["diagnosis"].startswith("only on rank 1,")
    assert [(case["pass"], case["fail"]) for case in finding["cases"]] == [(4, 2)]
    assert all("a warning in 1 call, on rank 0, from step 0" in text for text in texts)
    assert ledger.brief_for(warned[0], MM)["status"] == "warning"


@pytest.mark.parametrize(
    ("name", "matches"),
    [
        *((name, True) for name in (MM, "aten.mm", "mm", "aten::mm", "exp, torch.ops.aten.mm")),
        *((name, False) for name in ("aten", "aten.m", "aten.mm.out", "default", "npu.mm")),
    ],
)
def test_the_names_that_accept_an_operator(name, matches):
    assert is_accepted(MM, parse_accepted([name])) == matches


@pytest.mark.parametrize("name", ["", "*", "aten.", "aten.mm(a)"])
def test_what_is_no_name_is_refused(name):
    with pytest.raises(UsageError, match="name an operator"):
        parse_accepted([name])


def test_a_rebuilt_page_keeps_what_was_accepted(tmp_path):
    details(tmp_path, row("error"), row("error"))
    save(tmp_path, json.loads(ANSWERS["an accepted fault"][0].summary("job").to_json()))
    assert rebuilt(tmp_path) == f"{WHOLE}, other than 1 accepted"


def test_the_first_releases_share_is_not_repeated(tmp_path):
    """It was 100% for the first two steps of a hundred."""
    details(tmp_path, row())
    save(tmp_path, summary(coverage={"share": 1.0, "steps": 2, "steps_sampled": 2}))
    assert rebuilt(tmp_path) == PART
    text = Report(tmp_path).text
    assert "10 calls were checked, in 2 steps." in text and "100%" not in text


def test_a_new_job_sets_the_last_page_aside(tmp_path):
    written(tmp_path)
    stamp = folder.claim(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [f"report_before_{stamp}.html"]


RANGES = st.lists(st.tuples(st.integers(0, 30), st.integers(-1, 30)), max_size=6)


@given(RANGES, RANGES)
def test_ranges_subtract_like_sets(some, others):
    def members(ranges):
        return {number for first, last in ranges for number in range(first, last + 1)}

    assert indices.without(some, others) == indices.spans_of(members(some) - members(others))
