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
from probe_server.report.table_reader import TableReader
from probe_server.verdict.outcome import Metrics

if TYPE_CHECKING:
    from pandas import DataFrame  # type: ignore[import-untyped]

__all__ = ["load"]

_COLUMNS = (*tables.DETAILS, tables.PROCESS, *tables.MAGNITUDES)
# The name and dtype of each of those, and of the rank.
_DTYPES = {
    **dict.fromkeys(("api_name", "bench_dtype", "device_dtype", "shape"), "str"),
    **dict.fromkeys(Metrics._fields, "float64"),
    "status": "str", "message": "str", "step": "Int64", "module": "str", "source": "str",
    "error_to_allowed": "float64", "operator": "str", "process": "Int64",
    "max_magnitude": "float64", "non_finite_count": "Int64", "rank": "Int64",
}  # fmt: skip
_PARSERS = {"str": table_reader.plain, "float64": table_reader.number, "Int64": table_reader.step}


def load(folder: str | os.PathLike[str]) -> DataFrame:
    """Return the details files of one job, ours or msprobe's: a row for each output of each rank.

        details = load("probe-results/my-job")
        print(details[details.status == "error"].groupby(["operator", "rank"]).size())

    Of several runs in the folder, it is that of summary.json, or else the latest. What a file
    does not give is "" or a missing number. Raises UsageError, which is a ValueError.
    """
    pandas = table_reader.import_pandas()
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
    frames = [
        # A dump's file has no rank in its name.
        frame.assign(rank=only_rank if rank is None else rank).astype(_DTYPES)
        for name, rank in sorted(ranks.items(), key=lambda file: file[1] or 0)
        for frame in _frames(path / name)
    ]
    return pandas.concat(frames, ignore_index=True)


def _frames(path: Path) -> Iterator[DataFrame]:
    names = dict(zip(_COLUMNS, _DTYPES, strict=False))
    for frame in TableReader(path, _COLUMNS, ("API Name", "Status")).read(whole=True):
        for column, cells in frame.items():
            parse, values = _status if column == "Status" else _PARSERS[_DTYPES[names[column]]], {}
            for row, cell in cells.drop_duplicates().items():
                try:
                    values[cell] = parse(cell)
                except (KeyError, ValueError):
                    raise UsageError(
                        f"{path}, row {row}: {column} cannot be {cell[:40]!r}; correct it, or "
                        "delete the row"
                    ) from None
            frame[column] = cells.map(values)
        yield frame.rename(columns=names)


def _status(cell: str) -> str:
    return table_reader.STATUSES[cell.strip().lower()].value
