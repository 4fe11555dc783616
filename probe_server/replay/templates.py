"""The registry of templates. A template turns a call into something to run."""

from collections.abc import Callable, Iterator

from probe_proto.call import Call
from probe_server.replay import api, aten
from probe_server.replay.replay import Replay
from probe_server.replay.rule import NotJudged

Template = Callable[[Call], Iterator[Replay]]

# By the first word of the operator's name.
TEMPLATES: dict[str, Template] = {"aten": aten.replays, **dict.fromkeys(api.FAMILIES, api.replays)}


def replays(call: Call) -> Iterator[Replay]:
    """Yield the parts of `call` that can be judged apart. Raises NotJudged."""
    if call.unreadable:
        raise NotJudged(call.unreadable)
    family = call.operator.partition(".")[0]
    if family not in TEMPLATES:
        raise NotJudged(f"the server has no reference for {family}.* operators")
    return TEMPLATES[family](call)
