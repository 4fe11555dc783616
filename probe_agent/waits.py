"""Waiting for the job's device, which is no cost of the agent's."""

import threading
import time
from collections.abc import Callable

from probe_agent.interruptions import on_the_jobs_behalf


class _Waits(threading.local):
    seconds = 0.0


_waits = _Waits()


def working_time() -> float:
    """A clock that stands still in `wait`, when the device is doing the job's own work."""
    return time.perf_counter() - _waits.seconds


def wait(synchronize: Callable[[], object]) -> None:
    """Whatever it raises is the job's."""
    began = time.perf_counter()
    on_the_jobs_behalf(synchronize)
    _waits.seconds += time.perf_counter() - began
