"""What travels of large tables, and what deciding that costs: python -m benchmarks.large_tables

Each job runs under `--coverage all`, and its bytes are `bytes_received` in summary.json.
"""

import tempfile
import time
import timeit
from pathlib import Path
from types import SimpleNamespace

import torch

from benchmarks.measuring import serving, spread
from probe_agent.online import findings_log
from probe_agent.pytorch import operators
from probe_agent.pytorch.online.judgeable import JudgeableCalls
from probe_proto.call import Site
from probe_proto.capabilities import Capabilities
from tests.support.processes import script

JOBS = {
    "a 1 GiB nn.Embedding is made, and 8 rows are looked up": """
        torch.nn.Embedding(1 << 18, 1 << 10)(torch.arange(8) * 30_000)
    """,
    "one token is written into a static cache of 256 MiB": """
        cache = torch.empty(2, 8, 1 << 15, 128)
        cache.index_copy_(2, torch.tensor([20_000]), torch.rand(2, 8, 1, 128))
    """,
    "an operator with no reference is given a cache of 128 MiB": """
        from probe_agent.pytorch import checked_kernel
        checked_kernel(name="paged")(lambda cache: cache[0] + 1)(torch.empty(4 << 20, 8))
    """,
}
CALLS = 20_000


def bytes_sent():
    with serving() as server, tempfile.TemporaryDirectory() as folder:
        for name, lines in JOBS.items():
            path = script(Path(folder), f"        import torch{lines}")
            summary = server.check(path, "--coverage", "all")[1].summary
            counts = {key: summary["counts"][key] for key in ("pass", "error", "skip")}
            print(f"{name}: {summary['bytes_received']:,} bytes, {counts}")


def cost_of_an_ordinary_call():
    log = findings_log.FindingsLog()
    said = Capabilities(frozenset({"aten"}), 1 << 32, "")
    findings_log.post_capabilities(log.descriptor, said)
    task = SimpleNamespace(sidecar=SimpleNamespace(findings=log))
    sender = SimpleNamespace(begin=lambda *_: None)
    calls, square = JudgeableCalls(task, sender), torch.ones(8, 8)
    for overload, args in (
        (torch.ops.aten.addmm.default, (square, square, square)),
        (torch.ops.aten.embedding.default, (square, torch.arange(2))),
    ):
        call = operators.describe(overload), args, {}, Site(), "cpu"
        timer = timeit.Timer(lambda call=call: calls.begin(*call), timer=time.process_time)
        microseconds = [seconds / CALLS * 1e6 for seconds in timer.repeat(9, CALLS)]
        print(f"deciding to send a small {overload} whole: {spread(microseconds, ' us')}")


if __name__ == "__main__":
    cost_of_an_ordinary_call()
    bytes_sent()
