"""Which processes of a job are ranks, which are gaps, and which are helpers."""

import sys
import uuid

import pytest

from tests.support.processes import notices, run, script

JOB = """
    import multiprocessing, os, sys, torch
    from concurrent.futures import ProcessPoolExecutor

    def train(rank=0):
        model = torch.nn.Linear(rank + 2, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            model(torch.ones(3, rank + 2)).sum().backward()
            optimizer.step()

    def serve(_=0):
        with torch.inference_mode():
            torch.nn.Linear(2, 2)(torch.ones(1, 2)).cos()

    def assist(_=0):
        return float(torch.nn.Sigmoid()(torch.ones(2, 2) @ torch.ones(2, 2)).sum())

    def in_child(target, method="fork"):
        (child := multiprocessing.get_context(method).Process(target=target)).start()
        child.join()
        assert not child.exitcode

    if __name__ == "__main__":
"""


@pytest.fixture
def job(tmp_path):
    return lambda *lines: script(tmp_path, JOB + "".join(f"        {line}\n" for line in lines))


def ranks(results):
    return [start["rank"] for start in results.summary["ranks"]]


def test_forked_children_that_train_or_serve_are_checked(shared_server, job):
    path = job(
        "torch.multiprocessing.start_processes(train, nprocs=2, start_method='fork')",
        "in_child(serve)",
        "in_child(lambda: torch.ones(1, 1).mm(torch.ones(1, 1)).cos())",
        "if not os.fork(): serve(), os._exit(0)",
        "os.wait()",
    )
    process, results = shared_server.check(path, "--coverage", "all")
    assert (ranks(results), results.summary["gaps"], notices(process)) == ([0, 0, 0, 0, 1], [], [])
    assert len(results.steps_of("aten.cos.default")) == 3
    assert {row["Step"] for row in results.details(1)} == {"0", "1"}


def test_helpers_are_no_ranks_and_no_gap(shared_server, job):
    path = job(
        "serve()",
        "for method in 'fork', 'spawn':",
        "    with multiprocessing.get_context(method).Pool(1) as pool: pool.map(assist, [0])",
        "with ProcessPoolExecutor(1) as pool: pool.submit(assist).result()",
        "in_child(lambda: torch.ones(2).mul(2).sum())",
        "list(torch.utils.data.DataLoader([0], collate_fn=lambda _: [serve()], num_workers=1))",
    )
    process, results = shared_server.check(path, "--coverage", "all", env={"RANK": "0"})
    assert (ranks(results), results.summary["gaps"], notices(process)) == ([0], [], [])
    assert not results.steps_of("aten.sigmoid.default")


def test_a_child_that_fails_is_a_gap(shared_server, job):
    path = job(
        "with ProcessPoolExecutor(1) as pool: pool.submit(serve).result()",
        "(child := multiprocessing.Process(target=lambda: (serve(), sys.exit(5)))).start()",
        "child.join()",
    )
    _, results = shared_server.check(path)
    (gap,) = results.summary["gaps"]
    assert "status 5" in gap and len(results.steps_of("aten.cos.default")) == 2


def test_an_inherited_rank_is_not_a_spawned_childs(shared_server, job):
    path = job("torch.multiprocessing.spawn(train, nprocs=2)")
    _, results = shared_server.check(path, "--ranks", 1, env={"RANK_ID": "0"})
    assert (ranks(results), results.summary["gaps"]) == ([1], [])
    assert "(2, 3)" in {row["Shape"] for row in results.details(1)}


