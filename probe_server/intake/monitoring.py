"""What an operator's tools can ask: the standard gRPC health service, and Prometheus metrics."""

from collections.abc import Iterator
from typing import Any

import grpc
import prometheus_client
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from probe_proto.address import Address
from probe_proto.errors import UsageError
from probe_proto.messages import SERVICE
from probe_server.intake.desk import Desk
from probe_server.intake.facilities import Facilities
from probe_server.intake.pool import RETREATS


class Health:
    """Both the whole server, "", and its one service are SERVING until it begins to stop."""

    def __init__(self) -> None:
        self._servicer = health.aio.HealthServicer()
        self._own: Any = None

    def add_to(self, server: Any) -> None:
        health_pb2_grpc.add_HealthServicer_to_server(self._servicer, server)

    async def listen(self, address: Address) -> Address:
        """Answer in plaintext on a port of its own, since Kubernetes' probes speak no TLS."""
        self._own = grpc.aio.server(options=[("grpc.so_reuseport", 0)])
        self.add_to(self._own)
        try:
            port = self._own.add_insecure_port(str(address))
        except RuntimeError:
            raise UsageError(f"cannot listen on {address}; choose another --health-port") from None
        await self._own.start()
        return Address(address.host, port)

    async def set(self, serving: bool) -> None:
        answers = health_pb2.HealthCheckResponse
        for name in ("", SERVICE):
            await self._servicer.set(name, answers.SERVING if serving else answers.NOT_SERVING)

    async def close(self) -> None:
        if self._own is not None:
            await self._own.stop(grace=None)


class Metrics:
    """The HTTP server's threads read only figures that `update` has left for them."""

    def __init__(self, desk: Desk, facilities: Facilities) -> None:
        self._desk = desk
        self._facilities = facilities
        self._families: list[Any] = []

    def listen(self, address: Address) -> Address:
        self.update()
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

    def update(self) -> None:
        desk, totals, pool = self._desk, self._facilities.totals, self._facilities.pool
        verdicts = CounterMetricFamily("probe_verdicts", "Calls judged.", labels=["status"])
        for status in ("pass", "warning", "error", "skip"):
            verdicts.add_metric([status], totals[status])
        retreats = CounterMetricFamily(
            "probe_cpu_fallbacks", "Calls for a GPU that the CPU replayed.", labels=["reason"]
        )
        for mark in RETREATS:
            retreats.add_metric([mark.name.lower()], pool.retreats[mark])
        counters = (
            ("probe_received_bytes", "Bytes of records taken in.", totals["bytes"]),
            ("probe_refused_streams", "Streams refused after the handshake.", totals["refusals"]),
            (
                "probe_worker_failures",
                "Workers that crashed, hung or did not start.",
                pool.failures,
            ),
        )
        gauges = (
            ("probe_queued_calls", "Calls that wait for their verdict.", pool.waiting),
            ("probe_queued_bytes", "Memory held for those calls.", self._facilities.budget.held),
            ("probe_open_streams", "Ranks that have not finished.", desk.streams),
            ("probe_lost_calls", "Calls that were captured and have not come.", desk.lost),
        )
        self._families = [
            verdicts,
            retreats,
            *(CounterMetricFamily(name, text, value) for name, text, value in counters),
            *(GaugeMetricFamily(name, text, value) for name, text, value in gauges),
        ]
