"""Tells the job's exceptions and waits from the agent's own."""

import threading
import time
import traceback
from collections.abc import Callable
from itertools import pairwise


def on_the_jobs_behalf(action: Callable[[], object]) -> None:
    """Run `action`. Whatever it raises is the job's."""
    action()


def pass_on_if_the_jobs(error: BaseException) -> None:
    """Raise `error` again if it is the job's, as is one from a signal handler.

    A handler can run inside any of our code. Only it is called with the frame that it interrupts.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for caller, called in pairwise(frames):
        # No deeper than `*args`, since the job's own values may nest without end.
        groups = (v if type(v) is tuple else (v,) for v in list(called.f_locals.values()))
        handles_signal = any(value is caller for group in groups for value in group)
        if handles_signal or called.f_code is on_the_jobs_behalf.__code__:
            raise error


class _Waits(threading.local):
    seconds = 0.0


_waits = _Waits()


def working_time() -> float:
    """Return a time that stands still in `wait`, when the device does the job's own work."""
    return time.perf_counter() - _waits.seconds


def wait(synchronize: Callable[[], object]) -> None:
    """Run `synchronize` off the agent's clock. Whatever it raises is the job's."""
    began = time.perf_counter()
    on_the_jobs_behalf(synchronize)
    _waits.seconds += time.perf_counter() - began
