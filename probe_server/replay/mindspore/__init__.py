"""The templates for MindSpore's APIs. Each has a spec, which is replayed as a whole API.

To cover another, add an entry to the file of its kind. The server never imports MindSpore.
"""

from collections.abc import Iterator
from functools import cache

from probe_proto.call import Call
from probe_server.replay.mindspore import (
    activations,
    adapter,
    arithmetic,
    attention,
    convolutions,
    dropout,
    layout,
    losses,
    optimizers,
    products,
    reductions,
)
from probe_server.replay.mindspore.spec import ApiSpec, bind
from probe_server.replay.replay import Replay
from probe_server.replay.rule import registered
from probe_server.replay.skip_reasons import NotJudged

_FAMILIES = (
    activations, arithmetic, attention, dropout, layout, losses, optimizers, products, reductions,
    convolutions,
)  # fmt: skip


@cache
def registry() -> dict[str, list[ApiSpec]]:
    """Return the overloads of each name, such as `Mint.tanh`, in the order they are tried."""
    overloads = registered(
        ((name, tuple(spec.parameters), spec.applies), spec)
        for family in _FAMILIES
        for name, spec in family.SPECS
    )
    specs: dict[str, list[ApiSpec]] = {}
    for (name, *_), spec in overloads.items():
        specs.setdefault(name, []).append(spec)
    return specs


def replays(call: Call) -> Iterator[Replay]:
    if call.operator not in registry():
        raise NotJudged("the server has no template for this API of MindSpore's")
    spec, given = bind(call, registry()[call.operator])
    if spec.template:
        yield from spec.template(call, given)
    else:
        yield adapter.replay(call, spec, given)
