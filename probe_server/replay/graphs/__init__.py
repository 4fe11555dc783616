"""Makes a call that carries a graph runnable in float64.

`program` turns the nodes into steps that change nothing, with `layouts` for views and sizes and
`kernels` for the rest. `regions` groups the steps between the values that the device stored.
"""

from collections.abc import Iterator
from dataclasses import replace

from probe_proto.call import Call
from probe_proto.graph import KEYWORD, is_of_graph
from probe_server.replay import aten, npu
from probe_server.replay.replay import Replay
from probe_server.replay.skip_reasons import NotJudged


def carries_graph(call: Call) -> bool:
    return is_of_graph(call.operator) and KEYWORD in call.kwargs and not call.unreadable


def kernel_replays(call: Call) -> Iterator[Replay]:
    return aten.replays(call) if call.operator.startswith("aten.") else npu.replays(call)


def replays(call: Call) -> Iterator[Replay]:
    """The template for one kernel of a graph, which comes as `graph.aten.mm.default`."""
    if carries_graph(call):
        raise NotJudged("a graph is judged in regions, and has no one replay")
    return kernel_replays(replace(call, operator=call.operator.partition(".")[2]))
