import json

import pytest

from probe_proto.call import Site
from probe_server.report import tables
from probe_server.report.folder import DirectWriter, ResultsFolder
from probe_server.report.ledger import Ledger
from probe_server.report.rank_starts import Start
from probe_server.report.store import JobStore, Store
from probe_server.verdict.outcome import Metrics, Row, Status, ThreeWay
from tests.support.processes import Results

PASS, SKIP, WARNING, ERROR = (
    Row(status, status.value.lower(), metrics=Metrics()) for status in Status
)


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path)
    yield store
    store.close()


@pytest.fixture
def files(store):
    files = ResultsFolder(JobStore(store, "."), "20260101000000", three_way=True)
    files.open(0)
    return files


@pytest.fixture
def written(store):
    """Return a function that writes what is staged, and returns the results."""

    def write():
        store.write(store.take())
        return Results(store.root)

    return write


def test_an_api_gets_the_worst_verdict_when_its_step_ends(files, written):
    files.add(0, "s", "aten.a.default", Site(3, "Torch.f.0"), [PASS, SKIP])
    files.add(0, "s", "aten.b.default", Site(3, "Torch.f.0", backward=True), [ERROR])
    files.add(0, "s", "aten.c.default", Site(3, "Torch.f.0", backward=True), [WARNING])
    results = written()
    assert [row["API Name"].removeprefix("Torch.f.0.") for row in results.details()] == [
        "forward.output.0", "forward.output.1", "backward.output.0", "backward.output.1"
    ]  # fmt: skip
    assert results.results() == []
    files.end_step(0, "s")
    (row,) = written().results()
    assert list(row.values())[:5] == [
        "Torch.f.0", "SKIP", "error",
        "forward, aten.a.default: skip | backward, aten.b.default: error", "3",
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("ours", "sample"),
    [
        ("accuracy_checking_result", "acc_check/*result*"),
        ("accuracy_checking_details", "acc_check/*details*"),
        ("api_precision_compare_result", "api_precision_compare/*_result_*"),
        ("api_precision_compare_details", "api_precision_compare/*_details_*"),
    ],
)
def test_msprobes_columns_come_first(files, written, samples, ours, sample):
    (theirs,) = (samples / "msprobe-26.2.0").glob(sample)
    header = theirs.read_bytes().partition(b"\r\n")[0]
    (path,) = written().folder.glob(f"{ours}_*")
    assert path.read_bytes().startswith(header + b",Step,Module,Source")


def test_three_way_rows(files, written):
    verdict = ThreeWay(Status.ERROR, "双千指标法", {"双千指标": 0.5})
    files.add(
        0, "s", "aten.a.default", Site(api="Torch.f.0"), [Row(Status.PASS, three_way=verdict)]
    )
    files.end_step(0, "s")
    (detail,) = written().table("api_precision_compare_details")
    assert (detail["双千指标"], detail["比对结果"], detail["比对算法"]) == (
        "0.5",
        "error",
        "双千指标法",
    )
    assert written().table("api_precision_compare_result")[0]["Forward Test Success"] == "error"


def test_both_writers_give_the_same_files_but_for_the_rank_in_their_names(files, written, tmp_path):
    (offline := tmp_path / "offline").mkdir()
    direct = ResultsFolder(DirectWriter(offline), "20260101000000", three_way=True)
    direct.open(None)
    for folder, rank in (files, 0), (direct, None):
        folder.add(rank, "s", "aten.a.default", Site(3, "Torch.f.0"), [PASS, ERROR])
        folder.end_step(rank, "s")
    online = {path.name: path.read_bytes() for path in written().folder.glob("*.csv")}
    assert len(online) == 4
    assert online == {f"{path.stem}_rank0.csv": path.read_bytes() for path in offline.iterdir()}


def test_a_stamp_that_is_taken_is_never_given_again(tmp_path):
    paths = [tables.new_files(tmp_path, ["a"], ".csv")[0] for _ in range(3)]
    assert len({f"a_{tables.new_stamp(tmp_path)}", *(path.stem for path in paths)}) == 4


def test_a_finding_shows_its_first_error_and_counts_its_warnings():
    ledger = Ledger()
    for rank, step, row in (0, 1, WARNING), (2, 5, ERROR), (1, 4, ERROR), (0, 6, PASS):
        start = ledger.starts.setdefault(str(rank), Start(rank, "", finished=True))
        ledger.add(start, "aten.a.default", Site(step, module=f"m{step}"), [row])
    (finding,) = json.loads(ledger.summary("job").to_json())["findings"]
    keys = ("status", "count", "ranks", "first_step", "module")
    assert [finding[key] for key in keys] == ["error", 2, [1, 2], 4, "m4"]
    assert [finding["warnings"][key] for key in keys] == ["warning", 1, [0], 1, "m1"]
    assert ledger.answer.status == 1


def test_only_skips_are_no_success():
    ledger = Ledger()
    ledger.add(Start(0, ""), "npu.a.default", Site(), [SKIP])
    assert ledger.answer.status == 3


@pytest.mark.parametrize("name", ["=1+1", " @SUM(A1)", "-2", "\uff1d1", "\t=1", "a\r\n=1,2"])
def test_a_name_from_the_wire_stays_text(files, written, name):
    files.add(0, "s", name, Site(0, name, module=name, source=name), [Row(Status.ERROR, name)])
    files.end_step(0, "s")
    (detail,), (result,) = written().details(), written().results()
    cells = [cell.lstrip() for cell in (*detail.values(), *result.values())]
    assert not any(cell.startswith(tuple("=+-@\uff1d")) or "\n" in cell for cell in cells)
