"""Whose fault one operator's errors are: the kernel's, or some devices'.

The job's own calls cannot accuse a device, since its data and shapes differ from its peers'. Only
**trials** can: calls on like inputs. Those are reruns on random numbers, set against other devices'
with the same signature, and calls of the job that two devices had bit for bit the same.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

# The chance that any healthy device is accused of one faulty operator, however long the job.
FALSE_ALARMS = 1e-4
# The trials are tested at this count, and whenever they have grown by this factor.
_FIRST_LOOK, _GROWTH = 16, 1.125
_MOST_SIGNATURES = 64
# A fault repeats if it does so this many times for each time that it does not.
_MOSTLY = 10
_SURELY_REPEATS = 3
# A fault that repeats shows in far fewer trials than this, if it shows in any.
_TRIALS_OF_A_LASTING_FAULT = 256


@dataclass
class Evidence:
    """What one device has shown of one operator. The names of its fields are stored."""

    rank: int
    host: str
    device: str
    order: int = 0  # Among the devices that were wrong on the job's inputs, from 1. Or else 0.
    both_wrong: int = 0  # Of the pairs of a call and its rerun.
    one_wrong: int = 0
    seeded: dict[str, list[int]] = field(default_factory=dict)  # By signature: trials and errors.
    # The calls that a peer had too, if either was wrong: how many, its errors and the peer's.
    twins: list[int] = field(default_factory=lambda: [0, 0, 0])
    suspect: bool = False

    def note_seeded(self, signature: str, wrong: bool) -> None:
        if signature not in self.seeded and len(self.seeded) >= _MOST_SIGNATURES:
            return
        tally = self.seeded.setdefault(signature, [0, 0])
        tally[:] = tally[0] + 1, tally[1] + wrong

    def note_twin(self, wrong: bool, peer_wrong: bool) -> None:
        self.twins = [sum(pair) for pair in zip(self.twins, (1, wrong, peer_wrong), strict=True)]

    @property
    def trials(self) -> int:
        return sum(trials for trials, _ in self.seeded.values())

    @property
    def needs_reruns(self) -> bool:
        return not self.one_wrong and self.both_wrong < _SURELY_REPEATS

    @property
    def needs_trials(self) -> bool:
        enough = repeats([self]) and self.trials >= _TRIALS_OF_A_LASTING_FAULT
        return not (self.suspect or enough)


class Comparison(NamedTuple):
    """A device's trials and its peers', as far as they are alike."""

    errors: int
    trials: int
    peers_errors: int
    peers_trials: int
    expected: float  # Of all those errors, its share if it were like its peers.

    @property
    def log_chance(self) -> float:
        """Bound the chance of so many errors, by Hoeffding's inequality.

        Within a signature, each error would be equally likely to fall on any trial.
        """
        total = self.errors + self.peers_errors
        if self.errors <= self.expected:
            return 0.0
        pairs = (self.errors, self.expected), (self.peers_errors, total - self.expected)
        return -sum(seen * math.log(seen / due) for seen, due in pairs if seen)


def compare(device: Evidence, devices: Iterable[Evidence]) -> Comparison:
    """Its peers are the other `devices` that are not suspect."""
    totals = {signature: [0, 0] for signature in device.seeded}
    for peer in devices if totals else ():
        if peer is device or peer.suspect:
            continue
        for signature in totals.keys() & peer.seeded.keys():
            totals[signature][0] += peer.seeded[signature][0]
            totals[signature][1] += peer.seeded[signature][1]
    pairs, errors, peers_errors = device.twins
    trials, peers_trials, expected = pairs, pairs, (errors + peers_errors) / 2
    for signature, (theirs, their_errors) in totals.items():
        if theirs:
            own, own_errors = device.seeded[signature]
            trials, errors = trials + own, errors + own_errors
            peers_trials, peers_errors = peers_trials + theirs, peers_errors + their_errors
            expected += (own_errors + their_errors) * own / (own + theirs)
    return Comparison(errors, trials, peers_errors, peers_trials, expected)


def looks_at(trials: int) -> int:
    """Return how often an operator with so many trials has been tested."""
    return int(math.log(trials / _FIRST_LOOK, _GROWTH)) + 1 if trials >= _FIRST_LOOK else 0


def stands_apart(device: Evidence, comparison: Comparison, look: int) -> bool:
    """Test a device. The nth device and the nth look each get 1/(n(n+1)) of the false alarms.

    A suspect is cleared again only on clear evidence, so that the answer does not waver.
    """
    tests = 1 if device.suspect else device.order * (device.order + 1) * look * (look + 1)
    return comparison.log_chance <= math.log(FALSE_ALARMS / tests)


def repeats(devices: Sequence[Evidence]) -> bool | None:
    """Return whether their fault comes again on the same inputs, if any rerun tells."""
    both, one = sum(d.both_wrong for d in devices), sum(d.one_wrong for d in devices)
    return both >= _MOSTLY * one if both or one else None
