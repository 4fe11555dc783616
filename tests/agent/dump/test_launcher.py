import json
import sys

from tests.support.processes import run, script

JOB = """
    import os, torch
    os.chdir("/")
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
"""


def test_an_unedited_job_is_dumped(dumps, tmp_path):
    flags = ["--config", dumps.configure(level="mix", dump_path="dump").name, "--steps", "1"]
    job = script(tmp_path, JOB)
    process = run("probe-agent", *flags, "--", sys.executable, job, cwd=tmp_path, env={"RANK": "3"})
    assert process.returncode == 0 and "[rank 3]: step 1:" in process.stderr
    assert [path.name for path in dumps.path.iterdir()] == ["step1"]
    names = list(dumps.read(step=1, rank=3)["data"])
    assert names[:2] == ["Functional.linear.0.forward", "Module.0.Linear.forward.0"]
    assert "Torch.tanh.0.backward" in names


def test_a_flag_of_the_online_check_is_refused(dumps):
    process = run("probe-agent", "--config", dumps.configure(), "--unit", "api", "--", "true")
    assert process.returncode == 2 and "--unit is for the online check" in process.stderr


def test_a_launched_free_benchmark_is_not_said_to_have_checked_nothing(tmp_path):
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"task": "free_benchmark", "dump_path": str(tmp_path)}))
    job = "import torch; torch.ones(4, dtype=torch.bfloat16).exp()"
    process = run("probe-agent", "--config", config, "--", sys.executable, "-c", job)
    assert "1 consistent" in process.stderr and "nothing was checked" not in process.stderr
