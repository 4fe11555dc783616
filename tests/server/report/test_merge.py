"""`probe report` gives one answer for the folders of several servers."""

import argparse
import json
import random
import shutil
from pathlib import Path

import pytest

from probe_proto import command_line
from probe_server import results
from probe_server.commands import report
from probe_server.report.merge import merged
from probe_server.report.summary import Summary
from tests.server.page.results import MM, STAMP, Report, details, finding, row, save, summary
from tests.server.report.test_answer import (
    CRASH,
    ERROR,
    NO_REFERENCE,
    PASS,
    SAMPLING,
    WARNING,
    job,
    rank,
)
from tests.support.stories import event, suspect, watch

RELEASE = Path(__file__).parents[2] / "release" / "8800617.tar.xz"


def saved(ledger):
    return Summary.from_json(json.loads(ledger.summary("job").to_json()))


def random_rank(number, world, seed):
    dice = random.Random(f"{seed} {number}")
    more = dice.choice([{}, {}, {}, SAMPLING, {"problem": "it crashed"}, {"unseen": ["a thread"]}])
    tally = dice.choice([{}, {}, {}, {"taken": 9}, {"repeat": 5}, {"partial_steps": 1}])
    rows = [PASS, *dice.choice([[], [], [], [ERROR], [WARNING], [NO_REFERENCE], [CRASH]])]
    steps = dice.choice([(0, 1, 2), (0, 1, 2), (1,)])
    return rank(number, steps, of=3, rows=rows, tally=tally, world_size=world, **more)


@pytest.mark.parametrize("rank_lists", [False, True])
def test_several_servers_say_what_one_would_have(rank_lists):
    statuses = set()
    for seed in range(120):
        dice = random.Random(seed)
        world = dice.choice([2, 3, 4, 40])
        listed = [r for r in range(world) if not (rank_lists and dice.random() < 0.1)]
        came = [r for r in listed if dice.random() < 0.9]
        home = {r: dice.randrange(3) for r in listed}

        def server(ranks, came=came, world=world, seed=seed):
            starts = (random_rank(r, world, seed) for r in ranks if r in came)
            return saved(job(*starts, expected=ranks if rank_lists else ()))

        if not came:
            continue
        one = server(listed)
        whole = merged([server([r for r in listed if home[r] == at]) for at in range(3)])
        assert account(whole) == account(one), seed
        statuses.add(int(one.answer.status))
    assert statuses == {0, 1, 3}


def account(known):
    answer, coverage = known.answer, dict(vars(known.answer.coverage))
    if coverage["uncounted"]:  # Several reasons may hold, and one is given.
        coverage["uncounted"] = True
    failures = [f for each in known.findings for f in (each, each.warnings) if f]
    return (
        *(answer.status, answer.headline, answer.counts, sorted(answer.gaps), coverage),
        *(answer.left_out.ranks, answer.left_out.steps, answer.left_out.operators),
        *(known.reasons, known.outputs, known.ranks),
        [(f.operator, f.status, f.count, f.ranks, f.first_step) for f in failures],
    )


def test_what_holds_for_one_servers_ranks_is_not_said_of_all():
    sampled = job(rank(0, steps=(0,), world_size=2, **SAMPLING))
    whole = merged([saved(sampled), saved(job(rank(1, world_size=2)))])
    assert whole.answer.left_out.reasons == ["on rank 0, step 1: to stay within the budget"]


def test_absent_ranks_that_are_too_many_to_word_are_still_found_on_the_other_server():
    halves = [[rank(r, world_size=121) for r in range(at, 120, 2)] for at in (0, 1)]
    whole = merged([saved(job(*half)) for half in halves])
    assert whole.answer.gaps == ["rank 120 never connected"]
    assert merged([whole, saved(job(rank(120, world_size=121)))]).answer.gaps == []


def test_a_server_that_checked_nothing_leaves_a_gap():
    servers = job(rank(0, world_size=2)), job(rank(1, steps=(), world_size=2))
    assert merged(list(map(saved, servers))).answer.gaps == ["rank 1: no call was checked"]


def test_a_rank_that_a_process_only_took_itself_for_is_still_missed():
    guessed = job(rank(0, steps=(), withdrawn=True), rank(1, world_size=3))
    whole = merged([saved(guessed), saved(job(rank(2, world_size=3)))])
    assert whole.answer.gaps == ["rank 0 never connected"]


