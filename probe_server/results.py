"""A check's results as a pandas DataFrame, for analysis of your own."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from probe_proto.errors import UsageError
from probe_server.report import table_reader, tables
from probe_server.report.folder import DETAILS_PREFIX, details_files
from probe_server.report.summary import Summary
from probe_server.verdict.outcome import Metrics

if TYPE_CHECKING:
    import pandas  # type: ignore[import-untyped]

__all__ = ["load"]

# The name and dtype of each of `tables.DETAILS`, and of the rank.
_DTYPES = {
    **dict.fromkeys(("api_name", "bench_dtype", "device_dtype", "shape"), "str"),
    **dict.fromkeys(Metrics._fields, "float64"),
    "status": "str", "message": "str", "step": "Int64", "module": "str", "source": "str",
    "error_to_allowed": "float64", "operator": "str", "rank": "Int64",
}  # fmt: skip
_PARSERS = {"str": table_reader.plain, "float64": table_reader.number, "Int64": table_reader.step}


def load(folder: str | os.PathLike[str]) -> pandas.DataFrame:
    """Return the details files of one job, ours or msprobe's: a row for each output of each rank.

        details = load("probe-results/my-job")
        print(details[details.status == "error"].groupby(["operator", "rank"]).size())

    Of several runs in the folder, it is that of summary.json, or else the latest. What a file
    does not give is "" or a missing number. Raises UsageError, which is a ValueError.
    """
    try:
        import pandas
    except ImportError:
        raise UsageError("this needs pandas; install it, or npu-probe's server extra") from None
    path, stamp, only_rank = Path(folder).expanduser(), "", None
    with suppress(UsageError):  # msprobe writes no summary.
        summary = Summary.load(path)
        stamp, only_rank = summary.stamp, summary.ranks[0].rank if summary.ranks else None
    try:
        stamp, ranks = details_files(path, stamp)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; give a results folder") from None
    if not ranks:
        raise UsageError(
            f"{path} holds no {DETAILS_PREFIX}_{stamp or '<time>'} file; give the -o of a check, "
            "or one job's folder in it"
        )
    rows = [
        [*row, only_rank if rank is None else rank]  # A dump's file has no rank in its name.
        for name, rank in sorted(ranks.items(), key=lambda file: file[1] or 0)
        for row in _rows(path / name)
    ]
    return pandas.DataFrame(rows, columns=list(_DTYPES), dtype=object).astype(_DTYPES)


def _rows(path: Path) -> Iterator[list[object]]:
    reader = table_reader.TableReader(tables.DETAILS, ("API Name", "Status"))
    for cells in reader.read(path, whole=True):
        row: list[object] = []
        for column, dtype, cell in zip(tables.DETAILS, _DTYPES.values(), cells, strict=False):
            try:
                if column == "Status":
                    row.append(table_reader.STATUSES[cell.strip().lower()].value)
                else:
                    row.append(_PARSERS[dtype](cell))
            except (KeyError, ValueError):
                raise UsageError(
                    f"{path}, line {reader.line}: {column} cannot be {cell[:40]!r}; correct it, or "
                    "delete the row"
                ) from None
        yield row
