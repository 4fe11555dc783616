"""The meaning of `scope` and `list` in config.json, which choose calls by their names."""

from collections.abc import Sequence

from probe_proto import config
from probe_proto.errors import UsageError


class CallFilter:
    """A filter for the calls that satisfy both `scope` and `list`. An empty one admits all.

    `scope` is the first and the last call of a range within each step. `list` holds parts of names.
    The `names` of a call are its own and those of the modules around it, so a module that matches
    brings all that is inside it. A task calls `admits` once for each call, in their order.
    """

    def __init__(self, scope: Sequence[str] = (), parts: Sequence[str] = ()) -> None:
        self.restricts = bool(scope or parts)
        self._scope = scope
        self._parts = parts
        self._began = self._reached_last = False

    def begin_step(self) -> None:
        self._began = self._reached_last = False

    def admits(self, names: Sequence[str]) -> bool:
        return self._in_scope(names) and self.lists(names)

    def lists(self, names: Sequence[str]) -> bool:
        """Return whether `list` alone lets a call through. This may be asked at any time."""
        return not self._parts or any(part in name for part in self._parts for name in names)

    def names_outright(self, names: Sequence[str]) -> bool:
        """Return whether the user asked for the call itself, and not only for a range around it."""
        listed = bool(self._parts) and self.lists(names)
        return listed or any(name in self._scope for name in names)

    @property
    def unmet(self) -> str:
        """The name in `scope` that this step is still waiting for, if any."""
        if not self._scope or self._reached_last:
            return ""
        first, last = self._scope
        return last if self._began else first

    def _in_scope(self, names: Sequence[str]) -> bool:
        if not self._scope:
            return True
        first, last = self._scope
        self._began = self._began or first in names
        if self._began and last in names:  # True for each part of the last call.
            self._reached_last = True
            return True
        return self._began and not self._reached_last


def read_scope(section: config.Section, verb: str) -> tuple[str, ...]:
    """Return a task's `scope`. `verb` is what the task does to a call. Raises UsageError."""
    if len(scope := section.names("scope")) not in (0, 2):
        raise UsageError(
            f"{section.where('scope')} takes two names, the first and the last call to {verb}, "
            'like ["Functional.linear.0.forward", "Functional.silu.1.forward"]'
        )
    return scope
