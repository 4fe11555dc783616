"""Gaps in processes that have no stream. Each is left as an empty file, for a rank to report."""

import contextlib
import os
import tempfile
from enum import Enum

from probe_agent.runtime import log
from probe_agent.settings import Settings


class StrayGap(Enum):
    POOL = (
        "a worker of a process pool runs a model, and such workers are not checked; to check it, "
        "run the model in a Process or under torch.multiprocessing.spawn"
    )
    CHILD_OF_A_BLOCK = (
        "a child process runs a model, and an agent that a script starts checks only its own "
        "process; to check it, start one in the child, or run the job under probe-agent"
    )
    FAILURE = "the agent failed in a process of the job; the job's log has the cause"


def leave(settings: Settings, gap: StrayGap) -> None:
    """This never raises. Only the first process to leave a gap logs it."""
    try:
        os.close(os.open(_path(settings, gap), os.O_CREAT | os.O_EXCL, 0o600))
    except FileExistsError:
        return
    except OSError:
        pass
    if gap is not StrayGap.FAILURE:  # Which has a message of its own.
        log.say_once(f"stray-{gap.name}", f"the check is incomplete: {gap.value}")


def collect(settings: Settings) -> list[str]:
    """Return the reasons that were left, which no other process then gets."""
    reasons = []
    for gap in StrayGap:
        with contextlib.suppress(OSError):
            os.unlink(_path(settings, gap))
            reasons.append(gap.value)
    return reasons


def _path(settings: Settings, gap: StrayGap) -> str:
    folder = os.environ.get(log.LAUNCH_FOLDER) or tempfile.gettempdir()
    return os.path.join(folder, f"probe-gap-{settings.launch_id}-{gap.name}")
