"""Tells the job's exceptions from the agent's own."""

import traceback
from collections.abc import Callable
from itertools import pairwise

from probe_proto.call import leaves


def on_the_jobs_behalf(action: Callable[[], object]) -> None:
    """Run `action`. Whatever it raises is the job's."""
    action()


def pass_on_if_the_jobs(error: BaseException) -> None:
    """Raise `error` again if it is the job's, as is one from a signal handler.

    A handler can run inside any of our code. Only it is called with the frame that it interrupts.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for caller, called in pairwise(frames):
        handles_signal = any(value is caller for value in leaves(list(called.f_locals.values())))
        if handles_signal or called.f_code is on_the_jobs_behalf.__code__:
            raise error
