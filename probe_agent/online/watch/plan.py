"""Which parts of a pass the watch reads, within its share of the budget."""

import math
import time

# Each is a bit. A loss is always read.
OUTPUTS = 1  # Of a whole model, with its inputs.
GRADIENTS = 2
BLOCKS = 4  # Forward and backward, as are the next two.
PARAMETERS = 8
CHILDREN = 16  # Of the blocks.
LEAVES = 32  # All other modules.
BASIC = OUTPUTS | GRADIENTS | BLOCKS | PARAMETERS
EVERYTHING = BASIC | CHILDREN | LEAVES
FIXED = 0  # Stands for the loss and the bookkeeping.
_PARTS = (OUTPUTS, GRADIENTS, BLOCKS, PARAMETERS, CHILDREN, LEAVES)
_NEEDS = {BLOCKS: OUTPUTS, CHILDREN: BLOCKS, LEAVES: CHILDREN}

# A short job earns next to nothing, so this much for the basic parts is never charged.
HEAD_START_SECONDS = 1.0
# Of the budget: the most for a training job's first three parts, if that reads them in each pass,
# and the most for anything else. The rest is left for checking calls.
_MOST_SHARE = 0.8
_USUAL_SHARE = 0.25
_REVISION_SECONDS = 0.25
_MEMORY = 0.8  # The weight that a measurement keeps at each revision.


class Plan:
    """The account of the watch's time, by part.

    Parts that fit its share are read in every pass. The other basic ones are read while there is
    credit: the head start, and then what is left of the share.
    """

    def __init__(self) -> None:
        self.seconds = dict.fromkeys((FIXED, *_PARTS), 0.0)  # Since the last revision.
        self.share = 0.0  # Of the budget, that it has lately used.
        # The modules of a part for each block, to guess its cost before it was ever read.
        self.modules_per_block = {CHILDREN: math.inf, LEAVES: math.inf}
        self._steady = 0
        self._credit = HEAD_START_SECONDS
        self._revised_at = time.monotonic()
        self._passes = self._full_passes = 0
        self._costs: dict[int, float] = {}  # Seconds for a pass that reads it.
        self._pass_seconds = self._extra = 0.0

    def next_pass(self, follows_anomaly: bool = False) -> int:
        """Return the parts to read."""
        self._passes += 1
        if self._credit <= self._extra * self._full_passes and not follows_anomaly:
            return self._steady
        self._full_passes += 1
        return EVERYTHING if follows_anomaly else self._steady | BASIC

    def is_due(self) -> bool:
        return time.monotonic() - self._revised_at > _REVISION_SECONDS

    def take_spent(self) -> float:
        """Return the seconds since the last revision, and leave them out of the next."""
        spent = sum(self.seconds.values())
        for part in self.seconds:
            self.seconds[part] = 0.0
        self._revised_at, self._passes, self._full_passes = time.monotonic(), 0, 0
        return spent

    def revise(self, budget: float, trains: bool) -> tuple[float, float]:
        """Choose the parts anew. Return the seconds to charge to the budget, and those beside it.

        `budget` is a share of the job's time.
        """
        elapsed, seconds = time.monotonic() - self._revised_at, self.seconds
        if self._passes:
            self._measure(elapsed)
        extra = sum(seconds[part] for part in _PARTS if not part & self._steady)
        steady = sum(seconds.values()) - extra
        spare = max(_USUAL_SHARE * budget * elapsed - steady, 0.0)
        self._credit = min(self._credit + spare - extra, HEAD_START_SECONDS)
        charged = min(steady + min(extra, spare), _MOST_SHARE * budget * elapsed)
        if elapsed > 0:
            self.share += (1 - _MEMORY) * (charged / (budget * elapsed) - self.share)
        self._choose(budget * self._pass_seconds, _MOST_SHARE if trains else _USUAL_SHARE)
        return charged, self.take_spent() - charged

    def _measure(self, elapsed: float) -> None:
        self._pass_seconds = _blended(self._pass_seconds, elapsed / self._passes)
        for part, seconds in self.seconds.items():
            if part == FIXED or part & self._steady:
                self._costs[part] = _blended(self._costs.get(part, 0.0), seconds / self._passes)
            elif part & BASIC and self._full_passes:
                cost = seconds / self._full_passes
                self._costs[part] = _blended(self._costs.get(part, 0.0), cost)

    def _choose(self, earned: float, most_share: float) -> None:
        costs = {part: self._cost(part) for part in _PARTS}
        first = (OUTPUTS, *sorted((GRADIENTS, BLOCKS), key=costs.__getitem__))
        total, self._steady = self._costs.get(FIXED, 0.0), 0
        for part in (*first, PARAMETERS, CHILDREN, LEAVES):
            share = most_share if part in first else _USUAL_SHARE
            needs = _NEEDS.get(part, 0)
            if total + costs[part] <= share * earned and self._steady & needs == needs:
                total, self._steady = total + costs[part], self._steady | part
        self._extra = sum(
            self._costs.get(part, 0.0) for part in _PARTS if part & BASIC & ~self._steady
        )

    def _cost(self, part: int) -> float:
        if part in self._costs or part & BASIC:
            return self._costs.get(part, math.inf)
        return (self._cost(BLOCKS) or math.inf) * (self.modules_per_block[part] or math.inf)


def _blended(old: float, new: float) -> float:
    """Fall quickly, since a first pass also pays for imports, and rise slowly."""
    if not old or new < old / 2:
        return new
    return _MEMORY * old + (1 - _MEMORY) * min(new, 2 * old)
