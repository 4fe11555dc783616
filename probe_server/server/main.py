"""The server's life, from starting its workers to its exit status."""

import asyncio
import contextlib
import os
import resource
import signal
import sqlite3
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from probe_proto import host
from probe_proto.address import Address
from probe_proto.command_line import Exit
from probe_proto.errors import UsageError
from probe_proto.indices import Indices
from probe_proto.tls import Credentials
from probe_server.intake.grpc_service import GrpcService, listen
from probe_server.intake.shared_folder import FolderIntake
from probe_server.jobs.committer import Committer
from probe_server.jobs.job import ServerContext
from probe_server.jobs.manager import JobManager
from probe_server.limits import ByteSemaphore, Limits
from probe_server.report.api_filter import ApiFilter
from probe_server.report.store import STATE, Store
from probe_server.report.terminal import Terminal
from probe_server.server.monitoring import HealthService, PrometheusMetrics
from probe_server.verdict.outcome import Method
from probe_server.workers.pool import CPU_FALLBACKS, ReplayPool
from probe_server.workers.ray.pool import RayPool

_USUAL_WORKERS = 8  # At most.
_TICK_SECONDS = 0.1


@dataclass(frozen=True)
class ServerSettings:
    """What `probe-server` was asked to do, after its flags and config.json are checked."""

    address: Address | None  # None if calls come only through `nfs_path`.
    credentials: Credentials | None
    nfs_path: Path | None
    output: Path
    rank_list: Indices
    workers: int | None  # None for as many as suit the machine, or the cluster.
    ray: str | None
    method: Method
    api_filter: ApiFilter
    limits: Limits
    health: Address | None
    metrics: Address | None
    error_data: bool
    accepted: tuple[str, ...] = ()  # Operators whose faults the user knows of.


async def serve(settings: ServerSettings) -> Exit:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):  # Each rank takes one, and 1,024 is usual.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    os.environ["GRPC_DNS_RESOLVER"] = "native"  # Its own knows only /etc/hosts and DNS.
    host.reuse_freed_memory(settings.limits.call_bytes)
    try:
        with contextlib.closing(Store(settings.output)) as store:
            return await _Server(settings, store).run()
    except Exception as error:
        if explanation := _explain(error, settings.output):
            raise UsageError(explanation) from None
        raise


def _explain(error: Exception, output: Path) -> str | None:
    again = "start again on the same -o. The agents keep the calls that were not acknowledged"
    if remedy := host.limit_behind(error):
        return f"cannot go on: {remedy}, and {again}"
    if isinstance(error, OSError):
        cause = f"{error.strerror}{host.suspected_limits()}"
        return f"cannot go on writing results in {output}: {cause}; make room and {again}"
    if isinstance(error, sqlite3.Error):
        return f"{output / STATE} is damaged ({error}); choose another -o"
    return None


def _pool(settings: ServerSettings, say: Callable[[str], None]) -> ReplayPool:
    method, limits = settings.method, settings.limits
    if settings.ray:
        return RayPool(settings.ray, settings.workers or 0, method, limits, say)
    usual = max(min(host.usable_cores(), _USUAL_WORKERS), len(method.device.split(",")))
    return ReplayPool(settings.workers or usual, method, limits, say)


class _Server:
    """The parts of a server, which it starts and stops in order on the event loop."""

    def __init__(self, settings: ServerSettings, store: Store) -> None:
        self._settings = settings
        self._terminal = Terminal()
        self._committer = Committer(store)
        self._pool = _pool(settings, self._terminal.say)
        self._context = ServerContext(
            settings.limits,
            settings.method,
            settings.api_filter,
            store,
            self._committer,
            self._pool,
            ByteSemaphore(settings.limits.call_bytes),
            self._terminal,
            settings.error_data,
            settings.accepted,
        )
        self._manager = JobManager(settings.rank_list, self._context)
        self._health = HealthService()
        self._service: GrpcService | None = None
        self._folder_intake: asyncio.Task[None] | None = None
        self._tasks: list[asyncio.Task[None]] = []

    async def run(self) -> Exit:
        manager, committer, signals, over = self._manager, self._committer, list[int](), False
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, signals.append, number)
        try:
            for task in await self._pool.start():
                self._run_in_background(task)
            manager.resume()
            self._run_in_background(committer.run())
            self._run_in_background(manager.wake_periodically())
            await self._open()
            while not (committer.failure or (over := manager.tick()) or signals):
                await asyncio.sleep(_TICK_SECONDS)
            self._stop_accepting()
            if signals and not manager.idle:
                self._terminal.say(
                    "finishing the calls that were accepted; signal again to stop at once"
                )
            while not (manager.idle or len(signals) > 1 or committer.failure):
                await asyncio.sleep(_TICK_SECONDS)
        finally:
            if self._service is not None:
                await self._service.close()
            await self._health.close()
            for task in self._tasks:
                task.cancel()
            # gRPC's own tasks too, which print a traceback if the loop ends before they do.
            if others := asyncio.all_tasks() - {asyncio.current_task()}:
                await asyncio.wait(others, timeout=2)  # `wait_for` can swallow a cancellation.
            self._pool.close()
            self._terminal.close()
        for reply, calls in self._pool.cpu_fallbacks.items():
            self._terminal.say(
                f"calls replayed on the CPU because they {CPU_FALLBACKS[reply]}: {calls:,}"
            )
        return await self._conclude(over)

    async def _open(self) -> None:
        settings, say = self._settings, self._terminal.say
        if settings.address or settings.health:
            host.require_room_for_grpc()
        if settings.health:
            say(f"health on {await self._health.listen(settings.health)}")
        if settings.metrics:
            metrics = PrometheusMetrics(self._manager, self._context)
            say(f"metrics on {metrics.listen(settings.metrics)}")
            self._run_in_background(metrics.run())
        intake_needs = self._manager, settings.limits, say, self._committer.fail
        if settings.address:
            self._service = GrpcService(settings.credentials, *intake_needs)
            self._health.add_to(server := self._service.server)
            address = await listen(server, settings.address, "--port", settings.credentials)
            say(f"listening on {address}")
        if settings.nfs_path:
            one_job = bool(settings.rank_list.ranges)
            intake = FolderIntake(settings.nfs_path, one_job, *intake_needs)
            self._folder_intake = self._run_in_background(intake.run())
            say(f"listening on {settings.nfs_path}")

    def _stop_accepting(self) -> None:
        self._health.stopping.set()
        self._manager.stop_waiting()
        if self._service is not None:
            self._service.stop_accepting()
        if self._folder_intake is not None:
            self._folder_intake.cancel()

    async def _conclude(self, over: bool) -> Exit:
        status = Exit.COULD_NOT_RUN if self._committer.failure else self._manager.close(over)
        await self._committer.commit()  # The reports. Their pages are begun once they are on disk.
        await asyncio.gather(*self._context.pages)
        await self._committer.commit()  # That the jobs are complete.
        await asyncio.gather(*self._context.pages)
        if self._committer.failure:
            raise self._committer.failure
        return status

    def _run_in_background(self, work: Awaitable[None]) -> "asyncio.Task[None]":
        """Run `work` in the background. Should it fail, so does the server."""

        def watch(task: "asyncio.Task[None]") -> None:
            if not task.cancelled() and (error := task.exception()):
                self._committer.fail(error)

        self._tasks.append(asyncio.ensure_future(work))
        self._tasks[-1].add_done_callback(watch)
        return self._tasks[-1]
