"""Ties each kernel to the API call that launched it, or that it differentiates.

Autograd numbers its nodes in the order that a thread makes them. So each API call claims the
numbers that were used while it ran, and a backward kernel looks up the number of the running node.
"""

import threading
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from probe_agent.pytorch.places import Place, Places

# A job with no optimizer is one endless step. Its oldest graphs are long gone.
_MAX_NODES = 500_000
# Nodes that were made while no hook was installed belong to nobody.
_MAX_UNSEEN_NODES = 8


@dataclass
class Origin:
    """A call in the job's code. Its place is looked up only if it comes to matter."""

    api: str
    place: Place | None = None


class _Thread(threading.local):
    api: Origin | None = None
    claimed = 0
    in_own_backward = False


class Labels:
    def __init__(self) -> None:
        self._places = Places()
        self._thread = _Thread()
        self._home = threading.get_ident()
        self._counters: Counter[str] = Counter()
        self._origins: OrderedDict[tuple[int, int], Origin] = OrderedDict()

    def begin_step(self) -> None:
        self._counters.clear()
        self._origins.clear()
        self._places.begin_step()
        self.skip_unseen()

    def skip_unseen(self) -> None:
        """Call this when the hooks go in."""
        self._thread.claimed = torch._C._autograd._get_sequence_nr()

    def enter_api(self, name: str) -> bool:
        """Return False for a call that is only part of a backward formula or hook."""
        if self._thread.api is not None:
            return False
        if torch._C._current_autograd_node() is not None and not self._recomputing():
            return False
        # A custom autograd.Function makes its node before the first API call of its forward.
        self._claim(Origin(""), _MAX_UNSEEN_NODES)
        self._thread.api = Origin(self._numbered(name))
        return True

    def exit_api(self) -> None:
        origin, self._thread.api = self._thread.api, None
        if origin is not None:
            self._claim(origin, _MAX_NODES)

    @contextmanager
    def backward(self) -> Iterator[None]:
        thread = self._thread
        outer = thread.api, thread.in_own_backward
        thread.api, thread.in_own_backward = None, True
        try:
            yield
        finally:
            thread.api, thread.in_own_backward = outer

    def kernel(self, name: str) -> tuple[str, bool, Place]:
        """Return a kernel's API name, whether it runs backward, and its place.

        `name` is what it is called when it stands under no API.
        """
        if (origin := self._thread.api) is not None:
            return origin.api, False, self._place(origin)
        node = torch._C._current_autograd_node()
        place = self._places.here()
        if node is None or place.recomputing:
            origin = Origin(self._numbered(name), place)
            self._claim(origin, _MAX_UNSEEN_NODES)
            return origin.api, False, place
        origin = self._origin_of(node._sequence_nr()) or Origin("", place)
        self._claim(origin, _MAX_UNSEEN_NODES)  # For a second derivative.
        return origin.api or self._numbered(name), True, self._place(origin)

    def _recomputing(self) -> bool:
        return torch.is_grad_enabled() or self._places.here().recomputing

    def _origin_of(self, number: int) -> Origin | None:
        # A device's autograd thread runs the nodes of the job's thread. But when it recomputes a
        # checkpoint, it makes nodes of its own, whose numbers start again from 0.
        if self._thread.in_own_backward and (
            own := self._origins.get((threading.get_ident(), number))
        ):
            return own
        return self._origins.get((self._home, number))

    def _numbered(self, name: str) -> str:
        self._counters[name] += 1
        return f"{name}.{self._counters[name] - 1}"

    def _place(self, origin: Origin) -> Place:
        if origin.place is None:
            origin.place = self._places.here()
        return origin.place

    def _claim(self, origin: Origin, most: int) -> None:
        first, end = self._thread.claimed, torch._C._autograd._get_sequence_nr()
        if first == end:
            return
        self._thread.claimed = end
        self._place(origin)
        for number in range(max(first, end - most), end):
            self._origins[threading.get_ident(), number] = origin
        while len(self._origins) > _MAX_NODES:
            self._origins.popitem(last=False)
