"""The templates for whole APIs. The reference is the same function, in float64 on the CPU."""

from collections.abc import Iterator

from probe_proto.call import Call
from probe_server.replay import npu
from probe_server.replay.api import backward, forward, functions
from probe_server.replay.replay import Replay


def replays(call: Call) -> Iterator[Replay]:
    direction = backward if call.site.backward else forward
    yield direction.replay(call, *functions.bind(call))


def fused_replays(call: Call) -> Iterator[Replay]:
    """Yield the replays of one of torch_npu's functions, whose reference is its kernel's."""
    if call.site.backward:
        yield backward.replay(call, *functions.bind_fused(call))
    else:
        yield from npu.replays(call)
