"""What the online check may fail to see: unreadable calls, and models outside its hooks."""

import contextlib
import os
import re
from enum import Enum
from functools import lru_cache

from probe_agent.runtime import log
from probe_agent.runtime.job_errors import pass_on_if_the_jobs
from probe_agent.settings import Settings
from probe_proto.call import READ_FAILED

_MODEL_WORK = re.compile(
    r"backward|grad|_*(r|batch)?matmul\w*|b?mm|mv|(add|badd)b?m[mv]_?|(bi)?linear(_dynamic)?|dense"
    r"|einsum|tensordot|_(scaled|int|grouped|weight_\w+)_mm|linalg_(?!\w*norm)\w+"
    r"|conv(_transpose)?\dd|\w*attention\w*|(layer|batch|group|instance|rms)_?norm|lstm|gru"
    r"|embedding(_bag)?|(log_?)?softmax|(leaky_)?relu_?|gelu|silu|tanh|sigmoid"
    r"|cross_entropy|\w+_loss|npu_\w*(matmul|linear|norm|glu|gelu|rotary)\w*",
    re.IGNORECASE,
)


class Unreadable(Exception):
    """A call whose values cannot be copied. The text says why."""


class ReadFailed(Unreadable):
    """A copy that an error of the agent's or the device's prevented, which makes it a gap."""

    def __init__(self, error: Exception) -> None:
        """Raises `error` if it is the job's."""
        pass_on_if_the_jobs(error)
        super().__init__(f"{READ_FAILED}{error!r}"[:200])
        self.error = error


class StrayGap(Enum):
    """A gap in a process that has no stream. It is left as an empty file, for a rank to report."""

    FAILURE = "the agent failed in a process of the job; the job's log has the cause"


@lru_cache(maxsize=4096)
def is_model_work(name: str) -> bool:
    """Tell a model's work from that of a thread which loads batches or weights, or logs figures.

    `name` is a function's, an operator's (`mm.default`) or an API's (`Mint.matmul`).
    """
    return any(map(_MODEL_WORK.fullmatch, name.split(".")))


def leave_stray(settings: Settings, gap: StrayGap) -> None:
    """Leave a gap for a rank to report. This never raises."""
    with contextlib.suppress(OSError):
        os.close(os.open(_path(settings, gap), os.O_CREAT, 0o600))


def leave_failure(settings: Settings, error: Exception) -> None:
    """Log that the agent could not begin in this process, and leave that as a gap."""
    log.say_failure("this process runs unchecked", error)
    leave_stray(settings, StrayGap.FAILURE)


def collect_stray(settings: Settings) -> list[str]:
    """Return the reasons that were left, which no other process then gets."""
    reasons = []
    for gap in StrayGap:
        with contextlib.suppress(OSError):
            os.unlink(_path(settings, gap))
            reasons.append(gap.value)
    return reasons


def _path(settings: Settings, gap: StrayGap) -> str:
    return os.path.join(settings.common_folder, f"probe-gap-{settings.launch_id}-{gap.name}")
