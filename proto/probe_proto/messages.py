"""The protobuf messages of probe.proto, and the constants of the service.

The classes come from a compiled descriptor and live in a private pool. Generated modules would tie
the agent to one protobuf release and could clash with the job's own messages.
"""

import threading
from functools import cache
from pathlib import Path
from typing import Any

VERSION = 1
SERVICE = "probe.v1.Probe"
METHOD = "Check"
PULSE_METHOD = "Pulse"
DEFAULT_PORT = 59208
CHUNK_BYTES = 1 << 20
# Two threads would each make a pool, and messages from different pools do not nest.
_LOADING = threading.RLock()


@cache
def message(name: str) -> Any:
    """Return the class of the message called `name`."""
    with _LOADING:
        from google.protobuf import message_factory

        pool = _pool()
        descriptor = pool.FindMessageTypeByName(f"probe.v1.{name}")
        factory: Any = message_factory
        if hasattr(factory, "GetMessageClass"):
            return factory.GetMessageClass(descriptor)
        return factory.MessageFactory(pool).GetPrototype(descriptor)  # protobuf before 4.22


@cache
def _pool() -> Any:
    # Imported late, so that a job can still choose its protobuf implementation.
    from google.protobuf import descriptor_pb2, descriptor_pool

    compiled = Path(__file__).with_name("probe.desc").read_bytes()
    pool: Any = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString(compiled).file:
        pool.AddSerializedFile(file.SerializeToString())
    return pool
