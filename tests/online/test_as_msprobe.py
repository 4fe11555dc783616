"""Jobs that import msprobe by name, under `probe-agent --as-msprobe`."""

import json
import sys
from importlib.util import find_spec

import pytest

from tests.support.processes import first_on_path, run, script

ENGINE = """
    import multiprocessing, sys
    from concurrent.futures import ThreadPoolExecutor

    def work(rank):
        from msprobe.pytorch import PrecisionDebugger, seed_all
        import torch

        seed_all(mode=True)
        debugger, model = PrecisionDebugger("config.json"), torch.nn.Linear(4, 4)

        def forward():
            debugger.start(model=model, rank_id=rank)
            model(torch.ones(2, 4))
            debugger.stop()
            debugger.step()

        for _ in range(3):
            ThreadPoolExecutor(1).submit(forward).result() if "threads" in sys.argv else forward()
        model(torch.ones(2, 4)).tanh()

    if __name__ == "__main__":
        worker = multiprocessing.get_context("spawn").Process(target=work, args=(1,))
        worker.start()
        if "only_worker" not in sys.argv:
            work(0)
"""


@pytest.fixture
def installed(tmp_path):
    """The variables of an environment in which another msprobe is installed."""
    package = tmp_path / "site" / "msprobe"
    package.mkdir(parents=True)
    for name in ("__init__", "pytorch", "visualization"):
        (package / f"{name}.py").write_text("THEIRS = True")
    return first_on_path(package.parent)


@pytest.fixture
def engine(tmp_path, installed):
    def launch(config, *flags, arguments=()):
        (tmp_path / "config.json").write_text(json.dumps(config))
        command = [sys.executable, script(tmp_path, ENGINE), *arguments]
        process = run(
            "probe-agent", "--as-msprobe", *flags, "--", *command, cwd=tmp_path, env=installed
        )
        assert process.returncode == 0 and "Traceback" not in process.stderr, process.stderr
        return process

    return launch


def python(code, *flags, **options):
    return run("probe-agent", *flags, "--", sys.executable, "-c", code, **options)


def test_spawned_workers_dump_from_their_threads_with_no_server(engine, tmp_path):
    process = engine({"dump_path": "dump"}, "--steps", "1", arguments=["threads"])
    dumps = sorted(tmp_path.glob("dump/*/*/dump.json"))
    assert [path.parts[-3:-1] for path in dumps] == [("step1", "rank0"), ("step1", "rank1")]
    for path in dumps:
        assert list(json.loads(path.read_text())["data"]) == ["Functional.linear.0.forward"]
    assert all("step 1: 1 entries" in line for line in process.stderr.splitlines())


def test_what_is_there_and_what_is_missing(tmp_path, installed):
    job = """
        import contextlib, importlib.util, sys
        assert importlib.util.find_spec("msprobe") and "torch" not in sys.modules
        import torch, msprobe.pytorch, probe_agent.pytorch as ours
        from msprobe.core import SingleSave
        from msprobe.pytorch import *
        from msprobe.pytorch.common.utils import seed_all as again
        from msprobe.pytorch.debugger.precision_debugger import PrecisionDebugger as same
        assert PrecisionDebugger is same is ours.PrecisionDebugger and again is ours.seed_all
        assert not hasattr(msprobe, "THEIRS") and not hasattr(msprobe.pytorch, "AclGraphDumper")
        assert importlib.util.find_spec("msprobe.visualization") is None
        for line in ("from msprobe.pytorch import AclGraphDumper", "import msprobe.visualization"):
            try:
                exec(line)
            except ImportError as error:
                print(error)
        with contextlib.suppress(Exception):
            PrecisionDebugger(level="L3")
    """
    command = [sys.executable, script(tmp_path, job)]
    process = run("probe-agent", "--as-msprobe", "--", *command, env=installed)
    assert process.returncode == 0, process.stderr
    graphs, other = process.stdout.splitlines()
    assert "no msprobe.pytorch.AclGraphDumper" in graphs and "--enforce-eager" in graphs
    assert "no msprobe.visualization" in other and "without --as-msprobe" in other
    assert graphs in process.stderr and "started no PrecisionDebugger" in process.stderr
    assert "cannot start: PrecisionDebugger: level is 'L3'" in process.stderr


def test_without_the_flag_the_installed_one_is_found(installed, tmp_path):
    (config := tmp_path / "config.json").write_text(json.dumps({"dump_path": str(tmp_path)}))
    code = "import msprobe.pytorch; print(msprobe.pytorch.THEIRS)"
    assert python(code, "--config", config, env=installed).stdout == "True\n"


def test_a_job_that_never_imports_it_is_told_so():
    (line,) = python("pass", "--as-msprobe").stderr.splitlines()
    assert "no process of this command imported msprobe" in line


def test_flags_are_checked_before_the_job_starts():
    process = python("print('ran')", "--as-msprobe", "--coverage", "most")
    assert (process.returncode, process.stdout) == (2, "") and "--coverage" in process.stderr


@pytest.mark.parametrize("host_in_file", [True, False])
def test_the_flags_complete_a_config_that_checks_online(engine, serve, tls, host_in_file):
    server = serve("--rank-list", "0,1")
    host, port = server.address.split(":")
    online = {"online_run_ut": True, **({"host": host, "port": port} if host_in_file else {})}
    flags = ["--tls-path", tls] if host_in_file else server.agent_flags()
    config = {"task": "tensor", "step": [0, 2], "tensor": {**online, "list": ["linear", "tanh"]}}
    process = engine(config, *flags)
    assert server.wait() == 0
    assert process.stderr.count("takes over") == (not host_in_file)
    assert "nothing was" not in process.stderr and "incomplete" not in process.stderr
    for rank in (0, 1):
        rows = [(row["API name"], row["Step"]) for row in server.results(rank)]
        assert rows == [("Functional.linear.0", "0"), ("Functional.linear.0", "2")]


def test_a_dump_that_takes_over_from_the_online_check_is_a_gap(engine, serve, tmp_path):
    server = serve("--rank-list", "0")
    process = engine({"dump_path": "dump"}, *server.agent_flags(), arguments=["only_worker"])
    assert len(list(tmp_path.glob("dump/step*/rank1/dump.json"))) == 3
    assert process.stderr.count("takes over from the launcher's") == 1
    assert server.wait() == 3 and "takes over from the launcher's" in server.output


@pytest.mark.skipif(not find_spec("mindspore"), reason="needs MindSpore")
def test_mindspore(tmp_path):
    job = """
        from msprobe.mindspore import PrecisionDebugger, seed_all
        import sys, mindspore, msprobe.mindspore
        assert not hasattr(msprobe.mindspore, "module_dump") and "torch" not in sys.modules
        seed_all()
        debugger = PrecisionDebugger()
        for stage in "ab":
            debugger.service.config.dump_path = stage
            debugger.start(rank_id=2)
            mindspore.mint.tanh(mindspore.Tensor([1.0]))
            debugger.stop()
    """
    command = [sys.executable, script(tmp_path, job)]
    process = run("probe-agent", "--as-msprobe", "--", *command, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    for stage in "ab":
        dump = json.loads((tmp_path / stage / "step0/rank2/dump.json").read_text())
        assert list(dump["data"]) == ["Mint.tanh.0.forward"]
