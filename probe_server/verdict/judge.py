"""From a call to its rows."""

from collections.abc import Callable

from probe_proto.call import Call
from probe_proto.errors import WireError
from probe_server.replay import templates
from probe_server.replay.rule import NotJudged
from probe_server.verdict.examination import Examination, overwritten_inputs
from probe_server.verdict.fault import OnFault
from probe_server.verdict.outcome import Method, Row, Status, skipped


def judge(
    call: Call,
    method: Method,
    on_progress: Callable[[], None] = lambda: None,
    on_fault: OnFault = lambda fault: None,
) -> list[Row]:
    """Return at least one row. A call that cannot be checked gets SKIP, with the reason."""
    rows: list[Row] = []
    try:
        for replay in templates.replays(call):
            try:
                rows += Examination(replay.prepared(), method, on_progress, on_fault).rows()
            except Exception as error:
                rows += skipped(_reason(error))
            rows += overwritten_inputs(replay, on_fault)
    except Exception as error:
        rows += skipped(_reason(error))
    rows = rows or skipped("it has no output that can be judged")
    if call.stray_bytes:
        first = rows[0]
        cause = f"wrote outside its output: {call.stray_bytes:,} bytes beside the view changed"
        first.status, first.error_to_allowed = Status.ERROR, float("inf")
        first.message = f"{cause}; {first.message}" if first.message else cause
    return rows


def _reason(error: Exception) -> str:
    """Our own failure must not read as the device's."""
    if isinstance(error, NotJudged):
        return str(error)
    if isinstance(error, WireError):
        return f"the call cannot be read: {error}"
    if isinstance(error, MemoryError):
        return "the server ran out of memory in the replay"
    first_line = str(error).strip().partition("\n")[0][:200]
    return f"the replay failed on the server: {type(error).__name__}: {first_line}"