@pytest.mark.parametrize(("rows", "status"), [((PASS,), 0), ((ERROR,), 1)])
def test_accept_holds_only_for_the_server_that_was_given_it(rows, status):
    accepting = job(rank(0, rows=(ERROR,), world_size=2), accept=["mm"])
    whole = merged([saved(accepting), saved(job(rank(1, rows=rows, world_size=2)))])
    assert (whole.answer.status, whole.findings[0].accepted) == (status, not status)


def test_a_device_is_not_blamed_for_what_another_server_sees_too():
    said = "one flipped bit; only on rank 0, where the same kernel passes elsewhere"
    parts = summary(finding(diagnosis=said)), summary(finding(ranks=[2]), ranks=(2,))
    assert merged(list(map(Summary.from_json, parts))).findings[0].diagnosis == "one flipped bit"


def test_blame_is_decided_for_all_servers_and_a_suspect_stays():
    lone = [summary(finding(ranks=[r], blame="undecided"), ranks=(r,)) for r in (0, 1)]
    assert merged(list(map(Summary.from_json, lone))).findings[0].blame == "kernel"
    blamed = finding(ranks=[1], blame="device", blame_message="blame the device")
    parts = summary(), summary(blamed, ranks=(1, 2), suspect_devices=[suspect()])
    whole = merged(list(map(Summary.from_json, parts)))
    assert (whole.findings[0].blame, [each.rank for each in whole.suspect_devices]) == (
        "device",
        [1],
    )


