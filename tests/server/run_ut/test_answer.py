"""The answer for a dump, which has one rank and one step."""

import json

import pytest

from probe_proto.call import Site
from probe_server.dumps.dump import read_dump
from probe_server.replay.skip_reasons import failed
from probe_server.report.api_filter import ApiFilter
from probe_server.run_ut import tasks
from probe_server.run_ut.results import Results
from probe_server.verdict.outcome import Row, Status
from tests.server.page.results import MM, Report

PASS, CRASH = Row(Status.PASS), Row(Status.SKIP, failed("it crashed"))


@pytest.mark.parametrize(
    ("rows", "finished", "status", "words"),
    [
        ([PASS], True, 0, "1 of 1 call was checked (100%)"),
        ([PASS], True, 0, "outside this dump"),
        ([PASS, CRASH], True, 3, "1 call could not be judged"),
        ([PASS], False, 3, "stopped before it finished"),
    ],
)
def test_the_terminal_the_page_and_the_summary_agree(tmp_path, rows, finished, status, words):
    (path := tmp_path / "dump.json").write_text('{"task": "tensor", "step": 5, "data": {}}')
    dump = read_dump(path)
    work = tasks.make_plan(dump, ApiFilter(), False, ())
    results = Results(dump, work, tasks.Setup.of(dump, tmp_path, "20260101000000", False), False)
    for row in rows:
        results.count(MM, Site(5), [row])
    said, page = results.close(finished, {"cpu"}), Report(tmp_path)
    answer = json.loads((tmp_path / "summary.json").read_text())["answer"]
    assert answer["status"] == results.ledger.answer.status == status
    assert page.answer == ("incomplete" if status else "clean")
    assert len(answer["gaps"]) == bool(status)
    assert words in said and words in page.text
