import csv
import io
import re

import pytest
import torch

from probe_server.commands import precision_compare
from probe_server.replay.skip_reasons import failed
from probe_server.report import tables
from probe_server.verdict.metrics import measure

X = torch.linspace(1, 2, 500, dtype=torch.float64)


def row(name, factor=1.0, dtype=torch.float32, status="pass", operator="", step=""):
    figures = measure((X * factor).to(dtype).double(), X, dtype)
    head = [f"{name}.output.0", "torch.float64", dtype, "(500,)"]
    return [*head, *figures, status, "why", step, "", "", "", operator]


def text(*rows, delimiter=","):
    file = io.StringIO()
    writer = csv.writer(file, delimiter=delimiter)
    writer.writerows(map(tables.cell, cells) for cells in (tables.DETAILS, *rows))
    return file.getvalue()


def read(path):
    return list(csv.DictReader(io.StringIO(path.read_text("utf-8-sig"))))


@pytest.fixture
def judge(command, tmp_path):
    def run(npu, gpu):
        for name, content in ("npu.csv", npu), ("gpu.csv", gpu):
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        files = ("-npu", tmp_path / "npu.csv", "-gpu", tmp_path / "gpu.csv")
        status, said = command(precision_compare, *files, "-o", tmp_path / "out")
        written = sorted(tmp_path.glob("out/*details*"))
        return status, said, written and read(written[-1])

    return run


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("name", "standard"),
    [
        ("Tensor.neg.0.forward", "二进制一致法"),
        ("Tensor.__add__.0.forward", "绝对阈值法"),
        ("Tensor.__add__.0.backward", "标杆比对法"),
        ("Functional.linear.0.forward", "ULP误差比对法"),
        ("Functional.conv2d.0.forward", "双千指标法"),
        ("Torch.linalg.norm.0.forward", "标杆比对法"),
    ],
)
def test_each_standard(judge, name, standard, dtype):
    for factor, verdict, exit_status in (1, "pass", 0), (1.05, "error", 1):
        status, _, (found,) = judge(text(row(name, factor, dtype)), text(row(name, 1, dtype)))
        assert (status, found["比对算法"], found["比对结果"]) == (exit_status, standard, verdict)


@pytest.mark.parametrize(("gpu", "verdict"), [("pass", "error"), ("error", "warning")])
def test_our_own_error_is_never_a_pass(judge, gpu, verdict):
    def side(status):
        return text(row("Functional.silu.0.forward", status=status, operator="Functional.silu"))

    assert judge(side("error"), side(gpu))[2][0]["比对结果"] == verdict


def test_rows_pair_within_their_step_and_none_is_dropped(judge):
    name = "Functional.silu.0.forward"
    npu = text(row(name, step=0), row(name, 1.05, step=1), row("=1+1", step=1))
    gpu = text(row(name, 1.05, step=1), row(name, step=2))
    status, _, found = judge(npu, gpu)
    assert status == 3
    assert [r["比对结果"] for r in found] == ["SKIP", "pass", "SKIP", "SKIP"]
    assert found[2]["API Name"].startswith("'=")


def test_a_bad_cell_costs_one_row(judge):
    rows = [row(f"Functional.silu.{n}.forward") for n in range(3)]
    good = text(*rows)
    rows[1][11] = "#VALUE!"
    status, said, found = judge(text(*rows), good)
    assert (status, [r["比对结果"] for r in found]) == (3, ["pass", "SKIP", "pass"])
    assert "#VALUE!" in said


ROWS = row("Functional.silu.0.forward"), row("Functional.silu.1.forward", 1.01)


@pytest.mark.parametrize(
    "content",
    [
        text(*ROWS).encode("utf-8-sig"),
        text(*ROWS).encode("gbk"),
        text(*ROWS).encode("cp1252", "replace"),
        text(*ROWS, delimiter="\t").encode("utf-16"),
        re.sub(r"(?<=;\d)\.(?=\d)", ",", text(*ROWS, delimiter=";")).encode("gbk"),
        "sep=,\r\nMy run\r\n\r\n" + text(*ROWS) + ",,,\r\n",
    ],
    ids=["bom", "gbk", "western", "utf-16", "semicolons", "title"],
)
def test_a_file_that_excel_saved_reads_like_a_clean_one(judge, content):
    gpu = text(ROWS[0], row("Functional.silu.1.forward"))
    status, _, clean = judge(text(*ROWS), gpu)
    assert status == 1
    assert judge(content, gpu)[2] == clean


@pytest.mark.parametrize(
    "content",
    ["", "{}", "API name,Message\n", b"PK\x03\x04", b"\xff\0\1", text(*ROWS)[:-60], text() + '"a'],
    ids=range(7),
)
def test_a_cut_or_foreign_file_is_refused_by_name(judge, content):
    status, said, found = judge(text(*ROWS), content)
    assert (status, found) == (2, [])
    assert "gpu.csv" in said


@pytest.mark.parametrize("folder", ["msprobe-1.2.1/run_ut", "msprobe-26.2.0/acc_check"])
def test_msprobes_files_get_msprobes_figures_and_no_error(judge, samples, folder):
    (details,) = (samples / folder).glob("*details*")
    (theirs,) = (samples / folder).parent.glob("api_precision_compare/*details*")
    status, _, found = judge(details.read_bytes(), details.read_bytes())
    assert status == 0
    ours = {cells["API Name"]: cells for cells in found}
    passed = [cells for cells in read(theirs) if cells["比对结果"] == "pass"]
    assert len(passed) > 20
    for cells in passed:
        mine = ours[cells["API Name"]]
        assert (mine["比对结果"], mine["比对算法"]) == ("pass", cells["比对算法"])
        for column in "均方根误差比值", "相对误差最大值比值", "ULP误差平均值":
            if cells[column].strip():
                expected = pytest.approx(float(cells[column]), abs=1e-9, nan_ok=True)
                assert float(mine[column]) == expected


@pytest.mark.parametrize(
    ("status", "message", "exit_status"),
    [("SKIP", "no reference", 0), ("SKIP", failed("the worker crashed"), 3)],
)
def test_a_call_that_run_ut_failed_to_judge_is_a_gap(judge, status, message, exit_status):
    rows = [row(f"Functional.silu.{n}.forward") for n in range(2)]
    good = text(*rows)
    rows[1][21:23] = status, message
    assert judge(text(*rows), good)[0] == judge(good, text(*rows))[0] == exit_status


def test_a_file_that_is_cut_anywhere_never_passes(judge):
    whole = text(*[row(f"Functional.silu.{n}.forward", operator="Functional.silu") for n in (0, 1)])
    for lost in [*range(3, 18, 4), *range(18, len(whole), 37)]:
        assert judge(whole[:-lost], whole)[0] in (2, 3)