@pytest.fixture
def probe_report(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        parser = argparse.ArgumentParser()
        report.add_arguments(parser)
        status = command_line.run("probe", lambda: report.run(parser.parse_args(arguments)))
        return status, "".join(capsys.readouterr())

    return run


def folder(name, number, *findings, **changes):
    """One rank of two, whose server missed the other."""
    path, status = Path(name), "error" if findings else "pass"
    path.mkdir(parents=True)
    details(path, row(status, module=f"on{number}"), rank=number)
    known = {"gaps": [f"rank {1 - number} never connected"], "stamp": STAMP, "outputs": 1}
    save(path, summary(*findings, ranks=(number,), **{**known, **changes}))
    return path


def files(*folders):
    paths = (path for folder in folders for path in Path(folder).rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


def test_the_merged_folder_stands_alone_and_the_inputs_stay_as_they_were(probe_report):
    script = f"reproducers_{STAMP}/{MM}.error/reproduce.py"
    folder("a", 0)
    original = folder("b/job", 1, finding(ranks=[1], reproducer=f"job/{script}")) / script
    original.parent.mkdir(parents=True)
    original.write_text("the script")
    before = files("a", "b")
    status, said = probe_report("a", "b", "-o", "out")
    assert files("a", "b") == before
    shutil.rmtree("a")
    shutil.rmtree("b")
    values, page = json.loads(Path("out/summary.json").read_text()), Report(Path("out"))
    assert (status, values["answer"]["status"], page.answer, values["gaps"]) == (1, 1, "fault", [])
    assert "Job job: 1 faulty operator" in said and "merged b/job: rank 1, begun 2026-01-01" in said
    copy = values["findings"][0]["reproducer"]
    assert Path("out", copy).read_text() == "the script" and page.command == f"python {copy}"
    assert f"python out/{copy}" in said and Path("out", copy).parents[1].stat().st_mode & 0o77 == 0
    assert list(results.load("out")["module"]) == ["on0", "on1"]
    assert probe_report("out")[0] == 0 and Report(Path("out")).outputs == 2


def test_an_event_begins_on_the_server_that_saw_it_first(probe_report):
    read = watch(2, bad=150, loss="nan")["ranks"]
    for name, number, step in ("a", 0, 151), ("b", 1, 150):
        told = event(step=step, last_step=199, rank=number, ranks=[number])
        folder(name, number, events=[told], watch={"ranks": {str(number): read[str(number)]}})
    status, said = probe_report("a", "b", "-o", "out")
    whole = Summary.load(Path("out"))
    assert [(told.step, told.rank, told.ranks) for told in whole.events] == [(150, 1, [0, 1])]
    assert status == 0 and said.index("step 150 on rank 1") < said.index("Job job")
    assert "400 of 400 steps" in said and "step 150 on rank 1" in Report(Path("out")).text


@pytest.mark.parametrize(
    ("errors", "repeats", "peer", "in_one_call", "named"),
    [
        (20, False, {}, False, True),
        (8, False, {}, False, False),
        (20, True, {}, False, False),
        (20, None, {}, False, False),
        (20, False, {"Shape": "[4, 32]"}, False, False),
        (20, False, {"module": "another.stage"}, False, False),
        (20, False, {"status": "SKIP"}, False, False),
        (20, False, {}, True, False),
    ],
)
def test_a_rank_is_compared_with_its_peers_on_another_server(
    probe_report, errors, repeats, peer, in_one_call, named
):
    steps = [0] * 20 + [*range(20, 200)] if in_one_call else range(200)
    where = [{"rank": 1, "host": "node7", "device": "npu:3"}]
    wrong = finding(ranks=[1], count=errors, blame="undecided", repeats=repeats, devices=where)
    details(folder("a", 0), *(row(step=step, **peer) for step in steps), rank=0)
    rows = (row("error" if at < errors else "pass", step=step) for at, step in enumerate(steps))
    details(folder("b", 1, wrong), *rows, rank=1)
    status, said = probe_report("a", "b", "-o", "out")
    whole = Summary.load(Path("out"))
    assert (status, whole.findings[0].blame) == (1, "device" if named else "undecided")
    assert [(s.rank, s.host, s.errors, s.peers_checked) for s in whole.suspect_devices] == [
        (1, "node7", 20, 200)
    ] * named
    assert ("suspect device: rank 1 (npu:3 on node7)" in said) == named


@pytest.mark.parametrize("script", ["../kept/reproduce.py", f"reproducers_{STAMP}/x/reproduce.py"])
def test_only_a_reproducer_inside_its_folder_is_copied(probe_report, script):
    folder("a", 0, finding(reproducer=script))
    Path("kept").mkdir()
    Path("kept/reproduce.py").touch()
    Path(f"a/reproducers_{STAMP}").mkdir()
    Path(f"a/reproducers_{STAMP}/x").symlink_to("../../kept")
    status, said = probe_report("a", "-o", "out")
    assert status == 1 and "no reproducer: it is missing from a" in said
    assert not list(Path("out").rglob("*.py"))


def test_rows_that_a_folder_has_lost_are_a_gap_everywhere(probe_report):
    folder("a", 0)
    folder("b", 1, outputs=5)
    status, said = probe_report("a", "b", "-o", "out")
    gap = "in b, the details files have 1 of 5 rows"
    assert (status, Summary.load(Path("out")).answer.gaps) == (3, [gap])
    assert gap in said and gap in Report(Path("out")).text


def test_an_error_that_only_the_details_have_yet_is_a_fault(probe_report):
    folder("a", 0)
    details(folder("b", 1), row("error"), rank=1)
    assert probe_report("a", "b", "-o", "out")[0] == 1
    assert json.loads(Path("out/summary.json").read_text())["answer"]["status"] == 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("a b", "add -o OUT"),
        ("a ./a/ -o out", "are the same folder"),
        ("a again -o out", "both hold rank 0"),
        ("a again --one-job -o out", "both hold rank 0"),
        ("a other -o out", "the jobs 'job' and 'other'; if they are one run"),
        ("a larger -o out", "jobs with 2 and 8 ranks"),
        ("a dump -o out", "the check of a dump"),
        ("a many -o out", "holds 2 jobs; give one's folder, like many/x"),
        ("a absent -o out", "cannot read absent"),
        ("a bare -o out", "_rank1.csv is missing"),
        ("a b -o b", "would write in b"),
        ("a b -o a/merged", "would write in a"),
        ("a b -o served", "a server's own results"),
        ("a b -o other/summary.json", "is a file"),
        ("a b -o other/summary.json/x", "cannot merge into"),
    ],
)
def test_what_cannot_be_merged_is_refused_and_nothing_is_written(probe_report, arguments, words):
    folder("a", 0, coverage={"ranks": 2})
    folder("again", 0)
    for name in "b", "many/x", "many/y", "served":
        folder(name, 1)
    folder("other", 1, job="other")
    folder("larger", 1, coverage={"ranks": 8})
    folder("dump", 1, offline={"recorded": 1})
    next(folder("bare", 1).glob("*.csv")).unlink()
    Path("served/.probe-state.sqlite").touch()
    before = files(".")
    status, said = probe_report(*arguments.split())
    assert status == 2 and words in said
    assert files(".") == before and not Path("out").exists()


def test_a_released_servers_results_merge_and_claim_no_share(probe_report):
    shutil.unpack_archive(RELEASE, ".")
    folder("b", 1)
    status, said = probe_report("results", "b", "--one-job", "-o", "out")
    whole = Summary.load(Path("out"))
    assert (status, whole.answer.counts["pass"], whole.answer.gaps) == (1, 58, [])
    assert whole.answer.coverage.share is None and "do not record the job's size" in said
    assert Path("out", whole.findings[0].reproducer).with_name("call.pt").is_file()
