import argparse
import csv
import io
import math
import sys
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from probe_proto import command_line
from probe_proto.call import Site
from probe_server.commands import report as command
from probe_server.report import table_reader
from probe_server.report.folder import DirectWriter, ResultsFolder
from probe_server.report.page import Page
from probe_server.report.page.details import DetailsFile, rows_of_call
from probe_server.report.tables import DETAILS
from probe_server.verdict.outcome import Row, Status
from tests.server.page.results import (
    HEADER,
    MM,
    STAMP,
    Report,
    details,
    finding,
    row,
    save,
    summary,
    written,
)

CSV = f"accuracy_checking_details_{STAMP}_rank0.csv"
ROWS = [row(module="模型.0"), row("error", step=1, ratio=12.5, module="=1+1", message='a; "b", c')]


def probe_report(folder):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return command_line.run("probe", lambda: command.run(parser.parse_args([str(folder)])))


def test_a_file_that_ends_anywhere_gives_its_whole_rows(tmp_path):
    path, whole = details(tmp_path), HEADER + b"".join(ROWS)
    for end in [*range(0, len(HEADER), 41), *range(len(HEADER), len(whole), 7), len(whole)]:
        path.write_bytes(whole[:end])
        lines = whole[:end].decode(errors="ignore").splitlines()[1:]
        rows = sum(len(cells) == len(DETAILS) for cells in csv.reader(lines))
        assert written(tmp_path).outputs == rows
    assert sorted(file.name for file in tmp_path.iterdir()) == [path.name, "report.html"]


texts = st.text(st.sampled_from('a =-,;"\n\0é模'), max_size=6)
verdicts = st.builds(
    Row, st.sampled_from(Status), texts, device_dtype=texts, shape=texts,
    error_to_allowed=st.sampled_from([None, 0.0, 0.25, 12.5, math.inf, math.nan]),
)  # fmt: skip
sites = st.builds(Site, st.integers(0, 300), texts, st.booleans(), texts, texts)
calls = st.tuples(st.integers(0, 2), texts, sites, st.lists(verdicts, min_size=1, max_size=3))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(calls, max_size=5))
def test_a_calls_own_rows_are_those_that_its_file_gives(tmp_path_factory, calls):
    folder = tmp_path_factory.mktemp("job")
    files, own = ResultsFolder(DirectWriter(folder), STAMP), {}
    for rank, operator, site, rows in calls:
        files.open(rank)
        named = files.add(rank, "start", operator, site, rows)
        own.setdefault(rank, []).extend(rows_of_call(rank, operator, site, named))
    for rank, rows in own.items():
        assert list(DetailsFile(folder / CSV.replace("rank0", f"rank{rank}"), rank).rows()) == rows


def test_a_resumed_page_counts_earlier_and_later_rows_once(tmp_path):
    path = details(tmp_path, *[row()] * 20)
    page = Page(tmp_path, STAMP)
    path.write_bytes(path.read_bytes() + row("error"))
    page.add(rows_of_call(0, MM, Site(1, "Torch.mm.0"), {"output": Row(Status.ERROR)}))
    for _ in range(2):
        rows = written(tmp_path, page=page).rows
        assert [(cells[0], cells[-2]) for cells in rows] == [("error", "1"), ("pass", "20")]


def test_a_folder_that_cannot_be_listed_costs_only_its_earlier_rows(tmp_path):
    details(tmp_path, row())
    with mock.patch("os.listdir", side_effect=PermissionError):
        page = Page(tmp_path, STAMP)
    assert "have 0 of 1 rows" in written(tmp_path, summary(outputs=1), page).text


