"""What one rank has seen of its device, as the ranks hand it to each other."""

import json
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

_MOST_DIGESTS = 8  # Of one case. A kernel that is not deterministic has no end of them.
_OTHER_DIGESTS = "others"


class Case(NamedTuple):
    """One exercise in one dtype and size. It has the same inputs whenever and wherever it runs."""

    exercise: str
    dtype: str
    width: int

    def __str__(self) -> str:
        return "/".join(map(str, self))

    @classmethod
    def parse(cls, text: str) -> "Case":
        exercise, dtype, width = text.split("/")
        return cls(exercise, dtype, int(width))


@dataclass
class Results:
    """What a case gave on one device."""

    digests: dict[str, int] = field(default_factory=dict)  # How many runs gave each.
    beyond_rounding: int = 0  # Runs that differ from a repeat by more than the order of a sum can.
    # One more run, where devices disagree: its digest, and its errors against float64 in epsilons.
    measured: str = ""
    errors: list[float] = field(default_factory=list)
    reference: list[float] = field(
        default_factory=list
    )  # Its sizes, since a host can be wrong too.

    @property
    def runs(self) -> int:
        return sum(self.digests.values())

    @property
    def usual(self) -> str:
        return max(self.digests, key=self.digests.__getitem__)

    def count(self, digest: str, runs: int) -> None:
        if digest not in self.digests and len(self.digests) >= _MOST_DIGESTS:
            digest = _OTHER_DIGESTS
        self.digests[digest] = self.digests.get(digest, 0) + runs


@dataclass
class RankRecord:
    """One rank's device, and its results by case."""

    rank: int
    host: str
    local_rank: int
    device: str = ""  # As this rank calls it.
    physical_device: str = ""  # As its host does.
    visible_devices: int = 0
    # All that may rightly change a result. Only ranks that are equal in it are compared.
    kind: dict[str, str] = field(default_factory=dict)
    results: dict[str, Results] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)  # The device has no kernel, and why.
    problem: str = ""  # Why it stopped early.
    finished: bool = False

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "RankRecord | None":
        """Return None for what another release may have written."""
        try:
            values = json.loads(text)
            results = {case: Results(**each) for case, each in values["results"].items()}
            return cls(**{**values, "results": results})
        except (AttributeError, KeyError, TypeError, ValueError):
            return None
