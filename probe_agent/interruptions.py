"""Tells the job's exceptions from the agent's own."""

import traceback
from itertools import pairwise

from probe_proto.call import leaves


def pass_on_if_the_jobs(error: BaseException) -> None:
    """Raise `error` again if it comes from a signal handler, which can run inside any of our code.

    Only a handler is called with the very frame that it interrupts.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for interrupted, called in pairwise(frames):
        if any(value is interrupted for value in leaves(list(called.f_locals.values()))):
            raise error
