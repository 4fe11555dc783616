"""The columns and the one encoder of CSV files, and the time stamps in their names.

They are as msprobe writes them: UTF-8 with a BOM, CRLF, and one space for an empty cell.
"""

import codecs
import contextlib
import csv
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from itertools import count
from pathlib import Path
from typing import Any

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
PROCESS = "Process"  # An online check's files have it next.
MAGNITUDES = ("Max Magnitude", "Non-finite Count")  # The last columns of a details file.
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


def encode(
    rows: Iterable[Sequence[Any]], spell: Callable[[Any], object] = cell, line_end: str = "\r\n"
) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator=line_end).writerows(map(spell, row) for row in rows)
    return text.getvalue().encode()


def header(columns: Sequence[str]) -> bytes:
    return codecs.BOM_UTF8 + encode([columns])


def write(path: Path, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with path.open("wb") as file:
        file.write(header(columns))
        file.writelines(encode([row]) for row in rows)


def new_stamp(folder: Path) -> str:
    """Return a stamp that no file in `folder` has."""
    return next(stamp for stamp in _stamps() if not any(folder.glob(f"*_{stamp}*")))


def new_files(folder: Path, stems: Sequence[str], suffix: str) -> list[Path]:
    """Make empty files under one stamp, so that no other process can take their names."""
    stamps = _stamps()
    while True:
        stamp = next(stamps)
        paths = [folder / f"{stem}_{stamp}{suffix}" for stem in stems]
        with contextlib.suppress(FileExistsError):
            if not any(path.exists() for path in paths):
                for path in paths:
                    path.touch(exist_ok=False)
                return paths


def _stamps() -> Iterator[str]:
    """Yield the time now, and then later seconds, to stand in for one that is taken."""
    now = datetime.now()
    return (f"{now + timedelta(seconds=later):%Y%m%d%H%M%S}" for later in count())
