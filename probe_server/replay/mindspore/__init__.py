"""The templates for MindSpore's APIs. Each has a meaning, which is replayed as a whole API.

To cover another, add an entry to the file of its kind. The server never imports MindSpore.
"""

from collections.abc import Iterator
from functools import cache

from probe_proto.call import Call
from probe_server.replay.mindspore import (
    activations,
    arithmetic,
    attention,
    directions,
    dropout,
    indexing,
    layout,
    losses,
    norms,
    optimizers,
    products,
    recurrent,
    reductions,
    windows,
)
from probe_server.replay.mindspore.binding import bind
from probe_server.replay.mindspore.meaning import Meaning
from probe_server.replay.replay import Replay
from probe_server.replay.rule import NotJudged

_KINDS = (
    activations, arithmetic, attention, dropout, indexing, layout, losses, norms, optimizers,
    products, recurrent, reductions, windows,
)  # fmt: skip


@cache
def registry() -> dict[str, list[Meaning]]:
    """Return the overloads of each name, such as `Mint.tanh`, in the order they are tried."""
    meanings: dict[str, list[Meaning]] = {}
    for kind in _KINDS:
        for name, meaning in kind.MEANINGS:
            meanings.setdefault(name, []).append(meaning)
    return meanings


def replays(call: Call) -> Iterator[Replay]:
    if call.operator not in registry():
        raise NotJudged("the server has no template for this API of MindSpore's")
    meaning, given = bind(call, registry()[call.operator])
    if meaning.template:
        yield from meaning.template(call, given)
    else:
        yield directions.replay(call, meaning, given)
