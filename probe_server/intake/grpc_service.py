"""The gRPC service, and the cache that lets a sender refer back to bytes that it has sent."""

from __future__ import annotations

import asyncio
import json
import socket
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import grpc
from cryptography import x509

from probe_proto.address import Address
from probe_proto.call import Buffer
from probe_proto.capabilities import Capabilities
from probe_proto.errors import UsageError, WireError
from probe_proto.messages import METHOD, PULSE_METHOD, SERVICE, message, split_upload
from probe_proto.tls import Credentials
from probe_proto.tls_folder import RENEW
from probe_server.jobs.manager import Busy, JobManager, Refusal
from probe_server.jobs.rank_stream import Connection, StreamState
from probe_server.limits import Limits

_MOST_CACHE_BYTES = 128 << 20
_BYTES_PER_CHUNK = 256  # What Python needs to hold one, however short.
_OPTIONS = (
    ("grpc.so_reuseport", 0),  # Or a second server on the port would silently take half the ranks.
    ("grpc.max_receive_message_length", 4 << 20),
    # Agents ping an idle connection every 10 s, which gRPC would otherwise punish.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
    # And the server pings them, to notice a machine that has gone.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
)
_GREETING_SECONDS = 10.0  # For a Hello, or a goodbye.
# For so long a first Ack waits for the plugins to load, since what is sent meanwhile goes whole.
_PLUGINS_SECONDS = 5.0
_ACK_SECONDS = 0.02  # Between acknowledgements, at least.
_PROGRESS_SECONDS = 1.0
_CACHES_PART = 8  # All connections' caches together, of a replay's memory.


class _Revoked(Exception):
    """The sender's certificate is revoked."""


def check_address(address: Address, flag: str) -> None:
    """Try binding with a plain socket, since gRPC gives one message for every failure."""
    try:
        family, kind, _, _, target = socket.getaddrinfo(
            address.host, address.port, type=socket.SOCK_STREAM
        )[0]
        with socket.socket(family, kind) as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            trial.bind(target)
    except OSError as error:
        raise UsageError(
            f"cannot listen on {address}: {error.strerror}; choose a free {flag}, and a --host "
            "that is this machine's"
        ) from None


async def listen(server: Any, address: Address, flag: str, keys: Credentials | None) -> Address:
    """Start a gRPC server, and return the address with the port that was really taken."""
    try:
        if keys is None:
            port = server.add_insecure_port(str(address))
        else:
            secrets = grpc.ssl_server_credentials(
                [(keys.key, keys.chain)], keys.authorities, require_client_auth=True
            )
            port = server.add_secure_port(str(address), secrets)
    except RuntimeError:
        raise UsageError(f"cannot listen on {address}; choose another {flag}") from None
    await server.start()
    return Address(address.host, port)


