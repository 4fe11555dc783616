"""A job whose ranks go to two servers gets one answer from `probe report`."""

from pathlib import Path

from tests.server.page.results import Report
from tests.support.processes import Results, first_on_path, run, script

ROOT = Path(__file__).parents[2]
JOB = """
    import sys, torch
    import torch.distributed as dist
    import probe_agent
    from tests.support.faulty_kernels import Fault, planted

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.SiLU())
    model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    fault = Fault(torch.ops.aten.silu.default, lambda right, x: right(x) * (1.01 if rank else 1))
    agent = probe_agent.Agent(server=sys.argv[2 + rank], tls_path=sys.argv[1], coverage="all")
    with planted(fault), agent:
        for step in range(4):
            batch = torch.full((4, 8), torch.nan if (rank, step) == (1, 2) else 1.0)
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    dist.destroy_process_group()
"""


def test_one_rank_on_each_of_two_servers(serve, tls, tmp_path):
    servers = [serve("--rank-list", rank) for rank in (0, 1)]
    job = [script(tmp_path, JOB), tls, *(server.address for server in servers)]
    process = run("torchrun", "--standalone", "--nproc-per-node", 2, *job, env=first_on_path(ROOT))
    assert process.returncode == 0, process.stderr
    assert [server.wait() for server in servers] == [0, 1]
    assert servers[0].summary["events"][0]["rank"] != 1

    merged = run("probe", "report", *(server.folder for server in servers), "-o", tmp_path / "all")
    whole = Results(tmp_path / "all").summary
    assert (merged.returncode, whole["answer"]["status"], whole["gaps"]) == (1, 1, [])
    assert whole["counts"]["pass"] == sum(server.summary["counts"]["pass"] for server in servers)
    assert (whole["coverage"]["ranks_sampled"], whole["answer"]["left_out"]["ranks"]) == (2, [])
    (event,), (finding,) = whole["events"], whole["findings"]
    assert (event["step"], event["rank"], event["ranks"]) == (2, 1, [0, 1])
    assert (finding["operator"], finding["ranks"]) == ("aten.silu.default", [1])
    assert (tmp_path / "all" / finding["reproducer"]).is_file()
    assert event["message"] in merged.stdout and event["message"] in Report(tmp_path / "all").text
