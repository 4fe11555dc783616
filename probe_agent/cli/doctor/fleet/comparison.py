"""Finds the odd ones among devices of one kind.

A device that does not repeat its own results is odd, unless most of its peers do not either. Then
the kernel is not deterministic, and only differences beyond rounding count. Among devices that do
repeat theirs but disagree, a float64 reference decides, or failing that the majority.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from probe_agent.cli.doctor.fleet.records import Case, RankRecord, Results

# Two honest kernels' errors against float64 are of one size. Beyond this ratio, one is wrong.
_CLEARLY_WORSE = 4.0
_SAME_REFERENCE = 1e-10  # Hosts may round float64 differently.

# How a device was found to be odd.
REPEATS, REFERENCE, MAJORITY = "repeats", "float64", "majority"


@dataclass
class Comparison:
    """What the comparisons of any number of kinds of device have found."""

    # By rank and case: how many runs were wrong, and how that is known.
    odd: dict[int, dict[Case, tuple[int, str]]] = field(default_factory=lambda: defaultdict(dict))
    # By ranks: the cases in which those disagree, or the one does with itself, and nothing decides.
    undecided: dict[tuple[int, ...], list[Case]] = field(default_factory=lambda: defaultdict(list))
    not_deterministic: list[Case] = field(default_factory=list)
    # By rank: the cases whose errors against float64 would help.
    to_measure: dict[int, list[str]] = field(default_factory=lambda: defaultdict(list))

    def add(self, peers: Sequence[RankRecord]) -> None:
        cases: dict[Case, dict[int, Results]] = defaultdict(dict)
        ran: dict[tuple[str, str], set[int]] = defaultdict(set)
        varied: dict[tuple[str, str], set[int]] = defaultdict(set)
        for record in peers:
            for text, results in record.results.items():
                cases[case := Case.parse(text)][record.rank] = results
                ran[case[:2]].add(record.rank)
                if len(results.digests) > 1:
                    varied[case[:2]].add(record.rank)
        for case, by_rank in cases.items():
            if 2 * len(varied[case[:2]]) <= len(ran[case[:2]]):
                self._compare_bits(case, by_rank)
            else:
                self._compare_roughly(case, by_rank, is_shared=len(ran[case[:2]]) > 1)

    def _compare_bits(self, case: Case, by_rank: Mapping[int, Results]) -> None:
        holders: dict[str, list[int]] = defaultdict(list)  # The ranks that always gave a digest.
        for rank, results in by_rank.items():
            if len(results.digests) == 1:
                holders[results.usual].append(rank)
        right = next(iter(holders), "")
        if len(holders) > 1:
            right = self._settle(case, by_rank, holders)
        for rank, results in by_rank.items():
            if len(results.digests) > 1:
                wrong = results.runs - results.digests.get(right or results.usual, 0)
                self.odd[rank][case] = wrong, REPEATS

    def _settle(
        self, case: Case, by_rank: Mapping[int, Results], holders: Mapping[str, Sequence[int]]
    ) -> str:
        """Return the right digest, or nothing if that cannot be told."""
        measured = {}
        for digest, (first, *_) in holders.items():
            self.to_measure[first].append(str(case))
            if by_rank[first].measured == digest:
                measured[first] = by_rank[first]
        worse = _clearly_worse(measured) if _share_reference(measured) else []
        wrong = {by_rank[rank].usual: REFERENCE for rank in worse}
        left = {digest: ranks for digest, ranks in holders.items() if digest not in wrong}
        voters = sum(map(len, left.values()))
        right = next((digest for digest, ranks in left.items() if 2 * len(ranks) > voters), "")
        if right:
            wrong.update({digest: MAJORITY for digest in left if digest != right})
        else:
            tied = sorted(rank for ranks in left.values() for rank in ranks)
            self.undecided[tuple(tied)].append(case)
        for digest, evidence in wrong.items():
            for rank in holders[digest]:
                self.odd[rank][case] = by_rank[rank].runs, evidence
        return right

    def _compare_roughly(self, case: Case, by_rank: Mapping[int, Results], is_shared: bool) -> None:
        far = {rank: each.beyond_rounding for rank, each in by_rank.items() if each.beyond_rounding}
        for rank, count in far.items():
            self.odd[rank][case] = count, REPEATS
        if not is_shared:
            if not far and any(len(results.digests) > 1 for results in by_rank.values()):
                self.undecided[tuple(by_rank)].append(case)
            return
        self.not_deterministic.append(case)
        others = {rank: results for rank, results in by_rank.items() if rank not in far}
        for rank in others if len(others) > 1 else ():
            self.to_measure[rank].append(str(case))
        measured = {rank: results for rank, results in others.items() if results.measured}
        if not _share_reference(measured):
            self.undecided[tuple(measured)].append(case)
            return
        for rank in _clearly_worse(measured, floor=1.0):
            self.odd[rank][case] = others[rank].runs, REFERENCE


def _share_reference(measured: Mapping[int, Results]) -> bool:
    """Each rank's host makes its own, and that CPU may be the very device that is wrong."""
    columns = zip(*(results.reference for results in measured.values()), strict=False)
    return all(
        math.isclose(x, sizes[0], rel_tol=_SAME_REFERENCE) for sizes in columns for x in sizes
    )


def _clearly_worse(measured: Mapping[int, Results], floor: float = 0.0) -> list[int]:
    """Return the ranks with an error far above both another's and `floor`, unless all have."""
    errors = {rank: results.errors for rank, results in measured.items()}
    least = [max(min(column), floor) for column in zip(*errors.values(), strict=False)]
    worse = [
        rank
        for rank, own in errors.items()
        if any(error > _CLEARLY_WORSE * best for error, best in zip(own, least, strict=False))
    ]
    return worse if len(worse) < len(errors) else []
