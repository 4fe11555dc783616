"""CSV files as msprobe writes them: UTF-8 with a BOM, CRLF, and one space for an empty cell."""

import codecs
import csv
import io
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from pathlib import Path

from probe_server.report.store import JobStore

_PLACE = ("Step", "Module", "Source")
_VERDICTS = ("Forward Test Success", "Backward Test Success", "Message", *_PLACE)

RESULT = ("API name", *_VERDICTS)
DETAILS = (
    "API Name", "Bench Dtype", "DEVICE Dtype", "Shape", "余弦相似度", "最大绝对误差", "双百指标",
    "双千指标", "双万指标", "二进制一致错误率", "误差均衡性", "均方根误差", "小值域错误占比",
    "相对误差最大值", "相对误差平均值", "inf/nan错误率", "相对误差错误率", "绝对误差错误率",
    "ULP误差最大值", "ULP误差平均值", "ULP误差大于阈值占比", "Status", "Message", *_PLACE,
    "Error/Allowed", "Operator",
)  # fmt: skip
THREE_WAY_RESULT = ("API Name", *_VERDICTS)
THREE_WAY_FIGURES = (
    "小值域错误比值", "小值域判定结果", "均方根误差比值", "均方根误差判定结果",
    "相对误差最大值比值", "相对误差最大值判定结果", "相对误差平均值比值", "相对误差平均值判定结果",
    "误差均衡性比值", "误差均衡性判定结果",
    "inf/nan错误率", "inf/nan判定结果", "相对误差错误率", "相对误差判定结果",
    "绝对误差错误率", "绝对误差判定结果", "二进制一致错误率", "二进制一致错误率判定结果",
    "ULP误差平均值", "ULP误差大于阈值占比", "ULP误差大于阈值占比比值", "ULP误差判定结果",
    "双千指标", "双千指标判定结果",
)  # fmt: skip
THREE_WAY_DETAILS = (
    "API Name", *THREE_WAY_FIGURES, "比对结果", "比对算法", "Message", *_PLACE, "Operator",
)  # fmt: skip

# Excel holds 32,767 characters in a cell, and Python's reader 131,072.
_LONGEST_CELL = 4000
# East Asian editions of Excel take the full-width signs too.
_FORMULA_SIGNS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


class Table:
    def __init__(self, shelf: JobStore, name: str, header: Sequence[str], resumed: bool) -> None:
        self.name = name
        self._shelf = shelf
        if not resumed:
            shelf.append(name, codecs.BOM_UTF8 + _encode([header]))

    def write(self, rows: Iterable[Sequence[object]]) -> None:
        self._shelf.append(self.name, _encode(rows))

    def draft(self, rows: Iterable[Sequence[object]]) -> None:
        """End the file with rows that the next write takes back."""
        self._shelf.append(self.name, b"", draft=_encode(rows))


def _encode(rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows([cell(value) for value in row] for row in rows)
    return text.getvalue().encode()


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.12g}"
    text = "" if value is None else printable(str(value))
    if text.lstrip().startswith(_FORMULA_SIGNS):
        return f"'{text}"  # Or a spreadsheet would take it for a formula.
    return text or " "


def printable(text: str) -> str:
    """Return text from the wire with its control characters spelled out, and cut to length."""
    text = text[:_LONGEST_CELL]
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def new_files(folder: Path, stems: Sequence[str], suffix: str) -> list[Path]:
    """Make empty files. A later second stands in for one whose names are taken."""
    moment = datetime.now()
    while True:
        paths = [folder / f"{stem}_{moment:%Y%m%d%H%M%S}{suffix}" for stem in stems]
        try:
            if not any(path.exists() for path in paths):
                for path in paths:
                    path.touch(exist_ok=False)
                return paths
        except FileExistsError:
            pass
        moment += timedelta(seconds=1)
