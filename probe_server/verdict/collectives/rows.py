"""The rows of collectives, and the words that all their kinds share."""

import math

from probe_proto.collectives import Part
from probe_server.verdict.outcome import Insight, Row, Status

ONLY_SENT = "it only sent, and what it sent was compared on the ranks that received it"
UNLIKE_TENSORS = "the ranks' tensors differ in size or dtype"
STRIDES = "a tensor is not contiguous, and the collective may have ignored its strides"
NOT_ITS_TURN = "in a group this large the receivers are checked in turn, and this one was not"


def wrong(message: str, diagnosis: str = "", error_to_allowed: float = math.inf) -> Row:
    text = f"{message}; {diagnosis}" if diagnosis else message
    insight = Insight(diagnosis=diagnosis)
    return Row(Status.ERROR, text, error_to_allowed=error_to_allowed, insight=insight)


def meant_for(part: Part, index: int) -> str:
    return f"the order is wrong: it received what was meant for rank {part.rank_at(index)}"


def staleness(part: Part, slot: int = 0) -> str:
    """Return the diagnosis if what a rank received in one slot is something that it had before."""
    received = part.received[slot : slot + 1]
    if part.earlier[slot : slot + 1] == received:
        return "the data is stale: it is what an earlier collective of this group delivered"
    if part.before[slot : slot + 1] == received:
        return "the data is stale: the buffer still holds what it held before the call"
    return ""
