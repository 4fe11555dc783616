"""`probe_server.results.load`, on each kind of results folder."""

import math
import shutil
import sys

import pytest

from probe_proto.errors import UsageError
from probe_server.results import load
from tests.release.test_release import FAULT, HERE
from tests.server.page.results import STAMP, details, row, save, summary
from tests.server.report.test_table_reader import NAME, SAVED, table
from tests.support.processes import Results

COLUMNS = """
    api_name bench_dtype device_dtype shape cosine max_error within_hundredth within_thousandth
    within_ten_thousandth unequal balance rmse small_values_off max_relative mean_relative
    non_finite_failing relative_failing absolute_failing max_ulp mean_ulp ulp_failing status
    message step module source error_to_allowed operator process max_magnitude non_finite_count
    rank
"""


def test_all_ranks_come_in_order_with_numbers_as_numbers(tmp_path):
    details(tmp_path, row("error", step=3, ratio=math.inf, module="=1+1", 均方根误差=-0.5), rank=10)
    details(tmp_path, row(ratio=None), rank=2)
    details(tmp_path, rank=3)
    frame = load(str(tmp_path))
    assert list(frame.columns) == COLUMNS.split()
    assert frame[["rank", "step", "status", "module", "message"]].to_numpy().tolist() == [
        [2, 0, "pass", "layers.0", ""],
        [10, 3, "error", "=1+1", ""],
    ]
    assert frame.error_to_allowed.fillna(0).tolist() == [0, math.inf]
    assert (frame.rmse[1], frame.rmse.dtype, frame.step.dtype) == (-0.5, "float64", "Int64")


def test_a_job_without_a_row_yet_has_the_same_columns(tmp_path):
    details(tmp_path, row())
    dtypes = load(tmp_path).dtypes
    details(tmp_path)
    assert load(tmp_path).empty and load(tmp_path).dtypes.equals(dtypes)


def test_the_summary_names_the_run_and_a_dumps_rank(tmp_path):
    details(tmp_path, row(), rank=None)
    details(tmp_path, row(), row(), rank=None, stamp="20270101120000")
    assert load(tmp_path)["rank"].isna().tolist() == [True, True]
    save(tmp_path, summary(ranks=[5], stamp=STAMP))
    assert load(tmp_path)["rank"].tolist() == [5]


def test_the_releases_results(tmp_path):
    shutil.unpack_archive(HERE / "8800617.tar.xz", tmp_path)
    frame = load(tmp_path / "results")
    assert len(frame) == len(Results(tmp_path / "results").details())
    assert set(frame[frame.error_to_allowed > 1].operator) == {FAULT}


@pytest.mark.parametrize("folder", ["msprobe-1.2.1/run_ut", "msprobe-26.2.0/acc_check"])
def test_msprobes_results(samples, folder):
    frame = load(samples / folder)
    assert (frame.api_name[0], frame.cosine[0]) == ("Functional.embedding.0.forward.output.0", 1)
    assert frame.message[0].startswith("Max abs error")
    assert frame.step.isna().all() and set(frame.operator) == {""}


@pytest.mark.parametrize("form", SAVED)
def test_what_a_spreadsheet_saved_loads_like_the_original(tmp_path, form):
    frames = []
    for content in table(), SAVED[form]:
        data = content.encode() if isinstance(content, str) else content
        (tmp_path / NAME.format("details")).write_bytes(data)
        frames.append(load(tmp_path))
    assert len(frames[0]) == 3 and frames[1].equals(frames[0])


@pytest.mark.parametrize(
    ("last", "words"),
    [
        (row()[:40], "cut short in its last row"),
        (row("fine"), "row 3: Status cannot be 'fine'"),
        (row(ratio="high"), "row 3: Error/Allowed cannot be 'high'"),
    ],
    ids=["cut", "status", "number"],
)
def test_a_damaged_row_is_never_dropped_in_silence(tmp_path, last, words):
    details(tmp_path, row(), last)
    with pytest.raises(UsageError, match=words):
        load(tmp_path)


@pytest.mark.parametrize(("name", "words"), [("", "holds no accuracy"), ("absent", "cannot read")])
def test_a_folder_without_details_is_refused(tmp_path, name, words):
    with pytest.raises(UsageError, match=words):
        load(tmp_path / name)


def test_pandas_is_asked_for_by_name(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(UsageError, match="needs pandas"):
        load(tmp_path)
