import subprocess
import sys

import pytest

from probe_proto.call import Site
from probe_server.report.ledger import Ledger
from probe_server.report.page import digest
from probe_server.report.rank_starts import Start
from probe_server.verdict.outcome import Row, Status
from tests.server.page.results import MM, details, finding, row, summary, written

RUNNING = [f"rank {rank}: it has not finished" for rank in range(1000)]


@pytest.mark.parametrize(
    ("values", "answer", "words"),
    [
        (summary(), "clean", "10 calls were checked."),
        (summary(finding(status="warning")), "clean", "3 calls drew a warning"),
        (summary(reasons={"skip": {"a.b: why": 2}}), "clean", "2 calls of a.b, skipped: why"),
        (summary(finding()), "fault", "3 of 13 checked calls gave a wrong result"),
        (summary(finding(), gaps=["2 calls were lost"]), "fault", "incomplete:2 calls were lost"),
        (summary(finding(), gaps=RUNNING), "fault", "The check is still running"),
        (summary(counts={"error": 1}), "fault", "1 faulty call"),
        (summary(gaps=RUNNING), "incomplete", "Ranks 0\N{EN DASH}999 have not finished"),
        (summary(gaps=["rank 3 never connected"]), "incomplete", "rank 3 never connected"),
        (summary(counts={"pass": 0}), "incomplete", "no call was checked"),
        (summary(counts={"lost": 4}), "incomplete", "4 calls were lost"),
    ],
)
def test_the_three_answers(tmp_path, values, answer, words):
    report = written(tmp_path, values)
    assert report.answer == answer
    assert words in report.text
    assert ("No fault" in report.text) == (answer == "clean")
    assert ("still running" in report.text) == (values["gaps"] == RUNNING)


def test_the_ledgers_own_summary_runs_and_then_ends(tmp_path):
    ledger = Ledger()
    start = ledger.starts["a"] = Start(0, "torch")
    ledger.add(start, MM, Site(api="Torch.mm.0"), [Row(Status.PASS)])
    assert "The check is still running" in written(tmp_path, ledger.summary("job")).text
    start.finished = True
    assert written(tmp_path, ledger.summary("job")).answer == "clean"


def test_an_error_that_the_summary_lacks_is_still_a_fault(tmp_path):
    details(tmp_path, row("error", ratio=9.0))
    report = written(tmp_path, summary())
    assert report.answer == "fault"
    assert f"but not in the summary:{MM}" in report.text


def test_a_finding_shows_all_that_is_known(tmp_path):
    cases = [{"dtypes": "float32", "shapes": f"[{n}]", "layout": "strided", "pass": 0, "fail": n}
             for n in range(1, 20)]  # fmt: skip
    cases.append({**cases[0], "layout": "contiguous", "pass": 7, "fail": 0})
    known = {"diagnosis": "only the last column", "checked": 40, "modules": ["layers.0", "head"]}
    text = written(tmp_path, summary(finding(cases=cases, **known), ranks=range(4))).text
    for words in ("Only the last column.", "3 of 40 checked", "Also inhead", "0 (1 of 4 ranks)"):
        assert words in text
    assert text.index("contiguous") < text.index("14 more cases")
    assert "there may be others" not in text


def test_full_lists_admit_that_there_may_be_more(tmp_path):
    cases = [{"shapes": f"[{n}]", "pass": 0, "fail": 1} for n in range(64)]
    full = finding(cases=cases, modules=[f"layers.{n}" for n in range(20)])
    text = written(tmp_path, summary(full)).text
    assert "Only 64 cases are kept" in text
    assert "Only 20 modules are kept" in text


def test_one_wrong_element_in_a_million_is_visible(tmp_path):
    wrong = {"shape": [2, 3_000_000], "cells": [[0, 0, 0], [0, 1e-6, 0]]}
    (mark,) = written(tmp_path, summary(finding(map=wrong))).attributes(**{"class": "wrong"})
    assert mark["d"] == "M1 1h1v1h-1z"
    assert float(mark["fill-opacity"]) > 0.4


@pytest.mark.parametrize("prefix", ["", "job/", "name-before-a-move/"])
def test_the_reproducers_command_runs_from_the_pages_folder(tmp_path, prefix):
    folder = tmp_path / "job"
    (folder / "again").mkdir(parents=True)
    (folder / "again" / "a b.py").touch()
    text = written(folder, summary(finding(reproducer=f"{prefix}again/a b.py"))).text
    assert "python 'again/a b.py'Run it" in text


def test_an_absent_reproducer_is_explained(tmp_path):
    findings = finding(no_reproducer="over the disk cap"), finding(operator="b", reproducer="b.py")
    text = written(tmp_path, summary(*findings)).text
    assert "No reproducer: over the disk cap" in text
    assert "was not in the results folder" in text


def test_coverage_gives_reasons(tmp_path):
    reasons = {"skip": {f"reason {n}.": n for n in range(1, 151)}}
    text = written(tmp_path, summary(counts={"skip": 11325}, reasons=reasons)).text
    assert "11,325Skipped" in text
    assert "150reason 150." in text
    assert "50 more are left out" in text


def test_one_bad_step_of_one_rank_survives_the_binning(tmp_path):
    for rank in range(100):
        details(tmp_path, *(row(step=step) for step in range(0, 5000, 250)), rank=rank)
    details(tmp_path, row(), row("error", step=3001, ratio=42.0), rank=77)
    text = written(tmp_path, summary(finding())).text.replace("\N{EN DASH}", "-")
    assert "rank 76-79, step 2944-3007: error, 42 times the allowance" in text
    assert "worst output of 64 steps" in text
    assert "worst of 4 ranks" in text


@pytest.mark.parametrize("ratio", [None, 0.0, 1e-300, 1e300, float("inf"), float("nan")])
def test_any_ratio_is_drawn_inside_its_chart(tmp_path, ratio):
    details(tmp_path, row("error", ratio=ratio))
    (dot,) = [found for name, found in written(tmp_path).elements if name == "circle"]
    assert 0 < float(dot["cy"]) < 170


def test_a_full_table_says_so_and_keeps_a_late_operator(tmp_path):
    room = digest.MAX_GROUPS[-1]
    flood = [row("error", module=f"layers.{n}") for n in range(room + 25)]
    details(tmp_path, *flood, row("error", "aten.late"), row())
    report = written(tmp_path)
    assert "leaves out 25 outputs: 25 error" in report.text
    assert len(report.rows) == room + 2
    assert "aten.late" in [cells[1] for cells in report.rows]


def test_findings_beyond_the_page_are_counted(tmp_path):
    report = written(tmp_path, summary(*(finding(operator=f"op{n}") for n in range(1000))))
    assert "1,000 faulty operators" in report.text
    assert "780 more are left out" in report.text
    assert len(report.html) < 200_000


def test_it_needs_no_torch():
    code = "import sys, probe_server.commands.report; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
