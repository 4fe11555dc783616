"""Two real ranks under the default budget, with a fault of each kind in another operator."""

import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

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


@pytest.mark.parametrize("transport", ["grpc", "folder"])
def test_each_fault_gets_its_blame(serve, tmp_path, transport):
    if transport == "grpc":
        flags = (server := serve("--rank-list", "0,1")).agent_flags()
    else:
        (folder := tmp_path / "shared").mkdir()
        server = serve("--rank-list", "0,1", *(flags := ["--nfs-path", folder]), own_flags=True)
    launcher = [BIN / "torchrun", "--nproc-per-node", 2, "--master-port", free_port()]
    job = ["-m", bad_card_job.__name__, "--until", tmp_path / "end", "--share", 0.05]
    with ThreadPoolExecutor() as threads:
        process = threads.submit(
            run, "probe-agent", *flags, "--", *launcher, *job, "--other-faults"
        )
        try:
            wait_for(lambda: blame_in(server) == BLAME or process.done(), 300)
        finally:
            (tmp_path / "end").touch()
    assert process.result().returncode == 0, process.result().stderr
    assert server.wait() == 1
    summary = server.summary
    assert blame_in(server) == BLAME and summary["gaps"] == []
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
