"""The names of a call's two entries."""

from __future__ import annotations

from typing import NamedTuple


class Names(NamedTuple):
    """An entry's name, and then those of the modules around it, from the innermost out."""

    forward: tuple[str, ...] = ()
    backward: tuple[str, ...] = ()

    def inner(self, forward: str, backward: str) -> Names:
        return Names((forward, *self.forward), (backward, *self.backward))
