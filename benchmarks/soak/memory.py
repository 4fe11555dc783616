"""The memory of the job, its sidecar, the server and its worker, as calls go by."""

import re
import time
from pathlib import Path

from tests.support.processes import children

SAMPLES = 6
# The job is held to the server's pace, or this would only measure the backlog filling to its cap.
STEPS_AHEAD = 100


def private_mib(process):
    """Leaves out libraries and the ring, whose fixed 64 MiB are touched gradually."""
    return (
        int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[1]) / 1024
    )


def run(rig, calls):
    server = rig.serve("--rank-list", 0, "--metrics-port", 0)
    job = rig.train(server.agent_flags(), ranks=1, width=16)
    job.reach(steps := 1)
    processes = {
        "job": job.process.pid,
        "sidecar": job.sidecars[0],
        "server": server.process.pid,
        "worker": children(server.process.pid)[0],
    }
    print("calls", *(f"{name} (MiB)" for name in processes), sep="\t")
    checked = 0
    for sample in range(1, SAMPLES + 1):
        while checked < calls * sample / SAMPLES:
            figures = server.metrics()
            checked = sum(n for name, n in figures.items() if name.startswith("probe_verdicts"))
            if not figures["probe_queued_calls"]:
                job.reach(steps := steps + STEPS_AHEAD)
            time.sleep(1)
        sizes = [f"{private_mib(process):.1f}" for process in processes.values()]
        print(f"{checked:,.0f}", *sizes, sep="\t", flush=True)
    job.finish(steps)
    assert server.wait() == 0, server.output
    print(server.summary["counts"])
