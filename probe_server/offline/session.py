"""Takes a plan through the workers, for either command."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from probe_server.dumps.dump import Dump
from probe_server.intake.limits import usable_cores
from probe_server.offline.messages import Answer, Setup
from probe_server.offline.plan import Plan
from probe_server.offline.pool import Pool
from probe_server.offline.progress import Progress
from probe_server.offline.results import position
from probe_server.report.terminal import Terminal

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
    with closing(Progress(len(plan.tasks))) as progress:
        for task, answers in pool.results(plan.tasks):
            for line in record(task.name, answers):
                terminal.say(line)
            progress.advance()
    for call, answers in plan.skips:
        record(call, answers)
