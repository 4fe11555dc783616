"""What an operator's tools can ask: the standard gRPC health service, and Prometheus metrics."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from typing import Any

import grpc
import prometheus_client
from google.protobuf.wrappers_pb2 import Int32Value, StringValue
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from probe_proto.address import Address
from probe_proto.errors import UsageError
from probe_proto.messages import SERVICE
from probe_server.intake.grpc_service import listen
from probe_server.jobs.job import ServerContext
from probe_server.jobs.manager import JobManager
from probe_server.workers.pool import CPU_FALLBACKS

_SERVING, _NOT_SERVING, _SERVICE_UNKNOWN = 1, 2, 3
_METRICS_SECONDS = 1.0


class HealthService:
    """The health service. The server, "", and its one service are SERVING until it begins to stop.

    grpcio-health-checking would bring the newest grpcio and protobuf into a job's environment. On
    the wire, a request of `grpc.health.v1` is a StringValue, and its answer an Int32Value.
    """

    def __init__(self) -> None:
        self.stopping = asyncio.Event()
        self._own: Any = None

    def add_to(self, server: Any) -> None:
        codec = StringValue.FromString, Int32Value.SerializeToString
        methods: dict[str, Any] = {
            "Check": grpc.unary_unary_rpc_method_handler(self._check, *codec),
            "Watch": grpc.unary_stream_rpc_method_handler(self._watch, *codec),
        }
        handler = grpc.method_handlers_generic_handler("grpc.health.v1.Health", methods)
        server.add_generic_rpc_handlers([handler])

    async def listen(self, address: Address) -> Address:
        """Answer in plaintext on a port of its own, since Kubernetes' probes speak no TLS."""
        self._own = grpc.aio.server(options=[("grpc.so_reuseport", 0)])
        self.add_to(self._own)
        return await listen(self._own, address, "--health-port", keys=None)

    async def close(self) -> None:
        if self._own is not None:
            await self._own.stop(grace=None)

    def _status_of(self, request: StringValue) -> int:
        status = _NOT_SERVING if self.stopping.is_set() else _SERVING
        return status if request.value in ("", SERVICE) else _SERVICE_UNKNOWN

    async def _check(self, request: StringValue, context: Any) -> Int32Value:
        if (status := self._status_of(request)) == _SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND)
        return Int32Value(value=status)

    async def _watch(self, request: StringValue, context: Any) -> AsyncIterator[Int32Value]:
        yield Int32Value(value=(status := self._status_of(request)))
        if status == _SERVING:
            await self.stopping.wait()
            yield Int32Value(value=_NOT_SERVING)
        await asyncio.Future()  # The protocol leaves it to the client to end a watch.


class PrometheusMetrics:
    """The server's metrics. HTTP threads read only the figures that the event loop has left."""

    def __init__(self, manager: JobManager, context: ServerContext) -> None:
        self._manager, self._context = manager, context
        self._families: list[Any] = []

    def listen(self, address: Address) -> Address:
        self._update()
        registry = prometheus_client.CollectorRegistry()
        registry.register(self)
        prometheus_client.ProcessCollector(registry=registry)
        try:
            server, _ = prometheus_client.start_http_server(address.port, address.host, registry)
        except OSError:
            raise UsageError(f"cannot listen on {address}; choose another --metrics-port") from None
        return Address(address.host, server.server_port)

    def collect(self) -> Iterator[Any]:
        yield from self._families

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_METRICS_SECONDS)
            self._update()

    def _update(self) -> None:
        manager, totals, pool = self._manager, self._context.totals, self._context.pool
        verdicts = CounterMetricFamily("probe_verdicts", "Calls judged.", labels=["status"])
        for status in ("pass", "warning", "error", "skip"):
            verdicts.add_metric([status], totals[status])
        cpu_fallbacks = CounterMetricFamily(
            "probe_cpu_fallbacks", "Calls for a GPU that the CPU replayed.", labels=["reason"]
        )
        for reply in CPU_FALLBACKS:
            cpu_fallbacks.add_metric([reply.name.lower()], pool.cpu_fallbacks[reply])
        counters = (
            ("probe_received_bytes", "Bytes of records taken in.", totals["bytes"]),
            ("probe_refused_streams", "Streams refused after the handshake.", manager.refusals),
            (
                "probe_worker_failures",
                "Workers that crashed, hung or did not start.",
                pool.failures,
            ),
        )
        gauges = (
            ("probe_queued_calls", "Calls that wait for their verdict.", pool.waiting),
            ("probe_queued_bytes", "Memory held for those calls.", self._context.memory.held),
            ("probe_open_streams", "Ranks that have not finished.", manager.open_streams),
            ("probe_lost_calls", "Calls that were captured and have not come.", manager.lost),
        )
        self._families = [
            verdicts,
            cpu_fallbacks,
            *(CounterMetricFamily(name, text, value) for name, text, value in counters),
            *(GaugeMetricFamily(name, text, value) for name, text, value in gauges),
        ]
