"""Ties each kernel to the API call that launched it, or that it differentiates.

Autograd numbers its nodes in the order that a thread makes them. So each API call claims the
numbers that were used while it ran, and a backward kernel looks up the number of the running node.
"""

import threading
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch

from probe_agent.pytorch import compat
from probe_agent.pytorch.hooks.call_site import Place, Places

# A job with no optimizer is one endless step. Its oldest graphs are long gone.
_MAX_NODES = 500_000
# Nodes that were made while no hook was installed belong to nobody.
_MAX_UNSEEN_NODES = 8


@dataclass
class Origin:
    """A call in the job's code. Its place is looked up only if it comes to matter."""

    api: str
    place: Place | None = None


class _Claim(NamedTuple):
    origin: Origin
    derived_in: int | None = None  # The backward pass that made the node, for a second derivative.


class _Thread(threading.local):
    api: Origin | None = None
    claimed = 0


class Labels:
    """The API name, direction and place of each kernel. Any thread that computes calls it."""

    def __init__(self, enclosing: bool = True) -> None:
        """`enclosing` asks for all the modules around each kernel."""
        self._places = Places(enclosing)
        self._thread = _Thread()
        self._home = threading.get_ident()
        self._counters: Counter[str] = Counter()
        self._origins: OrderedDict[tuple[int, int], _Claim] = OrderedDict()

    def begin_step(self) -> None:
        self._counters.clear()
        self._origins.clear()
        self._places.begin_step()
        self.skip_unseen()

    def skip_unseen(self) -> None:
        """Disclaim the nodes that were made while no hook was in. Call this when they go in."""
        self._thread.claimed = compat.next_node_number()

    def enter_api(self, name: str) -> bool:
        """Return False for a call that is only part of a backward formula or hook."""
        if self._thread.api is not None:
            return False
        if compat.current_node() is not None and not self._recomputing():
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
        outer, self._thread.api = self._thread.api, None
        try:
            yield
        finally:
            self._thread.api = outer

    def kernel(self, name: str) -> tuple[str, bool, Place]:
        """Return a kernel's API name, whether it runs backward, and its place.

        `name` is what it is called when it stands under no API.
        """
        if (origin := self._thread.api) is not None:
            return origin.api, False, self._place(origin)
        node = compat.current_node()
        place = self._places.here()
        if node is None or place.recomputing:
            origin = Origin(self._numbered(name), place)
            self._claim(origin, _MAX_UNSEEN_NODES)
            return origin.api, False, place
        origin = self._origin_of(node._sequence_nr(), place.in_backward) or Origin("", place)
        self._claim(origin, _MAX_UNSEEN_NODES, derived_in=compat.current_graph_task())
        return origin.api or self._numbered(name), True, self._place(origin)

    def _recomputing(self) -> bool:
        return torch.is_grad_enabled() or self._places.here().recomputing

    def _origin_of(self, number: int, in_own_backward: bool) -> Origin | None:
        """Return the call that made the node `number`.

        A device's autograd thread runs the nodes of the job's thread, and some of its own. It makes
        those for a reentrant checkpoint or a second derivative, and numbers them from 0.
        """
        own = self._origins.get((threading.get_ident(), number))
        home = self._origins.get((self._home, number))
        if own is not None and in_own_backward:
            return own.origin
        if own is not None and own.derived_in not in (None, compat.current_graph_task()):
            # Where both threads used the number, no label is better than a wrong one.
            return own.origin if home is None or home is own else None
        return home.origin if home is not None else None

    def _numbered(self, name: str) -> str:
        self._counters[name] += 1
        return f"{name}.{self._counters[name] - 1}"

    def _place(self, origin: Origin) -> Place:
        if origin.place is None:
            origin.place = self._places.here()
        return origin.place

    def _claim(self, origin: Origin, most: int, derived_in: int | None = None) -> None:
        first, end = self._thread.claimed, compat.next_node_number()
        if first == end:
            return
        self._thread.claimed = end
        self._place(origin)
        for number in range(max(first, end - most), end):
            self._origins[threading.get_ident(), number] = _Claim(origin, derived_in)
        while len(self._origins) > _MAX_NODES:
            self._origins.popitem(last=False)