class GrpcService:
    """Receives agents' streams, and acknowledges them. gRPC calls it on the event loop."""

    def __init__(
        self,
        keys: Credentials | None,
        manager: JobManager,
        limits: Limits,
        say: Callable[[str], None],
        stop_server: Callable[[BaseException], None],
    ) -> None:
        self.server = grpc.aio.server(options=_OPTIONS)
        self._manager = manager
        self._limits, self._say, self._stop_server = limits, say, stop_server
        self._keys = keys
        self._accepting = True
        self._refreshed = 0.0
        self._connections = 0
        self._capabilities: asyncio.Future[Capabilities | None] | None = None
        self._capabilities_due = 0.0
        check: Any = grpc.stream_stream_rpc_method_handler(
            self._check, None, message("Ack").SerializeToString
        )
        heartbeat: Any = grpc.unary_unary_rpc_method_handler(
            self._heartbeat, message("CommandState").FromString, message("Ack").SerializeToString
        )
        methods = {METHOD: check, PULSE_METHOD: heartbeat}
        handlers = grpc.method_handlers_generic_handler(SERVICE, methods)
        self.server.add_generic_rpc_handlers([handlers])

    def stop_accepting(self) -> None:
        self._accepting = False
        self._manager.wake_all()

    async def close(self) -> None:
        if self._capabilities is not None:
            self._capabilities.cancel()
        await self.server.stop(grace=2 * _PROGRESS_SECONDS)  # For the last acknowledgements.

    async def _check(self, uploads: Any, rpc: Any) -> None:
        codes = grpc.StatusCode
        try:
            chain = _peer_chain(rpc) if self._keys else []
            self._require_unrevoked(chain, fresh=True)
            first = await asyncio.wait_for(rpc.read(), _GREETING_SECONDS)
            if first is grpc.aio.EOF or not (first := split_upload(first)[0]).HasField("hello"):
                raise WireError("a stream must begin with a Hello")
            if asks := first.hello.wants_capabilities:
                await self._look_for_capabilities()
            if not self._accepting:
                await rpc.abort(codes.UNAVAILABLE, "the server is stopping")
            await self._serve(self._manager.admit(first.hello), chain, rpc, asks)
        except asyncio.TimeoutError:
            await rpc.abort(codes.DEADLINE_EXCEEDED, "the rest of a message never came")
        except _Revoked as reason:
            self._manager.refusals += 1
            await rpc.abort(codes.PERMISSION_DENIED, str(reason))
        except DedupMiss as reason:
            await rpc.abort(codes.ABORTED, str(reason))
        except Busy as reason:
            await rpc.abort(codes.RESOURCE_EXHAUSTED, str(reason))
        except Refusal as reason:
            await rpc.abort(codes.FAILED_PRECONDITION, str(reason))
        except WireError as error:
            await rpc.abort(codes.INVALID_ARGUMENT, str(error))
        except OSError as error:
            self._stop_server(error)

    async def _heartbeat(self, state: Any, rpc: Any) -> Any:
        try:
            self._require_unrevoked(_peer_chain(rpc) if self._keys else [])
        except _Revoked as reason:
            await rpc.abort(grpc.StatusCode.PERMISSION_DENIED, str(reason))
        if not self._manager.note_heartbeat(state.start, state.runs):
            await rpc.abort(grpc.StatusCode.NOT_FOUND, "it does not wait for this command")
        return message("Ack")()

    def _require_unrevoked(self, chain: Sequence[x509.Certificate], fresh: bool = False) -> None:
        if self._keys is None:
            return
        if fresh or time.monotonic() - self._refreshed > _PROGRESS_SECONDS:
            self._refreshed = time.monotonic()
            try:
                self._keys.revocations.refresh()
            except (OSError, UsageError) as error:
                self._say(f"{error}. The list from before stays in force")
        if when := self._keys.revocations.revoked(chain):
            raise _Revoked(f"its client.crt was revoked on {when}; {RENEW}")

    async def _serve(
        self, connection: Connection, chain: Sequence[x509.Certificate], rpc: Any, asks: bool
    ) -> None:
        """Acknowledge until the sender has closed its side, or a newer connection takes over."""
        stream, account = connection.stream, connection.stream.account
        cache = DedupCache()
        self._connections += 1
        receiving = asyncio.ensure_future(self._receive(connection, cache, rpc))
        receiving.add_done_callback(lambda _: stream.wake())
        told, told_at = (-1, -1), 0.0
        statuses: dict[str, str] = {}
        told_suspects: list[str] = []
        try:
            while connection.current:
                self._require_unrevoked(chain)
                cache.trim(self._cache_bytes(1.0))
                # Half a record holds memory that other ranks may be waiting for.
                if connection.seconds_stalled > self._limits.rank_seconds:
                    raise asyncio.TimeoutError
                no_goodbye = stream.done and time.monotonic() - told_at > _GREETING_SECONDS
                suspects = self._manager.suspects_for(stream)
                if told != (stream.acknowledged, stream.progress) or suspects != told_suspects:
                    told, told_at = (stream.acknowledged, stream.progress), time.monotonic()
                    findings = {
                        operator: json.dumps(brief)
                        for operator, status in account.suspects.items()
                        if (statuses.get(operator) != status or stream.done)
                        and (brief := stream.job.ledger.brief_for(account, operator))
                    }
                    statuses, told_suspects = dict(account.suspects), suspects
                    verdicts = stream.verdicts if stream.done else None
                    ack = message("Ack")(
                        offset=told[0],
                        progress=told[1],
                        counts=account.counts,
                        findings=findings,
                        suspects=suspects,
                        gaps=stream.job.gaps_for(stream.start) if stream.done else (),
                        window=self._cache_bytes(0.5),
                        verdicts=verdicts.encoded() if verdicts else (),
                    )
                    if asks and (capabilities := self._found_capabilities()):
                        ack.capabilities.CopyFrom(message("Capabilities")(**vars(capabilities)))
                        asks = False
                    await rpc.write(ack)
                    await asyncio.sleep(_ACK_SECONDS)
                elif receiving.done() and (error := receiving.exception()):
                    raise error
                elif stream.idle and (receiving.done() or not self._accepting or no_goodbye):
                    return
                else:
                    await stream.wait_for_change()  # The manager wakes it periodically.
        finally:
            self._connections -= 1
            receiving.cancel()
            receiving.add_done_callback(lambda _: connection.close())
            receiving.add_done_callback(lambda task: task.cancelled() or task.exception())  # Moot.

    async def _look_for_capabilities(self) -> None:
        if self._capabilities is None:
            self._capabilities = asyncio.ensure_future(self._manager.capabilities())
            self._capabilities_due = time.monotonic() + _PLUGINS_SECONDS
        if (left := self._capabilities_due - time.monotonic()) > 0:
            await asyncio.wait([self._capabilities], timeout=left)

    def _found_capabilities(self) -> Capabilities | None:
        search = self._capabilities
        return search.result() if search and search.done() and not search.cancelled() else None

    def _cache_bytes(self, part: float) -> int:
        """Return a part of one cache's share. Senders get half, so more can join with no miss."""
        share = self._limits.replay_bytes // _CACHES_PART / self._connections
        return min(int(share * part), _MOST_CACHE_BYTES)

    async def _receive(self, connection: Connection, cache: DedupCache, rpc: Any) -> None:
        while (data := await rpc.read()) is not grpc.aio.EOF:
            upload, chunk = split_upload(data)
            if upload.HasField("goodbye"):
                if connection.stream.done:
                    connection.stream.state = StreamState.CONFIRMED
                return
            offset = upload.offset
            if upload.withheld:
                if not (connection.current and self._accepting):
                    return
                await connection.take_head(offset, chunk, upload.withheld)
                continue
            for piece, repeat in cache.unpack(upload, chunk):
                if not (connection.current and self._accepting):
                    return
                await connection.take(offset, piece, repeat)
                offset += len(piece)
            cache.trim(self._cache_bytes(1.0))


