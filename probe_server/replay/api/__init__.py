"""The templates for whole APIs."""

from collections.abc import Iterator

from probe_proto.call import Call
from probe_server.replay.replay import Replay
from probe_server.replay.rule import NotJudged

FAMILIES = ("Functional", "Tensor", "Torch", "VF", "NPU")


def replays(call: Call) -> Iterator[Replay]:
    raise NotJudged("the server has no reference for this API")
