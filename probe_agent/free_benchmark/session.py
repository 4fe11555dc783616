"""One rank's free benchmark: it judges calls, counts them, and writes the two files.

All ranks share free_benchmark.csv, and each has a free_benchmark_rank<N>.json with its counts.
"""

import contextlib
import csv
import fcntl
import io
import json
import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from probe_agent.free_benchmark import verdict
from probe_agent.free_benchmark.adapter import NotChecked, Rerun, Tensor, Tensors, attempt
from probe_agent.free_benchmark.settings import BenchmarkSettings
from probe_agent.runtime import log
from probe_agent.runtime.identity import Rank
from probe_agent.runtime.rank_state import RankState
from probe_proto.files import write_atomically

_OUTCOMES = ("consistent", "inconsistent", "fixed")


class Dialect(NamedTuple):
    """The words in which msprobe's CSV differs between frameworks."""

    mode_column: str
    changed_sign: str


class Session(RankState):
    """The free benchmark of one process. The adapter calls it from any thread that computes."""

    def __init__(
        self,
        settings: BenchmarkSettings,
        tensors: Tensors,
        dialect: Dialect,
        find_rank: Callable[[], Rank],
    ) -> None:
        super().__init__(settings.ranks, settings.steps, find_rank)
        self.held_bytes = 0  # Of the copies that wait for a backward pass.
        self._settings = settings
        self._tensors = tensors
        self._dialect = dialect
        self._table = settings.folder / "free_benchmark.csv"
        self._lock = threading.Lock()
        self._counts = dict.fromkeys(_OUTCOMES, 0)
        self._reasons: Counter[str] = Counter()
        self._announced: set[str] = set()
        self._problem = ""
        self._owes_summary = False

    @contextlib.contextmanager
    def checking(self, refusal: type[Exception] = NotChecked) -> Iterator[None]:
        """Count the call as left out if the block raises NotChecked, or the adapter's `refusal`."""
        try:
            yield
        except (NotChecked, refusal) as reason:
            self.count_not_checked(str(reason))

    def judge(
        self, step: int, call: str, rerun: Rerun, outputs: Sequence[Tensor | None] | None = None
    ) -> None:
        """Perturb a call, and write a row for each output that does not hold.

        `call` is such as `Functional.linear.0`. Without the job's own `outputs`, a first run on
        the copies gives them.
        """
        mode, forward = self._settings.mode, self._settings.stage == "forward"
        findings = None
        with self.checking(), attempt("comparing its results failed"), self._tensors.computing():
            outputs = rerun.run(rerun.inputs) if outputs is None else outputs
            findings = verdict.judge(mode, rerun, outputs, self._tensors, forward)
        if findings is not None and outputs is not None and self.chosen:
            self.count("inconsistent" if findings else "consistent")
            if findings:
                self._report(step, call, outputs, findings)

    def count(self, outcome: str) -> None:
        with self._lock:
            self._counts[outcome] += 1

    def count_compiled(self) -> None:
        self.count_not_checked("the calls inside a compiled function are not seen")

    def count_not_checked(self, reason: str) -> None:
        if self.joined and self.chosen:
            with self._lock:
                self._reasons[reason] += 1

    def hold(self, rerun: Rerun, size: int) -> None:
        """Count `size` in `held_bytes` for as long as `rerun` lives."""
        self.held_bytes += size
        weakref.finalize(rerun, self._release, size)

    def begin_step(self, step: int) -> None:
        if self.wanted and self.joined:
            self._save_counts()
        super().begin_step(step)

    def finish(self, withdrawn: bool = False) -> None:
        owed, self._owes_summary = self._owes_summary, False
        self._stop()
        if owed and not withdrawn:
            self._say_summary()
            self._save_counts()

    def fail(self, error: BaseException) -> None:
        log.say(f"the free benchmark is off, and the job goes on: {error!r}", self.rank.number)
        if not isinstance(error, OSError):
            log.write_traceback(error)
        self._problem = repr(error)
        self._stop()

    def disown(self) -> None:
        self._owes_summary = False
        super().disown()

    def _on_join(self, before: Rank) -> None:
        if self.joined and self.rank.number == before.number:
            return
        # A process group that starts late may tell a process that it is another rank.
        self._counts, self._reasons = dict.fromkeys(_OUTCOMES, 0), Counter()
        self._owes_summary = False
        if self.chosen:
            self._append([])
            self._owes_summary = True

    def _release(self, size: int) -> None:
        self.held_bytes -= size

    def _report(
        self,
        step: int,
        call: str,
        outputs: Sequence[Tensor | None],
        findings: Sequence[verdict.Finding],
    ) -> None:
        rank, mode, stage = self.rank.number, self._settings.mode, self._settings.stage
        where, rows = [rank, mode, stage, step, f"{call}.{stage}"], []
        for index, ratio, _ in findings:
            output = outputs[index]
            assert output is not None
            change = self._dialect.changed_sign if ratio is None else ratio
            position = index if len(outputs) > 1 else None
            rows.append([*where, change, output.dtype, output.shape, position])
        self._append(rows)
        if (api := call.rpartition(".")[0]) not in self._announced:
            self._announced.add(api)
            log.say(f"{call}.{stage}, step {step}, {mode}: {findings[0].cause}", rank)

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

    def _save_counts(self) -> None:
        with self._lock:
            counts = {**self._counts, "not_checked": self._reasons.total()}
            content = {"format": 1, "counts": counts, "reasons": dict(self._reasons)}
        text = json.dumps({**content, "problem": self._problem}, indent=1) + "\n"
        path = self._settings.folder / f"free_benchmark_rank{self.rank.number}.json"
        write_atomically(path, text.encode(), concurrent=True)

    def _say_summary(self) -> None:
        shown = ("fixed",) if self._settings.fixes else ("inconsistent", "consistent")
        counts = ", ".join(f"{self._counts[key]} {key}" for key in shown)
        lines = [f"free benchmark: {counts}, {self._reasons.total()} left out; see {self._table}"]
        lines += [f"  {count} left out: {reason}" for reason, count in self._reasons.most_common()]
        if not any(self._counts.values()):
            lines.append("  no call was checked; see step, scope, list and pert_mode in the config")
        for line in lines:
            log.say(line, self.rank.number)
