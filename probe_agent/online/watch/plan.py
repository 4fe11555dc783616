"""Which parts of a pass the watch reads, within its share of the budget."""

import math
import time

# Each is a bit. A loss is always read.
OUTPUTS = 1  # Of a whole model, with its inputs.
GRADIENTS = 2
BLOCKS = 4  # Forward and backward.
UPDATE = 8  # The gradients as ranks have mixed them, and the parameters afterwards.
CHILDREN = 16  # Of the blocks.
LEAVES = 32  # All other modules.
FIXED = 0  # Stands for the loss and the bookkeeping.
BASIC = OUTPUTS | GRADIENTS | BLOCKS
EVERYTHING = BASIC | UPDATE | CHILDREN | LEAVES
_PARTS = (OUTPUTS, GRADIENTS, BLOCKS, UPDATE, CHILDREN, LEAVES)

# A short job earns next to nothing, so this much is never charged.
HEAD_START_SECONDS = 1.0
# What must be left of it to pay for the update, and for all the basic parts.
_RESERVE_FOR_UPDATE, _RESERVE_FOR_BASIC = 0.75, 0.1
# Of the budget: the most for the basic parts of training, and the most with anything else.
# No more than the second is charged, or a faulty kernel would wait minutes for its turn.
_MOST_SHARE, _USUAL_SHARE = 0.75, 0.25
_REVISION_SECONDS = 0.25
_MEMORY = 0.8  # The weight that a measurement keeps at each revision.


class Plan:
    """The account of the watch's time, by part.

    Parts that fit its share are **steady**: they are read in every pass. Others are read while
    there is credit, which is the head start and then what is left of the share.
    """

    def __init__(self) -> None:
        self.seconds = dict.fromkeys((FIXED, *_PARTS), 0.0)  # Since the last revision.
        self.share = 0.0  # Of the budget, that it has lately used.
        # A part's tensors for each block's, to guess its cost before it was ever read.
        self.tensors_per_block = {CHILDREN: math.inf, LEAVES: math.inf}
        self.due_at = time.monotonic() + _REVISION_SECONDS
        self._revised_at = time.monotonic()
        self._steady, self._extra = 0, BASIC | UPDATE
        self._passes = self._extra_passes = 0
        self._extra_passes_paid = math.inf
        self._credit, self._spare_share = HEAD_START_SECONDS, _USUAL_SHARE
        self._costs: dict[int, float] = {}  # Seconds for a pass that reads it.
        self._pass_seconds = 0.0

    def next_pass(self) -> int:
        """Return the parts to read."""
        self._passes += 1
        if self._extra_passes >= self._extra_passes_paid:
            return self._steady
        self._extra_passes += 1
        return self._steady | self._extra

    def take_spent(self) -> float:
        """Return the seconds since the last revision, and leave them out of the next."""
        spent = sum(self.seconds.values())
        self.seconds = dict.fromkeys(self.seconds, 0.0)
        self._revised_at, self._passes, self._extra_passes = time.monotonic(), 0, 0
        self.due_at = self._revised_at + _REVISION_SECONDS
        return spent

    def revise(self, budget: float, trains: bool) -> tuple[float, float]:
        """Choose the parts anew. Return the seconds to charge to the budget, and those beside it.

        `budget` is a share of the job's time.
        """
        elapsed = time.monotonic() - self._revised_at
        if not self._passes or elapsed <= 0:
            return 0.0, self.take_spent()
        self._measure(elapsed)
        extra = sum(self.seconds[part] for part in _PARTS if not part & self._steady)
        steady, earned = sum(self.seconds.values()) - extra, budget * elapsed
        spare = max(self._spare_share * earned - steady, 0.0)
        self._credit = min(self._credit + spare - extra, HEAD_START_SECONDS)
        charged = min(steady + min(extra, spare), _USUAL_SHARE * earned)
        self.share += (1 - _MEMORY) * (charged / earned - self.share)
        self._choose(budget * self._pass_seconds, trains)
        return charged, self.take_spent() - charged

    def _measure(self, elapsed: float) -> None:
        self._pass_seconds = _blended(self._pass_seconds, elapsed / self._passes)
        for part, seconds in self.seconds.items():
            is_steady = part == FIXED or part & self._steady
            if is_steady or (part & self._extra and self._extra_passes):
                cost = seconds / (self._passes if is_steady else self._extra_passes)
                self._costs[part] = _blended(self._costs.get(part, 0.0), cost)

    def _choose(self, earned: float, trains: bool) -> None:
        """`earned` is the budget's seconds for one pass."""
        basic = [OUTPUTS | BLOCKS, GRADIENTS] if trains else [OUTPUTS, BLOCKS]
        if trains and 2 * self._cost(GRADIENTS) < self._cost(OUTPUTS | BLOCKS):
            basic.reverse()
        total, steady, following = self._costs.get(FIXED, 0.0), 0, 0
        for parts in (*basic, UPDATE, CHILDREN, LEAVES):
            share = _MOST_SHARE if trains and parts in basic else _USUAL_SHARE
            if (total := total + self._cost(parts)) > share * earned:
                following = parts & (BASIC | UPDATE)
                # The job gives up no more time for a part that would still be seldom read.
                self._spare_share = share if self._cost(parts) < earned else _USUAL_SHARE
                break
            steady |= parts
        if self._credit > _RESERVE_FOR_BASIC * HEAD_START_SECONDS:
            following |= BASIC
        if self._credit > _RESERVE_FOR_UPDATE * HEAD_START_SECONDS:
            following |= UPDATE
        self._steady, self._extra = steady, following & ~steady
        self._extra_passes_paid = self._credit / (self._cost(self._extra) or 1e-9)

    def _cost(self, parts: int) -> float:
        if parts in self.tensors_per_block and parts not in self._costs:
            return (self._cost(BLOCKS) or math.inf) * (self.tensors_per_block[parts] or 1e-9)
        return sum(self._costs.get(part, 0.0) for part in _PARTS if part & parts)


def _blended(old: float, new: float) -> float:
    """Fall quickly, since a first pass also pays for imports, and rise slowly."""
    if not old or new < old / 2:
        return new
    return _MEMORY * old + (1 - _MEMORY) * min(new, 2 * old)
