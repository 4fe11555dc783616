"""Finds out what this server can judge. Only a worker knows, since plugins need torch."""

import asyncio
import json

from probe_proto import codec
from probe_proto.call import Call
from probe_proto.capabilities import Capabilities
from probe_proto.stream import Record
from probe_server.diagnosis import Destination
from probe_server.jobs.job import ServerContext
from probe_server.limits import Limits
from probe_server.replay.skip_reasons import LIST_REFERENCES, failed
from probe_server.workers.protocol import to_json
from probe_server.workers.worker_handle import Request


def too_large(limits: Limits) -> str:
    """Return the reason for the SKIP of a call that is over the limit."""
    return failed(f"it is over this server's limit of {limits.call_bytes >> 20:,} MiB a call")


def without_values(call: Call) -> Record:
    """Return a record for a worker, of a call that has no tensors."""
    return Record(bytearray(codec.encode(call)[0]), bytearray(), 0, 0)


async def find(context: ServerContext) -> Capabilities | None:
    """Return None if the worker fails, as a plugin may make it. Agents then send everything."""
    request = without_values(Call(LIST_REFERENCES)), to_json(Destination("", ""))
    rows = await asyncio.shield(context.pool.submit(Request(*request)))
    try:
        references = frozenset(json.loads(rows[0].message))
    except ValueError:
        return None
    return Capabilities(references, context.limits.call_bytes, too_large(context.limits))
