"""How the server's cost grows with its work: python -m benchmarks.scale

Light senders, each with a TLS connection of its own, feed one warm server with two workers. The
cost is the CPU time of the server and its workers, from the first Hello to the job's report.
Runs of three sizes alternate, and the figure is a ratio of slopes, in which the fixed cost of a job
cancels. It fails if a call is lost, or has another verdict than is due.
"""

import argparse
import asyncio
import json
import resource
import subprocess
import sys
import tempfile
import uuid
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import grpc
import numpy

from benchmarks.measuring import cpu_seconds, spread
from probe_proto import codec, stream, tls
from probe_proto.call import Call, Site, Tensor
from probe_proto.messages import CHUNK_BYTES, METHOD, SERVICE, VERSION, message
from probe_server.commands import certs

OPERATORS = {"neg": numpy.negative, "abs": numpy.abs, "floor": numpy.floor, "ceil": numpy.ceil}
CALLS_A_STEP = 16
IDLE_SECONDS = 20


class Work(NamedTuple):
    ranks: int = 1
    calls: int = 8  # Of each rank. The last is wrong, so every rank is told of a finding.
    elements: int = 1024


SERIES = {
    "ranks": [Work(ranks=ranks) for ranks in (2, 16, 128)],
    "many-ranks": [Work(ranks=ranks, calls=2) for ranks in (8, 64, 640)],
    "calls": [Work(calls=calls) for calls in (30, 300, 3000)],
    "elements": [Work(elements=elements) for elements in (40_000, 400_000, 4_000_000)],
}


def records(work):
    """Return one rank's stream."""
    values = numpy.random.default_rng(0).standard_normal(work.elements, numpy.float32) * 100
    parts = []
    for number in range(work.calls):
        name, function = list(OPERATORS.items())[number % len(OPERATORS)]
        result, step = function(values), number // CALLS_A_STEP
        result[0] += number == work.calls - 1
        x, y = (
            Tensor("float32", array.shape, (1,), array.tobytes(), storage)
            for storage, array in enumerate([values, result])
        )
        site = Site(step, f"Torch.{name}.{number % CALLS_A_STEP}")
        parts += stream.frame(
            *codec.encode(Call(f"aten.{name}.default", site, args=(x,), result=y))
        )
        if (number + 1) % CALLS_A_STEP == 0:
            parts += stream.step_end(step, {"taken": number + 1})
    return b"".join([*parts, *stream.end({"taken": work.calls})])


class Server:
    def __init__(self, folder):
        certs.write(folder)
        self.folder, keys = folder, tls.load(folder, "client")
        self._secrets = grpc.ssl_channel_credentials(keys.authorities, keys.key, keys.chain)
        command = [Path(sys.executable).with_name("probe-server"), "--tls-path", folder, "-o"]
        command += [folder, "--host", "127.0.0.1", "--port", "0", "--workers", "2"]
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(command, stdout=log)

    async def said(self, text):
        """Return what follows `text`, once the server has printed it."""
        while text not in (output := (self.folder / "log").read_text()):
            assert self.process.poll() is None, output
            await asyncio.sleep(0.05)
        return output.partition(text)[2]

    def seconds(self):
        """Return the CPU time of the main process, and that of its children."""
        pid = self.process.pid
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        own, *others = (cpu_seconds(int(each)) for each in [pid, *children])
        return numpy.array([own, sum(others)])

    def memory(self):
        pages = Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]
        return int(pages) * resource.getpagesize()

    @asynccontextmanager
    async def connected(self, job, ranks):
        """Yield a stream for each rank, once the server has greeted them all."""
        address = (await self.said("listening on ")).split()[0]
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        upload, ack = message("Upload"), message("Ack")

        async def connect(rank):
            async with handshakes:
                channel = grpc.aio.secure_channel(address, self._secrets, options)
                await stack.enter_async_context(channel)
                path = f"/{SERVICE}/{METHOD}"
                rpc = channel.stream_stream(path, upload.SerializeToString, ack.FromString)()
                hello = {"version": VERSION, "job": job, "start": uuid.uuid4().hex, "rank": rank}
                await rpc.write(upload(hello=message("Hello")(**hello)))
                await rpc.read()
                return rpc

        handshakes = asyncio.Semaphore(64)
        async with AsyncExitStack() as stack:
            yield await asyncio.gather(*map(connect, range(ranks)))

    async def check(self, data, ranks=1):
        """Send `data` from each rank at once. Return the CPU times, and the job's counts."""
        job, before = uuid.uuid4().hex, self.seconds()
        async with self.connected(job, ranks) as streams:
            await asyncio.gather(*(send(rpc, data) for rpc in streams))
        await self.said(f"Results are in {self.folder / job}\n")
        spent = self.seconds() - before
        summary = json.loads((self.folder / job / "summary.json").read_text())
        assert not summary["gaps"] and len(summary["ranks"]) == ranks, summary["gaps"]
        return spent, +Counter(summary["counts"])

    async def cost(self, work):
        spent, counts = await self.check(records(work), work.ranks)
        assert counts == {"pass": work.ranks * (work.calls - 1), "error": work.ranks}, counts
        return spent


