"""The gRPC transport: sends the backlog, releases what is acknowledged, and reconnects."""

import ssl
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import grpc

from probe_agent.sidecar import tls_diagnosis
from probe_agent.sidecar.backlog import Backlog
from probe_agent.sidecar.progress import Diagnosis, Progress
from probe_agent.sidecar.withholding import WithholdingEncoder
from probe_proto import tls
from probe_proto.address import Address
from probe_proto.capabilities import Capabilities
from probe_proto.errors import UsageError
from probe_proto.messages import METHOD, SERVICE, message

_OPTIONS = (
    ("grpc.enable_http_proxy", 0),  # A proxy variable would capture even 127.0.0.1.
    # Without all three, a frozen server goes unnoticed for minutes.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_permit_without_calls", 1),
)
_FINAL = (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.INVALID_ARGUMENT)
_RETRY_SECONDS = 0.5
_SMALL_CHUNK = 64 << 10
_GATHER_SECONDS = 0.01


class GrpcSender:
    """The transport to a server. It runs on the sidecar's transport thread."""

    def __init__(
        self,
        server: Address,
        tls_path: str,
        hello: Mapping[str, Any],
        backlog: Backlog,
        progress: Progress,
    ) -> None:
        self._server = server
        self._tls_path = tls_path
        self._credentials = tls.load(Path(tls_path), "client") if tls_path else None
        self._hello = hello
        self._backlog = backlog
        self._progress = progress
        self._failure: Exception | None = None

    def run(self) -> None:
        """Return once the whole stream is acknowledged. Raises UsageError if it never can be."""
        failed = False
        while not self._backlog.delivered:
            try:
                self._connect(look_first=failed)
            except (grpc.RpcError, OSError, tls_diagnosis.Distrusted) as error:
                if self._failure:
                    raise self._failure from None
                if isinstance(error, grpc.RpcError) and error.code() == grpc.StatusCode.ABORTED:
                    time.sleep(_GATHER_SECONDS)
                    continue  # It has forgotten what a repeat referred to.
                failed = True
                if self._backlog.delivered:
                    return
                found, before = self._explain(error), self._progress.trouble
                # A server that is just stopping can look like one that refuses us, but not twice.
                again = before is not None and before.text == found.text
                self._progress.trouble = found if again else found._replace(certain=False)
            if not self._backlog.delivered:
                time.sleep(_RETRY_SECONDS)

    def _explain(self, error: Exception) -> Diagnosis:
        if isinstance(error, grpc.RpcError):
            code, refusal = error.code(), f"the server at {self._server} refuses this rank"
            if code == grpc.StatusCode.UNIMPLEMENTED:
                raise UsageError(f"{refusal}: it is not probe-server; check the port")
            if code in _FINAL:
                raise UsageError(f"{refusal}: {error.details()}")
            if code in (grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.RESOURCE_EXHAUSTED):
                certain = code == grpc.StatusCode.PERMISSION_DENIED
                return Diagnosis(f"{refusal}: {error.details()}", certain)
            if code == grpc.StatusCode.UNKNOWN and str(error.details()).startswith("Unexpected"):
                cause = f"the server at {self._server} has failed; look at its output"
                return Diagnosis(cause, False)
        return tls_diagnosis.diagnose(self._server, self._credentials, self._tls_path)

    def _connect(self, look_first: bool) -> None:
        channel = open_channel(self._server, self._credentials, look_first)
        progress = self._progress
        welcomed, ended = threading.Event(), threading.Event()
        check: Any = channel.stream_stream(f"/{SERVICE}/{METHOD}", None, message("Ack").FromString)
        encoder, work = WithholdingEncoder(self._backlog), None
        try:
            for ack in check(self._noting_failure(self._uploads(encoder, welcomed, ended))):
                encoder.dedup.window, progress.trouble = ack.window, None
                if ack.HasField("capabilities"):
                    said = ack.capabilities
                    encoder.capabilities = progress.capabilities = Capabilities(
                        frozenset(said.references), said.call_bytes, said.too_large
                    )
                progress.suspects = tuple(ack.suspects)
                progress.counts = dict(ack.counts)
                progress.gaps = list(ack.gaps)
                if ack.verdicts:
                    progress.verdicts = list(ack.verdicts)
                if ack.findings:
                    progress.findings = {**progress.findings, **ack.findings}
                if ack.offset > self._backlog.acknowledged and self._backlog.pending:
                    self._backlog.release(ack.offset)
                    progress.advance()
                elif work is not None and ack.progress > work:
                    progress.work()
                work = ack.progress
                welcomed.set()
        finally:
            progress.capabilities = None  # The next server may have other plugins.
            ended.set()
            welcomed.set()
            channel.close()

    def _noting_failure(self, uploads: Iterator[bytes]) -> Iterator[bytes]:
        """Keep an error in gRPC's sending thread, which it would take for a broken connection."""
        try:
            yield from uploads
        except Exception as error:
            self._failure = error
            raise

    def _uploads(
        self, encoder: WithholdingEncoder, welcomed: threading.Event, ended: threading.Event
    ) -> Iterator[bytes]:
        upload, backlog, dedup = message("Upload"), self._backlog, encoder.dedup
        hello = message("Hello")(offset=dedup.offset, wants_capabilities=True, **self._hello)
        yield upload(hello=hello).SerializeToString()
        welcomed.wait()
        while not ended.is_set() and not backlog.delivered:
            backlog.wait(dedup.offset, timeout=0.2)
            if packed := encoder.next_upload():
                yield packed
            if len(packed) < _SMALL_CHUNK and (not packed or dedup.offset == backlog.committed):
                time.sleep(_GATHER_SECONDS)  # Each message costs 100 us, so let small calls gather.
        if backlog.delivered:
            yield upload(goodbye=True).SerializeToString()


def open_channel(server: Address, keys: tls.Credentials | None, look_first: bool) -> grpc.Channel:
    target = f"dns:///{server}"
    if keys is None:
        return grpc.insecure_channel(target, _OPTIONS)
    options: list[tuple[str, int | str]] = list(_OPTIONS)
    # gRPC neither shows the server's certificate, nor reads revocation lists.
    if look_first or keys.revocations:
        try:
            with tls_diagnosis.connect(server, keys) as secure:
                name = tls_diagnosis.trusted_name(secure, server, keys)
        except ssl.SSLError:
            if keys.revocations:
                raise
            name = None  # Python's OpenSSL is stricter than gRPC's, which verifies for itself.
        if name:
            options.append(("grpc.ssl_target_name_override", name))
    secrets = grpc.ssl_channel_credentials(keys.authorities, keys.key, keys.chain)
    return grpc.secure_channel(target, secrets, options)
