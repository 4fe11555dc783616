"""Workers that train or serve: how they are ended, and what a block hears of them."""

import json
import sys
import uuid

import pytest

from tests.support.processes import notices, run, script

JOB = """
    import json, multiprocessing, os, signal, sys, time, torch, warnings

    def serve(_=0):
        with torch.inference_mode():
            return float(torch.nn.Linear(2, 2)(torch.ones(1, 2)).cos().sum())

    def serve_wrongly(_=0):
        warnings.simplefilter("ignore")
        library = torch.library.Library("aten", "IMPL")
        library.impl("cos", lambda x: (x + 1.8).sin(), "CPU")
        return serve()

    def loop(ready, handles=False):
        if handles:
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
        (torch.ones(2, 2) @ torch.ones(2, 2)).tan()
        ready.set()
        while True:
            torch.ones(1).neg(), time.sleep(0.01)

    def start_loop(*arguments, daemon=True):
        ready = multiprocessing.Event()
        child = multiprocessing.Process(target=loop, args=(ready, *arguments), daemon=daemon)
        child.start(), ready.wait()
        return child

    def in_child(target, method="fork"):
        (child := multiprocessing.get_context(method).Process(target=target)).start()
        child.join()
        assert not child.exitcode

    def tanh_by_fallback():
        library = torch.library.Library("aten", "IMPL")
        warnings.simplefilter("ignore")
        library.impl("tanh", lambda x: x.sinh() / x.cosh() * (1 + (x.element_size() < 8)), "CPU")
        assert torch.ones(1).tanh() < 1

    if __name__ == "__main__":
"""


@pytest.fixture
def job(tmp_path):
    return lambda *lines: script(tmp_path, JOB + "".join(f"        {line}\n" for line in lines))


def processes_of(results, operator):
    return [row["Process"] for row in results.details() if row["Operator"] == operator]


def causes_of_gaps(results):
    """A kill in the middle of a call also loses that call."""
    return [gap for gap in results.summary["gaps"] if not gap.endswith(" lost")]


def test_workers_that_the_job_terminates_lose_nothing_and_are_waited_for(serve, job):
    path = job(
        "with multiprocessing.Pool(2, maxtasksperchild=2) as pool: pool.map(serve, range(5), 1)",
        "(child := start_loop(True)).terminate(), child.join()",
        "start_loop()",
    )
    server = serve("--rank-list", 0)
    process = server.launch("--coverage", "all", "--", sys.executable, path)
    assert (process.returncode, notices(process)) == (0, [])
    served = processes_of(server, "aten.cos.default")  # Before the server has ended.
    assert len(served) == 5 and len(set(served)) == 3
    assert len(set(processes_of(server, "aten.tan.default"))) == 2
    assert (server.wait(), server.summary["gaps"]) == (0, [])
    names = [(row["Step"], row["API Name"]) for row in server.details()]
    assert len(names) == len(set(names))


def test_a_worker_that_is_killed_and_a_job_that_is_stopped_are_gaps(shared_server, job):
    path = job(
        "(child := start_loop()).kill(), os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)",
        "child.terminate(), child.join()",
        "os.environ['RANK'] = '1'",
        "child = start_loop()",
        "del os.environ['RANK']",
        "os.system(f'kill {child.pid}'), child.join()",
        "child = start_loop()",
        "signal.signal(signal.SIGTERM, lambda *_: child.terminate())",
        "os.kill(os.getpid(), signal.SIGTERM), child.join()",
    )
    _, results = shared_server.check(path)
    assert sorted(causes_of_gaps(results)) == [
        "rank 0: the job was interrupted by SIGTERM in step 0",
        "rank 0: the process ended abruptly",
        "rank 1: the process ended abruptly",
    ]


def test_a_killed_parent_that_never_computed_is_a_gap(shared_server, job):
    path = job("(pool := multiprocessing.Pool(1)).apply(serve)", "os.kill(os.getpid(), 9)")
    name = uuid.uuid4().hex
    shared_server.launch("--job-id", name, "--coverage", "all", "--", sys.executable, path)
    (gap,) = shared_server.job(name).summary["gaps"]
    assert "the parent of a worker ended abruptly" in gap


def test_a_worker_is_checked_on_a_node_without_the_launchers_folder(shared_server, job, tmp_path):
    name = uuid.uuid4().hex
    elsewhere = "env", f"PROBE_AGENT_FOLDER={tmp_path / 'absent'}"
    command = *elsewhere, sys.executable, job("in_child(serve)")
    shared_server.launch("--job-id", name, "--coverage", "all", "--", *command)
    assert shared_server.job(name).steps_of("aten.cos.default") == [0]


