"""The registry of templates. A template turns a call into something to run."""

from collections.abc import Callable, Iterator

from probe_proto.call import MINDSPORE, READ_FAILED, Call
from probe_server.replay import api, aten, foreign, mindspore, npu, plugins
from probe_server.replay.failure import NotJudged, failed
from probe_server.replay.replay import Replay

Template = Callable[[Call], Iterator[Replay]]

# By the first word of the operator's name. Any other operator needs a written reference.
TEMPLATES: dict[str, Template] = {"aten": aten.replays, **dict.fromkeys(api.FAMILIES, api.replays)}


def replays(call: Call) -> Iterator[Replay]:
    """Yield the parts of `call` that can be judged apart. Raises NotJudged."""
    if call.unreadable:
        is_failure = call.unreadable.startswith(READ_FAILED)
        raise NotJudged(failed(call.unreadable) if is_failure else call.unreadable)
    if call.framework == MINDSPORE:
        return mindspore.replays(call)
    if call.framework:
        raise NotJudged(failed("the server does not know the job's framework"))
    family = call.operator.partition(".")[0]
    reference = None if family in api.FAMILIES else npu.find(call)
    if reference is None and family in TEMPLATES:
        return TEMPLATES[family](call)
    return foreign.replays(call, reference or plugins.find(call))
