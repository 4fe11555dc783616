"""An `Upload` to and from bytes, with its chunk kept out of protobuf, which would copy it twice."""

from collections.abc import Sequence
from typing import Any

from probe_proto.call import Buffer
from probe_proto.errors import WireError
from probe_proto.messages import message

MOST_REPEATS = 1000  # In one upload.
_CHUNK_TAG = b"\x12"  # Field 2, with a length.
_LONGEST_LENGTH = 5


def join(chunk: Sequence[Buffer], **fields: Any) -> bytes:
    """Return the message whose chunk is these parts, exactly as protobuf would write it."""
    size, length = sum(map(len, chunk)), bytearray()
    while size > 0x7F:
        length.append(size & 0x7F | 0x80)
        size >>= 7
    rest = message("Upload")(**fields).SerializeToString()
    return b"".join([_CHUNK_TAG, length, bytes([size]), *chunk, rest])


def split(data: bytes) -> tuple[Any, Buffer]:
    """Return the message and its chunk. Raises WireError."""
    from google.protobuf.message import DecodeError

    start = end = 0
    if data.startswith(_CHUNK_TAG):
        size = 0
        for place, byte in enumerate(data[1 : 1 + _LONGEST_LENGTH]):
            size |= (byte & 0x7F) << 7 * place
            if byte < 0x80:
                start, end = (
                    (place + 2, place + 2 + size) if place + 2 + size <= len(data) else (0, 0)
                )
                break
    try:
        upload = message("Upload").FromString(data[end:])
    except (DecodeError, UnicodeDecodeError) as error:
        raise WireError(f"a message is damaged: {error}") from None
    if len(upload.repeats) > MOST_REPEATS:
        raise WireError(f"a message has over {MOST_REPEATS:,} repeats")
    return upload, upload.chunk if upload.WhichOneof("kind") else memoryview(data)[start:end]