def test_a_new_jobs_page_needs_no_pandas(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    page = Page(tmp_path, STAMP)
    page.add(rows_of_call(0, MM, Site(1, "Torch.mm.0"), {"output": Row(Status.PASS)}))
    assert written(tmp_path, page=page).outputs == 1


def test_the_summarys_stamp_wins_over_the_newest(tmp_path):
    details(tmp_path, row())
    details(tmp_path, row(), row(), stamp="20270101120000")
    assert written(tmp_path).outputs == 2
    assert written(tmp_path, summary(stamp=STAMP)).outputs == 1


def test_a_cell_of_several_lines_may_span_two_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(table_reader, "_PIECE_ROWS", 7)
    details(tmp_path, *[row(message="a, b").replace(b"a, b", b"a\n\n\nb" * 20)] * 50)
    assert written(tmp_path).outputs == 50


def test_damaged_rows_are_counted_on_the_page(tmp_path):
    details(tmp_path, row(), b"a,b\r\n", b"\r\n", row("fine"), row()[:30])
    text = written(tmp_path).text
    assert "2 rows could not be read" in text
    assert "its last row is cut short" in text


def test_a_foreign_file_does_not_stop_a_servers_page(tmp_path):
    details(tmp_path, row())
    details(tmp_path, rank=1).write_text("a,b\n")
    report = written(tmp_path)
    assert report.outputs == 1
    assert "_rank1.csv has no header" in report.text


@pytest.mark.parametrize(
    ("encoding", "delimiter", "module"),
    [
        ("gbk", ",", "模型.0"),
        ("utf-8", ",", "模型.0"),
        ("utf-8-sig", ";", "模型.0"),
        ("gbk", ";", "模型.0"),
        ("utf-16", "\t", "模型.0"),
        ("cp1252", ";", "régie.0"),
    ],
)
def test_what_excel_saved_reads_like_the_original(tmp_path, encoding, delimiter, module):
    path = details(tmp_path, row(module=module), ROWS[1])
    save(tmp_path, summary(finding()))
    assert probe_report(tmp_path) == 0
    original = Report(tmp_path).rows
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(
        [cell.replace("12.5", "1,25E+01") if delimiter == ";" else cell for cell in cells]
        for cells in csv.reader(io.StringIO(path.read_text(encoding="utf-8-sig")))
    )
    path.write_bytes(text.getvalue().encode(encoding, "replace"))
    assert probe_report(tmp_path) == 0
    assert Report(tmp_path).rows == original
    assert [(cells[2], cells[-1]) for cells in original] == [("=1+1", "12.5"), (module, "0.25")]


def test_lines_may_end_as_on_an_old_mac(tmp_path):
    path = details(tmp_path, *ROWS)
    path.write_bytes(path.read_bytes().replace(b"\r\n", b"\r"))
    assert written(tmp_path).outputs == 2


def test_a_file_that_cannot_be_read_is_named_on_the_page(tmp_path):
    (tmp_path / CSV).symlink_to(tmp_path / "elsewhere")
    assert f"{CSV} cannot be read" in written(tmp_path).text


def test_offline_files_have_no_rank(tmp_path):
    details(tmp_path, row(step=None), rank=None)
    save(tmp_path, summary())
    assert probe_report(tmp_path) == 0
    assert "step 0" in Report(tmp_path).rows[0]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("summary.json", None),
        ("summary.json", b"{"),
        ("summary.json", b"[]"),
        ("summary.json", b'{"format": 2}'),
        ("summary.json", b'{"format": 1, "counts": {}, "findings": [3]}'),
        (CSV, None),
        (CSV, b""),
        (CSV, b"API Name,Status\r\n"),
        (CSV, bytes(range(256))),
        (CSV, HEADER + b'"' + b"x\n" * 300_000),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_missing_or_foreign_file_is_refused_by_name(tmp_path, capsys, name, content):
    details(tmp_path, row())
    save(tmp_path, summary(stamp=STAMP))
    (tmp_path / name).unlink()
    if content is not None:
        (tmp_path / name).write_bytes(content)
    assert probe_report(tmp_path) == 2
    assert str(tmp_path / name) in capsys.readouterr().err
    assert not (tmp_path / "report.html").exists()


@pytest.mark.parametrize(("name", "words"), [("absent", "cannot read"), ("", "json is missing")])
def test_a_folder_without_results_is_refused(tmp_path, capsys, name, words):
    assert probe_report(tmp_path / name) == 2
    assert words in capsys.readouterr().err


def test_each_job_of_a_server_gets_its_page(tmp_path, capsys):
    for job in "abc":
        details(tmp_path / job, row())
    save(tmp_path / "b", summary())
    save(tmp_path / "c", summary(finding()))
    assert probe_report(tmp_path) == 2
    printed = capsys.readouterr()
    assert "a/summary.json is missing" in printed.err
    assert "c/report.html: 1 faulty operator" in printed.out
    assert [Report(tmp_path / job).answer for job in "bc"] == ["clean", "fault"]


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([row(), row()[:40]], "its last row is cut short"),
        ([row(), row("fine")], "1 row could not be read"),
        ([row()[:-2] + row()], "1 row could not be read"),
        ([row()], "have 1 of 2 rows"),
    ],
    ids=["cut", "edited", "fused", "lost"],
)
def test_a_page_from_damaged_files_is_incomplete(tmp_path, capsys, rows, words):
    save(tmp_path, summary(outputs=2))
    details(tmp_path, row(), row())
    assert probe_report(tmp_path) == 0
    details(tmp_path, *rows)
    assert probe_report(tmp_path) == 3
    report = Report(tmp_path)
    assert words in capsys.readouterr().out and words in report.text
    assert "The check is incomplete" in report.text
