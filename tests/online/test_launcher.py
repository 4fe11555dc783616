import os
import signal
import subprocess
import sys

import pytest

from tests.support.processes import BIN, ENVIRONMENT, first_on_path, notices, run, script, wait_for


def test_output_and_results_are_the_jobs_own(shared_server, job):
    process, results = shared_server.check(job(), "--coverage", "all")
    plain = run("python", job())
    assert (process.stdout, process.stderr) == (plain.stdout, plain.stderr)
    assert len(process.attached) == 1 and shared_server.address in process.attached[0]
    assert results.summary["gaps"] == results.summary["findings"] == []


@pytest.mark.parametrize(
    ("ending", "status", "verdict"),
    [("sys.exit(7)", 7, 3), ("1 / 0", 1, 3), ("os.kill(os.getpid(), 9)", -9, 3)],
)
def test_however_the_job_ends_the_server_hears_of_it(serve, job, ending, status, verdict):
    server = serve("--rank-list", 0, "--rank-seconds", 2)
    process = server.launch("--", sys.executable, job("train(1)", ending))
    assert (process.returncode, server.wait()) == (status, verdict)
    assert server.summary["counts"]["pass"] > 10


def test_ctrl_c_reaches_the_job_once(serve, job):
    server = serve("--rank-list", 0)
    path = job("train(1)", "print(flush=True)", "train(10**5)")
    command = [BIN / "probe-agent", *server.agent_flags(), "--", sys.executable, path]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(command, env=ENVIRONMENT, **options) as process:
        process.stdout.readline()
        os.killpg(process.pid, signal.SIGINT)
        errors = process.communicate(timeout=120)[1].decode()
    assert process.returncode == -signal.SIGINT and errors.endswith("KeyboardInterrupt\n")
    assert server.wait() == 3 and "interrupted by SIGINT" in server.summary["gaps"][0]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_data_workers_are_no_ranks(shared_server, tmp_path, method):
    path = script(
        tmp_path,
        f"""
        import torch
        torch.ones(1).cos()

        class Data(torch.utils.data.Dataset):
            __len__ = lambda self: 4
            __getitem__ = lambda self, index: torch.nn.Sigmoid()(torch.ones(2))

        if __name__ == "__main__":
            options = dict(num_workers=2, multiprocessing_context="{method}")
            for batch in torch.utils.data.DataLoader(Data(), **options):
                batch.tanh()
        """,
    )
    _, results = shared_server.check(path, "--coverage", "all")
    assert len(results.summary["ranks"]) == 1
    assert len(results.steps_of("aten.tanh.default")) == 4
    assert not results.steps_of("aten.sigmoid.default")


def test_spawned_ranks_learn_their_number_late(serve, tmp_path):
    path = script(
        tmp_path,
        f"""
        import torch

        def main(rank):
            model = torch.nn.Linear(2, 2)
            meeting = "file://{tmp_path}/meet"
            torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=2)
            model(torch.ones(rank + 1, 2))
            torch.distributed.destroy_process_group()

        if __name__ == "__main__":
            torch.multiprocessing.spawn(main, nprocs=2)
        """,
    )
    server = serve("--rank-list", 1)
    process = server.launch("--ranks", 1, "--", sys.executable, path)
    assert (process.returncode, server.wait(), notices(process)) == (0, 0, [])
    assert [row["Shape"] for row in server.details(1) if "addmm" in row["Operator"]] == ["(2, 2)"]


def test_a_rank_that_is_not_chosen_has_no_hook_and_no_sidecar(shared_server, job):
    path = job(
        "train(1)",
        "print(torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack())",
        "print(int(hasattr(torch.nn.Module.__call__, '__wrapped__')))",
        "print(*(line for line in open('/proc/self/maps') if 'memfd:probe' in line))",
    )
    process = shared_server.launch("--ranks", 0, "--", sys.executable, path, env={"RANK": "1"})
    assert (process.stdout.split(), process.stderr) == (["0", "0", "0"], "")


def test_grpc_stays_out_of_the_job_and_a_proxy_out_of_the_way(shared_server, job):
    proxy = dict.fromkeys(["http_proxy", "https_proxy", "grpc_proxy"], "http://127.0.0.1:9")
    process, results = shared_server.check(
        job("train(1)", "print('grpc' in sys.modules)"), env=proxy
    )
    assert process.stdout == "False\n" and results.summary["counts"]["pass"]


def test_a_shell_script_and_the_users_own_sitecustomize(serve, job, tmp_path):
    script(tmp_path, "print('customised')", "sitecustomize.py")
    server = serve("--rank-list", 0)
    shell = f"cd /; {sys.executable} {job('train(1)')}"
    process = server.launch("--", "sh", "-c", shell, env=first_on_path(tmp_path))
    assert process.stdout.splitlines()[-1] == "customised" and server.wait() == 0


def test_a_job_that_never_computes_is_remarked_on(shared_server, tmp_path):
    process = shared_server.launch("--", "echo", "hello", env={"TMPDIR": str(tmp_path)})
    (notice,) = notices(process)
    assert process.stdout == "hello\n" and "nothing was checked" in notice
    wait_for(lambda: not list(tmp_path.iterdir()))


def test_a_compiled_job_stays_compiled(shared_server, job):
    path = job(
        "graphs = []",
        "backend = lambda graph, inputs: graphs.append(graph) or graph",
        "eager = model",
        "model = torch.compile(lambda x: eager(x), backend=backend, fullgraph=True)",
        "train(12)",
        "model = eager",
        "report()",
        "print(len(graphs))",
    )
    process, results = shared_server.check(path, "--coverage", "all")
    weights, graphs = process.stdout.split()
    assert weights == run("python", path).stdout.split()[0] and graphs == "1"
    assert sorted(set(results.steps_of("aten.addcdiv_.default"))) == list(range(12))
    assert notices(process) == results.blamed == []


def test_the_oldest_protobuf_grpc_and_cryptography(shared_server, job):
    oldest = os.environ.get("PROBE_TEST_OLDEST", "")
    if not os.path.isdir(oldest):
        pytest.skip("scripts/test installs the oldest releases, on Python 3.10 and 3.11")
    path = job("train(2)", "import google.protobuf", "print(google.protobuf.__version__)")
    process, results = shared_server.check(path, "--coverage", "all", env=first_on_path(oldest))
    assert (process.stdout, process.stderr) == ("3.20.3\n", "")
    assert results.summary["gaps"] == [] and results.summary["counts"]["pass"] > 50
