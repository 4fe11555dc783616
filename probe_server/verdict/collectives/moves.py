"""The verdict on a collective that only moves data, which must arrive exactly."""

from collections.abc import Iterator, Mapping, Sequence

from probe_proto.collectives import Kind, Part, described_receivers, fold
from probe_server.replay.skip_reasons import NotJudged
from probe_server.verdict.collectives.explanations import explain_copy
from probe_server.verdict.collectives.rows import (
    NOT_ITS_TURN,
    ONLY_SENT,
    STRIDES,
    meant_for,
    staleness,
    wrong,
)
from probe_server.verdict.outcome import Row, Status

_FROM_ROOT = (Kind.BROADCAST, Kind.SCATTER, Kind.SEND)
_DIFFERS_BY_RECEIVER = (Kind.SCATTER, Kind.ALL_TO_ALL)
KINDS = (*_FROM_ROOT, Kind.ALL_GATHER, Kind.GATHER, Kind.ALL_TO_ALL)
_MOST_NAMED = 4


def judge(parts: Mapping[int, Part]) -> dict[int, Row]:
    first = next(iter(parts.values()))
    indices = [first.root] if first.kind in _FROM_ROOT else range(first.size)
    if not all(index in parts and parts[index].sent for index in indices):
        return {}
    senders = [parts[index] for index in indices]
    if first.kind == Kind.SEND and len({part.message_bytes for part in parts.values()}) > 1:
        raise NotJudged("the receiver's buffer has another size than the message")
    rows = {}
    if first.kind in _DIFFERS_BY_RECEIVER:
        rows = {index: Row(Status.SKIP, NOT_ITS_TURN) for index in parts}
    for index, expected in _expected(first, senders):
        rows.pop(index, None)
        if (part := parts.get(index)) is not None and part.received:
            rows[index] = _compare(part, expected, senders)
    if rows:
        only_sent = (part.index for part in senders if not _receives(part, part.index))
        rows.update((index, Row(Status.PASS, ONLY_SENT)) for index in only_sent)
    return rows


def _receives(part: Part, index: int) -> bool:
    if part.kind in (Kind.BROADCAST, Kind.SEND):
        return index != part.root
    return part.kind != Kind.GATHER or index == part.root


def _expected(first: Part, senders: Sequence[Part]) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Yield each receiver's index, with the checksums that it should have."""
    if first.kind not in _DIFFERS_BY_RECEIVER:
        for_all = fold([sender.sent[0] for sender in senders])
        yield from ((index, for_all) for index in range(first.size) if _receives(first, index))
        return
    receivers = described_receivers(first.size, first.count)
    if any(len(sender.sent) != len(receivers) for sender in senders):
        raise NotJudged("a sender's pieces are not one for each rank")
    for at, index in enumerate(receivers):
        yield index, fold([sender.sent[at] for sender in senders])


def _compare(part: Part, expected: tuple[int, ...], senders: Sequence[Part]) -> Row:
    if part.received == expected:
        return Row(Status.PASS, error_to_allowed=0.0)
    if len(part.received) != len(expected):
        return Row(Status.SKIP, "a receiver's pieces are not one for each sender")
    slots = [at for at, checksum in enumerate(expected) if part.received[at] != checksum]
    named = ", ".join(_name(senders, at, len(expected)) for at in slots[:_MOST_NAMED])
    more = f" and {len(slots) - _MOST_NAMED} more" if slots[_MOST_NAMED:] else ""
    diagnosis = _diagnose(part, slots[0], expected, senders)
    return wrong(f"it received other data than was sent by {named}{more}", diagnosis)


def _name(senders: Sequence[Part], slot: int, slots: int) -> str:
    sender = senders[slot]
    rank = f"rank {sender.rank_at(sender.index)}"
    return rank if slots == len(senders) else f"{rank} or one that shares its checksum"


def _diagnose(part: Part, slot: int, expected: tuple[int, ...], senders: Sequence[Part]) -> str:
    got, sender = part.received[slot], senders[slot]
    if got in expected:
        other = expected.index(got)
        stranger, rightful = (_name(senders, at, len(expected)) for at in (other, slot))
        if part.received[other] == got and expected[slot] not in part.received:
            return f"the data of {stranger} is there twice, and that of {rightful} was left out"
        return f"the order is wrong: the data of {stranger} is in the place of that of {rightful}"
    if part.kind in _DIFFERS_BY_RECEIVER and got in sender.sent:
        return meant_for(part, described_receivers(part.size, part.count)[sender.sent.index(got)])
    at = part.index if part.kind in _DIFFERS_BY_RECEIVER else 0
    samples = zip(sender.inputs[at : at + 1], part.outputs[slot : slot + 1], strict=False)
    found = staleness(part, slot) or "".join(explain_copy(*pair) for pair in samples)
    if part.strided or sender.strided:
        return f"{found}; {STRIDES}" if found else STRIDES
    return found
