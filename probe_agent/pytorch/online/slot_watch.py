"""Looks for a call's tokens in the slots of a cache that are not sent.

The first bytes of every slot are read before the kernel and after it. A slot that has changed
counts only if it now begins as one of the tokens does, since another stream may be filling others.
"""

from collections.abc import Callable, Collection

import torch

from probe_agent.pytorch.hooks.modes import unseen
from probe_agent.pytorch.online.excerpt_reader import is_plain
from probe_proto.call import Buffer

_WATCHED_BYTES = 8
_MOST_SLOTS = 1 << 19

Fetch = Callable[[torch.Tensor], Buffer]  # It copies a view with gaps, perhaps only later.


def can_watch(cache: torch.Tensor, tokens: torch.Tensor, per_row: int) -> bool:
    return len(cache) * per_row <= _MOST_SLOTS and all(
        is_plain(x)
        and x.dim() > 1
        and x.numel()
        and x.dtype == cache.dtype
        and x.shape[-1] * x.element_size() >= _WATCHED_BYTES >= x.element_size()
        for x in (cache, tokens)
    )


class SlotWatch:
    """Make one just before the kernel runs, and `read_again` just after."""

    def __init__(
        self, cache: torch.Tensor, tokens: torch.Tensor, per_row: int, fetch: Fetch
    ) -> None:
        """A row of the cache is one slot, or a block of `per_row` of them in the NZ layout."""
        self._per_row = per_row
        self._slot_bytes = cache.nbytes // (len(cache) * per_row)
        self._tokens = fetch(_beginnings(tokens, 1))
        self._before = self._after = fetch(_beginnings(cache, per_row))

    def read_again(self, cache: torch.Tensor, fetch: Fetch) -> None:
        self._after = fetch(_beginnings(cache, self._per_row))

    def stray_bytes(self, sent_rows: Collection[int]) -> int:
        """Return the size of the slots in other rows that have got a token."""
        with unseen():
            tokens, before, after = (
                torch.frombuffer(bytearray(data), dtype=torch.int64)
                for data in (self._tokens, self._before, self._after)
            )
            slots = (before != after).nonzero()[:, 0]
            changed = zip(slots.tolist(), after[slots].tolist(), strict=True)
            known = set(tokens.tolist()) - {0}
        sent = set(sent_rows)
        found = (start in known and slot // self._per_row not in sent for slot, start in changed)
        return sum(found) * self._slot_bytes


def _beginnings(x: torch.Tensor, per_row: int) -> torch.Tensor:
    x = x.detach()
    while x.dim() > (2 if per_row == 1 else 3):
        x = x.select(1, 0)
    return x.narrow(-1, 0, _WATCHED_BYTES // x.element_size())
