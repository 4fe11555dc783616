"""The verdict on a stale buffer of a replayed graph, which only the agent can see."""

from probe_proto.call import Call
from probe_proto.stale_buffers import REPLACED
from probe_server.replay.skip_reasons import failed
from probe_server.verdict.outcome import Row, Status, skipped

_MOST_CHARACTERS = 1000


def rows(call: Call) -> list[Row]:
    """A job may mean to keep a graph on a tensor that it has replaced, but never on a freed one."""
    match call.args:
        case (str(kind), str(description)):
            status = Status.WARNING if kind == REPLACED else Status.ERROR
            message = f"a stale buffer, and no fault of a kernel: {description[:_MOST_CHARACTERS]}"
            return [Row(status, message)]
    return skipped(failed("the call does not describe a stale buffer"))
