"""Details files as people save them, through each of the three commands' readers."""

import csv
import io
import re

import pytest

from probe_proto.errors import UsageError
from probe_server.precision_compare import read_details
from probe_server.report import table_reader, tables
from probe_server.report.page.details import DetailsFile
from probe_server.run_ut import resume

NAME = "accuracy_checking_{}_20260101000000.csv"
ROWS = [
    [f"Torch.mm.{n}.forward.output.0", "torch.float64", "torch.float32", "(2, 4)", 1, *[0.5] * 16,
     status, 'a "b"; c, d', 3, "layers.0", "train.py:7", 1.5, "aten.mm.default"]
    for n, status in enumerate(["pass", "error", "SKIP"])
]  # fmt: skip


def table(rows=ROWS, header=tables.DETAILS, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows([header, *rows])
    return file.getvalue()


def readings(folder, content):
    path, result = (folder / NAME.format(kind) for kind in ("details", "result"))
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    result.write_text(table([[f"Torch.mm.{n}", "pass"] for n in range(3)], tables.RESULT))
    page = DetailsFile(path, None)
    outputs = list(page.rows())
    assert not list(page.damage(growing=False))
    return outputs, read_details(path), resume.read(result).details


SAVED = {
    "header case": table(header=[name.upper() for name in tables.DETAILS]),
    "value case": table().replace("pass", "Pass").replace("error", "ERROR").replace("SKIP", "skip"),
    "no final newline": table().rstrip(),
    "titles": "sep=,\r\nWeekly check of API names,,\r\n,,\r\n" + table() + ",,,\r\n",
    "whole numbers with a point": table().replace(",3,", ",3.0,"),
    "western": table().encode("cp1252", "replace"),
    "gbk": table().encode("gbk"),
    "unicode text": table(delimiter="\t").encode("utf-16"),
    "big-endian": ("\ufeff" + table()).encode("utf-16-be"),
    "decimal commas": re.sub(r"(?<=;\d)\.(?=\d)", ",", table(delimiter=";")),
    "all quoted": table(quoting=csv.QUOTE_ALL, delimiter=";"),
    "columns moved": table([row[::-1] for row in ROWS], tables.DETAILS[::-1]),
    "joined": table(ROWS[:1]) + "\ufeff" + table(ROWS[1:]),
    "old mac": table(lineterminator="\r"),
}


@pytest.mark.parametrize("form", SAVED)
def test_every_reader_takes_every_row(tmp_path, form):
    clean = readings(tmp_path, table())
    assert list(map(len, clean)) == [3, 3, 3]
    assert readings(tmp_path, SAVED[form]) == clean


def test_fused_rows_are_never_taken_for_one(tmp_path):
    (path := tmp_path / "d.csv").write_text(table().replace("default\r\n", "default", 1), "utf-8")
    page = DetailsFile(path, None)
    assert len(list(page.rows())) == 1
    assert list(page.damage(growing=False)) == ["d.csv: 1 row could not be read"]
    with pytest.raises(UsageError, match="damaged at row 2"):
        read_details(path)


def test_a_result_row_that_lost_its_backward_verdict_is_checked_again(tmp_path):
    (tmp_path / NAME.format("details")).write_text(table(), "utf-8")
    text = table([["Torch.mm.0", "pass", "error"]], tables.RESULT[:4]) + "Torch.mm.1,pass,"
    (path := tmp_path / NAME.format("result")).write_text(text)
    assert resume.read(path).calls == {"Torch.mm.0"}


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ("2,001.5", 2001.5), ("2.001,5", 2001.5), ("2\xa0001", 2001), ("1,000,000", 1e6),
        ("1,125", 1.125), ("1.125", 1.125), ("1,5E-03", 0.0015), ("'-1", -1), ("50%", 0.5),
        (" ", None),
    ],
)  # fmt: skip
def test_numbers(cell, value):
    assert table_reader.number(cell) == value