async def send(rpc, data):
    async def hear():
        while (await rpc.read()).offset < len(data):
            pass

    hearing = asyncio.ensure_future(hear())
    for at in range(0, len(data), CHUNK_BYTES):
        await rpc.write(message("Upload")(chunk=data[at : at + CHUNK_BYTES], offset=at))
    await hearing
    await rpc.write(message("Upload")(goodbye=True))
    while await rpc.read() is not grpc.aio.EOF:
        pass


async def growth(server, rounds, names):
    print(
        "The cost of each added unit of work from the middle size to the large, over that from the "
        f"small to the middle.\n1 is linear. Median and range of {rounds} rounds:"
    )
    for name in names:
        series = SERIES[name]
        await server.cost(series[1])
        # By round, by size, and by process.
        costs = numpy.array([[await server.cost(work) for work in series] for _ in range(rounds)])
        added = numpy.diff([numpy.prod(work) for work in series])
        both, own = (numpy.diff(part) / added for part in (costs.sum(2), costs[..., 0]))
        sizes = ", ".join(f"{getattr(work, name.removeprefix('many-')):,}" for work in series)
        totals = ", ".join(f"{seconds:.2f}" for seconds in numpy.median(costs.sum(2), 0))
        a_call = numpy.median(costs[:, -1], 0) * 1000 / (series[-1].ranks * series[-1].calls)
        print(
            f"  {name} ({sizes}; {totals} CPU-s): {spread(both[:, 1] / both[:, 0])}; "
            f"main process alone {spread(own[:, 1] / own[:, 0])}; "
            f"{a_call[0]:.2f} ms a call there, and {a_call[1]:.2f} ms in a worker",
            flush=True,
        )


async def idle(server, ranks):
    job, memory, before = uuid.uuid4().hex, server.memory(), server.seconds()
    async with server.connected(job, ranks) as streams:
        await asyncio.sleep(2)
        memory, connecting = server.memory() - memory, server.seconds()
        await asyncio.sleep(IDLE_SECONDS)
        share = (server.seconds() - connecting)[0] / IDLE_SECONDS
        await asyncio.gather(*(send(rpc, b"".join(stream.end({}))) for rpc in streams))
    await server.said(f"Results are in {server.folder / job}\n")
    print(
        f"{ranks:,} idle ranks: {share:.2f} of a core and {memory / 1e6:.0f} MB, "
        f"after {(connecting - before)[0]:.1f} s of CPU to connect"
    )


async def real_step(server, rounds):
    """Every call of one step of the Llama in online.py."""
    from benchmarks.online import make_step
    from tests.support.recorder import record

    (step := make_step())()
    calls = record(step)
    parts = [part for call in calls for part in stream.frame(*codec.encode(call))]
    data = b"".join([*parts, *stream.end({"taken": len(calls)})])
    runs = [await server.check(data) for _ in range(rounds + 1)][1:]
    assert all(counts == {"pass": len(calls)} for _, counts in runs), runs
    own, workers = numpy.transpose([spent for spent, _ in runs]) / len(data) * 1e9
    print(
        f"A training step, {len(calls)} calls in {len(data) / 1e6:.0f} MB, {rounds} rounds. "
        "CPU seconds a GB: "
        f"main process {spread(own, '')}, workers {spread(workers, '')}"
    )


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--series", nargs="+", choices=SERIES, default=SERIES, help="for growth")
    parser.add_argument("--idle-ranks", type=int, default=1000)
    parser.add_argument("--only", choices=["idle", "growth", "step"])
    flags = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    parts = {
        "idle": (idle, flags.idle_ranks),  # First, while the server holds no spare memory.
        "growth": (partial(growth, names=flags.series), flags.rounds),
        "step": (real_step, flags.rounds),
    }
    with tempfile.TemporaryDirectory() as folder:
        server = Server(Path(folder))
        try:
            await server.said("listening on ")
            for name, (measure, amount) in parts.items():
                if flags.only in (None, name):
                    await measure(server, amount)
        finally:
            server.process.kill()
            server.process.wait()


if __name__ == "__main__":
    asyncio.run(main())
