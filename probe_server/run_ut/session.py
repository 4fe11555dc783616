"""Takes a plan through the workers, for either command, and shows its progress."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from probe_server.dumps.dump import Dump
from probe_server.limits import usable_cores
from probe_server.report.terminal import Terminal
from probe_server.run_ut.messages import Answer, Setup
from probe_server.run_ut.plan import Plan
from probe_server.run_ut.pool import Pool
from probe_server.run_ut.results import position

_LINE_SECONDS = 30.0


class _ProgressBar:
    def __init__(self, total: int) -> None:
        self._bar = tqdm(total=total, desc="checked", unit=" APIs", disable=None, leave=False)
        self._total, self._done, self._shown = total, 0, time.monotonic()

    def advance(self) -> None:
        self._done += 1
        self._bar.update()
        if self._bar.disable and time.monotonic() - self._shown > _LINE_SECONDS:
            self._shown = time.monotonic()
            print(f"checked {self._done:,} of {self._total:,} APIs", file=sys.stderr, flush=True)

    def close(self) -> None:
        self._bar.close()


# It takes a call's name and answers, and returns what to tell the user at once.
Record = Callable[[str, list[Answer]], list[str]]


def setup_for(dump: Dump, folder: Path, stamp: str, jit_compile: bool) -> Setup:
    return Setup(
        str(dump.tensor_folder),
        "",
        str(folder),
        stamp,
        *position(dump),
        jit_compile=jit_compile,
        framework=dump.framework,
        ours="format" in dump.header,
        # The releases that do not name their framework are those before 1.2.1.
        inputs_after="framework" not in dump.header,
    )


@contextmanager
def workers(setup: Setup, devices: Sequence[str], count: int, seconds: float) -> Iterator[Pool]:
    """Start `count` workers, which take `devices` in turn. Raises UsageError."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    threads = max(int(asked) if asked.isdecimal() else usable_cores() // max(count, 1), 1)
    setups = [
        replace(setup, device=devices[n % len(devices)], threads=threads) for n in range(count)
    ]
    with closing(Pool(setups, seconds)) as pool:
        pool.wait_until_ready()
        yield pool


def carry_out(plan: Plan, pool: Pool, record: Record) -> None:
    terminal = Terminal()
    with closing(_ProgressBar(len(plan.tasks))) as progress:
        for task, answers in pool.results(plan.tasks):
            for line in record(task.name, answers):
                terminal.say(line)
            progress.advance()
    for call, answers in plan.skips:
        record(call, answers)
