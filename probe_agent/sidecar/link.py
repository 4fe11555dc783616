"""The gRPC connection: sends the backlog, releases what is acknowledged, and reconnects."""

import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

import grpc

from probe_agent.settings import Settings
from probe_agent.sidecar.backlog import Backlog
from probe_agent.sidecar.diagnosis import Diagnosis, diagnose
from probe_proto.messages import METHOD, SERVICE, VERSION, message
from probe_proto.tls import Credentials

_OPTIONS = (
    ("grpc.enable_http_proxy", 0),  # A proxy variable would capture even 127.0.0.1.
    # Without all three, a frozen server goes unnoticed for minutes.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_permit_without_calls", 1),
)
_REFUSALS = (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.INVALID_ARGUMENT)
_RETRY_SECONDS = 0.5
_SMALL_CHUNK = 64 << 10
_GATHER_SECONDS = 0.01


class Refused(Exception):
    """The server will not take this stream."""


class Link:
    def __init__(
        self,
        settings: Settings,
        credentials: Credentials | None,
        hello: Mapping[str, Any],
        backlog: Backlog,
    ) -> None:
        self.advanced = time.monotonic()  # When the server last got on, or had nothing to do.
        self.trouble: Diagnosis | None = None
        self.counts: dict[str, int] = {}
        self.errors: dict[str, str] = {}
        self._settings = settings
        self._credentials = credentials
        self._hello = hello
        self._backlog = backlog
        self._last_ack = (0, 0)

    def run(self) -> None:
        """Return once the whole stream is acknowledged."""
        previous = None
        while not self._backlog.closed or self._backlog.pending:
            try:
                self._connect()
            except grpc.RpcError as error:
                if error.code() in _REFUSALS:
                    raise Refused(error.details()) from None
                if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                    raise Refused("it is not probe-server; check the port") from None
                found = diagnose(self._settings.server, self._credentials, self._settings.tls_path)
                # A server that is just stopping can look like one that refuses us, but not twice.
                self.trouble = found if found == previous else found._replace(certain=False)
                previous = found
                time.sleep(_RETRY_SECONDS)

    def _connect(self) -> None:
        target = f"dns:///{self._settings.server}"
        if keys := self._credentials:
            secrets = grpc.ssl_channel_credentials(keys.authorities, keys.key, keys.chain)
            channel = grpc.secure_channel(target, secrets, _OPTIONS)
        else:
            channel = grpc.insecure_channel(target, _OPTIONS)
        welcomed, ended = threading.Event(), threading.Event()
        check = channel.stream_stream(
            f"/{SERVICE}/{METHOD}", message("Upload").SerializeToString, message("Ack").FromString
        )
        try:
            for ack in check(self._uploads(welcomed, ended)):
                self.counts, self.errors = dict(ack.counts), {**self.errors, **ack.errors}
                self._backlog.release(ack.offset)
                self.trouble = None
                if (ack.offset, ack.progress) != self._last_ack:
                    self._last_ack = (ack.offset, ack.progress)
                    self.advanced = time.monotonic()
                welcomed.set()
        finally:
            ended.set()
            welcomed.set()
            channel.close()

    def _uploads(self, welcomed: threading.Event, ended: threading.Event) -> Iterator[Any]:
        upload = message("Upload")
        hello = message("Hello")(version=VERSION, offset=self._backlog.acknowledged, **self._hello)
        yield upload(hello=hello)
        welcomed.wait()
        offset = self._backlog.acknowledged
        while not ended.is_set():
            if not self._backlog.pending:
                self.advanced = time.monotonic()
            if chunk := self._backlog.read(offset, timeout=0.2):
                offset += len(chunk)
                yield upload(chunk=chunk)
            if len(chunk) < _SMALL_CHUNK and offset == self._backlog.committed:
                time.sleep(_GATHER_SECONDS)  # Each message costs 100 us, so let small calls gather.
