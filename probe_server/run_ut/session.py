"""The command's side of a dump's check: it takes a plan through workers, and shows progress."""

import asyncio
import math
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tqdm import tqdm

from probe_proto.host import usable_cores
from probe_proto.stream import Record
from probe_server.replay.skip_reasons import failed
from probe_server.run_ut.tasks import Plan, Setup, Task, TaskAnswer
from probe_server.workers.pool import Failure, WorkerPool
from probe_server.workers.process import WorkerProcess
from probe_server.workers.protocol import WorkerSetup, to_json
from probe_server.workers.worker_handle import Request

_LINE_SECONDS = 30.0


class DumpPool(WorkerPool[TaskAnswer]):
    """The workers of `run-ut` and `overflow-check`, which take the named devices in turn."""

    results_type = list[TaskAnswer]
    most_load = 0  # A task's size says nothing of its cost, so a worker holds one at a time.
    no_worker_seconds = math.inf  # A worker that cannot be replaced ends the command.

    def __init__(self, setup: Setup, names: Sequence[str], size: int, seconds: float) -> None:
        super().__init__(size, seconds)
        self.devices: set[str] = set()  # Those that the workers found under the names.
        self._setup, self._names = setup, names
        self._supervisors: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> "DumpPool":
        self._supervisors = await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()
        for task in self._supervisors:
            task.cancel()
        # Under Python 3.10, Ctrl-C may have ended one, and asyncio would log its traceback.
        await asyncio.gather(*self._supervisors, return_exceptions=True)

    async def run(self, plan: Plan, record: Callable[[str, list[TaskAnswer]], None]) -> None:
        """Give `record` each call's name and answers, in order."""
        unsent, total, shown = iter(plan.tasks), len(plan.tasks), time.monotonic()
        sent: deque[tuple[Task, asyncio.Future[list[TaskAnswer]]]] = deque()

        def submit_next(_: object = None) -> None:
            if task := next(unsent, None):
                sent.append((task, future := self.submit(Request(_encode(task)))))
                future.add_done_callback(submit_next)

        for _ in range(2 * self.size):  # So that the queue holds each worker's next.
            submit_next()
        with tqdm(total=total, desc="checked", unit=" APIs", disable=None, leave=False) as bar:
            for number in range(1, total + 1):
                task, future = sent.popleft()
                awaited: list[asyncio.Future[Any]] = [future, *self._supervisors]
                done, _ = await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED)
                ended = future if future in done else done.pop()  # A supervisor ends by raising.
                record(task.name, ended.result()[: len(task.directions)])
                bar.update()
                if bar.disable and time.monotonic() - shown > _LINE_SECONDS:
                    shown = time.monotonic()
                    print(f"checked {number:,} of {total:,} APIs", file=sys.stderr, flush=True)
        for call, answers in plan.skips:
            record(call, answers)

    async def start_worker(self, number: int) -> WorkerProcess:
        name, asked = self._names[number % len(self._names)], os.environ.get("OMP_NUM_THREADS", "")
        threads = max(int(asked) if asked.isdecimal() else usable_cores() // self.size, 1)
        settings = to_json(replace(self._setup, device=name)).decode()
        # Or torch loads an installed torch_npu, which fails without CANN.
        env = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"} if name == "cpu" else {}
        setup = WorkerSetup(f"{__package__}.check:DumpHandler", settings, threads)
        process = await WorkerProcess.worker(setup, False, **env)
        self.devices.add(process.greeting.decode())
        return process

    def on_failure(self, request: Request[TaskAnswer], failure: Failure, cause: str) -> None:
        """Skip both directions that are unanswered. `run` drops one that the task lacks."""
        reason = f"run again, it crashed the process ({cause})"
        if failure is Failure.HUNG:
            reason = f"run again, it made no progress for {self.hang_seconds:g} s"
        skips = [TaskAnswer.skipped(backward, failed(reason)) for backward in (False, True)]
        self.finish(request, request.results + skips[len(request.results) :])

    def explain_start_failure(self, cause: str) -> str:
        if "torch_npu" not in cause:
            return super().explain_start_failure(cause)
        remedy = "source CANN's set_env.sh, or check on the CPU with `-d cpu`"
        return f"a worker could not start ({cause}); {remedy}"


def _encode(task: Task) -> Record:
    try:
        header = to_json(task)
    except RecursionError:  # The worker then reports a bad entry.
        header = to_json(Task(task.name, None))
    return Record(bytearray(header), bytearray(), 0, 0)
