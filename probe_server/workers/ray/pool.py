"""Workers on a Ray cluster, and one at home for what they cannot do."""

import asyncio
import json
import math
import re
import socket
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib import metadata, util
from pathlib import Path
from typing import Any

from probe_proto.address import parse_address
from probe_proto.errors import UsageError
from probe_server.limits import Limits
from probe_server.verdict.outcome import Method, Row
from probe_server.workers.handle import Task
from probe_server.workers.pool import Pool
from probe_server.workers.process import Lost, Process
from probe_server.workers.protocol import Setup

_REACH_SECONDS = 5
_USUAL_WORKERS = 32  # At most. One server's intake cannot feed many more.
_BRIDGE_SETTINGS = {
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


class ClusterPool(Pool):
    """The worker at home writes what is kept of failing calls, so the nodes need no shared disk.

    It also has the last word on a call whose worker was lost, since it cannot have been lost too.
    """

    _unstaffed_seconds = 0.0

    def __init__(
        self,
        address: str,
        size: int | None,
        method: Method,
        limits: Limits,
        say: Callable[[str], None],
    ) -> None:
        super().__init__(size or 0, method, limits, say)
        self._address = address
        self._gpu_share = 0.0
        self._home = Pool(1, replace(method, device="cpu"), limits, say)
        self._refusals: dict[Path, list[str]] = {}  # Why each reproducer could not be made.

    async def start(self) -> list["asyncio.Task[None]"]:
        self.size, self._gpu_share = plan(await self._survey(), self.size, self._method.device)
        away, home = await asyncio.gather(super().start(), self._home.start())
        self._say(f"replaying on Ray, with {self.size} of its CPUs")
        return [*away, *home]

    def close(self) -> None:
        super().close()
        self._home.close()

    async def _bridge(self, **request: object) -> Process:
        text = json.dumps({"address": self._address, **request})
        return await Process.start("ray.proxy", text, _BRIDGE_SETTINGS)

    async def _survey(self) -> list[dict[str, Any]]:
        try:
            with closing(await self._bridge()) as bridge:
                while not (lines := await bridge.read()):
                    pass
        except Lost as cause:
            raise UsageError(
                f"--ray: cannot join the cluster at {self._address}: {cause}"
            ) from None
        nodes: list[dict[str, Any]] = json.loads(lines[0][1:])
        return nodes

    async def _open(self, number: int) -> Process:
        method = replace(self._method, device="cuda:0" if self._gpu_share else "cpu")
        setup = Setup(method, 1, self._limits.replay_bytes, keeps=False)
        return await self._bridge(setup=setup.dumps(), gpus=self._gpu_share)

    def _cannot_start(self, cause: str) -> UsageError:
        return UsageError(
            f"--ray: a worker could not start ({cause}); see `ray status`, or give fewer --workers"
        )

    def _crashed(self, task: Task, cause: str) -> None:
        self._say(f"a worker on Ray has ended ({cause}); its calls are replayed elsewhere")
        self._replay_at_home(task, partial(self._finish, task))

    def _do_without_workers(self) -> None:
        while self._turns.peek():
            task = self._turns.take()
            self._replay_at_home(task, partial(self._finish, task))

    def _answered(self, task: Task, rows: list[Row]) -> None:
        """The node has named the reproducer that a failing call should have, and written none."""
        if not (insight := rows[0].insight) or "reproducer" not in insight:
            self._finish(task, rows)
            return
        keeping = json.loads(task.keeping)
        script = Path(keeping["folder"], insight["reproducer"])
        given_up = len(self._refusals.get(script, [])) >= _TRIES_AT_A_REPRODUCER

        def conclude(home_rows: list[Row] | None = None) -> None:
            if home_rows is not None:
                kept = home_rows[0].insight or {}
                other = f"on the server itself: {home_rows[0].message or 'it passes'}"[:200]
                if not script.exists():
                    self._refusals.setdefault(script, []).append(kept.get("no_reproducer", other))
                    del self._refusals[script][:-_TRIES_AT_A_REPRODUCER]
                failed_too = kept.keys() & {"reproducer", "no_reproducer"}
                if keeping["error_data"] and ("unsaved" in kept or not failed_too):
                    insight["unsaved"] = kept.get("unsaved", other)
            if script in self._refusals and not script.exists():
                del insight["reproducer"]
                insight["no_reproducer"] = self._refusals[script][-1]
            self._finish(task, rows)

        if keeping["error_data"] or not (script.exists() or given_up):
            self._replay_at_home(task, conclude)
        else:
            conclude()

    def _replay_at_home(self, task: Task, then: Callable[[list[Row]], None]) -> None:
        rows = self._home.judge(task.job, task.rank, task.record, task.keeping, task.on_progress)
        rows.add_done_callback(lambda _: then(rows.result()))