def _peer_chain(rpc: Any) -> list[x509.Certificate]:
    facts = rpc.auth_context()
    pems = [*facts["x509_pem_cert"], *facts.get("x509_pem_cert_chain", ())]
    return x509.load_pem_x509_certificates(b"".join(pems))


class DedupMiss(Exception):
    """The cache shrank before the sender heard of it. A new connection mends that."""


class DedupCache:
    """The last bytes of one connection, to which its sender may refer in place of sending."""

    def __init__(self) -> None:
        self._chunks: list[Buffer] = []
        self._starts: list[int] = []
        self._end = 0

    def unpack(self, upload: Any, chunk: Buffer) -> Iterator[tuple[Buffer, bool]]:
        """Yield the stream's bytes, and whether each piece is a repeat. Raises WireError."""
        view, done = memoryview(chunk), 0
        if upload.keep and view:
            self._chunks.append(view)
            self._starts.append(self._end)
            self._end += len(view)
        for repeat in upload.repeats:
            if not done <= repeat.at <= len(view) or repeat.source + repeat.size > self._end:
                raise WireError("a repeat lies outside what the connection has carried")
            if repeat.at > done:
                yield view[done : repeat.at], False
            done = repeat.at
            for piece in self._recall(repeat.source, repeat.source + repeat.size):
                yield piece, True
        if done < len(view):
            yield view[done:], False

    def trim(self, size: int) -> None:
        """Forget all but the last `size` bytes."""
        whole = bisect_right(self._starts, self._end - size) - 1
        spare = max(whole, len(self._chunks) - 1 - size // _BYTES_PER_CHUNK)
        if spare > 0:
            del self._chunks[:spare], self._starts[:spare]

    def _recall(self, start: int, end: int) -> list[Buffer]:
        if start == end:
            return []
        if (first := bisect_right(self._starts, start) - 1) < 0:
            raise DedupMiss("the server has more ranks now, and remembers less of each")
        last = bisect_right(self._starts, end - 1)
        pairs = zip(self._starts[first:last], self._chunks[first:last], strict=True)
        return [chunk[max(start - at, 0) : end - at] for at, chunk in pairs]
