"""The worker processes of a dump's check. A call that crashes or hangs one costs one SKIP."""

import contextlib
import json
import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from probe_proto.errors import UsageError
from probe_server.replay.failure import failed
from probe_server.run_ut.messages import Answer, Setup, Task

# Without the working folder on the path, where a user's file could shadow a module.
_START = (
    "import sys; del sys.path[0]; import json, os; from probe_server.run_ut import worker; "
    "worker.main(os.fdopen(int(sys.argv[1]), 'w'), worker.Setup(**json.loads(sys.argv[2])))"
)
_START_SECONDS = 300.0  # Importing torch from a cold network disk is slow.
_DYING_SECONDS = 5.0  # For the exit status of a worker that has closed its end.


class _Worker:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.events, theirs = os.pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, str(theirs), json.dumps(asdict(setup))],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            # Threads that spin between small kernels made a busy machine four times slower.
            env={"OMP_WAIT_POLICY": "PASSIVE", **os.environ},
            pass_fds=[theirs],
            start_new_session=True,  # Ctrl-C is for the command, which then ends its workers.
        )
        os.close(theirs)
        self.ready = False
        self.heard = time.monotonic()
        self.job: tuple[int, Task] | None = None
        self.answers: list[Answer] = []
        self._rest = b""

    def send(self, number: int, task: Task) -> None:
        assert self._process.stdin is not None
        self.job, self.answers, self.heard = (number, task), [], time.monotonic()
        try:
            line = json.dumps([task.name, task.forward, task.backward])
        except RecursionError:
            line = json.dumps([task.name, None])
        with contextlib.suppress(OSError):  # Its end shows when its events are read.
            self._process.stdin.write(f"{line}\n".encode())
            self._process.stdin.flush()

    def read(self) -> list[dict[str, Any]] | None:
        """Return None if it has ended."""
        if not (data := os.read(self.events, 1 << 20)):
            return None
        self.heard = time.monotonic()
        *lines, self._rest = (self._rest + data).split(b"\n")
        return [json.loads(line) for line in lines]

    def stop(self, grace: float = 0.0) -> str:
        """Return how it ended."""
        code = None
        with contextlib.suppress(subprocess.TimeoutExpired):
            code = self._process.wait(grace)
        self._process.kill()
        self._process.wait()
        os.close(self.events)
        with contextlib.suppress(OSError):
            self._process.stdin.close()  # type: ignore[union-attr]
        if code is None:  # The signal was ours, and tells nothing.
            return "it stopped answering"
        if code == -signal.SIGKILL:
            return "killed, perhaps for lack of memory"
        return f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit status {code}"


class Pool:
    def __init__(self, setups: Sequence[Setup], seconds: float) -> None:
        self.devices: set[str] = set()
        self._seconds = seconds
        self._selector = selectors.DefaultSelector()
        self._workers: list[_Worker] = []
        self._finished: dict[int, tuple[Task, list[Answer]]] = {}
        for setup in setups:
            self._start(setup)

    def close(self) -> None:
        while self._workers:
            self._stop(self._workers[0])

    def wait_until_ready(self) -> None:
        """Raises UsageError."""
        while not all(worker.ready for worker in self._workers):
            self._listen()

    def results(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, list[Answer]]]:
        """Yield each task's answers, in the order of the tasks."""
        waiting, due = enumerate(tasks), 0
        upcoming = next(waiting, None)
        while True:
            for worker in self._workers:
                if upcoming is not None and worker.ready and worker.job is None:
                    worker.send(*upcoming)
                    upcoming = next(waiting, None)
            while due in self._finished:
                yield self._finished.pop(due)
                due += 1
            if upcoming is None and all(worker.job is None for worker in self._workers):
                return
            self._listen()

    def _listen(self) -> None:
        for key, _ in self._selector.select(timeout=1):
            worker: _Worker = key.data
            if (events := worker.read()) is None:
                ending = self._stop(worker, _DYING_SECONDS)
                self._replace(worker, f"it crashed the process ({ending})")
            for event in events or ():
                self._hear(worker, event)
        for worker in list(self._workers):
            limit = self._seconds if worker.ready else _START_SECONDS
            if (worker.job or not worker.ready) and time.monotonic() - worker.heard > limit:
                self._stop(worker)
                self._replace(worker, f"it made no progress for {limit:g} s")

    def _hear(self, worker: _Worker, event: dict[str, Any]) -> None:
        if "refused" in event:
            raise UsageError(event["refused"])
        if "ready" in event:
            worker.ready = True
            self.devices.add(event["ready"])
        elif "answer" in event:
            worker.answers.append(Answer.decode(event["answer"]))
        elif "done" in event:
            self._finish(worker)
            if not event["done"]:  # Its device fails from now on.
                self._stop(worker)
                self._start(worker.setup)

    def _replace(self, worker: _Worker, cause: str) -> None:
        if not worker.ready:
            raise UsageError(
                f"a worker could not start: {cause}; see above, and check that "
                f"`{sys.executable} -c 'import torch'` works"
            )
        if worker.job is not None:
            unanswered = worker.job[1].directions[len(worker.answers) :]
            worker.answers += [
                Answer.skipped(each, failed(f"run again, {cause}")) for each in unanswered
            ]
            self._finish(worker)
        self._start(worker.setup)

    def _finish(self, worker: _Worker) -> None:
        assert worker.job is not None
        number, task = worker.job
        self._finished[number], worker.job = (task, worker.answers), None

    def _start(self, setup: Setup) -> None:
        self._workers.append(worker := _Worker(setup))
        self._selector.register(worker.events, selectors.EVENT_READ, worker)

    def _stop(self, worker: _Worker, grace: float = 0.0) -> str:
        self._workers.remove(worker)
        self._selector.unregister(worker.events)
        return worker.stop(grace)
