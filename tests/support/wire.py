"""A sender that speaks the gRPC contract directly, and records for it to send."""

import queue
import struct
import uuid

import grpc

from probe_proto import codec, stream
from probe_proto import tls as tls_files
from probe_proto.call import Call, Site, Tensor
from probe_proto.messages import CHUNK_BYTES, METHOD, SERVICE, VERSION, message


def channel(server, own=None):
    """`own` is the key and the certificate to show, if not the server's own client's."""
    keys = tls_files.load(server.tls, "client")
    own = (keys.key, keys.chain) if own is None else own
    secrets = grpc.ssl_channel_credentials(keys.authorities, *own)
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    return grpc.secure_channel(server.address, secrets, options)


def hello(**fields):
    return {"version": VERSION, "job": "job", "start": uuid.uuid4().hex, **fields}


class Connection:
    def __init__(self, server, own=None, **fields):
        self._channel = channel(server, own)
        self._uploads = queue.Queue()
        self._uploads.put(message("Upload")(hello=message("Hello")(**hello(**fields))))
        check = self._channel.stream_stream(
            f"/{SERVICE}/{METHOD}", message("Upload").SerializeToString, message("Ack").FromString
        )
        self.acks = check(iter(self._uploads.get, None), timeout=120)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._uploads.put(None)
        self._channel.close()

    def send(self, data, offset=0):
        for at in range(0, len(data), CHUNK_BYTES):
            chunk = data[at : at + CHUNK_BYTES]
            self._uploads.put(message("Upload")(chunk=chunk, offset=offset + at))

    def upload(self, upload):
        self._uploads.put(upload)

    def await_offset(self, offset):
        return next(ack for ack in self.acks if ack.offset >= offset)

    def finish(self, offset):
        self.await_offset(offset)
        self._uploads.put(message("Upload")(goodbye=True))
        list(self.acks)


def deliver(server, data, **fields):
    with Connection(server, **fields) as connection:
        connection.send(data)
        connection.finish(len(data))


def framed(call):
    return b"".join(stream.frame(*codec.encode(call)))


def negation(api="Torch.neg.0", result=-1.0, size=1, **site):
    """Return the record of a call that is right unless `result` says otherwise."""
    before, after = (
        Tensor("float32", (size,), (1,), struct.pack("<f", value) * size, storage)
        for storage, value in enumerate((1.0, result))
    )
    return framed(Call("aten.neg.default", Site(api=api, **site), args=(before,), result=after))


def step_end(step, taken):
    return b"".join(stream.step_end(step, {"taken": taken}))


def ending(taken, **more):
    return b"".join(stream.end({"taken": taken, **more}))
