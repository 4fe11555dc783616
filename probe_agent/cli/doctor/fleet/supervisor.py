"""Runs one rank's work in a child process, and notes how far that gets."""

import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from probe_agent.cli.doctor.fleet.records import Case, RankRecord, Results

_START_SECONDS = 120.0  # Beyond the timeout, to load torch and set up the device.
_POLL_SECONDS = 0.2
_EXIT_SECONDS = 5.0
# Without these, cuBLAS and CANN may sum a product in another order each time.
_DETERMINISTIC = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "CLOSE_MATMUL_K_SHIFT": "1"}


class Supervisor:
    """Fills a rank's record. `goes_on` is called often, and returns False to stop the work."""

    def __init__(self, record: RankRecord, timeout: float, goes_on: Callable[[], bool]) -> None:
        self._record, self._timeout, self._goes_on = record, timeout, goes_on
        self._environment = {**os.environ, **_DETERMINISTIC}
        self._case = ""  # The last that was begun.

    def run(self, seconds: float = 0, disputed: Sequence[str] = ()) -> None:
        """Repeat all cases for `seconds`, or measure the `disputed` ones against float64."""
        ours, theirs = os.pipe()
        python = [sys.executable, "-X", "faulthandler"]  # Or a crash would say nothing.
        arguments = map(str, (theirs, self._record.local_rank, seconds, *disputed))
        with open(ours, "rb", buffering=0) as pipe:
            try:
                child = subprocess.Popen(
                    [*python, "-m", "probe_agent.cli.doctor.fleet.process", *arguments],
                    env=self._environment,
                    pass_fds=[theirs],
                )
            finally:
                os.close(theirs)
            self._case = ""
            problem = "failed"
            try:
                problem = self._follow(child, pipe.fileno())
            finally:
                with suppress(subprocess.TimeoutExpired):
                    child.wait(0 if problem else _EXIT_SECONDS)
                child.kill()  # One that is stuck in a driver may never end, so nothing waits.
        self._record.problem = self._record.problem or problem

    def _follow(self, child: "subprocess.Popen[bytes]", pipe: int) -> str:
        """Return why the work ended early, or nothing."""
        heard = time.monotonic()
        for events in _events(pipe):
            status = None if events else child.poll()
            for event in events or ():
                heard = time.monotonic()
                if "end" in event:
                    return str(event["end"])
                if "failure" in event:
                    return f"failed {self._place()}: {event['failure']}"
                self._note(event)
            if not self._goes_on():
                return "stopped early, on a signal"
            if status is not None and (events is None or not _is_readable(pipe, 0)):
                how = signal.strsignal(-status) if status < 0 else f"status {status}"
                return f"crashed {self._place()}: {how}"
            patience = self._timeout + (0 if self._case else _START_SECONDS)
            if time.monotonic() - heard > patience:
                return f"hung {self._place()}: no result for {patience:g} s"
        raise AssertionError("the events have no end")

    def _place(self) -> str:
        if not self._case:
            return "before its first operator"
        case = Case.parse(self._case)
        return f"in {case.exercise} in {case.dtype}"

    def _note(self, event: Mapping[str, Any]) -> None:
        record = self._record
        if "case" in event:
            self._case = event["case"]
        elif "refused" in event:
            record.refused[self._case] = event["refused"]
        elif "digests" in event:
            results = record.results.setdefault(self._case, Results())
            results.beyond_rounding += event["beyond_rounding"]
            for digest, runs in event["digests"].items():
                results.count(digest, runs)
        else:
            vars(record.results[self._case] if "measured" in event else record).update(event)


def _events(pipe: int) -> Iterator[list[dict[str, Any]] | None]:
    """Yield those that have come, several times a second, or None once the pipe is closed."""
    rest = b""
    while True:
        if not _is_readable(pipe, _POLL_SECONDS):
            yield []
        elif data := os.read(pipe, 1 << 16):
            *lines, rest = (rest + data).split(b"\n")
            yield list(map(json.loads, lines))
        else:
            time.sleep(_POLL_SECONDS)
            yield None


def _is_readable(pipe: int, seconds: float) -> bool:
    return bool(select.select([pipe], [], [], seconds)[0])
