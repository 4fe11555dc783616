"""free_benchmark.csv, which all ranks share, and one rank's account of what it checked."""

import contextlib
import csv
import fcntl
import io
import json
import os
import threading
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from probe_agent.free_benchmark.rerun import Tensor
from probe_agent.free_benchmark.settings import Settings
from probe_agent.free_benchmark.verdict import Finding
from probe_agent.runtime import log


class Dialect(NamedTuple):
    """Where msprobe's file differs between frameworks."""

    mode_column: str
    changed_sign: str


class Record:
    def __init__(self, settings: Settings, rank: int, dialect: Dialect) -> None:
        self._settings = settings
        self._rank = rank
        self._dialect = dialect
        self._table = settings.folder / "free_benchmark.csv"
        self._lock = threading.Lock()
        self._counts = {"consistent": 0, "inconsistent": 0, "fixed": 0}
        self._reasons: Counter[str] = Counter()
        self._announced: set[str] = set()
        self._problem = ""
        self._append([])

    def fixed(self) -> None:
        with self._lock:
            self._counts["fixed"] += 1

    def not_checked(self, reason: str) -> None:
        with self._lock:
            self._reasons[reason] += 1

    def judged(
        self, step: int, call: str, outputs: Sequence[Tensor | None], findings: Sequence[Finding]
    ) -> None:
        with self._lock:
            self._counts["inconsistent" if findings else "consistent"] += 1
        if not findings:
            return
        mode, stage = self._settings.mode, self._settings.stage
        rows = []
        for index, ratio, _ in findings:
            output = outputs[index]
            assert output is not None
            change = self._dialect.changed_sign if ratio is None else ratio
            position = index if len(outputs) > 1 else None
            where = [self._rank, mode, stage, step, f"{call}.{stage}"]
            rows.append([*where, change, output.dtype, output.shape, position])
        self._append(rows)
        if (api := call.rpartition(".")[0]) not in self._announced:
            self._announced.add(api)
            log.say(f"{call}.{stage}, step {step}, {mode}: {findings[0].cause}", self._rank)

    def stopped(self, problem: str) -> None:
        self._problem = problem

    def save(self) -> None:
        with self._lock:
            counts = {**self._counts, "not_checked": self._reasons.total()}
            account = {"format": 1, "counts": counts, "reasons": dict(self._reasons)}
        path = self._settings.folder / f"free_benchmark_rank{self._rank}.json"
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        draft.write_text(json.dumps({**account, "problem": self._problem}, indent=1) + "\n")
        draft.replace(path)

    def close(self) -> None:
        shown = ("fixed",) if self._settings.fixes else ("inconsistent", "consistent")
        counts = ", ".join(f"{self._counts[key]} {key}" for key in shown)
        lines = [f"free benchmark: {counts}, {self._reasons.total()} left out; see {self._table}"]
        lines += [f"  {count} left out: {reason}" for reason, count in self._reasons.most_common()]
        if not any(self._counts.values()):
            lines.append("  no call was checked; see step, scope, list and pert_mode in the config")
        for line in lines:
            log.say(line, self._rank)
        self.save()

    def _append(self, rows: list[list[object]]) -> None:
        descriptor = os.open(self._table, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o640)
        with open(descriptor, "wb") as file:
            with contextlib.suppress(OSError):  # Some shared file systems have no locks.
                fcntl.lockf(file, fcntl.LOCK_EX)
            text = io.StringIO()
            writer = csv.writer(text)
            if not os.fstat(descriptor).st_size:
                place = ("rank", self._dialect.mode_column, "stage", "step", "api_name")
                writer.writerow([*place, "max_rel", "dtype", "shape", "output_index"])
            writer.writerows(rows)
            file.write(text.getvalue().encode())
