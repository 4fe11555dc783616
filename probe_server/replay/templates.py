"""The table of templates. A template turns a call into replays, by the kind of its operator."""

import json
from collections.abc import Callable, Iterator

from probe_proto.call import MINDSPORE, READ_FAILED, Call
from probe_proto.capabilities import NO_REFERENCE
from probe_proto.graph import COMPILED, REPLAYED
from probe_server.replay import api, aten, graphs, mindspore, npu, plugins
from probe_server.replay.replay import Replay
from probe_server.replay.skip_reasons import LIST_REFERENCES, GapError, NotJudged, failed

Template = Callable[[Call], Iterator[Replay]]
_PYTORCH, _ANY = "", "*"

# By the call's framework, and then by the first word of its operator's name.
TEMPLATES: dict[str, dict[str, Template]] = {
    _PYTORCH: {
        "aten": aten.replays,
        **dict.fromkeys(("Functional", "Tensor", "Torch", "VF"), api.replays),
        "NPU": api.fused_replays,
        **dict.fromkeys((COMPILED, REPLAYED), graphs.replays),
        _ANY: npu.replays,  # It needs a written reference: a built-in one, or a plugin's.
    },
    MINDSPORE: {_ANY: mindspore.replays},
}


def references() -> list[str]:
    """Return the namespaces and the names of the PyTorch operators that may be judged."""
    namespaces = TEMPLATES[_PYTORCH].keys() - {_ANY}
    return sorted({*namespaces, *npu.registry(), *plugins.installed().specs})


def replays(call: Call) -> Iterator[Replay]:
    """Yield the parts of `call` that can be judged apart. Raises NotJudged."""
    if call.operator == LIST_REFERENCES:
        raise NotJudged(json.dumps(references()))
    if call.unreadable == NO_REFERENCE:
        if ".".join(call.operator.split(".")[:2]) not in npu.registry():
            plugins.find(call)  # It knows the whole reason, and whether that leaves a gap.
        raise GapError("its values were left out, because an earlier server had no reference")
    if call.unreadable:
        is_failure = call.unreadable.startswith(READ_FAILED)
        raise NotJudged(failed(call.unreadable) if is_failure else call.unreadable)
    if (templates := TEMPLATES.get(call.framework)) is None:
        raise GapError("the server does not know the job's framework")
    return templates.get(call.operator.partition(".")[0], templates[_ANY])(call)
