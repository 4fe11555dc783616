"""What the join costs the server: python -m benchmarks.join [--ranks 64] [--joins 200]

Each rank is a light sender with a TLS connection of its own. It sends its parts of all-reduces of
a million float32 elements, with sketches as the agent makes them, and one rank's last is wrong.
Runs with few and with many joins alternate, so that the fixed cost of a job cancels.

With `--sized RANKS`, one join of so many ranks goes through the server's stage, store and worker,
in this process and without connections. That gives its time, and the event loop's longest pause.
"""

import argparse
import asyncio
import gc
import resource
import tempfile
import time
import tracemalloc
import uuid
from contextlib import closing
from dataclasses import replace
from json import loads
from pathlib import Path

import numpy
import torch

from benchmarks.measuring import cpu_seconds, spread
from benchmarks.scale import Server, send
from probe_agent.pytorch.online.collectives.checksums import Reader
from probe_agent.pytorch.online.collectives.sketches import begin_sketches
from probe_proto import codec, stream
from probe_proto.call import Call, Site
from probe_proto.collectives import NEEDS_JOIN, Kind, Part
from probe_proto.messages import message
from probe_server.jobs.committer import Committer
from probe_server.jobs.job import Job, ServerContext
from probe_server.limits import ByteSemaphore, Limits
from probe_server.report.api_filter import ApiFilter
from probe_server.report.store import JobStore, Store
from probe_server.report.terminal import Terminal
from probe_server.verdict.outcome import Method
from probe_server.workers.pool import ReplayPool

OPERATOR = "c10d.allreduce_.default"
ELEMENTS = 1_000_000


class AllReduce:
    """Each rank adds the same values, so that three sketches make the parts of any number."""

    def __init__(self, ranks):
        self._part = Part("0", 0, (range(ranks),), 0, Kind.ALL_REDUCE, "sum", dtype="float32")
        values = torch.randn(ELEMENTS, generator=torch.Generator().manual_seed(0))
        self._input, self._right, self._wrong = (
            tuple(begin_sketches(Reader(values.device, None), self._part, [values * factor], 1)())
            for factor in (1, ranks, 2 * ranks)
        )

    def header(self, rank, number, is_wrong):
        outputs = self._wrong if is_wrong else self._right
        part = replace(self._part, count=number, index=rank, received=(1 + is_wrong,))
        part.inputs, part.outputs = self._input, outputs
        site = Site(0, f"Distributed.all_reduce.{number}")
        return codec.encode(Call(OPERATOR, site, unreadable=NEEDS_JOIN, part=part))[0]

    def stream(self, rank, joins):
        headers = (self.header(rank, n, (rank, n) == (1, joins - 1)) for n in range(joins))
        records = [stream.frame(header)[0] for header in headers]
        return b"".join([*records, *stream.end({"taken": joins})])


async def cost(server, calls, ranks, joins):
    """Return the CPU seconds of the server's main process, and of its workers."""
    job, streams = uuid.uuid4().hex, [calls.stream(rank, joins) for rank in range(ranks)]
    before = server.seconds()
    async with server.connected(job, ranks) as links:
        await asyncio.gather(*map(send, links, streams))
    await server.said(f"Results are in {server.folder / job}\n")
    spent, summary = (
        server.seconds() - before,
        loads((server.folder / job / "summary.json").read_text()),
    )
    assert (summary["counts"]["pass"], summary["gaps"]) == (ranks * joins - 1, []), summary[
        "counts"
    ]
    assert [finding["ranks"] for finding in summary["findings"]] == [[1]]
    return spent


async def over_the_wire(folder, ranks, joins, rounds):
    server, calls, few = Server(folder), AllReduce(ranks), max(joins // 10, 1)
    try:
        await server.said("listening on ")
        await cost(server, calls, ranks, few)
        added = [
            await cost(server, calls, ranks, joins) - await cost(server, calls, ranks, few)
            for _ in range(rounds)
        ]
    finally:
        server.process.kill()
        server.process.wait()
    own, workers = numpy.transpose(added) * 1000 / (joins - few)
    print(
        f"{ranks} ranks, parts of {len(calls.header(0, 0, False)):,} bytes, {rounds} rounds. "
        f"CPU ms a join: main process {spread(own, '')}, workers {spread(workers, '')}"
    )


async def memory_at_rest(committer):
    await committer.commit()
    await asyncio.sleep(0.1)  # The writing thread then lets go of its batch.
    gc.collect()
    return tracemalloc.get_traced_memory()[0]


async def sized(folder, ranks):
    calls, limits, terminal = AllReduce(ranks), Limits(), Terminal()
    headers = [calls.header(rank, 0, rank == 1) for rank in range(ranks)]
    with closing(Store(folder)) as store, closing(ReplayPool(1, Method(), limits, print)) as pool:
        committer, memory = Committer(store), ByteSemaphore(limits.call_bytes)
        tasks = await pool.start()
        context = ServerContext(
            limits, Method(), ApiFilter(), store, committer, pool, memory, terminal
        )
        job = Job.create("sized", False, JobStore(store, "."), context)
        for rank in range(ranks):
            job.begin(message("Hello")(rank=rank, start=str(rank), world_size=ranks))
        await committer.commit()
        (worker,) = map(int, Path("/proc/thread-self/children").read_text().split())
        tracemalloc.start()
        for rank in range(ranks - 1):  # What a rank costs only once is left out.
            header = calls.header(rank, 1, False)
            job.add_part(str(rank), 2, codec.outline(header)[1], header)
        held = -await memory_at_rest(committer)
        for rank, header in enumerate(headers[:-1]):
            job.add_part(str(rank), 1, codec.outline(header)[1], header)
        held += await memory_at_rest(committer)
        tracemalloc.stop()
        job.add_part(str(ranks - 1), 1, codec.outline(headers[-1])[1], headers[-1])
        began, longest = (
            numpy.array([time.thread_time(), time.process_time(), cpu_seconds(worker)]),
            0,
        )
        tasks.append(asyncio.ensure_future(committer.run()))
        while not (job.joiner.is_idle and not store.staged):
            turn = time.thread_time()
            await asyncio.sleep(0.001)
            longest = max(longest, time.thread_time() - turn)
        await committer.commit()
        loop, both, judging = [time.thread_time(), time.process_time(), cpu_seconds(worker)] - began
        for task in tasks:
            task.cancel()
        assert (job.ledger.counts["pass"], job.ledger.counts["error"]) == (ranks - 1, 1)
    print(
        f"One join of {ranks:,} ranks, with parts of {len(headers[0]):,} bytes. While it waits: "
        f"{held / ranks:,.0f} bytes of memory a part. Then, in CPU seconds: {loop:.2f} on the "
        f"event loop (at most {longest:.3f} at a time), {both - loop:.2f} to read and write, and "
        f"{judging:.2f} in a worker"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=64)
    parser.add_argument("--joins", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--sized", type=int, metavar="RANKS")
    flags = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with tempfile.TemporaryDirectory() as name:
        if flags.sized:
            asyncio.run(sized(Path(name), flags.sized))
        else:
            asyncio.run(over_the_wire(Path(name), flags.ranks, flags.joins, flags.rounds))


if __name__ == "__main__":
    main()
