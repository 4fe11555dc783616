"""What is fuzzed, and well-formed inputs to start from. A target may refuse, and nothing else."""

import contextlib
import json
import os
from pathlib import Path

from probe_proto import codec, messages, spool, stream
from probe_proto.call import Call, Site, Symbol, Tensor, leaves
from probe_proto.errors import WireError
from probe_proto.messages import message
from probe_server.intake.grpc_service import DedupCache, DedupMiss

# Between the files of a spool, or the messages of a connection, in one input.
SEPARATOR = b"\xf0NEXT\xf0"


def record(data):
    """Read one record as the server does. The first byte is the size of its payload."""
    split = max(len(data) - (data[0] if data else 0), 1)
    with contextlib.suppress(WireError):
        _read(data[1:split], data[split:])


def spool_folder(data, path: Path):
    """Read a folder. If the first byte is even, its segments get right checksums."""
    manifest, *segments = data[1:].split(SEPARATOR)[:4]
    folder, offset = spool.StreamFolder(path), 0
    for name in os.listdir(path):
        os.unlink(path / name)
    (path / spool.MANIFEST).write_bytes(manifest)
    for segment in segments:
        if data[0] % 2:
            (path / spool.segment_name(offset)).write_bytes(segment)
        else:
            folder.write_segment(offset, segment)
        offset += len(segment)
    with contextlib.suppress(WireError):
        reader = stream.Reader(message("Hello")(**folder.manifest().hello).offset, 1 << 20)
        while piece := folder.read(reader.offset):
            for found in reader.feed(piece):
                _read(found.header, found.payload or b"")


def connection(data):
    """Put a stream together from uploads, which may refer to earlier ones."""
    window, reader = DedupCache(), stream.Reader(0, 1 << 20)
    with contextlib.suppress(WireError, DedupMiss):
        for part in data.split(SEPARATOR):
            for piece, _ in window.unpack(*messages.split_upload(part)):
                for found in reader.feed(piece):
                    _read(found.header, found.payload or b"")
            window.trim(1024)


def _read(header, payload):
    kind, _ = codec.outline(header)
    if kind in ("call", "part"):
        call = codec.decode(header, payload)
        values = leaves([call.inputs, call.result, call.outputs, call.incoming])
        for tensor in (value for value in values if isinstance(value, Tensor)):
            assert tensor.elements_stored >= 0 and len(tensor.data) <= len(payload)
        assert all(position < len(call.inputs) for position in call.writes)


def _records():
    matrix = Tensor("float32", (2, 3), (1, 2), bytes(24), offset=4, device="npu:0")
    broadcast = Tensor("bool", (1 << 40,), (0,), b"\1", storage=1)
    scalars = (None, True, -3, 1 << 63, 0.5, 2j, "mean", Symbol("dtype", "half"), [(1, [2])])
    site = Site(7, "Functional.silu.3", True, "layers.0", "train.py:9")
    calls = (
        Call("aten.add_.Tensor", site, "add_(Tensor(a!) self)", (matrix,), writes={0: matrix}),
        Call("aten.x.y", site, args=scalars, kwargs={"mask": broadcast}, precision={"a": "b"}),
        Call("Torch.mm", args=([matrix],), result=(matrix,), outputs=[matrix], incoming=[None]),
    )
    framed = [stream.frame(*codec.encode(call)) for call in calls]
    framed += [stream.step_end(1, {"taken": 3}), stream.end({"taken": 3}, "why", True, True)]
    return [b"".join(parts) for parts in framed]


def record_seeds():
    size = stream.PREFIX.size
    return [bytes([stream.PREFIX.unpack_from(r)[1]]) + r[size:] for r in _records()]


def connection_seeds():
    first, *others = _records()
    again = [{"at": 0, "source": 0, "size": len(first)}]
    parts = messages.join_upload([first], keep=True), messages.join_upload(others, repeats=again)
    return [SEPARATOR.join(parts)]


def spool_seeds():
    data = b"".join(_records())
    hello = {"version": 1, "job": "j", "rank": 1, "start": "s", "offset": 0}
    manifest = {"format": spool.FORMAT, "hello": hello, "end": len(data), "tally": {"taken": 3}}
    files = SEPARATOR.join([json.dumps(manifest).encode(), data[:99], data[99:]])
    return [b"\0" + files, b"\1" + files]
