"""The verdict on a collective, from its ranks' parts. `judge_parts` is the way in.

It needs no torch, and its time is linear in the size of the parts.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from probe_proto import fused_communication
from probe_proto.collectives import Kind, Part
from probe_server.replay.skip_reasons import NotJudged, reason_of
from probe_server.verdict.collectives import fused, moves, reductions
from probe_server.verdict.collectives.rows import ONLY_SENT, wrong
from probe_server.verdict.outcome import Row, Status

# Each takes the parts by index, and returns a row for each index that it has enough to judge.
_JUDGES: dict[str, Callable[[Mapping[int, Part]], dict[int, Row]]] = {
    **dict.fromkeys(moves.KINDS, moves.judge),
    **dict.fromkeys(reductions.KINDS, reductions.judge),
    fused_communication.KIND: fused.judge,
}
# Here a rank that received the right values has had something of each rank's.
_FROM_EVERY_RANK = (
    Kind.ALL_REDUCE,
    Kind.REDUCE_SCATTER,
    Kind.ALL_GATHER,
    Kind.ALL_TO_ALL,
    fused_communication.KIND,
)
_READ_LATE = "its values differ, but the job may have changed them before they could be read"
_MAY_BE_OTHER_CALLS = (
    "its values differ, but the ranks may have counted different calls; "
    "start the agent before the process group is first used"
)
_NOT_ALL_READ = "another rank's part of this collective could not be read"


def judge_parts(parts: Sequence[Part], absent: str = "") -> list[Row]:
    """Return a row for each part. `absent` says why some ranks' parts are not among them."""
    try:
        rows = _judge_values(parts)
    except Exception as error:
        rows, absent = {}, reason_of(error)
    otherwise = absent or next(
        (f"{_NOT_ALL_READ}: {part.unread}" for part in parts if part.unread), _NOT_ALL_READ
    )
    has_wrong_values = any(row.status is Status.ERROR for row in rows.values())
    is_joined_right = not has_wrong_values or _count_alike(parts, rows)
    racer = next((part for part in parts if part.touched), None)
    verdicts = []
    for part in parts:
        row = rows.get(part.index)
        if row is None or (absent and row.message == ONLY_SENT):
            row = Row(Status.SKIP, otherwise)
        if part.raced or (part.touched and has_wrong_values and is_joined_right):
            row = wrong(
                f"its buffer was used in flight: {part.touched}",
                "the job used the buffer before it had waited for the collective",
            )
        elif part.unread:
            row = Row(Status.SKIP, part.unread)
        elif row.status is Status.ERROR and (part.read_late or not is_joined_right):
            row = Row(Status.SKIP, _READ_LATE if is_joined_right else _MAY_BE_OTHER_CALLS)
        elif row.status is Status.ERROR and racer is not None:
            cause = f"rank {racer.rank_at(racer.index)} used its buffer in flight: {racer.touched}"
            row.message += f"; {cause}"
            row.insight = {"diagnosis": f"it follows from a race: {cause}"}
        verdicts.append(_described(row, part))
    return verdicts


def _judge_values(parts: Sequence[Part]) -> dict[int, Row]:
    """Raises NotJudged."""
    if len({(part.kind, part.reduction, part.root, part.members) for part in parts}) > 1:
        raise NotJudged("the ranks made different calls at this place in the group's order")
    if (judge := _JUDGES.get(parts[0].kind)) is None:
        raise NotJudged("this server does not know that kind of collective")
    with np.errstate(all="ignore"):
        return judge({part.index: part for part in parts})


def _count_alike(parts: Sequence[Part], rows: Mapping[int, Row]) -> bool:
    if not any(part.count_is_estimate for part in parts):
        return True
    first = parts[0]
    if first.kind in _FROM_EVERY_RANK and any(row.status is Status.PASS for row in rows.values()):
        return True
    if first.kind in (Kind.ALL_REDUCE, Kind.ALL_GATHER):  # Other calls would have other results.
        return all(part.received == first.received for part in parts)
    return bool(first.witness) and all(part.witness == first.witness for part in parts)


def _described(row: Row, part: Part) -> Row:
    row.device_dtype, row.shape = f"torch.{part.dtype[:40]}", str(part.shape)
    if row.status is not Status.SKIP:
        layout = "strided" if part.strided else "contiguous"
        row.insight = {
            **(row.insight or {}),
            "case": [part.dtype[:20], str(list(part.shape)), layout],
        }
    return row
