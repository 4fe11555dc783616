"""Tells a lack of the host's memory from an operator's own refusal. PyTorch has no type for it.

Evidence that is missing for lack of memory might have acquitted the device, so no verdict follows.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from probe_server.replay.failure import failed

RAN_OUT = failed("the server ran out of memory in the replay")
# How PyTorch, C++ and NumPy say it, also in the reason that a plugin's failure is given.
_SIGNS = ("can't allocate memory", "bad_alloc", "Unable to allocate", "MemoryError")


def ran_out(error: Exception) -> bool:
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in _SIGNS)


@contextmanager
def suppress_others(*kinds: type[Exception]) -> Iterator[None]:
    """As `contextlib.suppress`, but a lack of memory is raised."""
    try:
        yield
    except kinds as error:
        if ran_out(error):
            raise