def test_a_block_hears_of_how_it_ends(shared_server, job):
    name = uuid.uuid4().hex
    path = job(
        "import contextlib, probe_agent, signal",
        "def caught():",
        "    with contextlib.suppress(KeyboardInterrupt): signal.raise_signal(signal.SIGINT)",
        "scenes = dict(",
        "    helper=lambda: in_child(assist), exits=sys.exit, fails=lambda: sys.exit(2),",
        "    raises=lambda: 1 / 0, caught=caught,",
        ")",
        "state = lambda: (os.getenv('PYTHONPATH'), sys.exit, os.kill, vars(SystemExit)['code'])",
        "before = state()",
        "for scene, play in scenes.items():",
        f"    agent = probe_agent.Agent(*sys.argv[1:], job_id='{name}' + scene)",
        "    with contextlib.suppress(SystemExit, ZeroDivisionError), agent:",
        "        torch.ones(1).cos(), play()",
        "    if agent.complete: print(scene)",
        "assert before == state()",
    )
    process = run("python", path, shared_server.address, shared_server.tls)
    assert (process.returncode, process.stdout.split()) == (0, ["helper", "exits"]), process.stderr
    causes = {"raises": "ZeroDivision", "caught": "SIGINT"}
    for scene, cause in causes.items():
        (gap,) = shared_server.job(name + scene).summary["gaps"]
        assert cause in gap


def test_a_rank_outlasts_its_group_and_finds_its_job_late(shared_server, job, tmp_path):
    name = uuid.uuid4().hex
    path = job(
        "import probe_agent, torch.distributed as dist",
        "def main(rank):",
        "    with probe_agent.Agent(*sys.argv[1:], coverage='all'):",
        "        torch.ones(1).sin()",
        f"        os.environ.update(MASTER_ADDR='{name}', MASTER_PORT='1')",
        f"        meeting = 'file://{tmp_path}/meet'",
        "        dist.init_process_group('gloo', meeting, rank=rank, world_size=2)",
        "        train(rank), dist.barrier(), dist.destroy_process_group(), serve()",
        "torch.multiprocessing.start_processes(main, nprocs=2, start_method='fork')",
    )
    before = set(shared_server.folder.glob("*/"))
    process = run("python", path, shared_server.address, shared_server.tls)
    assert process.returncode == 0, process.stderr
    (folder,) = set(shared_server.folder.glob("*/")) - before
    results = shared_server.job(folder.name)
    assert results.summary["gaps"] == []
    for rank in 0, 1:
        assert [row["Operator"] for row in results.details(rank)].count("aten.cos.default") == 1


@pytest.mark.parametrize("transport", ["network", "folder"])
def test_a_scripts_first_process_is_not_the_job(serve, job, tmp_path, transport):
    (shared := tmp_path / "shared").mkdir()
    flags = ["--nfs-path", shared] if transport == "folder" else []
    server = serve("--rank-list", 0, *flags)
    waiting = f"until grep -q 'waiting for the job' {server.folder}.log; do sleep 0.1; done"
    first = f"{sys.executable} -c 'import torch; torch.ones(1).sin()'"
    lines = (
        first,
        waiting,
        f"cat {server.folder}/summary.json",
        f"{sys.executable} {job('serve()')}",
    )
    process = server.launch(*flags, "--", "sh", "-c", "; ".join([*lines, "true"]))
    assert '"status": 3' in process.stdout and len(process.attached) == 1
    assert server.wait() == 0 and server.steps_of("aten.cos.default") == [0]


def test_a_failure_of_the_agents_is_a_gap_with_a_traceback(shared_server, job):
    name = uuid.uuid4().hex
    path = job(
        "import probe_agent",
        "from probe_agent.online.checker import Checker",
        "for method in 'begin_step', 'join':",
        "    original = getattr(Checker, method)",
        "    setattr(Checker, method, lambda *_: None.planted)",
        f"    with probe_agent.Agent(*sys.argv[1:], job_id='{name}' + method) as agent: train()",
        "    setattr(Checker, method, original), print(agent.complete)",
    )
    process = run("python", path, shared_server.address, shared_server.tls)
    assert process.stdout.split() == ["False"] * 2 and process.stderr.count("Traceback") == 2
    for method in "begin_step", "join":
        assert "planted" in shared_server.job(name + method).summary["gaps"][0]
