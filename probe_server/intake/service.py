"""The gRPC service."""

import asyncio
import contextlib
import socket
import time
from typing import Any

import grpc

from probe_proto.address import Address
from probe_proto.errors import UsageError, WireError
from probe_proto.messages import METHOD, SERVICE, message
from probe_proto.stream import Reader
from probe_proto.tls import Credentials
from probe_server.intake.desk import Desk, Refusal
from probe_server.intake.inflow import Inflow
from probe_server.intake.pool import Pool

_OPTIONS = (
    ("grpc.so_reuseport", 0),  # Or a second server on the port would silently take half the ranks.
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
_HELLO_SECONDS = 10.0
_ACK_SECONDS = 0.02  # Between acknowledgements, at least.
_PROGRESS_SECONDS = 1.0


def check_address(address: Address) -> None:
    """gRPC gives one message for every failure to bind, so try it first with a plain socket."""
    try:
        family, kind, _, _, target = socket.getaddrinfo(
            address.host, address.port, type=socket.SOCK_STREAM
        )[0]
        with socket.socket(family, kind) as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            trial.bind(target)
    except OSError as error:
        raise UsageError(
            f"cannot listen on {address}: {error.strerror}; choose a free --port, and a --host "
            "that is this machine's"
        ) from None


class Service:
    def __init__(self, desk: Desk, pool: Pool) -> None:
        self._desk = desk
        self._pool = pool
        self._accepting = True
        self._server = grpc.aio.server(options=_OPTIONS)
        check: Any = grpc.stream_stream_rpc_method_handler(
            self._check, message("Upload").FromString, message("Ack").SerializeToString
        )
        handlers = grpc.method_handlers_generic_handler(SERVICE, {METHOD: check})
        self._server.add_generic_rpc_handlers([handlers])

    async def listen(self, address: Address, keys: Credentials | None) -> Address:
        """Start, and return the address with the port that was really taken."""
        try:
            if keys is None:
                port = self._server.add_insecure_port(str(address))
            else:
                secrets = grpc.ssl_server_credentials(
                    [(keys.key, keys.chain)], keys.authorities, require_client_auth=True
                )
                port = self._server.add_secure_port(str(address), secrets)
        except RuntimeError:
            raise UsageError(f"cannot listen on {address}; choose another --port") from None
        await self._server.start()
        return Address(address.host, port)

    def stop_accepting(self) -> None:
        self._accepting = False

    async def close(self) -> None:
        await self._server.stop(grace=1.0)  # For the last acknowledgements.

    async def _check(self, uploads: Any, context: Any) -> None:
        try:
            first = await asyncio.wait_for(context.read(), _HELLO_SECONDS)
            if first is grpc.aio.EOF or not first.HasField("hello"):
                raise WireError("a stream must begin with a Hello")
            if not self._accepting:
                await context.abort(grpc.StatusCode.UNAVAILABLE, "the server is stopping")
            await self._serve(self._desk.admit(first.hello), context)
        except asyncio.TimeoutError:
            await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "no Hello came")
        except Refusal as reason:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(reason))
        except WireError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except OSError as error:
            self._desk.fail(error)

    async def _serve(self, inflow: Inflow, context: Any) -> None:
        """Acknowledge until the stream has ended, or a newer connection has taken it over."""
        inflow.connection = connection = object()
        reader, told = inflow.reader(), (inflow.acknowledged, self._pool.progress)
        receiving = asyncio.ensure_future(self._receive(inflow, reader, context, connection))
        account, errors_told = inflow.job.ledger.starts[inflow.start], 0

        def ack() -> Any:
            nonlocal errors_told
            errors, errors_told = list(account.errors.items())[errors_told:], len(account.errors)
            return message("Ack")(
                offset=told[0], progress=told[1], counts=account.counts, errors=dict(errors)
            )

        try:
            await context.write(ack())
            while inflow.connection is connection:
                now = (inflow.acknowledged, told[1] if inflow.idle else self._pool.progress)
                if now != told:
                    told = now
                    await context.write(ack())
                    await asyncio.sleep(_ACK_SECONDS)
                elif receiving.done() and (error := receiving.exception()):
                    raise error
                elif inflow.ended or (receiving.done() and inflow.idle):
                    return
                else:
                    with contextlib.suppress(asyncio.TimeoutError):
                        await asyncio.wait_for(inflow.advance(), _PROGRESS_SECONDS)
        finally:
            receiving.cancel()
            if inflow.connection is connection:
                inflow.connection, inflow.disconnected_at = None, time.monotonic()

    async def _receive(
        self, inflow: Inflow, reader: Reader, context: Any, connection: object
    ) -> None:
        while (upload := await context.read()) is not grpc.aio.EOF:
            for record in reader.feed(upload.chunk):
                if inflow.connection is not connection or not self._accepting:
                    return
                await inflow.accept(record)
