"""Which calls of a chosen step are checked."""

import re
from collections.abc import Callable, Hashable, Sequence

from probe_agent.settings import Settings
from probe_proto.call import Fate, Site

# With dynamic shapes there is no end of signatures. Forgetting them only checks some again.
_MAX_SIGNATURES = 100_000
_MODULE_COUNTER = re.compile(r"^((?:Module|Cell)\..*\.(?:forward|backward))\.\d+$")


class Scope:
    """msprobe's `scope`: a step's calls from the first name to the last, or all if it has none."""

    def __init__(self, ends: Sequence[str]) -> None:
        self.ends = ends
        self._began = self._reached_last = False

    def begin_step(self) -> None:
        self._began = self._reached_last = False

    def admits(self, names: Sequence[str]) -> bool:
        """`names` are those of a call and of whatever it is part of."""
        if not self.ends:
            return True
        first, last = self.ends
        self._began = self._began or first in names
        if self._began and last in names:  # True for each part of the last call.
            self._reached_last = True
            return True
        return self._began and not self._reached_last

    @property
    def unmet(self) -> str:
        """The name that this step is still waiting for, if any."""
        return self.ends[self._began] if self.ends and not self._reached_last else ""


class Selection:
    """Applies msprobe's `scope` and `list`, and then the coverage."""

    def __init__(self, settings: Settings) -> None:
        self._sampling = settings.coverage == "sample"
        self._scope = Scope([_MODULE_COUNTER.sub(r"\1", name) for name in settings.scope])
        self._substrings = [_MODULE_COUNTER.sub(r"\1", name) for name in settings.names]
        self._signatures: set[int] = set()

    def begin_step(self) -> None:
        self._scope.begin_step()

    def decide(
        self, site: Site, modules: Sequence[str], signature: Callable[[], Hashable], room: bool
    ) -> Fate:
        """`modules` are those around the call, as `Module.<path>.<Class>`."""
        if self._scope.ends or self._substrings:
            names = [f"{name}.{site.direction}" for name in (site.api, *modules)]
            if not (self._scope.admits([*names, site.api]) and self._in_list(names)):
                return Fate.OUT_OF_SCOPE
        if self._sampling:
            key = hash(signature())
            if key in self._signatures:
                return Fate.REPEAT
            if not room:
                return Fate.RING_FULL
            if len(self._signatures) >= _MAX_SIGNATURES:
                self._signatures.clear()
            self._signatures.add(key)
        return Fate.TAKEN

    def _in_list(self, names: Sequence[str]) -> bool:
        # A module's name counts only where the entry says so: "linear" must not mean all of
        # `Module.linear_attention`.
        return not self._substrings or any(
            part in name
            for part in self._substrings
            for name in (names if part.startswith(("Module", "Cell")) else names[:1])
        )
