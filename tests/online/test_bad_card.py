"""Two real ranks under the default budget, with a fault of each kind in another operator."""

import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.support import bad_card_job
from tests.support.processes import BIN, free_port, run, wait_for

BLAME = {
    "aten.mm.default": ("device", False, [1]),
    "aten.sin.default": ("device", True, [0]),
    "aten.silu.default": ("kernel", True, [0, 1]),
    "aten.atan.default": ("undecided", True, [1]),
}


def blame_in(server):
    findings = server.summary["findings"] if (server.folder / "summary.json").exists() else []
    return {f["operator"]: (f["blame"], f["repeats"], f["ranks"]) for f in findings}


def train_until(blame, server, folder, agent_flags, job_flags):
    """Return the summary."""
    launcher = [BIN / "torchrun", "--nproc-per-node", 2, "--master-port", free_port()]
    job = ["-m", bad_card_job.__name__, "--until", folder / "end", *job_flags]
    with ThreadPoolExecutor() as threads:
        process = threads.submit(run, "probe-agent", *agent_flags, "--", *launcher, *job)
        try:
            wait_for(lambda: blame_in(server) == blame or process.done(), 300)
        finally:
            (folder / "end").touch()
    assert process.result().returncode == 0, process.result().stderr
    assert server.wait() == 1
    assert blame_in(server) == blame and server.summary["gaps"] == []
    return server.summary


def test_suspects_reach_the_ranks_through_a_shared_folder(serve, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    server = serve("--rank-list", "0,1", "--nfs-path", shared, own_flags=True)
    blame = {"aten.mm.default": BLAME["aten.mm.default"]}
    summary = train_until(blame, server, tmp_path, ["--nfs-path", shared], ["--share", 0.2])
    assert [suspect["rank"] for suspect in summary["suspect_devices"]] == [1]
    assert list(shared.iterdir()) == []


def test_each_fault_gets_its_blame(serve, tmp_path):
    server, faults = serve("--rank-list", "0,1"), ["--share", 0.05, "--other-faults"]
    summary = train_until(BLAME, server, tmp_path, server.agent_flags(), faults)
    suspects = summary["suspect_devices"]
    assert [(s["rank"], s["host"], s["device"], s["operators"]) for s in suspects] == [
        (0, socket.gethostname(), "cpu", ["aten.sin.default"]),
        (1, socket.gethostname(), "cpu", ["aten.mm.default"]),
    ]
    assert all(s["trials_wrong"] > 10 and not s["peers_trials_wrong"] for s in suspects)
    assert "suspect device: rank 1" in server.output.partition("\nJob ")[0]
    # A step calls `sin` once, however often the agent has run it again.
    for rank in (0, 1):
        rows = [row for row in server.details(rank) if row["Operator"] == "aten.sin.default"]
        assert max(Counter(row["Step"] for row in rows).values()) == 1
    (finding,) = (f for f in summary["findings"] if f["operator"] == "aten.sin.default")
    assert finding["count"] == len(server.steps_of("aten.sin.default")) == suspects[0]["errors"]
