"""Workers on a Ray cluster, and one on the server's host for what they cannot do."""

import asyncio
import json
import math
import os
import re
import socket
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from importlib import metadata, util
from pathlib import Path
from typing import Any

from probe_proto.address import parse_address
from probe_proto.errors import UsageError
from probe_server.diagnosis import Destination
from probe_server.limits import Limits
from probe_server.verdict.outcome import Method, Row
from probe_server.workers.pool import Failure, ReplayPool
from probe_server.workers.process import WorkerProcess
from probe_server.workers.protocol import ReplaySettings, Reply, WorkerLost, from_json, to_json
from probe_server.workers.worker_handle import Request

_REACH_SECONDS = 5
_USUAL_WORKERS = 32  # At most. One server's intake cannot feed many more.
_PROXY_ENVIRONMENT = {
    # It is also how long Ray looks for a node on this machine.
    "RAY_gcs_server_request_timeout_seconds": "10",
    "RAY_USAGE_STATS_ENABLED": "0",
}
# A call that cannot be made a reproducer is followed by others that may, but not for ever.
_TRIES_AT_A_REPRODUCER = 16


def reach(text: str) -> str:
    """Return the address for Ray, once something is known to listen there."""
    if not util.find_spec("ray"):
        raise UsageError(
            '--ray needs Ray; install npu-probe with its ray extra: pip install ".[ray]"'
        )
    if text.strip().lower() == "auto":
        return "auto"
    if "://" in text or not re.search(r":\d+\s*$", text):
        raise UsageError(
            f"--ray is {text!r}; give the head's HOST:PORT, as for `ray start --address`, "
            "and not the address of Ray's client or dashboard"
        )
    address = parse_address(text, "--ray")
    try:
        socket.create_connection((address.host, address.port), _REACH_SECONDS).close()
    except OSError as error:
        raise UsageError(
            f"--ray: no cluster answers at {address} ({error.strerror or 'timed out'}); give the "
            "address that `ray start --head` printed"
        ) from None
    return str(address)


def release() -> str:
    return f"npu-probe {metadata.version('npu-probe')}"


def plan(nodes: list[dict[str, Any]], workers: int | None, device: str) -> tuple[int, float]:
    """Return the number of workers, and each one's share of a GPU. Refuse an unfit cluster."""
    on_gpus = device != "cpu"
    if not (nodes := [node for node in nodes if node["gpus"] or not on_gpus]):
        lack = "a GPU; use --device cpu" if on_gpus else "a CPU; add one with `ray start`"
        raise UsageError(f"--ray: no node of the cluster that answers has {lack}")
    if unfit := [f"{n['address']} has {n['has']}" for n in nodes if n["has"] != release()]:
        raise UsageError(
            f"--ray: node {', node '.join(unfit[:5])}; install {release()} with its ray extra "
            "on every node, in the environment that runs `ray start`"
        )
    cpus, gpus = (sum(node[kind] for node in nodes) for kind in ("cpus", "gpus"))
    workers = workers or min(cpus, gpus if on_gpus else cpus, _USUAL_WORKERS)
    if workers > cpus:
        raise UsageError(f"--workers is {workers}, but the cluster has {cpus} CPUs for them")
    # Ray counts in ten-thousandths.
    return workers, 10_000 // math.ceil(workers / gpus) / 10_000 if on_gpus else 0


class RayPool(ReplayPool):
    """A pool whose workers are proxies for Ray's, with one local worker beside them.

    The local worker writes what is kept of failing calls, so the nodes need no shared disk. It
    also retries, once, each call whose worker was lost or never started.
    """

    no_worker_seconds = 0.0

    def __init__(
        self, address: str, size: int, method: Method, limits: Limits, say: Callable[[str], None]
    ) -> None:
        super().__init__(size, method, limits, say)  # With a size of 0, the cluster decides.
        self._address = address
        self._gpu_share = 0.0
        self._local = ReplayPool(1, replace(method, device="cpu"), limits, say)
        self._refusals: dict[Path, list[str]] = {}  # Why each reproducer could not be made.

    async def start(self) -> list["asyncio.Task[None]"]:
        self.size, self._gpu_share = plan(await self._survey(), self.size, self.method.device)
        remote, local = await asyncio.gather(super().start(), self._local.start())
        self.say(f"replaying on Ray, with {self.size} of its CPUs")
        return [*remote, *local]

    def close(self) -> None:
        super().close()
        self._local.close()

    async def start_worker(self, number: int) -> WorkerProcess:
        method = replace(self.method, device="cuda:0" if self._gpu_share else "cpu")
        setup = ReplaySettings(method, self.limits.replay_bytes, writes_artifacts=False).worker(1)
        return await self._start_proxy(setup=to_json(setup).decode(), gpus=self._gpu_share)

    def explain_start_failure(self, cause: str) -> str:
        return (
            f"--ray: a worker could not start ({cause}); see `ray status`, or give fewer --workers"
        )

    def on_failure(self, request: Request[Row], failure: Failure, cause: str) -> None:
        if failure is Failure.CRASHED:
            self.say(f"a worker on Ray has ended ({cause}); its calls are replayed elsewhere")
        if failure is Failure.HUNG:
            super().on_failure(request, failure, cause)
        else:
            self._replay_locally(request, lambda rows: self.finish(request, rows))

    def on_result(self, request: Request[Row], reply: Reply) -> None:
        """Have the files of a failing call written here. The node has only named its reproducer."""
        if not (insight := request.results[0].insight) or "reproducer" not in insight:
            super().on_result(request, reply)
            return
        destination = from_json(Destination, request.options)
        script = Path(destination.folder, insight["reproducer"])
        given_up = len(self._refusals.get(script, [])) >= _TRIES_AT_A_REPRODUCER

        def conclude(local_rows: list[Row] | None = None) -> None:
            if local_rows is not None:
                kept = local_rows[0].insight or {}
                other = f"on the server itself: {local_rows[0].message or 'it passes'}"[:200]
                if not script.exists():
                    self._refusals.setdefault(script, []).append(kept.get("no_reproducer", other))
                    del self._refusals[script][:-_TRIES_AT_A_REPRODUCER]
                failed_too = kept.keys() & {"reproducer", "no_reproducer"}
                if destination.error_data and ("unsaved" in kept or not failed_too):
                    insight["unsaved"] = kept.get("unsaved", other)
            if script in self._refusals and not script.exists():
                del insight["reproducer"]
                insight["no_reproducer"] = self._refusals[script][-1]
            ReplayPool.on_result(self, request, reply)

        if destination.error_data or not (script.exists() or given_up):
            self._replay_locally(request, conclude)
        else:
            conclude()

    async def _start_proxy(self, **request: object) -> WorkerProcess:
        text = json.dumps({"address": self._address, **request})
        return await WorkerProcess.start("ray.proxy", text, {**_PROXY_ENVIRONMENT, **os.environ})

    async def _survey(self) -> list[dict[str, Any]]:
        try:
            with closing(await self._start_proxy()) as proxy:
                return list(json.loads(proxy.greeting))
        except WorkerLost as cause:
            raise UsageError(
                f"--ray: cannot join the cluster at {self._address}: {cause}"
            ) from None

    def _replay_locally(self, request: Request[Row], then: Callable[[list[Row]], None]) -> None:
        self._local.submit(replace(request)).add_done_callback(lambda rows: then(rows.result()))