def test_a_block_answers_for_its_children(shared_server, job, tmp_path):
    name = uuid.uuid4().hex
    (temporary := tmp_path / "t").mkdir()  # The fork server's socket needs a short path.
    path = job(
        "import probe_agent, tempfile",
        "multiprocessing.set_forkserver_preload(['torch'])",
        "in_child(serve, 'forkserver')",
        "tempfile.tempdir = tempfile.mkdtemp()",  # Spawned children and sidecars do not get this.
        "kept = []",
        "def in_a_pool_that_stays():",
        "    kept.append(multiprocessing.Pool(1)), kept[0].apply(serve)",
        "scenes = dict(",
        "    spawn=lambda: in_child(serve_wrongly, 'spawn'),",
        "    server=lambda: in_child(serve, 'forkserver'),",
        "    pool=in_a_pool_that_stays,",
        "    again=lambda: (serve(), kept[0].apply(serve), time.sleep(0.5)),",
        "    crash=lambda: (serve(), (child := start_loop()).kill(), child.join()),",
        "    outlives=lambda: kept.append(start_loop(daemon=False)),",
        ")",
        "for scene, play in scenes.items():",
        f"    options = dict(job_id='{name}' + scene, coverage='all')",
        "    with probe_agent.Agent(*sys.argv[1:], **options) as agent: play()",
        "    print(json.dumps([agent.complete, [f['operator'] for f in agent.findings]]))",
        "kept[0].apply(serve), kept[0].terminate()",
        "assert kept[1].is_alive(); kept[1].kill()",
    )
    process = run(
        "python", path, shared_server.address, shared_server.tls, env={"TMPDIR": temporary}
    )
    assert process.returncode == 0, process.stderr
    assert list(map(json.loads, process.stdout.splitlines())) == [
        [True, ["aten.cos.default"]], [True, []], [True, []], [False, []], [False, []], [False, []],
    ]  # fmt: skip
    assert len(notices(process)) == 2 and not list(temporary.rglob("probe-*"))
    for scene in "spawn", "server", "pool":
        results = shared_server.job(name + scene)
        assert (results.steps_of("aten.cos.default"), results.summary["gaps"]) == ([0], [])
    causes = {"again": "earlier block", "crash": "abruptly", "outlives": "after the agent's block"}
    for scene, cause in causes.items():
        (gap,) = causes_of_gaps(shared_server.job(name + scene))
        assert cause in gap


def test_a_debuggers_children_are_checked_while_it_is_started(serve, tmp_path):
    server = serve("--rank-list", 0)
    host, port = server.address.split(":")
    online = {"online_run_ut": True, "host": host, "port": port, "tls_path": str(server.tls)}
    (config := tmp_path / "config.json").write_text(
        json.dumps({"task": "tensor", "tensor": online})
    )
    top = f"""
    from probe_agent.pytorch import PrecisionDebugger
    debugger = PrecisionDebugger("{config}")

    def by_itself():
        for _ in range(2):
            debugger.start(), torch.ones(1).sin(), debugger.stop(), torch.ones(1).tan()
            debugger.step()
    """
    lines = """
        with multiprocessing.Pool(1) as pool:
            pool.apply(serve)
            debugger.start()
            pool.apply(serve), in_child(serve, "spawn")
            debugger.stop()
        in_child(serve), in_child(by_itself)
    """
    process = run("python", script(tmp_path, top + JOB + lines))
    assert (process.returncode, notices(process), server.wait()) == (0, [], 0), process.stderr
    steps = [server.steps_of(f"aten.{name}.default") for name in ("cos", "sin", "tan")]
    assert steps == [[0, 0], [0, 1], []]


def test_a_blocks_fallback_holds_in_its_children(shared_server, job):
    path = job(
        "import probe_agent",
        "with probe_agent.Agent(*sys.argv[1:], fallback='aten.tanh'):",
        "    in_child(tanh_by_fallback), in_child(tanh_by_fallback, 'spawn')",
        "    with multiprocessing.Pool(1, maxtasksperchild=1) as pool:",
        "        pool.apply(tanh_by_fallback), pool.apply(tanh_by_fallback)",
        "(child := multiprocessing.Process(target=tanh_by_fallback)).start(), child.join()",
        "print(child.exitcode)",
    )
    process = run("python", path, shared_server.address, shared_server.tls)
    assert (process.returncode, process.stdout) == (0, "1\n"), process.stderr
