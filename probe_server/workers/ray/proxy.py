"""A process that stands in for a worker on a Ray cluster, and passes bytes to it and from it.

Ray ends any process that loses touch with its cluster, so the server itself never joins one.
A job's calls pass as plain `bytes`, which Ray does not pickle.
"""

import json
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from typing import Any, NoReturn

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from probe_server.workers.main import bind_to_parent
from probe_server.workers.protocol import Reply, WorkerLost
from probe_server.workers.ray.actor import WorkerActor

_PIECE_BYTES = 8 << 20
_JOIN_SECONDS = 30
_ANSWER_SECONDS = 60
_SILENCE_SECONDS = 30  # An actor answers at least once a second.
_NO_WAIT = socket.MSG_DONTWAIT


def main(request: dict[str, Any], descriptor: int) -> NoReturn:
    """Start the worker that `request` describes. Without one, describe the cluster."""
    bind_to_parent()
    server = socket.socket(fileno=descriptor)
    server.setblocking(True)
    sending = threading.Lock()

    def tell(lines: bytes) -> None:
        with sending:
            server.sendall(lines)

    def until_lost(work: Callable[[], object]) -> NoReturn:
        try:
            work()
        except Exception as error:
            with suppress(OSError):
                tell(Reply.LOST.line(_describe(error).encode(errors="replace")))
        finally:
            os._exit(0)  # Ray then ends the actor, and the worker with it.

    def run() -> None:
        timer = threading.Timer(_JOIN_SECONDS, until_lost, [_give_up])  # Ray tries for minutes.
        timer.start()
        ray.init(request["address"], logging_level=logging.ERROR)
        timer.cancel()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Ray has set its own.
        if "setup" not in request:
            tell(Reply.READY.line(json.dumps(_survey()).encode()))
            return
        actor = _start_actor(request["setup"], request["gpus"])
        tell(Reply.READY.line())
        threading.Thread(target=until_lost, args=[lambda: _forward_requests(server, actor)]).start()
        while True:
            tell(ray.get(actor.read.remote(), timeout=_SILENCE_SECONDS))

    until_lost(run)


def _give_up() -> NoReturn:
    raise WorkerLost(
        f"no Ray head answered there in {_JOIN_SECONDS} s; give the address that it printed"
    )


def _survey() -> list[dict[str, Any]]:
    """Return each node that can compute, with its release of npu-probe or what it lacks."""

    def release() -> str:  # Ray sends a local function whole, so it runs without npu-probe.
        from importlib import metadata, util

        if missing := [n for n in ("probe_server", "torch", "numpy") if not util.find_spec(n)]:
            return f"no {missing[0].replace('probe_server', 'npu-probe')}"
        return f"npu-probe {metadata.version('npu-probe')}"

    task = ray.remote(release)
    listed: Callable[[], list[dict[str, Any]]] = ray.nodes
    nodes = [node for node in listed() if node["Alive"] and node["Resources"].get("CPU")]
    places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
    asked = [task.options(num_cpus=0, scheduling_strategy=place).remote() for place in places]
    if asked:
        ray.wait(asked, num_returns=len(asked), timeout=_ANSWER_SECONDS)
    found = []
    for node, answer in zip(nodes, asked, strict=True):
        with suppress(ray.exceptions.RayError):  # It is being lost.
            has, resources = ray.get(answer, timeout=0.1), node["Resources"]
            counts = {"cpus": int(resources["CPU"]), "gpus": int(resources.get("GPU", 0))}
            found.append({"address": node["NodeManagerAddress"], "has": has, **counts})
    return found


def _start_actor(setup: str, gpus: float) -> Any:
    remote: Any = ray.remote(WorkerActor)
    actor = remote.options(num_cpus=1, num_gpus=gpus, scheduling_strategy="SPREAD").remote()
    try:
        theirs = ray.get(actor.release.remote(), timeout=_ANSWER_SECONDS)
    except ray.exceptions.GetTimeoutError:
        wanted = "a CPU and a GPU" if gpus else "a CPU"
        raise WorkerLost(f"no Ray node had {wanted} free for {_ANSWER_SECONDS} s") from None
    if theirs != (ours := metadata.version("npu-probe")):  # It joined after the survey.
        raise WorkerLost(f"its Ray node has npu-probe {theirs}, and this server {ours}")
    if cause := ray.get(actor.start.remote(setup)):
        raise WorkerLost(cause)
    return actor


def _forward_requests(server: socket.socket, actor: Any) -> None:
    """Send the server's bytes on, one piece at a time, so that small calls gather meanwhile."""
    piece = memoryview(bytearray(_PIECE_BYTES))
    while size := server.recv_into(piece):
        with suppress(BlockingIOError):
            while size < len(piece) and (more := server.recv_into(piece[size:], 0, _NO_WAIT)):
                size += more
        ray.get(actor.write.remote(bytes(piece[:size])))


def _describe(error: Exception) -> str:
    if isinstance(error, ray.exceptions.GetTimeoutError):
        return "a Ray node does not answer"
    text = " ".join(str(error).split())
    if "ModuleNotFoundError" in text:
        return "its Ray node lacks npu-probe"
    if isinstance(error, ray.exceptions.RayActorError):
        return "its Ray node or actor was lost"
    if "No node info found" in f"{text} {error.__cause__}":
        return "this machine is not one of its nodes; run `ray start --address ... --num-cpus 0`"
    return " ".join(f"{text} {error.__cause__ or ''}".partition("Traceback")[0].split())[:600]


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), int(sys.argv[2]))
