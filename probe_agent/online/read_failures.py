"""Reports the calls that the agent failed to read, as opposed to those that it declines to."""

import traceback

from probe_agent.online.checker import Checker
from probe_agent.runtime import log
from probe_agent.runtime.guard import pass_on_if_the_jobs
from probe_proto.call import READ_FAILED


class Unreadable(Exception):
    """The text says why a call's values cannot be copied."""


class ReadFailed(Unreadable):
    """An error of the agent's or the device's kept them from being copied."""

    def __init__(self, error: Exception) -> None:
        """Raises `error` if it is the job's."""
        pass_on_if_the_jobs(error)
        super().__init__(f"{READ_FAILED}{error!r}"[:200])
        self.error = error


class ReadFailures:
    def __init__(self, checker: Checker) -> None:
        self._checker = checker
        self._kinds: set[tuple[type, str, int | None]] = set()

    def note(self, reason: Unreadable) -> None:
        """A failure is a gap. The first of each type from each line has its traceback logged."""
        if not isinstance(reason, ReadFailed):
            return
        error = reason.error
        self._checker.note_gap(
            f"the agent failed to read some calls with {type(error).__name__}; "
            "the job's log has the traceback"
        )
        lines = [(f.f_code.co_filename, at) for f, at in traceback.walk_tb(error.__traceback__)]
        if (kind := (type(error), *lines[-1])) not in self._kinds:
            self._kinds.add(kind)
            log.write_traceback(error)
