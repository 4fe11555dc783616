"""Decides whether the ranks that are meant to hold the same parameters do."""

from collections import Counter
from collections.abc import Sequence

from probe_proto import indices
from probe_proto.call import Call
from probe_proto.replicas import Replica
from probe_server.verdict.outcome import Insight, Row, Status, skipped

_NOT_KNOWN = "no parameter is known to be meant to be equal across these ranks"
_MOST_SPANS = 8
_LONGEST_NAME = 200


def judge_replicas(calls: Sequence[Call], absent: str = "") -> list[Row]:
    """Return a row for each call. The ranks that came are compared, though others are `absent`."""
    replicas = [call.replica for call in calls if call.replica]
    ranks = [call.part.rank_at(call.part.index) for call in calls if call.part]
    if len(calls) < 2:
        return skipped(absent or _NOT_KNOWN)
    if len(replicas) < len(calls) or any(each.names != replicas[0].names for each in replicas):
        return skipped("the ranks have different parameters") * len(calls)
    if not (compared := _meant_to_be_equal(replicas)):
        return skipped(_NOT_KNOWN) * len(calls)
    first: dict[int, tuple[int, str]] = {}  # By position: a parameter, and who stands apart in it.
    differing: Counter[int] = Counter()
    for parameter in compared:
        if apart := _apart([each.checksums[parameter] for each in replicas]):
            differing.update(apart)
            if fresh := [position for position in apart if position not in first]:
                first.update(dict.fromkeys(fresh, (parameter, _who(ranks, apart))))
    note = f"compared among {len(calls):,} ranks only: {absent}" if absent else ""
    rows = [Row(Status.PASS, note) for _ in calls]
    for position, (parameter, who) in first.items():
        name, step = replicas[0].names[parameter][:_LONGEST_NAME], calls[position].site.step
        message = (
            f"{name} differs between replicas before the update of step {step}: {who}. It is the "
            f"first of {differing[position]:,} that differ, among {len(compared):,} parameters"
        )
        diagnosis = f"the replicas have drifted apart, first in {name}: {who}"
        rows[position] = Row(Status.ERROR, message, insight=Insight(diagnosis=diagnosis))
    return rows


def _meant_to_be_equal(replicas: Sequence[Replica]) -> Sequence[int]:
    """Return the parameters that are declared, or were once equal with equal gradients.

    Equal values alone prove nothing, since shards and experts may begin from one seed.
    """
    size = len(replicas[0].names)
    if all(each.declared for each in replicas):
        return range(size)
    anchors = zip(*(each.anchors for each in replicas), strict=False)
    return sorted({at % size for at, all_ in enumerate(anchors) if all_[0] and len({*all_}) == 1})


def _apart(checksums: list[int]) -> list[int]:
    """Return the positions that differ from the majority, or all if there is none."""
    usual, count = Counter(checksums).most_common(1)[0]
    if count == len(checksums):
        return []
    has_majority = 2 * count > len(checksums)
    return [at for at, each in enumerate(checksums) if each != usual or not has_majority]


def _who(ranks: list[int], apart: list[int]) -> str:
    spans = indices.spans_of(ranks[position] for position in apart)
    listed = (
        f"{indices.Indices(tuple(spans[:_MOST_SPANS]))}{' and more' if spans[_MOST_SPANS:] else ''}"
    )
    if len(apart) == len(ranks):
        return f"no majority tells which of ranks {listed} is right"
    who = f"ranks {listed} stand" if apart[1:] else f"rank {listed} stands"
    return f"{who} apart from the other {len(ranks) - len(apart):,}"
