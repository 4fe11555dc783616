"""A join's work in a worker: it judges the ranks' parts together."""

from probe_proto import codec, stream
from probe_proto.call import Buffer
from probe_server.replay.skip_reasons import reason_of
from probe_server.verdict.collectives import judge_parts
from probe_server.verdict.outcome import Row, skipped
from probe_server.verdict.replicas import judge_replicas
from probe_server.workers.main import Replies
from probe_server.workers.protocol import Reply

_ROWS_A_LINE = 64  # The server's event loop reads a line at a time.


def handle_join(absent: str, payload: Buffer) -> Replies:
    """Yield a row for each record in `payload`, or one SKIP for all."""
    rows = _rows(absent, payload)
    for first in range(0, len(rows), _ROWS_A_LINE):
        is_last = first + _ROWS_A_LINE >= len(rows)
        yield Reply.DONE if is_last else Reply.PARTIAL, rows[first : first + _ROWS_A_LINE]


def _rows(absent: str, payload: Buffer) -> list[Row]:
    try:
        calls = [codec.decode(record.header, b"") for record in stream.Reader().feed(payload)]
        if any(call.replica for call in calls):
            return judge_replicas(calls, absent)
        return judge_parts([call.part for call in calls if call.part], absent)
    except Exception as error:
        return skipped(reason_of(error))
