"""The protobuf messages of probe.proto, and the constants of the service.

The classes come from a compiled descriptor and live in a private pool. Generated modules would tie
the agent to one protobuf release and could clash with the job's own messages.
"""

import threading
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from probe_proto.call import Buffer
from probe_proto.errors import WireError

VERSION = 1
SERVICE = "probe.v1.Probe"
METHOD = "Check"
PULSE_METHOD = "Pulse"
DEFAULT_PORT = 59208
CHUNK_BYTES = 1 << 20
MOST_REPEATS = 1000  # In one upload.
_CHUNK_TAG = b"\x12"  # Field 2, with a length.
_LONGEST_LENGTH = 5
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


def join_upload(chunk: Sequence[Buffer], **fields: Any) -> bytes:
    """Return the message whose chunk is these parts, exactly as protobuf would write it."""
    size, length = sum(map(len, chunk)), bytearray()
    while size > 0x7F:
        length.append(size & 0x7F | 0x80)
        size >>= 7
    rest = message("Upload")(**fields).SerializeToString()
    return b"".join([_CHUNK_TAG, length, bytes([size]), *chunk, rest])


def split_upload(data: bytes) -> tuple[Any, Buffer]:
    """Return the message and its chunk. Raises WireError."""
    from google.protobuf.message import DecodeError

    start = end = 0
    if data.startswith(_CHUNK_TAG):
        size = 0
        for place, byte in enumerate(data[1 : 1 + _LONGEST_LENGTH]):
            size |= (byte & 0x7F) << 7 * place
            if byte < 0x80:
                if place + 2 + size <= len(data):
                    start, end = place + 2, place + 2 + size
                break
    try:
        upload = message("Upload").FromString(data[end:])
    except (DecodeError, UnicodeDecodeError) as error:
        raise WireError(f"a message is damaged: {error}") from None
    if len(upload.repeats) > MOST_REPEATS:
        raise WireError(f"a message has over {MOST_REPEATS:,} repeats")
    return upload, upload.chunk if upload.WhichOneof("kind") else memoryview(data)[start:end]
